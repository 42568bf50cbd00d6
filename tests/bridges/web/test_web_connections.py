"""Each player's own connection to the hub: what it keeps apart, and what it outlives."""

import os
import signal
import threading

import psutil
from support import wait_for
from web_fixtures import Dial, Keeper, colour, open_tab, sessions

import tempoact


def test_a_player_over_the_rate_limit_takes_nothing_from_another():
    with (
        tempoact.serve(model=Keeper(), max_messages_per_s=40, web={}) as runtime,
        open_tab(runtime) as greedy,
        open_tab(runtime) as modest,
    ):
        greedy.open()
        modest.open()

        def is_limited():
            greedy.steer(events=[{"keys": ""}] * 1000)
            greedy.report()
            return greedy.receive().get("code") == "rate_limited"

        wait_for(is_limited)
        greedy.steer(events=[{"keys": ""}] * 1000)
        modest.steer(events=[{"keys": ""}] * 29 + [{"keys": "L"}])
        while (message := modest.receive())["type"] != "chunk" or colour(message)[1] != 9:
            assert message["type"] != "refused", message
            modest.report()


def test_players_who_come_and_go_leave_no_thread_or_descriptor():
    def visit():
        with open_tab(runtime) as tab:
            tab.open()
            tab.play()
            tab.open()

    def clients():
        return sum(each.name == "tempoact-client" for each in threading.enumerate())

    with tempoact.serve(model=Dial(), web={}) as runtime:
        idle_clients = clients()
        visit()
        wait_for(lambda: clients() == idle_clients)
        descriptors = psutil.Process().num_fds()
        for _ in range(5):
            visit()
        wait_for(lambda: clients() == idle_clients and psutil.Process().num_fds() <= descriptors)
        assert not sessions(runtime)


def test_streams_go_on_through_a_killed_hub_with_no_gap_and_no_new_world():
    with (
        tempoact.serve(
            model="web_fixtures:Dial", isolation="process", lease_s=30, web={}
        ) as runtime,
        open_tab(runtime) as first,
        open_tab(runtime) as second,
    ):
        tabs = {first: first.open(), second: second.open()}
        for tab in tabs:
            tab.play(2)
        os.kill(runtime._hub_pid, signal.SIGKILL)
        for tab, world in tabs.items():
            tab.steer("L")
            for index in range(2, 24):
                chunk = tab.take()
                assert (chunk["index"], colour(chunk)[0]) == (index, (index + 1) % 16)
            assert (colour(chunk)[1], tab.world["session"]) == (15, world["session"])
            assert tab.world["epoch"] > world["epoch"]
        first.open()
