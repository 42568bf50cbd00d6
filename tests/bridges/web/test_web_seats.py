"""Tickets, watchers, and worlds that are replaced, saved and rewound."""

import contextlib
import errno
import io
import re
import tempfile
import time

import av
import jwt
import numpy as np
import pytest
from support import wait_for
from video_fixtures import MOST_ERROR, Pan, Viewer, error, pan
from web_fixtures import (
    RELOAD,
    SECRET,
    Dial,
    Keeper,
    colour,
    image_file,
    open_tab,
    refused,
    sessions,
    sign,
)
from websockets.exceptions import InvalidStatus

import tempoact
from tempoact.bridges.web.access import Access
from tempoact.bridges.web.recording import CLIP_S, Entry, Recording
from tempoact.bridges.web.rewinding import count_kept
from tempoact.sdk import saves
from tempoact.store.worlds import Moment
from tempoact.transport.wire.payload import pack

SITE = "https://site.example"
MAX_SAVE_BYTES = 2**20


class Quick(Keeper):
    rate = 100


class QuickPan(Pan):
    rate = 400
    forms = ()

    def step(self, states, inputs):
        return super().step(states, inputs)


@pytest.fixture(scope="module")
def model():
    return Quick(fields=("prompt", "image"))


@pytest.fixture(scope="module")
def runtime(model):
    web = {
        "ticket_secret": SECRET,
        "origins": ["HTTPS://Site.example:443/"],
        "max_save_bytes": MAX_SAVE_BYTES,
        "max_watchers": 2,
    }
    with tempoact.serve(model=model, lease_s=100, web=web) as runtime:
        yield runtime


@pytest.fixture
def enter(runtime):
    """Opens tabs with tickets. Somebody else plays on afterwards, and no session is left."""
    with contextlib.ExitStack() as tabs:

        def enter(ticket=None, watch="", **claims):
            hello = {"ticket": sign(**claims) if ticket is None else ticket, "watch": watch}
            return tabs.enter_context(open_tab(runtime, hello=hello, origin=SITE))

        bystander = enter(name="bystander", valid_s=10**6)
        bystander.open()
        yield enter
        assert colour(bystander.play(2)) == (2, 8)
    wait_for(lambda: not sessions(runtime))


# Tickets.


@pytest.mark.parametrize(
    ("ticket", "cause"),
    [
        ("", "needs a ticket"),
        ("junk é", "not valid"),
        (sign(valid_s=-1), "has expired"),
        (sign(secret=SECRET.upper()), "not signed with this server's secret"),
        (jwt.encode({"sub": "Ada", "exp": 2**40}, None, "none"), "not signed with"),
        (jwt.encode({"sub": "Ada"}, SECRET), "'exp' is missing"),
        (jwt.encode({"exp": 2**40}, SECRET), "'sub' is missing"),
        (sign(exp=(time.time() - 3600) * 1000), "'exp' .* not in milliseconds"),
        (sign(exp=float("inf")), "'exp'"),
        (sign(nbf=time.time() * 1000), "'nbf' .* not in milliseconds"),
        (sign(valid_s=10**6, nbf=time.time() + 10**5), "not valid for another"),
        (sign(name="x" * 129), "'sub'"),
        (sign(right="operate"), "'right' must be one of"),
        (sign(sessions=0), "'sessions' must be positive"),
    ],
    ids=range(14),
)
def test_a_bad_ticket_is_refused_with_its_cause(enter, ticket, cause):
    with refused("forbidden", cause):
        raise_ending(enter(ticket))


def test_a_ticket_from_a_clock_that_is_ahead_is_good(enter):
    enter(iat=time.time() + 20, nbf=time.time() + 20).open()


def raise_ending(tab):
    ending = tab.until("ended")
    raise tempoact.Error(ending["code"], ending["message"])


