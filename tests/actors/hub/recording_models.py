"""Models with records, whose output shows every input that their state remembers."""

import os
import time

import numpy as np

import tempoact


class Diary(tempoact.Model):
    """It remembers its `init`, its first input and its last three, as attention would."""

    rate = 50
    recovery = "rebuild"
    kept_records = (1, 3)

    def open(self, init, seed):
        pad = np.zeros(init.get("pad_bytes", 0), np.uint8)
        return {"name": [init["name"], seed], "index": 0, "seen": [], "pad": pad}

    def step(self, states, inputs):
        stepped = [self.add(*each, each[0]["index"]) for each in zip(states, inputs, strict=True)]
        return [(state, {"name": state["name"], "seen": state["seen"]}) for state in stepped]

    def record(self, state):
        return {"index": state["index"] - 1, "value": state["seen"][-1]}

    def redo(self, states, records):
        for record in records:
            if record["value"] == "unreadable":
                raise ValueError("this record is unreadable")
            if record["value"] == "fatal":
                os._exit(1)
        return [
            self.add(state, record["value"], record["index"])
            for state, record in zip(states, records, strict=True)
        ]

    def add(self, state, value, index):
        seen = [*state["seen"], value]
        return state | {"index": index + 1, "seen": seen[:1] + seen[1:][-3:]}

    def fingerprint(self):
        return "diary"


class ExactDiary(Diary):
    """It forgets nothing, and its steps are random, so only records can repeat them."""

    recovery = "replay"
    kept_records = None

    def step(self, states, inputs):
        return super().step(states, [[value, time.time_ns()] for value in inputs])

    def add(self, state, value, index):
        return state | {"index": index + 1, "seen": [*state["seen"], value]}


class OtherDiary(Diary):
    def fingerprint(self):
        return "another diary"
