"""A player's worlds in Chromium, through closed tabs, other tabs and a killed server."""

import contextlib
from urllib.parse import quote

from browser_fixtures import change_world, kept, python, shown_next, turn, wait_for_state
from support import wait_for
from web_fixtures import DAY_S, RELOAD, SECRET, Dial, Keeper, let_time_pass, open_tab, sign

import tempoact

SERVER = """
import sys, time, tempoact
with tempoact.serve(model="web_fixtures:Keeper", store=sys.argv[1], web={}) as runtime:
    print(runtime.addresses["web"], flush=True)
    time.sleep(600)
"""
MARKUP = "<img src=x onerror=alert(1)>"


def another_tab(page, url, state="playing"):
    tab = page.context.new_page()
    tab.goto(url)
    wait_for_state(tab, state)
    return tab


def test_a_closed_tab_a_killed_server_and_a_day_cost_neither_a_world_nor_its_link(
    new_page, tmp_path
):
    with python("-c", SERVER, tmp_path) as server:
        page = new_page(url := server.stdout.readline().strip())
        wait_for_state(page, "playing")
        turn(page, "j", 0)
        change_world(page, lambda: page.click("#start"))
        turn(page, "l", 15)
        page.click("#share")
        link, worlds = page.input_value("#link"), kept(page, 2)
        assert "Up to 20 are kept for this browser, each for 30 days" in page.inner_text("#keeping")
        page.close()
        page = another_tab(page, url)
        assert shown_next(page) == 15
    wait_for_state(page, "reconnecting")
    page.close()
    let_time_pass(tmp_path, DAY_S)
    web = {"bind": url[len("http://") : -1]}
    with tempoact.serve(model="web_fixtures:Keeper", store=str(tmp_path), lease_s=100, web=web):
        watcher = new_page(link)
        watcher.wait_for_selector("text=The player is away")
        page = another_tab(page, url)
        assert "was rebuilt" in page.inner_text("#notices")
        page.reload()
        wait_for_state(page, "playing")
        assert page.inner_text("#notices") == "", "it has not been rebuilt again"
        page.keyboard.down("w")
        assert (shown_next(page), kept(page, 2), shown_next(watcher)) == (15, worlds, 15)
        assert page.locator("#worlds .picture[style*='data:image/jpeg']").count() == 2

        change_world(page, lambda: page.click(f"[data-id='{worlds[1]}'] .go"))
        wait_for(lambda: shown_next(page) == shown_next(watcher) == 0)
        page.dblclick(f"[data-id='{worlds[0]}'] .delete")
        assert page.locator("#worlds .question:visible").count() == 0, "that asks, and declines"
        page.click(f"[data-id='{worlds[0]}'] .delete")
        page.click("#worlds .confirm:visible")
        assert kept(page, 1) == worlds[1:]

        page.click("#share")
        page.click("#revoke")
        watcher.wait_for_selector("text=has been revoked")
        wait_for(lambda: page.input_value("#link") != link)
        watcher.goto(page.input_value("#link"))
        wait_for_state(watcher, "playing")

        page.wait_for_selector("#notices li:has-text('was rebuilt')")
        change_world(page, lambda: page.click("#start"))
        assert "was rebuilt" not in page.inner_text("#notices")


def test_a_world_that_never_left_the_queue_is_not_reported_as_lost(visit, tmp_path):
    options = {"max_sessions": 1, "admission_queue": 2, "lease_s": 100, "web": {}}
    with tempoact.serve(model=Dial(), **options) as runtime, open_tab(runtime) as first:
        first.open()
        staying, leaving = visit(runtime, state="queued"), visit(runtime, state="queued")
        leaving.goto("about:blank")
        first.socket.close(RELOAD)  # which keeps its place
    url = runtime.addresses["web"]
    with tempoact.serve(model=Dial(), store=str(tmp_path), web={"bind": url[len("http://") : -1]}):
        leaving.goto(url)
        for page in (staying, leaving):
            wait_for_state(page, "playing")
            assert page.inner_text("#notices") == ""


def test_a_duplicated_tab_and_a_seed_get_worlds_of_their_own(visit):
    model = Dial()
    with tempoact.serve(model=model, web={}) as runtime:
        first = visit(runtime)
        turn(first, "l", 15)
        [world], session = kept(first, 1), first.inner_text("#session")
        with first.expect_popup() as opened:  # which gets a copy of the tab's storage
            first.evaluate("open(location.href), 0")
        wait_for_state(copy := opened.value, "playing")
        change_world(copy, lambda: copy.click("#start"))
        assert (shown_next(copy), kept(copy, 3)[-1]) == (8, world)
        assert (first.inner_text("#session"), first.is_visible("#retry")) == (session, False)

        change_world(copy, lambda: copy.click(f"[data-id='{world}'] .go"))
        assert shown_next(copy) == 15
        change_world(first, lambda: first.click("text=Play here"))
        copy.wait_for_selector("text=played in another tab")
        change_world(copy, lambda: copy.click("#start"))
        assert (shown_next(copy), first.is_visible("#retry")) == (8, False)
        copy.close()

        first.goto(f"{runtime.addresses['web']}?seed=7")
        wait_for_state(first, "playing")
        assert (shown_next(first), model.opened[-1][1]) == (8, 7)
        turn(first, "j", 0)
        first.reload()
        wait_for_state(first, "playing")
        assert shown_next(first) == 0


def test_a_player_picks_a_model_and_goes_on_at_another_device(visit):
    models = {"plain": {"model": Dial()}, MARKUP: {"model": Keeper(fields=("prompt",))}}
    ticket = f"#ticket={sign()}"
    with tempoact.serve(models=models, web={"ticket_secret": SECRET}) as runtime:
        laptop = visit(runtime, ticket)
        turn(laptop, "j", 0)
        with contextlib.closing(
            visit(runtime, f"?model={quote(MARKUP)}{ticket}", "ready")
        ) as other:
            other.click("#start")
            other.click("text=Play here")
            other.wait_for_selector("text=Close your other tab")
        with laptop.expect_navigation():
            laptop.select_option("#model", MARKUP)
        laptop.fill("#prompt", MARKUP)
        laptop.click("#start:enabled")
        wait_for_state(laptop, "playing")
        turn(laptop, "l", 15)
        kept(laptop, 2)
        assert laptop.locator("#worlds .title").all_inner_texts() == [
            f"{MARKUP}: {MARKUP}",
            "plain",
        ]
        assert laptop.locator("img").count() == 0

        with contextlib.closing(visit(runtime, ticket, "ended")) as phone:
            assert "as many worlds" in phone.inner_text("#curtain")
            phone.click("text=Play here")
            wait_for_state(phone, "playing")
            assert shown_next(phone) == 0
            laptop.wait_for_selector("text=another tab has taken")
            with phone.expect_navigation():
                phone.click(f"#worlds li:has-text('{MARKUP}') .go")
            wait_for_state(phone, "playing")
            assert shown_next(phone) == 15