def test_a_ticket_gives_no_view_of_the_server_and_only_listed_sites_connect(runtime):
    with refused("forbidden"), open_tab(runtime, "watch", hello={"ticket": sign()}) as tab:
        raise_ending(tab)
    for path, origin in [("watch", SITE), ("play", SITE + ".evil.example"), ("play", "null")]:
        with pytest.raises(InvalidStatus, match="403"), open_tab(runtime, path, origin=origin):
            pass


def test_a_link_to_watch_needs_no_shared_token_and_gives_no_right_to_play():
    access = Access({"token": "player-0123456789"}, hub_has_keys=False)
    assert access.identify("", "", watches=True).right == "watch"
    with refused("forbidden", "takes no tickets"):
        access.identify("", sign(), watches=False)


def test_a_name_is_held_to_its_quota_but_not_by_a_tab_that_has_gone(runtime, enter):
    name = "<b>Ada</b>\n"
    first, second, third = (enter(name=name, sessions=2) for _ in range(3))
    gone, kept = first.open()["session"], second.open()["session"]
    with refused("forbidden", r"as many worlds as the ticket allows \(2\)"):
        third.open()
    kept = second.open()["session"]  # a new world is not one more
    first.socket.close(RELOAD)

    def opens():
        with contextlib.suppress(tempoact.Error):
            return third.open()

    wait_for(opens)
    wait_for(lambda: gone not in sessions(runtime))
    assert kept in sessions(runtime)


def test_an_expiring_ticket_ends_the_connection_and_a_fresh_one_gets_the_world_back(
    enter, monkeypatch
):
    first = enter(valid_s=600)
    world, now = first.open(), time.time
    monkeypatch.setattr(time, "time", lambda: now() + 601)
    with refused("forbidden", "has expired"):
        raise_ending(first)
    monkeypatch.undo()
    with refused("unknown_session"):
        enter(name="Eve").ask("resume", world=world["key"])
    assert enter().change("return", world=world["key"])["session"] == world["session"]


def test_a_page_chooses_its_model_unless_its_ticket_has():
    models = {"plain": {"model": "web_fixtures:Dial"}, "kept": {"model": "web_fixtures:Keeper"}}
    with tempoact.serve(models=models, web={"ticket_secret": SECRET}) as runtime:
        for asked, claims, expected in [
            (None, {}, "plain"),
            ("kept", {}, "kept"),
            ("kept", {"model": "plain"}, "plain"),
        ]:
            with open_tab(runtime, hello={"model": asked, "ticket": sign(**claims)}) as tab:
                session = tab.open()["session"]
                assert sessions(runtime)[session]["model"] == expected
                assert tab.welcome["takes_events"] == (expected == "kept")
                if expected == "kept":
                    tab.play()
                    save = tab.ask("save")
                    hello = {"watch": tab.world["watch"], "ticket": sign(model="plain")}
                    with open_tab(runtime, hello=hello) as watcher, refused("forbidden", "another"):
                        raise_ending(watcher)
                    for allowed in (sign(), sign(model="kept")):
                        with open_tab(runtime, hello=hello | {"ticket": allowed}) as watcher:
                            watcher.ask("watch")
                            assert watcher.welcome["takes_events"], "it has the world's model"
                    with open_tab(runtime, hello={"ticket": sign(model="plain")}) as bound:
                        assert tab.world["key"] not in bound.worlds()
                        for kind in ("resume", "delete"):
                            with refused("unknown_session"):
                                bound.ask(kind, world=tab.world["key"])
        with open_tab(runtime, hello={"ticket": sign()}) as tab, refused("bad_snapshot"):
            tab.ask("restore", save)
        with (
            open_tab(runtime, hello={"model": "other", "ticket": sign()}) as tab,
            refused("unknown_model", "plain"),
        ):
            raise_ending(tab)


# Watchers.


