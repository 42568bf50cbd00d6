import importlib
import re
from pathlib import Path

import pytest
from support import require

import tempoact

pytestmark = pytest.mark.timeout(900)  # the first run downloads 350 MB

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def storyteller():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        yield importlib.import_module("storyteller")


@pytest.fixture(scope="module")
def model(storyteller):
    model = storyteller.Storyteller()
    try:
        model.load("cpu")
    except OSError as error:
        require(False, f"{model.name}: run once where huggingface.co can be reached ({error})")
    return model


def greedy_text(model, prompt, tokens):
    given = model.tokenizer(prompt, return_tensors="pt")
    (generated,) = model.network.generate(**given, max_new_tokens=tokens, do_sample=False)
    return model.tokenizer.decode(generated)


def test_the_text_survives_a_handoff_and_a_killed_worker(storyteller, model, capsys):
    storyteller.main()
    output = capsys.readouterr().out
    assert output.endswith(f"The same text: {greedy_text(model, storyteller.PROMPT, 24)}\n")
    workers, epochs = zip(*re.findall(r"(w\d), epoch (\d+)", output), strict=True)
    assert "".join(epochs) == "111111" + "112233"
    assert workers[7] != workers[8]


def test_it_is_found_sound(storyteller, model):
    assert tempoact.check(storyteller.Storyteller) == []


def test_the_text_depends_on_the_cache(storyteller, model):
    """Otherwise the test above would pass even if the cache were lost."""
    story = model.open(storyteller.PROMPT, 0)
    for _ in range(4):
        model.next_chunk(story)
    forgetful = model.restore(model.export(story) | {"layers": []})
    assert model.next_chunk(forgetful) != model.next_chunk(story)


def test_the_story_ends_when_the_context_is_full(storyteller, model, monkeypatch):
    story = model.open(storyteller.PROMPT, 0)
    monkeypatch.setattr(model.network.config, "n_positions", len(story.unread) + 9)
    assert [isinstance(model.next_chunk(story), tempoact.Final) for _ in range(2)] == [False, True]
    for prompt in (None, "", 2 * storyteller.PROMPT):
        with pytest.raises(ValueError, match="must be a prompt"):
            model.open(prompt, 0)


def test_the_manual_quotes_the_example():
    (excerpt,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/models.md").read_text("utf-8"), re.S)
    source = (ROOT / "examples/storyteller.py").read_text("utf-8")
    assert [line for line in excerpt.splitlines() if line not in source] == []
