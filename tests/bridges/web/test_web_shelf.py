"""Kept worlds: whose they are, how many, and for how long."""

import base64
import contextlib
import io
import secrets

import numpy as np
import pytest
from PIL import Image
from support import PATIENCE_S, require, wait_for
from web_fixtures import (
    DAY_S,
    LEVEL,
    RELOAD,
    SECRET,
    Keeper,
    colour,
    image_file,
    let_time_pass,
    open_tab,
    refused,
    sessions,
    sign,
)

import tempoact
from tempoact.bench.postgres import find_programs, running_postgres
from tempoact.bridges.web import relays, server
from tempoact.bridges.web.shelf import Shelf
from tempoact.store.worlds import Worlds

ADA, EVE = {"browser": "a" * 32}, {"browser": "e" * 32}


class Quick(Keeper):
    rate = 100


def serve(store, web={}, **options):  # noqa: B006
    return tempoact.serve(model=Quick(("prompt", "image")), store=str(store), web=web, **options)


def names(runtime):
    with tempoact.connect(runtime.address) as client:
        return client.names()


def turn(tab, keys="L", level=15, **value):
    tab.steer(keys, **value)
    wait_for(lambda: colour(tab.take())[1] == level)


def test_one_player_can_neither_list_nor_open_nor_delete_anothers_worlds(tmp_path):
    web = {"ticket_secret": SECRET, "token": (token := "player-0123456789")}
    strangers = [EVE, {}, {"browser": "a"}, ADA | {"ticket": sign("Eve")}]
    strangers += [{"ticket": sign(name)} for name in (ADA["browser"], "ada?", "Ada\udc01")]
    with serve(tmp_path, web) as runtime, tempoact.connect(runtime.address) as program:
        program.open(name="0123456789abcdef").close()
        for owner in (ADA, {"ticket": sign("Ada\udc00")}):
            with open_tab(runtime, token=token, hello=owner | {"tab": "one"}) as tab:
                worlds = [tab.open()["key"], tab.open()["key"]]
                listed = next(name for name in program.names() if name.endswith(worlds[0]))
                readers = [{"browser": listed}, {"browser": listed.split("/")[1]}]
                for hello in strangers + readers:
                    with open_tab(runtime, token=token, hello=hello | {"tab": "one"}) as stranger:
                        assert not {*stranger.worlds()} & {*worlds}
                        for world in (*worlds, "0123456789abcdef"):
                            for kind in ("return", "resume", "delete"):
                                with refused("unknown_session"):
                                    stranger.ask(kind, world=world)
                        stranger.open(world=worlds[1], prompt="mine")  # which is another world
                        stranger.ask("delete", world=worlds[1])
                assert tab.worlds() == worlds[::-1]
                assert (tab.play()["index"], tab.world["prompt"]) == (0, None)


@pytest.mark.parametrize("is_named", [False, True], ids=["the default store", "a named store"])
def test_a_site_is_its_named_store_or_else_its_secret(tmp_path, is_named):
    @contextlib.contextmanager
    def visit(secret):
        options = {"store": str(tmp_path)} if is_named else {}
        with (
            tempoact.serve(model=Quick(), web={"ticket_secret": secret}, **options) as runtime,
            open_tab(runtime, hello={"ticket": sign("1", secret=secret)}) as tab,
        ):
            yield runtime, tab

    with visit(SECRET) as (_, owner):
        world = owner.open()
        with visit(secret := SECRET.upper()) as (other, namesake):
            assert namesake.worlds() == [world["key"]] * is_named
            hello = {"ticket": sign("2", secret=secret), "watch": world["watch"]}
            with open_tab(other, hello=hello) as watcher:
                assert watcher.receive()["type"] == ("models" if is_named else "ended")
    with visit(SECRET) as (_, owner):
        assert owner.worlds() == [world["key"]]


