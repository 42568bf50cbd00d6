"""Both views in headless Chromium."""

import os
import signal
from urllib.parse import urlsplit

import pytest
from browser_fixtures import levels, wait_for_state, watch
from support import wait_for
from web_fixtures import Dial, image_file, sessions

import tempoact

SKIP_A_SECOND = """() => {
  const now = performance.now.bind(performance);
  performance.now = () => now() + 1000;
  return document.body.dataset.state;
}"""
TAP_Q = "player.press('Q'), player.release('Q')"
OWN_PLAYER = """async () => {
  const { Player } = await import("./tempoact.js");
  window.answer = () => Promise.reject(new Error("logged out"));
  const ticket = () => answer();
  window.player = new Player("./", document.createElement("canvas"), { ticket, remember: false });
  window.notices = [];
  player.addEventListener("notice", ({ detail }) => notices.push(detail.code));
}"""
# `socket` is the latest, and `asked` has the types of all that the page has sent.
OWN_SOCKET = """async () => {
  const { send } = WebSocket.prototype;
  window.asked = [];
  WebSocket.prototype.send = function (data) {
    send.call(this, data);
    window.socket = this;
    if (typeof data === "string") asked.push(JSON.parse(data).type);
    if (asked.at(-1) === "return") window.onReturn?.();
  };
  const { Player } = await import("./tempoact.js");
  window.player = new Player("./", document.createElement("canvas"), { remember: false });
}"""
# The bridge hears neither of the pause, nor that the socket has been given up.
PAUSE_IN_SILENCE = "socket.send = socket.close = () => {}, player.pause(), socket.onclose()"
# The picture is ready just as the next connection is asking for the old world.
OPEN_ACROSS_A_CUT = """async () => {
  const canvas = document.createElement("canvas");
  canvas.getContext("2d");
  const image = await new Promise((resolve) => canvas.toBlob(resolve));
  const { toBlob } = HTMLCanvasElement.prototype;
  HTMLCanvasElement.prototype.toBlob = (give) => {
    HTMLCanvasElement.prototype.toBlob = toBlob;
    window.onReturn = () => give(image);
    socket.onclose();
  };
  player.open({ image });
}"""


def last_words(page):
    with page:  # one that stayed open would slow the others
        return page.inner_text("#curtain")


def session_of(runtime, page):
    prefix = page.inner_text("#session")
    return next(each for name, each in sessions(runtime).items() if name.startswith(prefix))


def set_hidden(page, hidden):
    """Headless tabs are always visible."""
    page.evaluate(
        """(value) => {
          Object.defineProperty(document, "hidden", { value, configurable: true });
          document.dispatchEvent(new Event("visibilitychange"));
        }""",
        hidden,
    )


def test_keys_steer_only_their_own_page(visit):
    model = Dial()
    with tempoact.serve(model=model, lease_s=100, web={}) as runtime:
        model.forget()
        steered, other = visit(runtime), visit(runtime)
        other.keyboard.down("w")  # which keeps it playing, and which the model ignores
        steered.keyboard.down("j")
        wait_for(lambda: 0 in levels(steered, 1))
        watch(other)
        assert set(levels(other, 1)) == {8}
        assert len({seed for _, seed in model.opened}) == 2
        assert all(value.keys() == {"keys"} for value in model.inputs)
        assert int(steered.inner_text("#latency")) > 0
        assert steered.inner_text("#worker") == "w0"
        wait_for(
            lambda: int(steered.inner_text("#frame-rate")) and int(steered.inner_text("#credit"))
        )

        gone = session_of(runtime, steered)["id"]
        steered.close()
        wait_for(lambda: sessions(runtime)[gone]["state"] == "idle")  # it may be a reload
        watch(other)


