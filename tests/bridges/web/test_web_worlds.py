"""What a player keeps through reloads, restarts and bad networks, and how the page handles."""

import contextlib
import io
import signal
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import av
import pytest
from browser_fixtures import (
    HERE,
    Network,
    change_world,
    choose,
    download,
    firefox,
    is_on_screen,
    kept,
    levels,
    nginx,
    overlap,
    python,
    shown_next,
    turn,
    wait_for_state,
    watch,
)
from manual import blocks_for
from support import PATIENCE_S, wait_for
from web_fixtures import LEVEL, SECRET, Dial, Keeper, image_file, sign

import tempoact
from tempoact.bridges.web import wire

MARKUP = "<img src=x onerror=alert(1)>Ada"
OLD_BROWSER = """
delete window.VideoDecoder, delete window.OffscreenCanvas;
delete Promise.withResolvers, delete String.prototype.toWellFormed;
"""
GAMEPAD = """
window.pad = { axes: [0, 0, 0, 0], buttons: [{ pressed: false }] };
navigator.getGamepads = () => [null, pad];
"""
# Counts the inputs in a second on a made-up clock, in which all four axes change at 125 Hz.
RESTLESS_SECOND = """() => {
  const { send } = WebSocket.prototype;
  const canvas = document.getElementById("screen");
  let [inputs, now] = [0, performance.now()];
  performance.now = () => now;
  WebSocket.prototype.send = function (text) {
    inputs += JSON.parse(text).type === "input";
    send.call(this, text);
  };
  canvas.setPointerCapture = () => {};
  canvas.dispatchEvent(new PointerEvent("pointerdown"));
  for (let step = 0; step < 125; step++, now += 8) {
    pad.axes.fill(0.2 + (step % 16) / 20);
    canvas.dispatchEvent(new PointerEvent("pointermove"));
  }
  return inputs;
}"""


@pytest.fixture(scope="module")
def model():
    return Keeper(fields=("image",))


@pytest.fixture(scope="module")
def runtime(model):
    web = {"ticket_secret": SECRET, "max_save_bytes": 10**6}
    with tempoact.serve(model=model, web=web) as runtime:
        yield runtime


@pytest.fixture
def enter(runtime, visit, request):
    def enter(via=runtime, name=request.node.name, **options):
        return visit(via, f"#ticket={sign(name)}", **options)

    return enter


def centre(page, selector):
    box = page.locator(selector).bounding_box()
    return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}


def test_the_example_site_logs_in_plays_from_another_origin_and_can_be_watched(new_page, tmp_path):
    (config := tmp_path / "dial.toml").write_text('model = "web_fixtures:Keeper"')
    with python(HERE.parents[2] / "examples/site/server.py", config) as site:
        _, url, *_, password = site.stdout.readline().split()

        def log_in(url, name, password):
            page = new_page(url)
            page.evaluate("""document.cookie = 'prefs={"a":1}'""")
            page.fill("[name=name]", name)
            page.fill("[name=password]", password)
            page.click("button")
            return page

        stranger = log_in(url, "Eve", "guess")
        stranger.wait_for_selector("#login:has-text('password is wrong')")
        assert stranger.request.get(f"{url}/ticket").status == 401

        player = log_in(url, MARKUP, password)
        player.wait_for_selector("text=Steer with")
        turn(player, "l", 15)
        watcher = log_in(url + player.get_attribute("a", "href"), "Bob", password)
        watcher.wait_for_selector("text=Watching.")
        assert shown_next(watcher) == 15
        assert watcher.inner_text("h1").startswith(MARKUP)
        assert watcher.locator("img").count() == 0

        second = log_in(url, MARKUP, password)
        second.wait_for_selector("text=as many worlds as the ticket allows")
        second.goto(url.replace("localhost", "127.0.0.1"))  # the same site, but not a listed origin
        second.fill("[name=name]", "Eve")
        second.fill("[name=password]", password)
        second.click("button")
        second.wait_for_selector("text=not among 'origins'")
        player.set_viewport_size({"width": 320, "height": 480})
        assert is_on_screen(player, "canvas, #keys button")
        player.locator("#keys :text-is('J')").hover()
        player.mouse.down()
        wait_for(lambda: shown_next(watcher) == 0)
        player.mouse.up()

        player.click("#new")
        wait_for(lambda: shown_next(player) == 8 and player.locator("#worlds li").count() == 2)
        player.click("#worlds li:last-child img + button")
        wait_for(lambda: shown_next(player) == 0)
        player.click("text=Log out")
        player.wait_for_selector("#login")
        assert player.request.get(f"{url}/ticket").status == 401
        site.send_signal(signal.SIGINT)
        assert site.wait(PATIENCE_S) == 0


