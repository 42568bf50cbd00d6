"""Each player's own connection to the hub: what it keeps apart, and what it outlives."""

import contextlib
import os
import signal
import threading

import psutil
from browser_fixtures import python
from support import wait_for
from web_fixtures import Dial, Keeper, colour, open_tab, refused, sessions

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


def test_a_key_cannot_bring_a_world_that_is_being_played_into_a_second_seat():
    with (
        tempoact.serve(model=Dial(), lease_s=100, web={}) as runtime,
        open_tab(runtime) as first,
        open_tab(runtime) as second,
    ):
        _, _, session_key = first.open()["key"].partition(".")
        with refused("unknown_session"):
            second.ask("resume", key=f"{'x' * 22}.{session_key}")
        assert first.play()["index"] == 0


def test_a_page_that_returns_while_its_world_is_sought_hears_that_it_is_gone():
    key = f"{'x' * 22}.{'0' * 16}.{'0' * 32}"
    with (
        tempoact.serve(model=Dial(), lease_s=3, web={}) as runtime,
        open_tab(runtime) as first,
        open_tab(runtime) as second,
    ):
        first.send("resume", key=key)
        assert first.reach("opening")["key"] == key
        with refused("unknown_session", "no longer has that world"):
            second.ask("resume", key=key)
        second.open()


def test_each_later_server_takes_a_world_over_and_obeys_its_keys():
    def play_on(runtime, key, keys, turn):
        """Return the world's key, and leave as a page does that will return."""
        with open_tab(runtime) as tab:
            world = tab.change("resume", key=key) if key else tab.open()
            for _ in range(20):  # so that a client which counted from 1 again would be ignored
                tab.steer()
            tab.steer(keys)
            wait_for(lambda: colour(tab.take())[1] == turn)
            tab.socket.close(4000)
        return world["key"]

    options = {"model": "web_fixtures:Dial", "workers": 0, "lease_s": 30, "web": {}}
    with contextlib.ExitStack() as stack:
        with tempoact.serve(**options) as first:
            stack.enter_context(python("-m", "tempoact", "worker", "--join", first.address))
            with tempoact.connect(first.address) as client:
                client.open().close()  # which waits for the worker
            key = play_on(first, None, "L", 15)
        for keys, turn in (("J", 0), ("L", 15)):
            with tempoact.serve(**options, bind=first.address) as later:
                with tempoact.connect(later.address) as client:
                    client.open().close()
                assert play_on(later, key, keys, turn) == key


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
