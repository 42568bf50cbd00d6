"""A sound model, its sound variations, and one ordinary mistake of each kind."""

import os
import random
import time
import warnings
from collections import deque
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch

import tempoact


class Glider(tempoact.Model):
    rate = 10
    example_inputs = ({"push": 1.0}, {"push": -0.25})

    def open(self, init, seed):
        return {"at": np.full(2, seed + 1.0), "speed": np.zeros(2)}

    def step(self, states, inputs):
        states = [self.glide(s, each["push"]) for s, each in zip(states, inputs, strict=True)]
        return [(state, {"at": state["at"][None]}) for state in states]

    def glide(self, state, push):
        speed = state["speed"] + push + self.gust(state)
        return state | {"at": state["at"] + speed, "speed": speed}

    def gust(self, state):
        return 0.0


# Random from outside the state.


class GlobalNoise(Glider):
    def gust(self, state):
        return np.random.normal()


class TorchNoise(Glider):
    def gust(self, state):
        return float(torch.randn(()))


class OwnGenerator(Glider):
    def __init__(self):
        self.chance = np.random.default_rng(0)

    def gust(self, state):
        return self.chance.normal()


class SplitKey(Glider):
    _rng = 1

    def gust(self, state):
        self._rng = self._rng * 48271 % 2147483647
        return self._rng / 2**31


class SeedsInOpen(Glider):
    def open(self, init, seed):
        random.seed(seed)
        return super().open(init, seed)

    def gust(self, state):
        return random.random()


class DrawsByState(Glider):
    def gust(self, state):
        return np.random.normal(size=int(abs(state["at"][0])) + 1)[-1]


class NumbersItsSessions(Glider):
    opened = 0

    def open(self, init, seed):
        self.opened += 1
        return super().open(init, self.opened)


class Clock(Glider):
    def gust(self, state):
        return time.time()


class Coin(Glider):
    def gust(self, state):
        return os.urandom(1)[0] % 2


# A session's data outside its state.


class KeepsLastPush(Glider):
    def open(self, init, seed):
        self.last = 0.0
        return super().open(init, seed)

    def glide(self, state, push):
        push, self.last = push + self.last, push
        return super().glide(state, push)


class KeepsHistory(Glider):
    def __init__(self):
        self.history = []

    def gust(self, state):
        self.history.append(state["at"][0])
        return len(self.history)


class KeepsHistoryAndIsRandom(KeepsHistory):
    def gust(self, state):
        return super().gust(state) + np.random.normal()


class KeepsHistoryOfKnownWords(KeepsHistory):
    example_inputs = ("left",)

    def step(self, states, inputs):
        return super().step(states, [{"push": {"left": -1}[each]} for each in inputs])


class KeepsHidden(Glider):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("hidden", torch.zeros(()))

        def forward(self, x):
            self.hidden = self.hidden / 2 + x
            return self.hidden

    def load(self, device):
        self.net = self.Net()

    def gust(self, state):
        return float(self.net(state["at"][0]))


class KeepsFirst(Glider):
    first = None

    def gust(self, state):
        self.first = self.first or state["at"][0]
        return self.first


class Steered(Glider):
    """Sound, and takes only some inits."""

    example_init = {"wind": 2.0, "says": "go left", "gear": "low"}  # noqa: RUF012

    def open(self, init, seed):
        if init["gear"] not in ("low", "high"):
            raise ValueError("there is no such gear")
        return super().open(init, seed) | init

    def gust(self, state):
        return state["wind"]


class KeepsItsInit(Steered):
    def open(self, init, seed):
        self.wind = init["wind"]
        return super().open(init, seed)

    def gust(self, state):
        return self.wind


class KeepsItsPrompt(Glider):
    example_init = "go left"

    def open(self, init, seed):
        self.prompt = init
        return super().open(init, seed)

    def gust(self, state):
        return self.prompt.index("left") if "left" in self.prompt else 0


class SeedsItsGenerator(OwnGenerator):
    def open(self, init, seed):
        self.chance = np.random.default_rng(seed)
        return super().open(init, seed)


class ReseedsItsGenerator(Glider):
    def __init__(self):
        self.rng = torch.Generator()

    def open(self, init, seed):
        self.rng.manual_seed(seed)
        return super().open(init, seed)

    def gust(self, state):
        return float(torch.randn((), generator=self.rng))


class SeedsItsGeneratorInEachCall(ReseedsItsGenerator):
    """Sound."""

    def gust(self, state):
        self.rng.manual_seed(int(abs(state["at"][0]) * 100))
        return super().gust(state)


class SharesFromOpen(Glider):
    def __init__(self):
        self.zeros = np.zeros(2)

    def open(self, init, seed):
        return {"at": np.ones(2), "speed": self.zeros}

    def glide(self, state, push):
        state["speed"] += push
        return state | {"at": state["at"] + state["speed"]}