def test_a_watcher_sees_the_world_through_a_new_one_and_cannot_touch_it(enter, model):
    player = enter()
    watch_id = player.open()["watch"]
    player.play(8, "L")
    watcher = enter(watch=watch_id)  # with a ticket that could play that very world
    for tab in (watcher, enter(right="watch")):
        for kind in ("open", "resume", "delete", "worlds", "revoke"):
            with refused("forbidden", "may watch"):
                tab.ask(kind, seed=0, world=player.world["key"])
    for link in ("nobody", "\0é"):
        with refused("unknown_session"):
            raise_ending(enter(watch=link))
    watcher.ask("watch")
    watcher.steer("A")
    assert colour(watcher.chunk or watcher.take())[1] == 15
    assert watcher.world["name"] == "Ada"
    assert watcher.world.keys().isdisjoint({"key", "watch", "prompt"})
    with refused("forbidden"):
        watcher.ask("save")

    assert player.open()["watch"] == watch_id
    player.play(8, "J")
    wait_for(lambda: player.take() and colour(watcher.take())[1] == 0)
    assert not any(value["keys"] == "A" for value in model.inputs)
    player.socket.close()
    assert "has left" in watcher.until("ended")["message"]


def test_a_world_has_only_so_many_watchers(enter):
    watch_id = enter().open()["watch"]
    for _ in range(2):
        enter(name="Bob", watch=watch_id).ask("watch")
    with refused("at_capacity", "2 watchers"):
        enter(name="Bob", watch=watch_id).ask("watch")


def shows_the_pan(viewer, chunk):
    if chunk["codec"] == "jpeg":
        frames = [av.open(io.BytesIO(part)).decode(video=0) for part in chunk["parts"]]
        pictures = np.stack([next(each).to_ndarray(format="rgb24") for each in frames])
    else:
        pictures = viewer.show(tempoact.Video(chunk["codec"], 48, 32, chunk["key"], chunk["parts"]))
    return error(pictures, pan(4 * chunk["index"], 4)[-len(pictures) :]) < 2 * MOST_ERROR


@pytest.mark.parametrize("h264", [True, False], ids=["as it is", "as JPEG"])
def test_a_watcher_that_stops_holds_nobody_up_and_goes_on_from_a_key_frame(h264):
    with (
        tempoact.serve(model=QuickPan(), lease_s=100, web={}) as runtime,
        open_tab(runtime, hello={"h264": True}) as player,
        open_tab(runtime, hello={"h264": h264, "watch": player.open()["watch"]}) as watcher,
    ):
        assert player.play(5)["codec"].startswith("avc1")
        watcher.ask("watch")
        assert player.take(64)["index"] == 68
        viewer, indices = Viewer(), []
        while 68 not in indices:
            chunk = watcher.take()
            assert not chunk["parts"] or shows_the_pan(viewer, chunk)
            indices.append(chunk["index"])
        assert indices == [0, 1, 2, 3, *range(60, 69)]


@pytest.mark.parametrize("h264", [True, False], ids=["H.264", "JPEG"])
def test_a_clip_holds_what_was_shown(h264):
    with (
        tempoact.serve(model=QuickPan(), web={}) as runtime,
        open_tab(runtime, hello={"h264": h264}) as player,
    ):
        player.open()
        with refused("bad_input", "nothing yet"):
            player.ask("clip")
        player.play(5)
        with av.open(io.BytesIO(player.ask("clip"))) as mp4:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in mp4.decode(video=0)])
    assert len(frames) >= 20
    assert error(frames, pan(0, len(frames))) < 2 * MOST_ERROR


@pytest.mark.parametrize(("frame_bytes", "least", "most"), [(10, 120, 180), (2**18, 12, 64)])
def test_a_recording_starts_at_a_key_chunk_and_is_bounded(frame_bytes, least, most):
    recording, frames = Recording(), [bytes(frame_bytes)] * 12
    for number in range(1, 100):
        video = tempoact.Video("avc1", 2, 2, number % 5 == 0, frames)
        entry = Entry(recording.next_number, number, 0, None, video)
        assert recording.add(entry, 120 / CLIP_S) == (number >= 5)
        if number > 20:
            assert recording.videos[0].key
            assert least <= 12 * len(recording.videos) <= most


