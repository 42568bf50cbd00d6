import pytest
from browser_fixtures import SPY, chromium, wait_for_state
from support import PATIENCE_S


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    """Or a player would return to a world of an earlier test."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def new_page(browser):
    """Opens pages. None may throw, or break the content security policy."""
    faults = []

    def new_page(url, size=(1100, 700), script="", **options):
        # A window of its own, because a covered tab draws only once a second.
        context = browser.new_context(viewport={"width": size[0], "height": size[1]}, **options)
        context.set_default_timeout(PATIENCE_S * 1000)
        context.add_init_script(SPY + script)
        context.on("weberror", lambda event: faults.append(event.error))
        context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page = context.new_page()
        page.goto(url)
        return page

    yield new_page
    for context in browser.contexts:
        context.close()
    assert faults == []


@pytest.fixture
def visit(new_page):
    """Opens one of the bridge's own pages, and waits for a state."""

    def visit(runtime, path="", state="playing", **options):
        page = new_page(runtime.addresses["web"] + path, **options)
        wait_for_state(page, state)
        return page

    return visit
