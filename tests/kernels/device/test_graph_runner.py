"""The runner keeps a graph only if it behaves as eager execution does."""

import contextlib
import gc
import weakref

import pytest
import torch

from tempoact.kernels.device import graphs
from tempoact.kernels.device.graphs import GraphRunner


class Totals:
    """A model whose state is one running total in each slot."""

    def __init__(self):
        self.totals = torch.zeros(4)
        self.python_calls = 0
        self.runner = GraphRunner("cpu")

    def add(self, slots, amounts):
        self.python_calls += 1
        self.totals.index_add_(0, slots, self.adjust(amounts))
        return {"doubled": 2 * amounts}

    def adjust(self, amounts):
        return amounts

    def step(self, slots, amount):
        amounts = torch.full((len(slots),), float(amount))
        return self.runner.run(self.add, torch.tensor(slots), amounts)["doubled"]

    def rehearse(self, trial):
        self.totals.zero_()
        self.python_calls = 0
        for step in range(2):
            yield self.step([trial, trial + 2], amount=10 * trial + step)
        yield self.totals

    def warmed_up(self, **options):
        self.runner.capture(self.rehearse, **options)
        self.totals.zero_()
        self.python_calls = 0
        return self

    @property
    def stats(self):
        return self.runner.mode, self.runner.fallbacks


def test_without_capture_every_call_is_eager():
    model = Totals()
    assert model.step([0], 3).tolist() == [6]
    assert model.stats == ("eager", 0)


def test_a_graph_serves_other_slots_without_running_python():
    model = Totals().warmed_up()
    first, second = model.step([3, 0], 5), model.step([1, 0], 2)
    assert (first.tolist(), second.tolist()) == ([10, 10], [4, 4])
    assert model.totals.tolist() == [7, 2, 0, 5]
    assert (model.stats, model.python_calls) == (("graph", 0), 0)


def test_an_unplanned_shape_falls_back_and_is_never_captured(caplog):
    model = Totals().warmed_up()
    for _ in range(3):
        model.step([2], 1)
    assert model.totals.tolist() == [0, 0, 3, 0]
    assert model.stats == ("fallback", 3)
    assert caplog.text.count("not captured at warm-up") == 1


@pytest.mark.parametrize(
    "synchronising",
    [
        lambda x: x + 0 * x[0].item(),
        lambda x: x + 0 * x.tolist()[0],
        lambda x: x if x.sum() >= 0 else -x,
        lambda x: x[x > -1],
        lambda x: x[[0, 1]],
        lambda x: x + torch.tensor([0.0]),
        lambda x: x + 0 * len(x.nonzero()),
    ],
)
def test_a_failed_capture_falls_back(synchronising, caplog):
    model = Totals()
    model.adjust = synchronising
    model.warmed_up().step([0, 1], 4)
    assert model.totals.tolist() == [4, 4, 0, 0]
    assert model.stats == ("fallback", 1)
    assert "capture failed" in caplog.text


def test_a_graph_with_right_outputs_but_wrong_state_is_refused(caplog):
    model = Totals()
    model.adjust = lambda amounts: amounts + model.python_calls
    model.warmed_up().step([0, 1], 4)
    assert model.stats == ("fallback", 1)
    assert "tensor 2 differs" in caplog.text


def test_a_tolerance_admits_small_differences():
    model = Totals()
    model.adjust = lambda amounts: amounts + 1e-4 * model.python_calls
    model.warmed_up(tolerance=1e-3).step([0, 1], 4)
    assert model.stats == ("graph", 0)


def test_a_rehearsal_that_shows_nothing_proves_nothing(caplog):
    model = Totals()
    model.runner.capture(lambda trial: list(model.rehearse(trial))[:0])
    model.step([0, 1], 4)
    assert model.stats == ("fallback", 1)
    assert "nothing to compare" in caplog.text


def test_the_models_own_error_is_raised_and_leaves_no_unchecked_graph():
    model = Totals()

    def rehearse(trial):
        yield from model.rehearse(trial)
        raise MemoryError

    with pytest.raises(MemoryError):
        model.runner.capture(rehearse)
    model.step([0, 1], 4)
    assert model.stats == ("fallback", 1)


def test_a_refused_cuda_graph_is_not_destroyed_while_others_share_its_stream(monkeypatch):
    made = []

    class Graph:
        def __init__(self):
            made.append(weakref.ref(self))

        def replay(self):
            pass  # so its results go stale, and the check refuses it

    for name in ("device", "Stream", "stream", "synchronize", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    runner = GraphRunner("cpu")
    monkeypatch.setattr(graphs, "_record_emulated", runner._record_cuda)
    runner.capture(lambda trial: [runner.run(torch.neg, torch.tensor([1.0 + trial]))])
    assert runner.run(torch.neg, torch.ones(1)) == -1 and runner.mode == "fallback"
    gc.collect()
    assert [graph() is not None for graph in made] == [True]


def test_a_graph_that_the_check_has_not_really_tried_is_dropped(caplog):
    brief, partial = Totals(), Totals()

    def one_step(trial):
        brief.totals.zero_()
        yield brief.step([trial], 1)

    def one_shape_at_first_only(trial):
        yield from partial.rehearse(trial)
        if not trial:
            partial.step([0], 1)

    brief.runner.capture(one_step)
    partial.runner.capture(one_shape_at_first_only)
    assert "must last two steps" in caplog.text and "could not be checked" in caplog.text
    for model, slots, mode in [
        (brief, [0], "fallback"),
        (partial, [0], "fallback"),
        (partial, [0, 1], "graph"),
    ]:
        model.step(slots, 1)
        assert model.runner.mode == mode