class SharesAView(SharesFromOpen):
    def open(self, init, seed):
        return {"at": np.ones(2), "speed": self.zeros.reshape(2)}


class SharesATensor(SharesFromOpen):
    def __init__(self):
        self.zeros = torch.zeros(2)

    def open(self, init, seed):
        return {"at": torch.ones(2), "speed": self.zeros.detach()}


class SharesFromACache(SharesFromOpen):
    def __init__(self):
        self.zeros = cache(lambda: np.zeros(2))

    def open(self, init, seed):
        return {"at": np.ones(2), "speed": self.zeros()}


class SharesInAnObject(SharesFromOpen):
    def open(self, init, seed):
        return {"at": np.ones(2), "speed": SimpleNamespace(now=self.zeros[:])}

    def glide(self, state, push):
        state["speed"].now += push
        return state


class SharesALateList(Glider):
    def open(self, init, seed):
        return {"at": np.ones(2), "speed": vars(self).setdefault("pushes", [])}

    def glide(self, state, push):
        state["speed"].append(push)
        return state


class DealsOutColumns(SharesFromOpen):
    """Sound, since no two sessions get the same."""

    def __init__(self):
        self.columns = iter(np.zeros((2, 999)).T)

    def open(self, init, seed):
        return {"at": np.ones(2), "speed": next(self.columns)}


# Batches.


class CentresBatch(Glider):
    def step(self, states, inputs):
        mean = np.mean([each["push"] for each in inputs])
        return super().step(states, [{"push": each["push"] - mean / 100} for each in inputs])


class CentresBatchAndIsRandom(CentresBatch, GlobalNoise):
    pass


class TakesFirstInput(Glider):
    def step(self, states, inputs):
        return super().step(states, [inputs[0]] * len(states))


class TakesFirstInit(Steered):
    def step(self, states, inputs):
        return super().step([each | {"wind": states[0]["wind"]} for each in states], inputs)


class TakesFirstText(Glider):
    example_inputs = ("hello",)

    def step(self, states, inputs):
        return super().step(states, [{"push": ord(inputs[0][0])}] * len(states))


class CentresBatchOfOneWind(CentresBatch, Steered):
    def batch_key(self, state):
        return state["wind"]


class SumsWholeNumbers(tempoact.Model):
    example_inputs = (1,)

    def open(self, init, seed):
        return 0

    def step(self, states, inputs):
        return [(state, {"sum": sum(inputs)}) for state in states]


class Rows(tempoact.Model):
    """Sound. Its output is a function of its input."""

    def open(self, init, seed):
        return init

    def step(self, states, inputs):
        rows = self.compute(states, inputs)
        return [(state, {"y": float(row)}) for state, row in zip(states, rows, strict=True)]

    def compute(self, states, inputs):
        return [np.sum(each) for each in inputs]


class ScalesByLargest(Rows):
    example_inputs = (np.zeros(3),)

    def compute(self, states, inputs):
        return np.sum(inputs, 1) / (np.max(inputs) + 1) * (np.min(inputs) + 1)


class TakesFirstFlag(Rows):
    example_inputs = (False,)

    def compute(self, states, inputs):
        return super().compute(states, inputs[:1] * len(inputs))


class TakesFirstAction(TakesFirstFlag):
    example_inputs = (0,)


class TakesFirstGreyPicture(TakesFirstFlag):
    example_inputs = (np.zeros((4, 4), np.uint8),)


class PadsWithAMask(Rows):
    """Sound. It refuses a pose of another length only as it steps."""

    example_inputs = ({"pose": np.zeros(3), "tokens": [5, 7]},)

    def compute(self, states, inputs):
        poses = np.stack([each["pose"] for each in inputs]) @ np.ones(3)
        return poses + self.pool([each["tokens"] for each in inputs])

    def pool(self, rows):
        return [np.mean(row) for row in rows]


class PadsWithoutAMask(PadsWithAMask):
    def pool(self, rows):
        return [sum(row) / max(map(len, rows)) for row in rows]


class PadsItsPrompt(PadsWithoutAMask):
    example_init = "go left"

    def compute(self, states, inputs):
        return self.pool([list(each.encode()) for each in states])


class ScalesByBatch(Glider):
    def step(self, states, inputs):
        return super().step(states, [{"push": each["push"] / len(inputs)} for each in inputs])


# Moves and records.


class ExportsTooLittle(Glider):
    def export(self, state):
        return state["at"]

    def restore(self, exported):
        return {"at": exported, "speed": np.zeros(2)}


class ExportsTooLittleAndIsRandom(ExportsTooLittle, GlobalNoise):
    pass


