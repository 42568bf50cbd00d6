"""For chaos runs: a model whose every output can be predicted, and whose every method can fail."""

import random
import threading
from collections.abc import Callable, Hashable, Sequence
from itertools import product
from typing import Any

import numpy as np

from tempoact.kernels.heavy import HeavyModel, Preparation
from tempoact.kernels.model import Final, Form, Pause, Tree
from tempoact.sim.worker import Spend
from tempoact.sim.world import Crash

_MODULUS = 2**61 - 1
_STEPPING = ("check_input", "step", "batch_key", "record", "commit")
_METHODS = ("open", *_STEPPING, "redo", "export", "restore", "close")
_LINGERING = ("export", "restore", "close")  # these strike long after the input that asked
_WAYS = ("raise", "crash", "hang", "fault the device")

# A trigger, as an `init` or an input, makes one method fail for that session on every worker.
TRIGGERS = {-2 - number: trigger for number, trigger in enumerate(product(_METHODS, _WAYS))}
FATAL_INIT = -100  # as an `init`
TRIGGERS[FATAL_INIT] = ("fourth step", "crash")
TRIGGER_OF = {what: trigger for trigger, what in TRIGGERS.items()}
INVALID, RAISES, ENDS = TRIGGER_OF["check_input", "raise"], TRIGGER_OF["step", "raise"], -1
MILD_TRIGGERS = [  # these cost an input, a save or a move, and never the session
    TRIGGER_OF[method, "raise"]
    for method in ("check_input", "step", "batch_key", "record", "export", "close")
]

BALLAST = np.frombuffer(bytes(2**16), np.uint8)  # which is sent without a copy


FORMS = (Form(4, 2), Form(2, 2), Form(2, 1))


def advance(digest: int, values: Sequence[int], form: tuple[int, int]) -> int:
    """`values` are an input's own, if it has one, and then its events."""
    for value in (*values, *form):
        digest = (digest * 1_000_003 + value) % _MODULUS
    return digest


def shade_of(digest: int) -> int:
    """Of a chunk's frames. Shades lie far enough apart to outlast compression."""
    return 32 + digest % 7 * 32


def weights_of(pool: str, version: int = 0) -> str:
    return f"{pool} {version}"


def is_lower(weights: str, than: str) -> bool:
    return weights[:-1] == than[:-1] and weights < than


def values_in(given: Tree) -> list[int]:
    return [*([given["value"]] if "value" in given else []), *given.get("events", ())]


class PlannedError(RuntimeError):
    pass