def test_the_newer_of_opposite_keys_wins_no_tap_is_lost_and_no_key_sticks(visit):
    model = Dial()
    with tempoact.serve(model=model, web={}) as runtime:
        model.forget()
        page = visit(runtime)
        keyboard = page.keyboard
        for act, key, expected in [
            (keyboard.down, "w", "W"),
            (keyboard.down, "s", "S"),
            (keyboard.down, "ArrowLeft", "SJ"),
            (keyboard.up, "s", "WJ"),
            (keyboard.up, "w", "J"),
            (keyboard.up, "ArrowLeft", ""),
        ]:
            act(key)
            wait_for(lambda: model.inputs[-1:] == [{"keys": expected}])  # noqa: B023
        keyboard.press("d")
        wait_for(lambda: {"keys": "D"} in model.inputs and model.inputs[-1] == {"keys": ""})

        page.evaluate("document.body.onkeyup = (event) => event.stopPropagation(), 0")
        for release in [
            lambda: keyboard.up("w"),
            lambda: keyboard.press("Meta"),  # under which macOS sends no other keyup
            lambda: page.dispatch_event("h1", "contextmenu"),  # as under a menu
        ]:
            keyboard.down("w")
            wait_for(lambda: model.inputs[-1] == {"keys": "W"})
            release()
            wait_for(lambda: model.inputs[-1] == {"keys": ""})


def test_a_hidden_or_idle_page_pauses(visit):
    with tempoact.serve(model=Dial(), web={}) as runtime:
        page = visit(runtime)
        page.keyboard.down("w")
        set_hidden(page, True)
        wait_for(lambda: session_of(runtime, page)["state"] == "idle")
        set_hidden(page, False)
        wait_for(lambda: session_of(runtime, page)["state"] == "active")
        page.keyboard.up("w")
        wait_for(lambda: page.evaluate(SKIP_A_SECOND) == "paused")
        wait_for(lambda: session_of(runtime, page)["state"] == "idle")
        page.keyboard.down("w")
        watch(page)


@pytest.mark.parametrize("frames", [4, 0])
def test_a_model_that_pauses_has_the_page_say_so_until_the_next_key(visit, frames):
    class Turns(Dial):
        def _advance(self, state, keys):
            state, output = super()._advance(state, keys)
            last = tempoact.Pause(video=output["video"][:frames])
            return state, last if keys == "J" else output

    with tempoact.serve(model=Turns(), web={}) as runtime:
        page = visit(runtime)
        page.keyboard.down("j")  # a key that is held keeps the page from pausing by itself
        wait_for_state(page, "paused")
        assert session_of(runtime, page)["state"] == "idle"
        page.keyboard.up("j")
        page.wait_for_selector("[data-key=J]:not(.down)")
        page.keyboard.down("w")
        watch(page)


