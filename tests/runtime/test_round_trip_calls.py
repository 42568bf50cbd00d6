"""A lock-step call costs what its Python calls cost, and those can be counted without noise."""

import sys
import threading
from itertools import count, pairwise
from statistics import quantiles

import tempoact
from tempoact.bench.speed.free_models import Free

MOST_CALLS = 460  # with one for each comprehension, as before Python 3.12


def test_a_small_round_trip_makes_few_python_calls():
    calls, so_far = count(), []

    def note(_, event, __):
        if event == "call":
            next(calls)

    threading.setprofile(note)
    try:
        with tempoact.serve(model=Free) as server, tempoact.connect(server.address) as client:
            session = client.open()
            sys.setprofile(note)
            for _ in range(200):
                session.step({"want": "small"})
                so_far.append(next(calls))
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    # On a busy machine, most trips also meet a beat or a snapshot.
    lowest_tenth = quantiles((b - a for a, b in pairwise(so_far)), n=10)[0]
    assert MOST_CALLS / 2 < lowest_tenth <= MOST_CALLS
