"""Events reach exactly one chunk, and a step can name its form, on real processes."""

import asyncio
import os
import signal
from itertools import islice

import numpy as np
import pytest
from durable_support import other_worker, refused, serving, workers
from recording_models import Logbook
from support import PATIENCE_S, wait_for

import tempoact


@pytest.fixture(scope="module")
def server():
    with serving("recording_models:Logbook", workers=2, isolation="process") as client:
        yield client


@pytest.fixture
def session(client):
    with client.open(delivery="lossless") as session:
        yield session


def read_until(session, event_id):
    """The chunks up to the one that applies that event, and the errors among them."""
    chunks, errors = [], []
    while not chunks or chunks[-1].event_id < event_id:
        try:
            chunks.append(next(session.chunks(timeout=PATIENCE_S)))
        except tempoact.Error as error:
            assert error.code not in ("timeout", "lost", "closed")
            errors.append(error)
    return chunks, errors


def events_in(chunks):
    return [event for chunk in chunks for event in chunk.data["input"].get("events", ())]


def kill(client, session):
    os.kill(workers(client)[session.worker]["pid"], signal.SIGKILL)


def test_each_event_is_applied_once_and_in_order_through_handoffs_and_a_crash(client, session):
    session.send({"keys": "W"})
    chunks = []
    for number in range(264):
        last_id = session.emit(number)
        if number % 60 == 20:
            client.migrate(session.id, other_worker(client, session))
        elif number == 230:
            kill(client, session)
        elif number % 25 == 0:
            chunks += read_until(session, last_id)[0]
    chunks += read_until(session, last_id)[0]
    assert events_in(chunks) == chunks[-1].data["numbers"] == list(range(264))
    assert {chunk.data["input"]["keys"] for chunk in chunks} == {"W"}
    assert not events_in(islice(session.chunks(), 3))


def test_an_event_wakes_a_paused_session_for_one_chunk(session):
    session.step({"keys": "W"})
    (chunk,), _ = read_until(session, session.emit("shot"))
    assert chunk.data["input"] == {"events": ["shot"]}
    assert session.step({}).index == chunk.index + 1


def test_a_step_never_passes_an_earlier_event(session):
    for number in range(20):
        session.emit(number)
        assert session.step({}).data["numbers"][-1] == number
        while session._remote.playback:
            next(session.chunks())


@pytest.mark.parametrize(("bad", "code"), [("invalid", "bad_input"), ("raises", "model_error")])
def test_a_refused_event_costs_only_itself(session, bad, code):
    session.send({"keys": "W"})
    ids = [session.emit(value) for value in [*range(9), bad, *range(9, 20)]]
    chunks, errors = read_until(session, ids[-1])
    assert (events_in(chunks), [each.code for each in errors]) == (list(range(20)), [code])
    assert next(session.chunks()).data["input"] == {"keys": "W"}


def test_an_input_that_fails_takes_no_event_with_it(session):
    session.send({"keys": "W"})
    wait_for(lambda: not session._remote.playback.room)  # so that the next chunk meets all three
    session.emit(1)
    session.send({"keys": "raises"})
    chunks, errors = read_until(session, session.emit(2))
    assert (events_in(chunks), [each.code for each in errors]) == ([1, 2], ["model_error"])


def test_events_need_a_dict_to_go_in(session):
    session.send(5)
    session.emit("shot")
    with refused("bad_input", "a dict"):
        for _ in session.chunks(timeout=PATIENCE_S):
            pass


def test_events_that_do_not_fit_one_input_take_several_chunks(session):
    session.send({"keys": "W"})
    ids = [session.emit(f"{number:4000}") for number in range(40)]
    assert list(map(int, events_in(read_until(session, ids[-1])[0]))) == list(range(40))


@pytest.mark.parametrize("value", [0, np.zeros(2**20, np.uint8)], ids=["by count", "by bytes"])
def test_events_push_back_when_no_chunk_takes_them(session, value):
    sent = 0
    with refused("timeout"):
        while sent < 5000:
            session.emit(value, timeout=1)
            sent += 1
    assert 63 <= sent < 5000


def test_a_step_names_its_form_and_a_replay_repeats_it(client, session):
    forms = [None, (1, 2), tempoact.Form(1, 1), [4.0, np.int64(2)]]
    chunks = [session.step({}, form=form) for form in forms]
    expected = [(4, 2), (1, 2), (1, 1), (4, 2)]
    assert [(chunk.form.items, chunk.form.effort) for chunk in chunks] == expected
    assert [chunk.items for chunk in chunks] == [4, 1, 1, 4]
    kill(client, session)
    assert session.step({}).data["forms"] == [*map(list, expected), [4, 2]]


def test_a_bad_form_costs_only_its_step(session):
    with refused("bad_input", r"a first chunk has the form \(4, 2\)"):
        session.step({}, form=(1, 2))
    session.step({})
    with refused("bad_input", r"no form \(3, 2\); its forms are: \(4, 2\), \(1, 2\), \(1, 1\)"):
        session.step({}, form=(3, 2))
    with refused("bad_input", r"a form is \(items, effort\)"):
        session.step({}, form=4)
    assert session.step({}).index == 1


def test_a_session_that_does_not_ask_keeps_the_usual_form(session):
    session.send({})
    assert {frame.chunk.form for frame in islice(session.frames(), 16)} == {(4, 2)}


@pytest.mark.parametrize(
    "forms",
    [
        [(1, 2), (4, 2)],
        [(4, 1), (4, 2)],
        [(4, 2), (4, 2)],
        [(4, 2), (5, 2)],
        [(4, 1), (4, 0.5)],
        [(4, "high"), (4, "low")],
    ],
)
def test_forms_are_checked_as_a_worker_starts(forms):
    model = type("Odd", (Logbook,), {"forms": [tempoact.Form(*each) for each in forms]})
    with refused("bad_config", "Odd.forms"):
        tempoact.serve(model=model())


@pytest.mark.parametrize(
    ("members", "code", "text"),
    [
        ({"forms": {"its": "own"}}, "bad_config", "Odd.forms must be a list of tempoact.Form"),
        (
            {"step": lambda self, states, inputs: Logbook.step(self, states, inputs)},
            "start_failed",
            "takes 3 positional arguments",
        ),
    ],
)
def test_forms_that_cannot_be_used_stop_the_start(members, code, text):
    with refused(code, text):
        tempoact.serve(model=type("Odd", (Logbook,), {"example_inputs": [{}], **members})())


def test_a_form_may_be_written_with_floats():
    model = type("Odd", (Logbook,), {"forms": [tempoact.Form(4.0, 2), tempoact.Form(4 / 2, 2)]})
    with serving(model()) as client, client.open() as session:
        assert [session.step({}, form=form).items for form in (None, (2, 2))] == [4, 2]


def test_a_model_without_forms_takes_adaptive_sessions_and_events_by_asyncio():
    async def play(address):
        async with tempoact.connect_async(address) as client:
            session = await client.open(adaptive=True)
            event_id = await session.emit("shot")
            chunk = await anext(session.chunks())
            return chunk.form, chunk.event_id == event_id, chunk.data["input"]

    model = type("Plain", (Logbook,), {"forms": ()})
    with tempoact.serve(model=model()) as runtime:
        assert asyncio.run(play(runtime.address)) == (None, True, {"events": ["shot"]})