class HashChain(HeavyModel):
    """Its state is a digest of the seed and of every input, so that no slip goes unseen."""

    rate = 8
    chunk_items = 4

    def __init__(
        self,
        chance: random.Random,
        spend: Spend,
        failure_rate: Callable[[], float],
        on_failure: Callable[[Tree, str, str, bool], None] = lambda state, method, way, triggered: (
            None
        ),
    ) -> None:
        self.heavy = False
        self.has_video = False
        self.pauses = False  # at one chunk in eight
        self.prepared_share = 0.0  # of its calls
        self.weights = "HashChain"
        self.accepts_lower = False
        self._chance = chance
        self._spend = spend
        self._failure_rate = failure_rate
        self._on_failure = on_failure
        self._device_failed = False
        # The last inputs' values, which its errors name. Here they pass for no session's data.
        self._last = threading.local()
        self._last.values = []

    def fingerprint(self) -> str:
        return self.weights

    def accepts(self, version: str) -> bool:
        return self.accepts_lower and is_lower(version, self.weights)

    def load(self, device: str) -> None:
        if self._chance.random() < 20 * self._failure_rate():
            raise self._chance.choice((PlannedError("the weights are unreadable"), Crash()))

    def preparation(self, work: str, state: Tree, value: Tree) -> Preparation | None:
        return bytes if self._chance.random() < self.prepared_share else None

    def open(self, init: Tree, seed: int) -> Tree:
        self._spend(0.005)
        self._enter("open", init, None)
        left = 3 if init == FATAL_INIT else -1  # steps before the fatal one
        digests = {"digest": np.array([seed]), "next": [0]}
        return digests | {"trigger": 0, "left": left, "weights": self.weights}

    def check_input(self, value: Tree) -> None:
        self._last.values = values_in(value)
        for each in self._last.values:
            self._enter("check_input", each, None)

    def step(
        self, states: list[Tree], inputs: list[Tree], form: Form = FORMS[0]
    ) -> Sequence[tuple[Tree, dict[str, Any]]]:
        share = form.items * form.effort / (FORMS[0].items * FORMS[0].effort)
        self._spend(self._chance.uniform(0.01, 0.02) * (1 + share * len(states)))
        results = []
        self._last.values = [value for each in inputs for value in values_in(each)]
        for state, given in zip(states, inputs, strict=True):
            before, values = int(state["digest"][0]), values_in(given)
            state["next"][0] = digest = advance(before, values, form)
            if self.steps_in_place is not False:
                state["digest"][0] = digest
            for value in values:
                self._enter("step", value, state)
            if not state["left"]:
                self._enter("fourth step", FATAL_INIT, state)
            lingers = state["trigger"] and TRIGGERS[state["trigger"]][0] in _LINGERING
            trigger = next((x for x in values if x in TRIGGERS), state["trigger"] * lingers)
            output = {"before": before, "digest": digest, "values": values, "form": list(form)}
            output |= {"weights": [state["weights"], self.weights], "prompt": given.get("prompt")}
            output |= {"x": BALLAST.reshape(form.items, -1)} if self.heavy else {}
            if self.has_video:
                output["frames"] = np.full((form.items, 16, 16, 3), shade_of(digest), np.uint8)
            stepped = state | {"trigger": trigger, "left": state["left"] - 1}
            stepped["weights"] = self.weights
            output = Pause(output) if self.pauses and not digest % 8 else output
            results.append((stepped, Final(output) if ENDS in values else output))
        return results

    def batch_key(self, state: Tree) -> Hashable:
        self._enter("batch_key", state["trigger"], state)
        return None

    def commit(self, states: list[Tree]) -> None:
        self._spend(0.003)
        for state in states:
            state["digest"][0] = 0  # so that a commit that fails half way would show
            self._enter("commit", state["trigger"], state)
            state["digest"][0] = state["next"][0]

    def export(self, state: Tree) -> Tree:
        self._enter("export", state["trigger"], state)
        return state

    def restore(self, exported: Tree) -> Tree:
        self._enter("restore", exported["trigger"], None)
        return exported

    def close(self, state: Tree) -> None:
        self._enter("close", state["trigger"], state)
        state["digest"][0] = 0

    def _enter(self, method: str, trigger: int | None, state: Tree) -> None:
        triggered_method, way = TRIGGERS.get(trigger or 0, ("", ""))
        if triggered_method != method:
            way = self._chance.choice(_WAYS) if self._chance.random() < self._failure_rate() else ""
        if way:
            self._on_failure(state, method, way, triggered_method == method)
        if method == "check_input" and way == "fault the device":
            way = "raise"  # it runs beside the other methods, so it must leave the device alone
        self._device_failed |= way == "fault the device"
        if self._device_failed and method != "check_input":
            raise PlannedError("CUDA error: device-side assert triggered")
        if way == "raise":
            raise PlannedError(f"{method} raised on {list(dict.fromkeys(self._last.values))}")
        if way:
            raise Crash(hangs=way == "hang")


class RecordingHashChain(HashChain):
    """Its digest goes wrong unless a rebuild gives it all the records that it keeps, in order."""

    kept_records = (1, 2)

    def open(self, init: Tree, seed: int) -> Tree:
        return super().open(init, seed) | {"index": 0, "owed": 0, "gapped": False}

    def step(
        self, states: list[Tree], inputs: list[Tree], form: Form = FORMS[0]
    ) -> Sequence[tuple[Tree, dict[str, Any]]]:
        results = super().step(states, inputs, form)
        for state, output in results:
            output["before"] += state["owed"]
            output["gapped"] = state["gapped"]
            last = [output[name] for name in ("before", "values", "form")]
            state.update(index=state["index"] + 1, gapped=False, last=last)
        return results

    def record(self, state: Tree) -> Tree:
        self._enter("record", state["trigger"], state)
        return {name: state[name] for name in ("index", "last", "trigger", "left", "weights")}

    def redo(self, states: list[Tree], records: list[Tree]) -> Sequence[Tree]:
        self._spend(self._chance.choice((0.004, 0.04)) * len(states))
        for state, record in zip(states, records, strict=True):
            before, values, form = record["last"]
            if record["index"] > state["index"] + 1 and state["index"] >= self.kept_records[0]:
                state.update(gapped=self.recovery == "rebuild", owed=self.kept_records[1])
            else:
                before = int(state["digest"][0])
            state["digest"][0] = 0  # so that a redo that fails half way would show
            self._enter("redo", record["trigger"], state)
            state["digest"][0] = advance(before, values, form)
            state.update(record, owed=max(0, state["owed"] - 1))
        return states