def test_a_world_is_there_tomorrow_and_is_deleted_after_its_time(tmp_path):
    with serve(tmp_path) as first, open_tab(first, hello=ADA) as tab:
        world = tab.open(prompt="day")
        turn(tab, prompt="night")
        tab.socket.close(RELOAD)
    let_time_pass(tmp_path, DAY_S)
    with serve(tmp_path, lease_s=1) as runtime:
        assert runtime.addresses["web"] == first.addresses["web"], "a browser knows it by that"
        with open_tab(runtime, hello={"watch": world["watch"]}) as watcher:
            watcher.ask("watch")
            picture = Image.open(io.BytesIO(base64.b64decode(watcher.reply["picture"])))
            assert watcher.reply["is_away"] and round(picture.getpixel((0, 0))[1] / LEVEL) == 15
        for _ in range(2):  # from the last server, and after the seat has been given up
            with open_tab(runtime, hello=ADA) as tab:
                back = tab.change("return")
                assert (back["key"], back["watch"]) == (world["key"], world["watch"])
                assert (back["prompt"], colour(tab.play())[1]) == ("night", 15)
                tab.socket.close(RELOAD)
            wait_for(lambda: not sessions(runtime))
        with open_tab(runtime, hello=ADA) as tab:
            tab.change("return")
            tab.change("rewind", seconds=100)
            assert colour(tab.play())[1] < 15
        with open_tab(runtime, hello=ADA) as tab:  # the last tab has called `close`
            wait_for(lambda: not sessions(runtime))
            tab.ask("return")
            assert (tab.reply["outcome"], len(tab.worlds())) == ("none", 2)
    let_time_pass(tmp_path, 30 * DAY_S)
    with serve(tmp_path) as runtime, open_tab(runtime, hello=ADA) as tab:
        assert tab.worlds() == []
        wait_for(lambda: not names(runtime))


@pytest.mark.parametrize("is_steered", [False, True])
def test_the_next_visit_finds_a_second_tabs_world_only_if_it_was_steered(tmp_path, is_steered):
    with serve(tmp_path, lease_s=1) as runtime:
        with open_tab(runtime, hello=ADA) as first, open_tab(runtime, hello=ADA) as second:
            worlds = [first.open()["key"]]
            turn(first)
            first.send("pause")
            first.until("world", lambda world: world["paused"])
            second.ask("return")
            worlds.append(second.open()["key"])
            if is_steered:
                turn(second)
            for tab in (first, second):
                tab.socket.close(RELOAD)
        wait_for(lambda: not sessions(runtime))
        with open_tab(runtime, hello=ADA) as tab:
            assert tab.change("return")["key"] == worlds[is_steered]


def test_taps_push_out_only_each_other_and_a_repeated_request_counts_once(tmp_path):
    with serve(tmp_path, {"kept_worlds": 4}) as runtime, open_tab(runtime, hello=ADA) as tab:

        def play_one():
            tab.open()
            turn(tab)
            return tab.world["key"]

        def has(count):
            return wait_for(lambda: len(worlds := tab.worlds()) == count and worlds)

        played = [play_one(), play_one()]
        for _ in range(4):
            tab.open()
        played.append(play_one())
        for _ in range(3):
            left = tab.world["key"]
            tab.change("rewind", seconds=0.04)
            assert left in has(4)
        assert has(4)[2:] == played[1::-1]

        request = {"world": secrets.token_hex(8), "seconds": 0.04}
        rewound = tab.change("rewind", **request)
        tab.ask("rewind", **request)
        tab.change("resume", world=played[0])
        assert tab.change("rewind", **request)["key"] == rewound["key"]
        wait_for(lambda: len(names(runtime)) == 4)

        played = [play_one() for _ in range(5)]
        assert has(4) == played[:0:-1]
        tab.ask("delete", world=played[-1])
        assert "deleted" in tab.reach("ended")["message"]
        assert len(names(runtime)) == len(tab.worlds()) == 3


def test_worlds_of_many_tabs_are_trimmed_as_those_go(tmp_path):
    with serve(tmp_path, {"kept_worlds": 2}) as runtime:
        with contextlib.ExitStack() as stack:
            for _ in range(4):
                stack.enter_context(open_tab(runtime, hello=ADA)).open()
            assert len(names(runtime)) == 4
        wait_for(lambda: len(names(runtime)) == 2)


