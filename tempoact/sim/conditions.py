"""For chaos runs: the faults and features that a seed chooses."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from tempoact.actors.messages.client import Encoding
from tempoact.kernels.model import Form
from tempoact.sim.flaws import Flaw
from tempoact.sim.hash_chain import ENDS, FORMS, MILD_TRIGGERS, TRIGGERS

Fault = Literal[
    "kill",
    "cut worker",
    "stop",
    "hold the GIL",
    "cut client",
    "redial",
    "lose client",
    "stop hub",
    "kill hub",
    "stale hub",
    "leave",
    "upgrade",
]
_FAULT_WEIGHTS = (30, 15, 9, 6, 14, 8, 2, 6, 14, 6, 12, 14)


@dataclass(frozen=True)
class Conditions:
    """What a seed chooses first, and a test may choose instead."""

    faults: Sequence[Fault]
    unusual_inputs: Sequence[int]  # the unusual inputs that users send
    separate_workers: bool
    pools: int
    recovery: str
    records: bool
    steps_in_place: bool | None  # None if it does, and does not say so
    forms: Sequence[Form]
    heavy: bool
    channels: bool
    max_batch: int
    jitter_s: float
    prepared_share: float
    encoding: Encoding
    robot_share: float
    awkward_share: float
    rate: float  # max_messages_per_s
    input_window: int
    autoscales: bool
    flaw: Flaw | None
    large_states: bool  # of a flawed model
    has_examples: bool  # from which its trials would have found out whether it repeats
    pauses: bool
    accepts: bool  # the states of its pool's lower versions
    hubs: int = 1  # that share the store

    @classmethod
    def draw(cls, chance: random.Random) -> "Conditions":
        return cls(
            faults=chance.choices(get_args(Fault), _FAULT_WEIGHTS, k=chance.randrange(9)),
            unusual_inputs=[ENDS, ENDS, *(TRIGGERS if chance.random() < 0.4 else MILD_TRIGGERS)],
            separate_workers=chance.random() < 0.5,
            pools=chance.choice((1, 1, 1, 2)),
            recovery=chance.choice(("replay", "replay", "replay", "rebuild", "snapshot", "reopen")),
            records=chance.random() < 0.4,
            steps_in_place=chance.choice((True, None, *[False] * 6)),
            forms=chance.choice(((), FORMS)),
            heavy=chance.random() < 0.25,
            channels=chance.random() < 0.7,
            max_batch=chance.choice((1, 4)),
            jitter_s=chance.choice((0, 0.002, 0.03)),
            prepared_share=chance.choice((0, 0, 0.2)),
            encoding=chance.choices(get_args(Encoding), (88, 9, 3))[0],
            robot_share=chance.choice((0, 0, 0.5)),
            awkward_share=chance.choice((0, 0, 0.15)),
            rate=chance.choice((math.inf, math.inf, math.inf, 10)),
            input_window=chance.choice((2, 8, 8)),
            autoscales=chance.random() < 0.3,
            flaw=chance.choice(get_args(Flaw)) if chance.random() < 0.2 else None,
            large_states=chance.random() < 0.5,
            has_examples=chance.random() < 0.5,
            pauses=chance.random() < 0.5,
            accepts=chance.random() < 0.5,
        )