class LosesItsWindow(Glider):
    """The loss shows only once the window would have been full."""

    def open(self, init, seed):
        return super().open(init, seed) | {"window": []}

    def glide(self, state, push):
        return super().glide(state, push) | {"window": [*state["window"], push]}

    def gust(self, state):
        return float(len(state["window"]) > 5)

    def export(self, state):
        return state | {"window": []}


class Counts(Glider):
    """Its count of steps shows only after more chunks than any trial plays."""

    def open(self, init, seed):
        return super().open(init, seed) | {"steps": 0}

    def glide(self, state, push):
        return super().glide(state, push) | {"steps": state["steps"] + 1}

    def gust(self, state):
        return float(state["steps"] > 100)


class ExportsNoCount(Counts):
    def export(self, state):
        return state | {"steps": 0}


class RedoesNoCount(Counts):
    def record(self, state):
        return [state["at"], state["speed"]]

    def redo(self, states, records):
        return [s | {"at": at, "speed": v} for s, (at, v) in zip(states, records, strict=True)]


def keeping(name, start, advance, export, restore=lambda kept: kept):
    """A model with one more field, which no output shows."""

    class Keeping(Glider):
        def open(self, init, seed):
            return super().open(init, seed) | {"kept": start()}

        def glide(self, state, push):
            return super().glide(state, push) | {"kept": advance(state["kept"], push)}

        def export(self, state):
            return state | {"kept": export(state["kept"])}

        def restore(self, exported):
            return exported | {"kept": restore(exported["kept"])}

    return type(name, (Keeping,), {})


def add(kept, push):
    return kept + push / 3


def append(kept, push):
    kept.append(push)
    return kept


def add_to_first(kept, push):
    kept[0] += push
    return kept


def overlapping():
    whole = np.zeros(3)
    return [whole[:2], whole[1:]]


def in_both_libraries():
    return [array := np.zeros(2), torch.from_numpy(array)]


def with_view():
    return [whole := np.zeros(3), whole[:2]]


UNSEEN_LOSSES = [
    keeping("Narrows", lambda: np.ones(2), add, np.float32, np.float64),
    keeping("Rounds", lambda: 0.1, lambda _, push: push / 3, lambda kept: round(kept, 6)),
    keeping("DropsALargeArray", lambda: np.ones(9999), add, len, np.ones),
    keeping("DropsAList", list, append, lambda _: []),
    keeping("DropsAWindow", list, lambda kept, push: [*kept[-2:], push], lambda _: []),
    keeping("DropsATable", dict, lambda kept, _: kept | {len(kept): 1}, lambda _: {}),
    keeping("DropsAMaxlen", lambda: deque(maxlen=99), append, list, deque),
    keeping("SortsADict", lambda: {2: 0, 1: 0}, lambda x, _: x, lambda x: sorted(x.items()), dict),
    keeping("SplitsAView", with_view, add_to_first, lambda kept: [x.copy() for x in kept]),
    keeping("HasOverlappingSlices", overlapping, add_to_first, list),
    keeping("HasAnArrayAsATensor", in_both_libraries, add_to_first, list),
]


class ClosesAndExportsNoCount(ExportsNoCount):
    def close(self, state):
        pass


class RestoresNothing(Glider):
    def export(self, state):
        return [state["at"], state["speed"]]


class InSlots(Glider):
    """Sound, with as few slots as it is given."""

    def __init__(self, most=2):
        self.rows, self.free = np.zeros((most, 2, 2)), list(range(most))

    def open(self, init, seed):
        return self.restore(np.array(list(super().open(init, seed).values())))

    def restore(self, exported):
        self.rows[slot := self.free.pop(0)] = exported
        return slot

    def export(self, state):
        return self.rows[state]

    def close(self, state):
        self.free.append(state)

    def step(self, states, inputs):
        for slot, each in zip(states, inputs, strict=True):
            self.rows[slot, 1] += each["push"]
            self.rows[slot, 0] += self.rows[slot, 1]
        return [(slot, {"at": self.rows[slot, :1]}) for slot in states]


class ExportsHandle(Glider):
    def __init__(self):
        self.kept = []

    def open(self, init, seed):
        self.kept.append(super().open(init, seed))
        return len(self.kept) - 1

    def step(self, states, inputs):
        for slot, each in zip(states, inputs, strict=True):
            self.kept[slot] = self.glide(self.kept[slot], each["push"])
        return [(slot, {"at": self.kept[slot]["at"][None]}) for slot in states]


class Unexportable(Glider):
    def open(self, init, seed):
        return super().open(init, seed) | {"note": object()}


class Viewing(Glider):
    def open(self, init, seed):
        whole = np.full(4, float(seed))
        return {"whole": whole, "at": whole[:2]}

    def glide(self, state, push):
        state["whole"] += push
        return state


class ViewingAndCopying(Viewing):
    def restore(self, exported):
        return {name: array.copy() for name, array in exported.items()}