def test_the_manuals_own_page_plays(new_page, tmp_path):
    [html] = blocks_for(__file__, "html")
    files = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as site, contextlib.ExitStack() as stack:
        threading.Thread(target=site.serve_forever, args=[0.02]).start()
        stack.callback(site.shutdown)
        origin = f"http://127.0.0.1:{site.server_port}"
        web = {"ticket_secret": SECRET, "origins": [origin]}
        url = stack.enter_context(tempoact.serve(model=Dial(), web=web)).addresses["web"]
        (tmp_path / "index.html").write_text(html.replace("https://play.example.org/", url))
        (tmp_path / "ticket").write_text(sign())
        page = new_page(origin)
        watch(page, 1)
        page.click("canvas")
        turn(page, "l", 15)


def test_a_bad_ticket_is_explained_and_a_name_stays_text(runtime, visit, enter, monkeypatch):
    player = enter(name=MARKUP)
    player.keyboard.down("w")
    page = visit(runtime, state="ended")
    for ticket, cause in [
        (sign(valid_s=-1), "The ticket has expired. Go back to the site"),
        (sign(secret=SECRET.upper()), "not signed with this server's secret"),
        (sign(MARKUP), f"The player {MARKUP} is already playing as many worlds"),
    ]:
        page.goto(f"{runtime.addresses['web']}#ticket={ticket}")
        wait_for(lambda: cause in page.inner_text("#curtain"))  # noqa: B023
    assert MARKUP in player.inner_text("#title")
    assert page.locator("img").count() == player.locator("img").count() == 0
    change_world(player, lambda: player.click("#start"))
    assert not player.is_visible("#server-link")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 601)
    wait_for(lambda: "has expired. Go back to the site" in player.inner_text("#curtain"))


def test_a_shared_link_shows_the_world_and_a_frozen_watcher_holds_nobody_up(visit):
    with tempoact.serve(model=Dial(), web={"token": "player-0123456789"}) as runtime:
        no_clipboard = "delete Navigator.prototype.clipboard;"
        player = visit(runtime, "#token=player-0123456789", script=no_clipboard)
        player.click("#share")
        player.wait_for_selector("text=for you to copy")
        turn(player, "l", 15)
        link = urlsplit(player.input_value("#link"))
        assert "player-" not in link.fragment
        with contextlib.closing(Network(runtime)) as network:
            watcher = visit(network, f"#{link.fragment}")
            watcher.keyboard.down("j")
            assert shown_next(watcher) == 15
            assert not watcher.is_visible("#start")
            network.silence()
            watch(player, 40)  # more than twice what may be on its way to the watcher
            assert levels(player, 1)[-1] == 15


def test_a_reload_returns_to_the_world_and_a_rewind_to_its_past(enter):
    page = enter()
    turn(page, "l", 15)
    session = page.inner_text("#session")
    page.reload()
    wait_for_state(page, "playing")
    assert (shown_next(page), page.inner_text("#session")) == (15, session)
    assert page.inner_text("#codec") == "H.264"
    with av.open(io.BytesIO(download(page, "#clip"))) as mp4:
        turns = [frame.to_ndarray(format="rgb24")[0, 0, 1] for frame in mp4.decode(video=0)]
    assert round(turns[-1] / LEVEL) == 15

    change_world(page, lambda: page.click("#start"))
    session = page.inner_text("#session")
    page.keyboard.press("Space")
    page.keyboard.down("j")
    wait_for(lambda: levels(page, 1)[-1] < 8)
    page.keyboard.up("j")
    assert page.inner_text("#session") == session, "Space does not press New world again"
    change_world(page, lambda: page.click("#rewind"))
    assert shown_next(page) == 8
    page.wait_for_selector("#notices li:has-text('as far back as')")


def test_a_save_is_opened_on_another_server_by_an_old_browser(enter, visit):
    page = enter()
    turn(page, "j", 0)
    save = download(page, "#save")
    with tempoact.serve(model=Keeper(fields=("image",)), web={}) as another:
        page = visit(another, script=OLD_BROWSER)
        assert shown_next(page) == 8
        change_world(page, lambda: choose(page, "#save-file", save))
        assert (shown_next(page), page.inner_text("#codec")) == (0, "JPEG")
        choose(page, "#image", image_file((400, 400)))
        change_world(page, lambda: page.click("#start"))
        large = download(page, "#save")
        assert len(large) > 3 * wire.WINDOW_BYTES
        change_world(page, lambda: choose(page, "#save-file", large))


