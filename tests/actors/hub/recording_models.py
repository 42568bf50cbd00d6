"""Models with records or forms, whose output shows all that their state remembers."""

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


class Logbook(tempoact.Model):
    """Its output is all that it has been given, and in which forms."""

    rate, chunk_items = 40, 4
    forms = (tempoact.Form(4, 2), tempoact.Form(1, 2), tempoact.Form(1, 1))

    def open(self, init, seed):
        return {"numbers": [], "forms": []}

    def check_input(self, value):
        if isinstance(value, dict) and "invalid" in map(str, value.get("events", ())):
            raise ValueError("that event is invalid")

    def step(self, states, inputs, form=forms[0]):
        results = []
        for state, value in zip(states, inputs, strict=True):
            events = value.get("events", []) if isinstance(value, dict) else []
            if isinstance(value, dict) and "raises" in map(str, [*events, value.get("keys")]):
                raise RuntimeError("it raised")
            numbers = state["numbers"] + [each for each in events if isinstance(each, int)]
            state = {"numbers": numbers, "forms": [*state["forms"][-8:], list(form)]}
            results.append((state, {"input": value, **state}))
        return results
