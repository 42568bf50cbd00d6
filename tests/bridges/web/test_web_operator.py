"""/server in a real browser, as an operator uses it."""

import os
import signal
from urllib.parse import urlsplit

import pytest
from browser_fixtures import is_on_screen, wait_for_state
from support import wait_for
from web_fixtures import Dial

import tempoact

PLAYER, OPERATOR = "player-0123456789", "operator-0123456789"
PHONE = {"size": (360, 640), "has_touch": True}
DIAL = "web_fixtures:Dial"


def reads(page, selector, text):
    page.wait_for_selector(f"{selector}:text-matches({text!r})")


def tile(session):
    return f".tile[data-id='{session.id}']"


def test_the_operators_token_is_in_no_address_and_still_plays(visit):
    with tempoact.serve(model=Dial(), web={"token": PLAYER, "operator_token": OPERATOR}) as runtime:
        console = visit(runtime, f"server#token={OPERATOR}", "live")
        with console.context.expect_page() as opening:
            console.click("text=Play ↗")
        wait_for_state(player := opening.value, "playing")
        console.reload()
        console.wait_for_selector(".drain:enabled")
        for page in (console, player):
            links = page.eval_on_selector_all("a[href]", "(all) => all.map((each) => each.href)")
            assert OPERATOR not in " ".join([page.url, *links])
        visit(runtime, player.url.removeprefix(runtime.addresses["web"]), "ended")


def test_a_watcher_sees_no_label_until_the_operators_token_is_entered(visit):
    def sign_in(token):
        page.fill("#token", token)
        page.press("#token", "Enter")

    with (
        tempoact.serve(model=Dial(), web={"token": PLAYER, "operator_token": OPERATOR}) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        session = client.open(label="<b>Ada</b>")
        page = visit(runtime, "server", "ended", **PHONE)
        sign_in(PLAYER)
        reads(page, "#right", "Watching only")
        page.tap(tile(session))
        reads(page, "#details-news", "Only an operator")
        assert "Ada" not in page.content() and page.is_disabled(".drain")
        page.tap("#details [aria-label=Close]")
        sign_in("a guess")
        reads(page, "#cause", "the token is wrong")
        sign_in(OPERATOR)
        page.wait_for_selector(".drain:enabled")
        assert page.inner_text(".tile .name") == "<b>Ada</b>" and page.is_hidden("#sign-in")
        assert OPERATOR not in page.url


@pytest.fixture(scope="module")
def pools():
    """w0 to w2 run `hill`, with two slots each, and w3 runs `cave`."""
    models = {
        "hill": {"model": DIAL, "workers": 3, "slots": 2},
        "cave": {"model": DIAL, "max_sessions": 1, "admission_queue": 2},
    }
    with tempoact.serve(models=models, isolation="thread", web={}) as runtime:
        yield runtime


@pytest.fixture
def client(pools):
    with tempoact.connect(pools.address) as client:
        wait_for(lambda: {x["state"] for x in client.status()["workers"]} == {"ready"})
        yield client


def test_each_model_has_its_own_places_and_queue(visit, pools, client):
    ada = client.open(model="hill", label="Ada")
    page = visit(pools, "server", "live")
    page.click("[data-id=cave] [data-change='8']")
    reads(page, "[data-id=cave] .places", "^1 of 1 place, 1 of 2 in the queue$")
    assert page.inner_text("[data-id=hill] .places") == "1 of 6 places, no queue"
    assert page.inner_text(".figures > :first-child").split("\n")[1] == "2 of 7"
    assert page.inner_text("#queued") == ", 1 queued"
    assert page.locator("[data-id=cave] .unplaced .tile").count() == 1
    assert page.inner_text(f"[data-id=hill] {tile(ada)}").split() == ["Ada", "hill", "idle"]
    models = [text.split()[0] for text in page.locator(".worker .where").all_inner_texts()]
    assert models == ["hill", "hill", "hill", "cave"]
    page.click("[data-id=cave] .worker .tile")
    reads(page, "#details-news", "No other worker of cave")
    page.keyboard.press("Escape")
    page.click("[data-id=cave] >> text=Remove all")
    reads(page, "#sessions", "^1$")


def test_only_possible_moves_are_offered_and_a_double_tap_does_one(visit, pools, client):
    ada, *others = (client.open(model="hill") for _ in range(3))
    for session, worker in zip([ada, *others], ["w0", "w1", "w1"], strict=True):
        client.migrate(session.id, worker)
    page = visit(pools, "server", "live", **PHONE)
    page.tap(tile(ada))
    assert page.locator("#moves button").all_inner_texts() == ["Move to w2"]
    near, button = (page.locator(x).bounding_box() for x in (tile(ada), "#moves button"))
    assert is_on_screen(page, "#details") and abs(button["y"] - near["y"]) < 2.5 * near["height"]
    sent = []
    page.expose_function("noteSent", sent.append)
    page.evaluate("""() => {
        const send = WebSocket.prototype.send;
        WebSocket.prototype.send = function (text) { noteSent(text); send.call(this, text); };
    }""")
    spot = button["x"] + button["width"] / 2, button["y"] + button["height"] / 2
    page.touchscreen.tap(*spot)
    reads(page, "#details-news", "Moved to w2")
    page.touchscreen.tap(*spot)
    page.touchscreen.tap(*spot)
    page.keyboard.press("Escape")
    page.dblclick("[data-id=w0] .drain", delay=0)
    reads(page, "[data-id=w0] .pill", "drained")
    assert [text[9:14] for text in sent if "seen" not in text] == ["migra", "drain"]
    page.tap(tile(ada))
    reads(page, "#details-news", "No other worker of hill")
    client.drain("w0", undo=True)
    reads(page, "#moves button:enabled", "Move to w0")


def test_a_failure_names_its_worker_and_clears_and_a_restart_is_told(visit):
    with (
        tempoact.serve(model=DIAL, workers=2, isolation="process", web={}) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        wait_for(lambda: {x["state"] for x in client.status()["workers"]} == {"ready"})
        page = visit(runtime, "server", "live")
        page.clock.install()
        os.kill(
            next(x["pid"] for x in client.status()["workers"] if x["id"] == "w1"), signal.SIGKILL
        )
        reads(page, "#notices span", "^Worker w1 failed at .*, and is back")
        page.clock.fast_forward(6000)
        page.wait_for_selector("#notices li", state="detached")
        assert page.inner_text("#last-failure").startswith("w1 failed at")
        bind = urlsplit(runtime.addresses["web"]).netloc
    with tempoact.serve(model=Dial(), web={"bind": bind}):
        reads(page, "#notices span", "The server restarted at")
        wait_for(lambda: page.locator(".worker").count() == 1)
