"""The chat example, with its real weights."""

import importlib
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support import require

import tempoact

pytestmark = pytest.mark.timeout(900)  # the first run downloads 270 MB

ROOT = Path(__file__).parents[2]
QUESTIONS = ("I am Ann. Say hi.", "What is my name?")


@pytest.fixture(scope="module")
def example():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more would spin while they wait for a busy machine
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        yield importlib.import_module("chat")
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def model(example):
    model = example.Chat()
    try:
        model.load("cpu")
    except OSError as error:
        require(False, f"{model.weights}: run once where huggingface.co can be reached ({error})")
    return model


def answer(model, chat, question):
    text, output = "", None
    while not isinstance(output, tempoact.Pause):
        ((chat, output),) = model.step([chat], [{"say": question}])
        text += output["text"]
    return chat, text


@contextmanager
def running(store):
    """The example's program, whose one process is also its whole server. It ends by SIGKILL."""
    with subprocess.Popen(
        [sys.executable, "-P", ROOT / "examples/chat.py", "ann"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        env=os.environ | {"TEMPOACT_STORE": str(store), "OMP_NUM_THREADS": "1"},
    ) as program:
        try:
            yield program
        finally:
            program.kill()


def read_to_prompt(program):
    text = ""
    while not text.endswith("\n> "):
        character = program.stdout.read(1)
        assert character, f"it ended after {text!r}"
        text += character
    return text.removesuffix("\n> ")


def test_a_conversation_goes_on_with_the_same_text_after_its_server_is_killed(model, tmp_path):
    chat, greetings = model.open(None, 0), ("Say something.", "Welcome back.")
    for greeting, question in zip(greetings, QUESTIONS, strict=True):
        chat, undisturbed = answer(model, chat, question)
        with running(tmp_path / "store") as program:
            assert read_to_prompt(program) == greeting
            print(question, file=program.stdin, flush=True)
            assert read_to_prompt(program) == undisturbed
    _, forgetful = answer(model, model.open(None, 0), question)
    assert forgetful != undisturbed


def test_a_batch_of_unequal_caches_gives_each_row_what_it_would_get_alone(model):
    new = model.hear(model.open(None, 0), "Hello!")
    ((speaking, _),) = model.step([model.open(None, 1)], [{"say": QUESTIONS[0]}])
    interrupted = model.hear(speaking, "Stop.")
    chats = [new, speaking, interrupted]
    for chat, logits, cache in zip(chats, *model.forward(chats), strict=True):
        with torch.no_grad():
            alone = model.network(torch.tensor([chat.tokens]), logits_to_keep=1)
        last = alone.past_key_values.layers[-1]
        expected = torch.cat([last.keys, last.values]).permute(2, 0, 1, 3)
        torch.testing.assert_close(logits, alone.logits[0, -1], rtol=0, atol=1e-3)
        torch.testing.assert_close(cache[:, -1], expected, rtol=0, atol=1e-3)


def test_the_seed_decides_what_is_sampled(example, model):
    chat = model.hear(model.open(None, 0), "Hello!")
    even = torch.zeros(model.network.config.vocab_size)
    chats = [example.replace(chat, seed=seed) for seed in (1, 1, 2)]
    first, again, other = (model.speak(each, even, chat.cache)[0].answer for each in chats)
    assert first == again != other


def test_a_turn_and_a_conversation_end_at_their_limits(example, model, monkeypatch):
    chat = model.hear(model.open(None, 0), "Hello!")
    logits = torch.zeros(model.network.config.vocab_size)
    logits[100] = 100
    monkeypatch.setattr(example, "MAX_ANSWER_TOKENS", 2)
    monkeypatch.setattr(example, "MAX_TOKENS", len(chat.tokens) + 3)
    for kind in (dict, tempoact.Pause, tempoact.Final):
        chat, output = model.speak(chat, logits, chat.cache)
        assert type(output) is kind


def test_it_is_found_sound(example, model, tmp_path):
    """With its first two layers, since the trials make hundreds of tokens."""
    network = type(model.network).from_pretrained(model.weights, num_hidden_layers=2)
    network.save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    assert tempoact.check(example.Chat, model_options={"weights": str(tmp_path)}) == []
