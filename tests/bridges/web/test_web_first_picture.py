"""A model that needs a picture gets the player's, and never its own example."""

import io
from urllib.parse import urlsplit

import pytest
from browser_fixtures import (
    HERE,
    change_world,
    choose,
    is_on_screen,
    python,
    wait_for_state,
    watch,
)
from PIL import Image
from support import wait_for
from web_fixtures import Keeper, Portrait, image_file, open_tab, refused, sessions

import tempoact

BLUE, DARK = image_file((8, 8)), image_file((8, 8), colour=(0, 0, 60))
LOSE_THE_WORLD = """
const { getItem } = Storage.prototype;
Storage.prototype.getItem = function (name) {
  return name.endsWith("picture") ? getItem.call(this, name) : "gone";
};
"""
OWN_PLAYER = """async () => {
  const { Player } = await import("./tempoact.js");
  const options = { remember: false, keyboard: window };
  window.player = new Player("./", document.createElement("canvas"), options);
}"""


def blue_shown(page, frames=2):
    page.keyboard.down("w")  # or a slow machine could pause the world before it has drawn them
    watch(page, frames)
    return pytest.approx(page.evaluate("drawn.at(-1)[2]"), abs=8)


def pick(page, button, data, name="picture.png"):
    with page.expect_file_chooser() as chooser:
        page.click(button)
    files = [{"name": name, "mimeType": "image/png", "buffer": data}] if data else []
    chooser.value.set_files(files)


def test_the_bridge_fills_in_the_example_except_for_what_is_required():
    model = Portrait(fields=("prompt",))
    with tempoact.serve(model=model, web={}) as runtime, open_tab(runtime) as tab:
        model.forget()
        for fields in ({}, {"prompt": "a fjord"}):
            with refused("bad_input", "needs a picture"):
                tab.open(**fields)
        assert (model.opened, sessions(runtime)) == ([], {})
        session = tab.open(BLUE)["session"]
        [(init, _)] = model.opened
        assert init.pop("image")[0, 0].tolist() == [0, 0, 200]
        assert init == {"prompt": "a hill", "mood": "calm"}
        with refused("bad_input", "needs a picture"):
            tab.open()
        assert list(sessions(runtime)) == [session]


@pytest.mark.parametrize(
    ("field", "prompt", "cause"),
    [("prompt", "", "needs a prompt"), ("mood", "a hill", "'mood' .* a page cannot give")],
)
def test_no_other_required_field_comes_from_the_example(field, prompt, cause):
    model = Portrait()
    model.required_init_fields = (field,)
    with tempoact.serve(model=model, web={}) as runtime, open_tab(runtime) as tab:
        with refused("bad_input", cause):
            tab.open()
        assert tab.welcome["prompt"] == prompt


def test_a_world_saved_before_the_picture_was_required_opens_and_rewinds():
    model = Keeper()
    with tempoact.serve(model=model, web={}) as runtime, open_tab(runtime) as tab:
        tab.open()
        tab.play(2)
        save = tab.ask("save")
    model.required_init_fields, model.example_init = ("image",), Portrait.example_init
    with tempoact.serve(model=model, web={}) as runtime, open_tab(runtime) as tab:
        model.forget()
        tab.change("restore", save)
        tab.play(3)
        tab.change("rewind", seconds=0.1)
        assert [init for init, _ in model.opened] == [None, None]


@pytest.mark.parametrize("size", [(1100, 700), (375, 553), (667, 375)])
def test_the_page_asks_until_it_has_a_picture_and_keeps_the_prompt(visit, size):
    model = Portrait(fields=("prompt", "image"))
    with tempoact.serve(model=model, web={}) as runtime:
        model.forget()
        page = visit(runtime, state="ready", size=size)
        assert is_on_screen(page, "#explanation, #first-picture")
        assert not page.is_visible("#image-field")
        page.fill("#prompt", "a fjord")
        pick(page, "#start", None)
        assert "choose a picture to begin" in page.inner_text("#curtain")
        for field, cause in [("#picture-file", "is not an image"), ("#save-file", "not a saved")]:
            choose(page, field, b"neither a picture nor a save")
            page.wait_for_selector(f"#explanation:has-text('{cause}'):has-text('picture to begin')")
            assert page.is_visible("#first-picture") and not page.is_visible("#retry")
        assert (model.opened, sessions(runtime)) == ([], {})

        pick(page, "#first-picture", BLUE)
        assert blue_shown(page) == 200
        assert [init["prompt"] for init, _ in model.opened] == ["a fjord"]


def test_a_drawing_arrives_upright_and_on_a_ground_that_shows_it(visit):
    model = Portrait()
    with tempoact.serve(model=model, web={}) as runtime:
        page = visit(runtime, state="ready")
        for ink, button in [(0, "#first-picture"), (255, "#next-picture")]:
            drawing, photo, exif = Image.new("RGBA", (32, 16)), io.BytesIO(), Image.Exif()
            drawing.paste((ink, ink, ink, 255), (0, 0, 16, 16))
            exif[0x0112] = 6  # to be turned clockwise
            drawing.save(photo, "PNG", exif=exif)
            model.forget()
            pick(page, button, photo.getvalue())
            image = wait_for(lambda: model.opened)[0][0]["image"].astype(int)
            assert image.shape == (32, 16, 3)
            assert abs(image[:12] - ink).max() < 8 and abs(image[20:] - ink).min() > 247