# Worlds.


def test_a_tap_reaches_exactly_one_chunk(enter):
    player = enter()
    player.open()
    player.steer(events=[{"keys": "L"}])
    assert colour(player.take(12))[1] == 9


def test_a_save_opens_as_the_world_was(enter):
    player = enter()
    player.open(image_file((8, 8)), prompt="a fjord")
    player.play(8, "L")
    save = player.ask("save")
    other = enter(name="Bob")
    other.change("restore", save)
    chunk = other.play()
    assert chunk["index"] >= 8
    assert colour(chunk) == ((chunk["index"] + 1) % 16, 15)


def test_a_rewind_counts_only_steering_and_says_when_it_is_at_its_limit(enter):
    player = enter()
    player.open(prompt="a fjord")
    with refused("bad_input", "no past"):
        player.ask("rewind", seconds=1)
    player.play(1)
    player.steer("L", id=2)
    wait_for(lambda: colour(player.take())[1] == 14)
    player.steer(id=3)
    last_steered = wait_for(lambda: player.take()["input"] == 3 and player.chunk)["index"] - 1
    player.take(4)
    for expected in (last_steered - 1, last_steered - 3):
        assert player.change("rewind", seconds=0.08)["prompt"] == "a fjord"  # two chunks
        assert not player.reply["is_at_limit"]
        assert player.play()["index"] == expected
        player.take(2)
    player.change("rewind", seconds=100)
    assert player.reply["is_at_limit"]
    assert colour(player.play()) == (1, 8)


@pytest.mark.parametrize(
    ("steered", "kept"), [("......", 4), ("xxxxxx", 4), ("xxx...", 1), (".x....", 1), (".....x", 4)]
)
def test_a_rewind_goes_back_by_plain_time_at_least(steered, kept):
    past = [Moment(index, 4, mark == "x") for index, mark in enumerate(steered)]
    assert count_kept(past, frames=8) == kept


def rewritten(save, *, records=None, **fields):
    """A save with a good checksum, as anybody can write."""
    saved = saves.decode([save])
    fields = saved.fields | {"index": saved.fields["at"]} | fields
    pieces = [pack(fields["init"]), *(map(pack, records) if records else saved.pieces)]
    return b"".join(saves.encode(saves.Saved(fields, pieces)))


def whole_state(runtime, tmp_path):
    with tempoact.connect(runtime.address) as client, client.open() as session:
        session.save(tmp_path / "whole")
    return (tmp_path / "whole").read_bytes()


def test_a_damaged_huge_or_forged_save_is_refused_and_the_world_goes_on(runtime, enter, tmp_path):
    player = enter()
    session = player.open()["session"]
    player.play(2)
    save = player.ask("save")
    for file, code, cause in [
        (b"", "bad_snapshot", "empty"),
        (b"abc", "bad_snapshot", "not a saved world"),
        (image_file((8, 8)), "bad_snapshot", "not a saved world"),
        (save[:-9], "bad_snapshot", "damaged or incomplete"),
        (save.replace(b"turn", b"tarn"), "bad_snapshot", "damaged or incomplete"),
        (save + bytes(MAX_SAVE_BYTES), "too_large", "1.0 MB at most"),
        (whole_state(runtime, tmp_path), "bad_snapshot", "saved by a program"),
        (rewritten(save, records=[{"chunks": "many"}]), "bad_snapshot", "cannot go on with it"),
        (rewritten(save, records=[{}]), "bad_snapshot", "cannot go on with it"),
        (rewritten(save, fingerprint="other"), "bad_snapshot", "another model"),
        (rewritten(save, index=10**18), "bad_snapshot", "damaged"),
        (rewritten(save, seed=2**70), "bad_snapshot", "damaged"),
        (rewritten(save, init={"weights": "/etc"}), "bad_snapshot", "cannot give"),
        (rewritten(save, init="text"), "bad_snapshot", "cannot give"),
        (rewritten(save, init={"prompt": "x" * 2001}), "too_large", "2000 characters"),
        (rewritten(save, init={"image": np.zeros((4096, 1, 3), "u1")}), "bad_snapshot", "give"),
    ]:
        with refused(code, cause):
            player.ask("restore", file)
        assert re.fullmatch(r"[a-z0-9 ,.]+|.* MB at most", player.reply["message"]), "plain words"
    with refused("bad_input", "^there is no such place"):
        player.open(prompt="nowhere")
    assert player.worlds()[0] == player.world["key"]
    assert player.play(2)["index"] >= 3
    assert player.reach("live")["session"] == session