class Recording(GlobalNoise):
    """Sound, since its records hold its chance."""

    def record(self, state):
        return state

    def redo(self, states, records):
        return records


class RedoesTooLittle(Recording):
    def redo(self, states, records):
        return [s | {"at": each["at"]} for s, each in zip(states, records, strict=True)]


# Declarations.


class Misspelt(Glider):
    step_in_place = True


class MisspeltMethod(Glider):
    def warmup(self, max_batch, cuda_graphs):
        pass


class DeniesSteppingInPlace(Glider):
    steps_in_place = False

    def glide(self, state, push):
        state.update(super().glide(state, push))
        return state


class NoItemAxis(Glider):
    def step(self, states, inputs):
        return [(state, {"at": state["at"]}) for state in states]


class OnePictureInALongChunk(Glider):
    chunk_items = 64

    def step(self, states, inputs):
        return [(state, {"frames": np.zeros((32, 32, 3), np.uint8)}) for state in states]


class NoExamples(Glider):
    example_inputs = ()


# Sound, though they might seem otherwise.


class Chaotic(Glider):
    """Its rounding depends on the batch's size, and it amplifies that without limit."""

    def step(self, states, inputs):
        self.rounding = 1e-7 * (len(states) - 1)
        return super().step(states, inputs)

    def glide(self, state, push):
        return state | {"at": np.sin(state["at"] * 300 + push) + self.rounding}


class RoundsByBatchOfOneAge(Counts):
    """Within one chunk it amplifies its rounding, which a stranger of another age takes away."""

    def batch_key(self, state):
        return state["steps"]

    def step(self, states, inputs):
        return super().step(states, [{"push": x["push"] + len(states) / 100} for x in inputs])


class Table(dict):
    __getattr__ = dict.get


class NamesAlike(Glider):
    table = Table(gust=0.0)

    def __init__(self):
        self.rates, self.graph = [0.0], 0.0

    @torch.no_grad()
    def gust(self, state):
        return self.rates[0] + self.graph + self.table.gust


class Busy(Glider):
    """Has a cache, counters, a scratch buffer and a table that its states share."""

    def __init__(self):
        self.cache, self.steps, self.scratch, self.table = {}, 0, np.empty(2), np.ones(2)

    def open(self, init, seed):
        state = super().open(init, seed) | {"table": self.table}
        return state | {"start": state["at"], "first": state["at"][:1]}

    def glide(self, state, push):
        self.steps += 1
        self.scratch[:] = self.cache.setdefault(push, push * 2)
        return super().glide(state, self.scratch * state["table"])


class DropsWhatItCanSpare(Glider):
    """A move renews its id, and empties its memo and what the next step overwrites."""

    opened = 0

    def open(self, init, seed):
        return self.restore(super().open(init, seed))

    def glide(self, state, push):
        memo = state["memo"] | {int(state["at"][0]): push}
        return super().glide(state, push) | {"memo": memo, "last": push}

    def export(self, state):
        return {"at": state["at"], "speed": state["speed"]}

    def restore(self, exported):
        self.opened += 1
        return exported | {"id": self.opened, "memo": {}, "last": 0.0}


class DropsACacheAndALateField(DropsWhatItCanSpare):
    """Its examples never set the field."""

    def glide(self, state, push):
        late = {"bonus": 1} if push > 9 else {}
        return super().glide(state, push) | {"memo": state["memo"] | {push: push * 2}} | late


class Reseeds(Glider):
    def gust(self, state):
        torch.manual_seed(int(abs(state["at"][0]) * 100))
        return float(torch.randn(()))


class Ends(Glider):
    def step(self, states, inputs):
        return [(state, tempoact.Final(output)) for state, output in super().step(states, inputs)]


class NeedsItsFirstExampleFirst(Glider):
    def glide(self, state, push):
        assert push == 1 or state["speed"].any() or state["at"][0] > 2
        return super().glide(state, push)


class HalfPrecision(Glider):
    def load(self, device):
        self.weights = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).bfloat16()

    def open(self, init, seed):
        return torch.full((64,), seed + 1.0).bfloat16()

    def step(self, states, inputs):
        after = torch.tanh(torch.stack(states) @ self.weights / 8) * (1 + len(states) / 256)
        return [(row, {"at": row[None], "token": int(row.argmax())}) for row in after]


class Quantised(Glider):
    """Its activations are rounded on a scale that the whole batch sets."""

    def load(self, device):
        net = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))
        torch.nn.init.eye_(net[0].weight)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that one is deprecated and the other new
            self.ragged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
            self.net = torch.ao.quantization.quantize_dynamic(net)

    def step(self, states, inputs):
        rows = self.net(torch.tensor([[each["push"] / 3, 0.7] for each in inputs]))
        return [(state, {"at": row[None]}) for state, row in zip(states, rows, strict=True)]