def test_new_worlds_start_from_the_latest_good_picture_even_after_a_reload(visit):
    with tempoact.serve(model=Portrait(), web={}) as runtime:
        page = visit(runtime, state="ready")
        pick(page, "#first-picture", BLUE)
        assert blue_shown(page) == 200
        change_world(page, lambda: pick(page, "#next-picture", DARK))
        pick(page, "#next-picture", b"no picture", "notes.png")
        page.wait_for_selector("#notices li:has-text('notes.png is not an image')")
        for button in ("#start", "#rewind"):
            assert blue_shown(page, frames=8) == 60
            change_world(page, lambda: page.click(button))  # noqa: B023
        assert blue_shown(page) == 60

        page.reload()
        wait_for_state(page, "playing")
        page.wait_for_selector("#picture[style*='data:image/jpeg']")
        change_world(page, lambda: page.click("#start"))
        assert blue_shown(page) == 60
        page.add_init_script(LOSE_THE_WORLD)
        page.reload()
        page.wait_for_selector("text=no longer had your last world")
        assert blue_shown(page) == 60


def test_a_lost_world_begins_again_from_its_picture_without_storage(visit, tmp_path):
    no_storage = "Storage.prototype.setItem = () => { throw new Error('full'); };"
    with tempoact.serve(model=Portrait(), web={}) as runtime:
        page = visit(runtime, state="ready", script=no_storage)
        pick(page, "#first-picture", BLUE)
        assert blue_shown(page) == 200
    wait_for_state(page, "reconnecting")
    bind = urlsplit(runtime.addresses["web"]).netloc
    with tempoact.serve(model=Portrait(), store=str(tmp_path), web={"bind": bind}):
        page.wait_for_selector("text=so a new one begins")
        wait_for_state(page, "playing")
        assert blue_shown(page) == 200


def test_a_save_and_a_watcher_need_no_picture_but_the_next_world_does(visit):
    with tempoact.serve(model=Portrait(), web={}) as runtime:
        with open_tab(runtime) as tab:
            tab.open(BLUE)
            tab.play(2)
            save = tab.ask("save")
        page = visit(runtime, state="ready")
        pick(page, "#restore", save)
        assert blue_shown(page) == 200
        page.click("#share")
        watcher = visit(runtime, "#" + urlsplit(page.input_value("#link")).fragment)
        assert blue_shown(watcher) == 200
        change_world(page, lambda: pick(page, "#start", DARK))
        wait_for(lambda: blue_shown(watcher) == 60)


@pytest.mark.parametrize(("admission_queue", "state"), [(1, "queued"), (0, "full")])
def test_a_player_waits_for_a_full_server_with_the_picture(visit, admission_queue, state):
    options = {"max_sessions": 1, "admission_queue": admission_queue}
    with tempoact.serve(model=Portrait(), web={}, **options) as runtime:
        page = visit(runtime, state="ready")
        with open_tab(runtime) as tab:
            tab.open(BLUE)
            pick(page, "#first-picture", DARK)
            wait_for_state(page, state)
        assert blue_shown(page) == 60


def test_a_site_that_gives_no_picture_is_told_and_can_then_give_one(visit):
    with tempoact.serve(model=Portrait(), web={}) as runtime:
        page = visit(runtime, state="ready")
        page.evaluate(OWN_PLAYER)
        wait_for(lambda: page.evaluate("player.state") == "ended")
        told = page.evaluate("[player.server.needsImage, player.error.code, player.message]")
        assert told == [True, "bad_input", "This model needs a picture to start from."]
        page.evaluate("(x) => player.open({ image: new Blob([Uint8Array.from(x)]) })", list(DARK))
        page.evaluate("player.open()")
        assert blue_shown(page) == 60
        assert not page.evaluate("Object.keys(sessionStorage).some((x) => /false|picture/.test(x))")
        assert page.evaluate("player.close(), player.image") is None


def test_the_example_site_asks_for_a_picture(new_page, tmp_path):
    (config := tmp_path / "portrait.toml").write_text('model = "web_fixtures:Portrait"')
    with python(HERE.parents[2] / "examples/site/server.py", config) as site:
        _, url, *_, password = site.stdout.readline().split()
        page = new_page(url)
        page.fill("[name=name]", "Ada")
        page.fill("[name=password]", password)
        page.click("button")
        page.wait_for_selector("text=needs a picture")
        pick(page, "label input", b"no picture", "notes.png")
        page.wait_for_selector("text=notes.png is not an image")
        pick(page, "label input", BLUE)
        assert blue_shown(page) == 200
        page.keyboard.down("l")
        wait_for(lambda: page.evaluate("drawn.at(-1)[1]") > 200)