def test_an_upload_that_fills_the_disk_fails_alone(enter, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    player = enter()
    player.open()
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    with refused("store_failed", "no room for the file"):
        player.ask("restore", bytes(MAX_SAVE_BYTES // 2))
    player.play()
    player.change("restore", player.ask("save"))


@pytest.mark.parametrize("model", [Dial, Keeper], ids=["parked with a snapshot", "at once"])
def test_on_a_full_server_a_refused_world_costs_neither_the_old_one_nor_its_place(model):
    options = {"max_sessions": 1, "admission_queue": 1, "web": {}}
    with (
        tempoact.serve(model=model(fields=("prompt",)), **options) as runtime,
        open_tab(runtime) as player,
        open_tab(runtime) as waiter,
    ):
        world = player.open()
        wait_for(lambda: colour(player.play(keys="L"))[1] == 15)
        waiter.ask("open", seed=0)
        with refused("bad_input", "no such place"):
            player.open(prompt="nowhere")
        while player.reach("live")["session"] == world["session"]:
            player.until("world")
        assert (player.world["key"], colour(player.play())[1]) == (world["key"], 15)
        assert player.worlds() == [world["key"]]


def test_a_refusal_names_its_input_and_a_refused_prompt_is_not_kept(enter, model):
    player = enter()
    player.open(prompt="a fjord")
    player.steer(id=1, prompt="rain")
    player.take()
    player.steer(id=2, prompt="refuse me")
    assert player.until("refused")["input"] == 2
    player.steer("D", id=3)
    wait_for(lambda: player.take()["input"] == 3)
    assert {"keys": "D", "prompt": "rain"} in model.inputs


def test_an_endless_upload_is_cut_off(enter):
    player = enter()
    with refused("too_large", "a file may have"):
        player.ask("restore", bytes(4 * 2**20 + 1))


def test_a_new_world_does_not_wait_in_the_queue_for_its_own_place():
    with (
        tempoact.serve(model=Quick(), max_sessions=1, admission_queue=1, web={}) as runtime,
        open_tab(runtime) as player,
    ):
        player.open()
        player.play(2)
        session = player.change("restore", player.ask("save"))["session"]
        wait_for(lambda: list(sessions(runtime)) == [session])


def test_on_a_full_server_a_player_keeps_the_seat_and_others_their_turn():
    with (
        tempoact.serve(model=Quick(), max_sessions=1, admission_queue=1, web={}) as runtime,
        open_tab(runtime) as first,
        open_tab(runtime) as second,
        open_tab(runtime) as third,
    ):
        first.open()
        second.ask("open", seed=0)
        second.reach("queued")
        with refused("at_capacity"):
            third.open()
        with refused("busy"):
            second.ask("open", seed=1)
        first.open()
        first.play(4)
        save = first.ask("save")
        first.change("rewind", seconds=0.1)
        first.change("restore", save)
        assert first.play()["index"] >= 4
        assert sorted(each["state"] for each in sessions(runtime).values())[1:] == ["queued"]
        first.socket.close()
        second.reach("live")
        assert second.play()["index"] == 0