def test_what_is_asked_for_in_six_seconds_of_a_cut_or_of_silence_is_done_once(runtime, enter):
    with (
        contextlib.closing(Network(runtime)) as cut,
        contextlib.closing(Network(runtime)) as silent,
    ):
        idle, rewinding, opening = pages = [
            enter(cut, "cut"),
            enter(silent, "a"),
            enter(silent, "b"),
        ]
        for page in pages:
            turn(page, "l", 15)
        rewinding.keyboard.up("w")
        save, before = download(idle, "#save"), [kept(page, 1) for page in pages]
        cut.cut()
        silent.silence()
        mended_at = time.monotonic() + 6
        rewinding.click("#rewind")
        choose(opening, "#save-file", save)
        opening.wait_for_selector("#notices li:has-text('Opening world') progress")
        for page in pages:
            wait_for_state(page, "reconnecting")
        time.sleep(max(0, mended_at - time.monotonic()))
        cut.mend()
        silent.mend()
        for page, count, old in zip(pages, (1, 2, 2), before, strict=True):
            page.keyboard.down("w")
            wait_for_state(page, "playing")
            page.wait_for_selector("#notices progress", state="detached")
            assert kept(page, count)[-1:] == old
            assert page.locator("#notices [data-tone=bad]").count() == 0
        assert (shown_next(idle), shown_next(opening)) == (15, 15)


def test_on_a_phone_the_keys_fit_a_finger_slides_and_a_message_stays_in_view(enter, model):
    page = enter(size=(390, 720), has_touch=True, is_mobile=True)
    for width, height in [(667, 375), (320, 480), (375, 553), (390, 720)]:
        page.set_viewport_size({"width": width, "height": height})
        wait_for(lambda: is_on_screen(page, "#state, #screen, #pads button, #start, #to-shelf"))
        assert page.locator("#screen").bounding_box()["width"] > (250 if width > 320 else 200)
        choose(page, "#save-file", b"no save", "a long name " * 4)
        page.wait_for_selector("#notices li:has-text('is not a saved world')")
        assert not overlap(page, "#notices li", "#screen, #pads button, #actions button:visible")
        if width > height:
            assert kept(page, 1) and not is_on_screen(page, "#worlds li")
            page.click("#to-shelf")
            assert is_on_screen(page, "#shelf h2, #worlds li")
            page.evaluate("scrollTo(0, 0)")

    touches = page.context.new_cdp_session(page)
    for kind, key in [("touchStart", "W"), ("touchMove", "D"), ("touchEnd", "")]:
        points = [centre(page, f"[data-key={key}]")] if key else []
        touches.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        wait_for(lambda: page.locator("#pads .down").all_inner_texts() == list(key))  # noqa: B023
        wait_for(lambda: model.inputs[-1]["keys"] == key)  # noqa: B023

    session = page.inner_text("#session")
    page.locator("#session").scroll_into_view_if_needed()
    save = download(page, "#save")
    for data, cause in [(save[:-9], "damaged"), (bytes(2 * 10**6), "a save may have 1.0 MB")]:
        choose(page, "#save-file", data)
        page.wait_for_selector(f"#notices li:has-text('{cause}')")
    choose(page, "#image", b"no picture", "notes.png")
    page.click("#start")
    page.wait_for_selector("#notices li:has-text('notes.png is not an image')")
    page.set_viewport_size({"width": 390, "height": 400})
    page.evaluate("document.getElementById('actions').scrollIntoView()")
    assert is_on_screen(page, "#notices li") and overlap(page, "#notices li", "#start")
    page.touchscreen.tap(**centre(page, "#start"))
    page.set_viewport_size({"width": 390, "height": 720})
    page.focus("#image")  # where a chooser that is cancelled leaves it
    turn(page, "l", 15)
    assert page.inner_text("#session") == session

    for picture, blue in [(image_file((8, 8)), 200), (None, 0)]:
        choose(page, "#image", picture) if picture else page.click("#remove-image")
        change_world(page, lambda: page.click("#start"))
        watch(page, 2)
        assert page.evaluate("drawn.at(-1)[2]") == pytest.approx(blue, abs=8)
    assert page.inner_text("#notices") == ""


def test_a_drag_and_a_gamepad_steer_the_usual_keys(enter, model):
    page = enter(script=GAMEPAD)
    page.mouse.move(**(start := centre(page, "#screen")))
    page.mouse.down()
    page.mouse.move(start["x"] - 60, start["y"])
    wait_for(lambda: model.inputs[-1]["keys"] == "J")
    page.mouse.up()
    page.evaluate("pad.axes[1] = -1")
    wait_for(lambda: model.inputs[-1]["keys"] == "W")


class Cart(Keeper):
    controls = tempoact.Controls(
        keys=[{"key": "F", "label": "<b>Fire</b>", "codes": ["Space", "Gamepad0"]}],
        axes=[{"field": "steer", "mouse": "x", "gamepad": 0}],
        text={"field": "event", "label": "What happens"},
    )

    def check_input(self, value):
        if value.get("event") == "flood":
            raise ValueError("no floods")