def test_no_player_fills_the_store_or_pushes_out_anothers_worlds(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (100, 100, 3), np.uint8)  # 30 kB a world
    Image.fromarray(noise).save(file := io.BytesIO(), "PNG")
    with serve(tmp_path, store_bytes=400_000) as runtime, open_tab(runtime, hello=ADA) as ada:
        kept = [ada.open()["key"], ada.open()["key"]]
        with open_tab(runtime, hello=EVE) as eve:
            for _ in range(8):
                assert eve.open(file.getvalue())["kept"]
                wait_for(lambda: len(eve.worlds()) <= 2)
        for _ in range(8):  # as ever new browsers
            with open_tab(runtime) as eve:
                is_kept = eve.open(file.getvalue())["kept"]
                eve.play()
        assert not is_kept and ada.worlds() == kept[::-1]
        with tempoact.connect(runtime.address) as program:
            program.open(name="there is room").close()


@pytest.mark.parametrize("has_tickets", [False, True], ids=["by default", "beside tickets"])
def test_a_guest_who_poses_as_many_leaves_room_for_known_players(
    tmp_path, monkeypatch, has_tickets
):
    web = {"ticket_secret": SECRET, "token": "player-0123456789"} if has_tickets else {}
    picture = image_file((100, 100))  # 30 kB a world
    with serve(tmp_path, web | {"kept_bytes": 400_000}) as runtime:

        def are_kept(**options):
            """A new world, and then a rewind of it."""
            with open_tab(runtime, token=web.get("token", ""), **options) as tab:
                is_kept = tab.open(picture)["kept"]
                tab.play(2)
                return is_kept, tab.change("rewind", seconds=0.04)["kept"]

        with monkeypatch.context() as patch:
            patch.setattr(server, "is_own_user", lambda _: False)
            assert all(are_kept())
            wait_for(lambda: not any(are_kept()))  # each time as a new browser
        assert all(are_kept(hello={"ticket": sign()} if has_tickets else ADA))


def test_a_rewind_is_kept_even_when_new_worlds_are_not(tmp_path, monkeypatch):
    with serve(tmp_path) as runtime, open_tab(runtime, hello=ADA) as tab:
        tab.open()
        turn(tab)
        monkeypatch.setattr(Worlds, "total", lambda _: (1, 8 * 2**30))
        for _ in range(3):
            left = tab.world["key"]
            assert tab.change("rewind", seconds=0.04)["kept"]
        wait_for(lambda: tab.worlds() == [tab.world["key"], left])
        with open_tab(runtime, hello=EVE) as eve:
            assert not eve.open()["kept"]
        monkeypatch.setattr(Worlds, "total", lambda _: (1, 10 * 2**30))
        assert not tab.change("rewind", seconds=0.04)["kept"]


def test_a_store_that_others_have_filled_costs_a_player_no_kept_world(tmp_path, monkeypatch):
    trims, trim = [], Shelf.trim

    async def count(*arguments, **options):
        trims.append(await trim(*arguments, **options))

    monkeypatch.setattr(Shelf, "trim", count)
    with serve(tmp_path) as runtime, open_tab(runtime, hello=ADA) as tab:
        worlds = [tab.open()["key"]]
        turn(tab)
        worlds += [tab.change("rewind", seconds=0.04)["key"] for _ in range(2)]
        wait_for(lambda: len(trims) == 3)
        monkeypatch.setattr(Worlds, "total", lambda _: (1, 8 * 2**30))
        with open_tab(runtime, hello=EVE) as eve:
            assert not eve.open()["kept"]
        tab.change("resume", world=worlds[1])
        wait_for(lambda: len(trims) == 4)
        assert {*tab.worlds()} == {*worlds}