def test_playback_goes_on_through_a_migration_a_drain_and_a_killed_worker(visit):
    with (
        tempoact.serve(model=Dial, workers=2, isolation="process", web={}) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        player, console = visit(runtime), visit(runtime, "server", "live")
        player.keyboard.down("l")
        wait_for(lambda: 15 in levels(player, 1))
        player.keyboard.down("w")
        player.keyboard.up("l")
        since = len(levels(player, 1))
        session = session_of(runtime, player)
        home, away = sorted(["w0", "w1"], key=lambda worker: worker != session["worker"])

        def plays_on(worker):
            player.wait_for_selector(f"#worker:text-is('{worker}')")
            console.wait_for_selector(f"[data-id={worker}] [data-id='{session['id']}'] img")
            watch(player)

        console.click(".tile")
        console.click(f"text=Move to {away}")
        console.keyboard.press("Escape")
        plays_on(away)
        console.click(f"[data-id={away}] .drain")
        plays_on(home)
        console.click("text=Undo drain")
        console.wait_for_selector(f"[data-id={away}] .pill:text-is('ready')")
        pids = {worker["id"]: worker["pid"] for worker in client.status()["workers"]}
        os.kill(pids[home], signal.SIGKILL)
        plays_on(away)

        assert set(levels(player, 1)[since:]) == {15}, "the world kept its state"
        assert (console.inner_text("#handoffs"), console.inner_text("#recoveries")) == ("2", "1")
        console.click("text=+8")
        wait_for(lambda: console.locator(".tile[data-player=simulated] img:visible").count() == 8)
        console.click("text=Remove all")
        wait_for(lambda: list(sessions(runtime)) == [session["id"]])


def test_markup_in_a_prompt_stays_text(visit):
    markup = "<img src=x onerror=\"document.title='hacked'\"> refuse me"
    model = Dial(fields=("prompt", "image"))
    with tempoact.serve(model=model, web={}) as runtime:
        model.forget()
        page = visit(runtime, state="ready")
        page.fill("#prompt", "a wide sad fjord")
        photo = {"name": "photo.png", "mimeType": "image/png", "buffer": image_file((4096, 1024))}
        page.set_input_files("#image", photo)
        page.click("#start")
        watch(page)
        [(init, _)] = model.opened
        assert (init["prompt"], init["image"].shape) == ("a wide sad fjord", (512, 2048, 3))
        assert page.evaluate("drawn[0][2]") == pytest.approx(200, abs=6)

        page.keyboard.down("j")
        wait_for(lambda: model.inputs[-1]["keys"] == "J")
        page.fill("#prompt", markup)
        page.keyboard.press("Enter")
        page.keyboard.up("j")
        wait_for(lambda: model.inputs[-1] == {"keys": "", "prompt": "a wide sad fjord"})
        assert markup in page.inner_text("#notices [data-tone=bad]")
        assert page.locator("img").count() == 0

        page.fill("#prompt", "")
        page.keyboard.type("sad\n")
        page.keyboard.down("j")
        wait_for(lambda: model.inputs[-1] == {"keys": "J", "prompt": "sad"})
        assert {value["keys"] for value in model.inputs} == {"", "J"}, "typing does not steer"


def test_the_client_explains_bad_arguments_and_keeps_its_world(new_page):
    model = Dial(fields=("prompt",))
    with tempoact.serve(model=model, web={}) as runtime:
        page = new_page(runtime.addresses["web"])
        page.evaluate(OWN_PLAYER)
        wait_for(lambda: "logged out" in page.evaluate("player.message"))
        page.evaluate("() => { answer = () => '<h1>502 Bad Gateway</h1>'; }")
        wait_for(lambda: "something else" in page.evaluate("player.message"))
        page.clock.install()
        page.evaluate("() => { answer = () => new Promise(() => {}); }")
        wait_for(
            lambda: page.clock.run_for(1000) or "not answer" in page.evaluate("player.message")
        )
        page.evaluate("() => { answer = () => ''; }")
        page.clock.run_for(3000)
        wait_for(lambda: page.evaluate("player.state") == "playing")
        session, huge = page.evaluate("player.world.session"), {"prompt": "x" * 20_000}
        for options in [{"seed": "7"}, {"seed": 0.5}, {"prompt": 5}, huge]:
            code = page.evaluate("(x) => player.open(x).catch((error) => error.code)", options)
            assert code == ("too_large" if options is huge else "bad_input")

        page.evaluate("(x) => player.hold(x)", huge)
        page.evaluate("player.hold({ prompt: 'refuse me' }), player.hold({ prompt: 'rain' })")
        # Twice, so that a chunk with this prompt reaches the page before the next refusal.
        wait_for(lambda: model.inputs[-2:] == [{"keys": "", "prompt": "rain"}] * 2)
        page.evaluate("player.press('Q')")
        watch(page)
        assert page.evaluate("notices") == ["too_large", "bad_input", "bad_input"], "no resending"
        # These refusals overtake the chunk that has the good prompt.
        page.evaluate("player.release('Q')")
        for prompt, then in [("snow", "player.hold({ prompt: 'refuse me' })"), ("fog", TAP_Q)]:
            watch(page, 8)
            page.evaluate(f"player.hold({{ prompt: '{prompt}' }}), {then}")
            wait_for(lambda: model.inputs[-3:] == [{"keys": "", "prompt": prompt}] * 3)  # noqa: B023
        assert page.evaluate("player.world.session") == session


def test_a_cut_undoes_no_pause_drops_no_request_and_begins_no_world(new_page):
    with tempoact.serve(model=Dial(fields=("image",)), lease_s=100, web={}) as runtime:
        page = new_page(runtime.addresses["web"] + "#watch=nobody")
        wait_for_state(page, "ended")  # so that the page's own player is out of the way
        page.evaluate(OWN_SOCKET)
        page.evaluate("player.press('W')")

        def reach(state):
            wait_for(lambda: page.evaluate("player.state") == state)
            return page.evaluate("player.world")

        first = reach("playing")
        page.evaluate(PAUSE_IN_SILENCE)
        reach("paused")
        wait_for(lambda: sessions(runtime)[first["session"]]["state"] == "idle")

        page.evaluate(OPEN_ACROSS_A_CUT)
        assert reach("playing")["id"] != first["id"]

        page.evaluate("player.delete(player.world.id)")
        reach("ended")
        page.evaluate("socket.onclose()")
        assert [each["id"] for each in page.evaluate("player.worlds()")] == [first["id"]]
        assert (page.evaluate("player.state"), page.evaluate("asked").count("open")) == ("ended", 2)
        page.evaluate("player.reconnect()")
        reach("playing")


def test_a_page_says_when_it_is_queued_refused_or_without_a_token(visit):
    token = "player-0123456789"
    with tempoact.serve(
        model=Dial(), max_sessions=1, admission_queue=1, lease_s=3, web={"token": token}
    ) as runtime:
        assert "needs a token" in last_words(visit(runtime, state="ended"))
        first, second = (
            visit(runtime, f"#token={token}"),
            visit(runtime, f"#token={token}", "queued"),
        )
        third = visit(runtime, f"#token={token}", "full")
        assert "you start when a place is free" in third.inner_text("#curtain")
        first.close()
        watch(second)
        wait_for_state(third, "queued")
        console = visit(runtime, second.get_attribute("nav a[href]", "href").split("/")[-1], "live")
        console.wait_for_selector(".drain:disabled")


def test_a_world_that_is_gone_is_reported_and_the_next_has_its_last_prompt(visit, tmp_path):
    model = Dial(fields=("prompt",))
    with tempoact.serve(model=model, web={}) as runtime:
        page = visit(runtime, state="ready")
        page.clock.install()
        for prompt in ("day", "night"):
            page.fill("#prompt", prompt)
            page.keyboard.press("Enter")
            wait_for(lambda: model.inputs[-1:] == [{"keys": "", "prompt": prompt}])  # noqa: B023
            watch(page, 8)
        set_hidden(page, True)
    wait_for_state(page, "reconnecting")
    options = {"store": str(tmp_path), "web": {"bind": urlsplit(runtime.addresses["web"]).netloc}}
    with tempoact.serve(model=model, workers=0, **options):
        wait_for_state(page, "loading")
    with tempoact.serve(model=model, **options):
        page.wait_for_selector("text=no longer had your last world, so a new one begins")
        page.clock.fast_forward("10:00")
        set_hidden(page, False)
        watch(page)
        assert model.opened[-1][0] == {"prompt": "night"}
        page.click("#notices li:has-text('no longer had') button")
        assert page.inner_text("#notices") == ""

        page.add_init_script("Storage.prototype.getItem = () => 'gone';")
        page.reload()
        wait_for_state(page, "ready")
        assert "no longer had your last world." in page.inner_text("#notices")


def test_the_demo_plays(visit):
    with tempoact.serve("demo", workers=1, max_batch=1, web={}) as runtime:
        page = visit(runtime)
        page.keyboard.down("j")
        watch(page, 1)
        first = page.evaluate("document.getElementById('screen').toDataURL()")
        wait_for(lambda: page.evaluate("document.getElementById('screen').toDataURL()") != first)
        assert "maps any picture" in page.inner_text("#demo-note")