def test_the_page_offers_the_controls_that_a_model_declares(visit):
    model = Cart()
    with tempoact.serve(model=model, web={}) as runtime:
        page = visit(runtime, script=GAMEPAD)
        assert page.locator("#pads button").all_inner_texts() == ["<b>Fire</b> (Space)"]
        page.keyboard.press("Space")
        wait_for(lambda: any(value.get("events") == [{"keys": "F"}] for value in model.inputs))
        page.evaluate("pad.axes[0] = -0.5, pad.buttons[0].pressed = true")
        for text, notice in [("flood", "no floods"), ("rain", "What happens: rain")]:
            page.fill("#text", text)
            page.keyboard.press("Enter")
            page.wait_for_selector(f"#notices li:has-text('{notice}')")
        wait_for(lambda: {"keys": "F", "steer": -0.5, "event": "rain"} in model.inputs)
        watch(page, 24)  # more than can have been made before it
        page.fill("#text", "flood")
        page.keyboard.press("Enter")
        page.evaluate("pad.buttons[0].pressed = false")
        wait_for(lambda: model.inputs[-1] == {"keys": "", "steer": -0.5, "event": "rain"})


class Camera(Keeper):
    controls = tempoact.Controls(
        keys=[{"key": key} for key in "WASDIJKL"],
        axes=[
            {"keys": "WS"},
            {"field": "right", "gamepad": 0},
            {"field": "back", "gamepad": 1},
            {"field": "turn", "mouse": "x", "gamepad": 2},
            {"field": "look", "mouse": "y", "gamepad": 3},
        ],
    )


def test_keys_and_field_axes_steer_together(visit):
    model, still = Camera(), {"keys": "", "right": 0, "back": 0, "turn": 0, "look": 0}
    with tempoact.serve(model=model, web={}) as runtime:
        page = visit(runtime, script=GAMEPAD)
        page.keyboard.down("w")
        page.keyboard.down("s")
        page.mouse.move(**(start := centre(page, "#screen")))
        page.mouse.down()
        page.mouse.move(start["x"] + 40, start["y"] - 200)
        page.evaluate("pad.axes = [0.05, -0.75, 0.25, 0]")
        moving = {"keys": "S", "back": -0.75, "turn": 0.75, "look": -1}
        wait_for(lambda: model.inputs[-1] == still | moving)
        page.mouse.up()
        page.keyboard.up("w")
        page.keyboard.up("s")
        page.evaluate("pad.axes = [0, 0, 0, 0]")
        wait_for(lambda: model.inputs[-1] == still)


def test_restless_sticks_send_fewer_messages_than_the_bridge_reads(visit):
    with tempoact.serve(model=Camera(), web={}) as runtime:
        page = visit(runtime, script=GAMEPAD)
        assert 10 <= page.evaluate(RESTLESS_SECOND) <= 25


def test_a_page_whose_inputs_are_all_refused_does_not_say_playing(visit):
    class Deaf(Dial):
        example_inputs = ()

        def check_input(self, value):
            raise ValueError("it takes joints")

    with tempoact.serve(model=Deaf(), web={}) as runtime:
        assert "it takes joints" in visit(runtime, state="stalled").inner_text("#curtain")


def test_firefox_plays_and_finds_its_worlds_again(tmp_path):
    def shows(level):
        wait_for(lambda: round(tab.evaluate("drawn.at(-1)?.[1] ?? 0") / LEVEL) == level)

    with tempoact.serve(model=Keeper(), web={}) as runtime, firefox(tmp_path) as tab:
        tab.goto(runtime.addresses["web"])
        shows(8)
        tab.hold("l")
        shows(15)
        tab.evaluate("sessionStorage.clear() ?? 0")  # as in another tab
        tab.goto(f"{runtime.addresses['web']}?again")
        shows(15)
        tab.evaluate("document.getElementById('start').click() ?? 0")
        shows(8)
        wait_for(lambda: tab.evaluate("document.querySelectorAll('#worlds li').length") == 2)


def test_the_page_plays_behind_the_manuals_nginx_and_names_a_proxys_fault(
    runtime, new_page, tmp_path, caplog
):
    changes = ("", ""), ("proxy_set_header Upgrade", "#"), ("$http_host", "$host")
    with contextlib.ExitStack() as stack:
        good, no_upgrade, no_port = nginx(stack, tmp_path, runtime, *changes)
        page = new_page(f"{good}#ticket={sign('nginx')}", ignore_https_errors=True)
        wait_for_state(page, "playing")
        turn(page, "l", 15)
        change_world(page, lambda: choose(page, "#save-file", download(page, "#save")))
        assert (shown_next(page), page.inner_text("#codec")) == (15, "H.264")
        for url, cause in [(no_upgrade, "the Upgrade header"), (no_port, "Host with its port")]:
            page.goto(f"{url}#ticket={sign('nginx')}")
            page.wait_for_selector(f"#explanation:has-text('{cause}')")
    assert caplog.text.count("without Upgrade") == 1