@pytest.mark.parametrize("web", [{"kept_worlds": 0}, {}], ids=["by choice", "without a store"])
def test_worlds_that_are_not_kept_still_play_and_outlast_a_reload(tmp_path, web):
    (tmp_path / "a file").touch()
    store = tmp_path / ("folder" if web else "a file") / "store"
    with serve(store, web) as runtime:
        with open_tab(runtime, hello=ADA | {"tab": "one"}) as tab:
            world = tab.open()
            turn(tab)
            tab.socket.close(RELOAD)
        with open_tab(runtime, hello=ADA | {"tab": "one"}) as tab:
            assert tab.change("return", world=world["key"])["session"] == world["session"]
            assert not tab.world["kept"] and tab.worlds() == []
            with open_tab(runtime, hello={"watch": world["watch"]}) as watcher:
                watcher.ask("watch")
                assert colour(watcher.chunk or watcher.take())
    assert not store.exists()


def test_any_bridge_serves_a_world_and_its_watchers_until_the_link_is_revoked():
    require(find_programs(), "PostgreSQL: apt-get install postgresql")
    with (
        running_postgres() as postgres,
        serve(store := postgres.new_store()) as one,
        serve(store) as other,
        open_tab(one, hello=ADA) as first,
        open_tab(other, hello=ADA) as second,
    ):
        earlier, world = first.open(prompt="\0<b>")["key"], first.open()
        turn(first)
        assert second.change("resume", world=world["key"])["watch"] == world["watch"]
        assert colour(second.play())[1] == 15
        assert "another tab" in first.reach("ended")["message"]
        assert first.worlds() == second.worlds() == [world["key"], earlier]

        with open_tab(one, hello={"watch": world["watch"]}) as watcher:
            watcher.ask("watch")
            second.steer("J")
            wait_for(lambda: second.take() and colour(watcher.take())[1] == 0)
            second.ask("revoke")
            watcher.until("ended")
        assert first.open()["watch"] == second.reply["watch"] != world["watch"]
        link = first.change("resume", world=earlier)["watch"]
        assert first.world["prompt"] == "\0<b>"
        second.ask("revoke")  # which the other bridge's seat does not hear
        for runtime in (one, other):
            with open_tab(runtime, hello={"watch": link}) as watcher:
                assert "revoked" in watcher.until("ended")["message"]
        first.ask("revoke")
        with open_tab(one, hello={"watch": first.reply["watch"]}) as watcher:
            watcher.ask("watch")


def test_a_tab_at_another_bridge_returns_to_a_world_only_if_no_other_tab_has_it(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(relays, "TIMEOUT_S", PATIENCE_S)
    web, own = {"ticket_secret": SECRET}, {"ticket": sign(), "tab": "one"}
    with (
        serve(tmp_path, web) as one,
        serve(tmp_path, web) as other,
        open_tab(one, hello=own) as tab,
    ):
        world = tab.open()["key"]
        with open_tab(other, hello=own | {"tab": "two"}) as second:
            for fields in ({}, {"world": world}):
                second.ask("return", **fields)
                assert second.reply["outcome"] == "elsewhere"
        turn(tab)
        with open_tab(other, hello=own) as again:  # after a cut that its bridge has not noticed
            assert again.change("return", world=world)["key"] == world
            assert colour(again.play())[1] == 15


def is_complete(recording):
    with contextlib.suppress(tempoact.Error):
        return tempoact.read_recording(recording).complete


def test_what_is_played_is_recorded_until_the_folder_is_full(tmp_path):
    folder = tmp_path / "played"
    with serve(tmp_path, {"record": str(folder)}) as runtime, open_tab(runtime) as tab:
        world = tab.open(prompt="../a fjord")["key"]
        tab.play(3, "L")
        tab.socket.close()
        [path] = folder.iterdir()
        wait_for(lambda: is_complete(path))
    rows = list(tempoact.read_recording(path))[:3]
    assert world in path.name and [row.chunk.index for row in rows] == [0, 1, 2]
    assert rows[0].input == {"keys": "L", "prompt": "../a fjord"}
    web = {"record": str(folder), "record_bytes": path.stat().st_size}
    with serve(tmp_path, web) as runtime, open_tab(runtime) as tab:
        tab.open()
        tab.play()
    assert list(folder.iterdir()) == [path]
