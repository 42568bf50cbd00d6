"""Measuring a profile, with the threads and processes that the model will be served with."""

import os
import statistics
from dataclasses import replace

from tempoact.bench.scripting import time_handoff
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.kernels.profile import FormCosts, Profile, Trial, run_trial
from tempoact.kernels.state.skeletons import state_bytes
from tempoact.runtime import children
from tempoact.runtime.importing import build_model
from tempoact.runtime.loading import choose_device, count_slots, describe_model, plan_budget
from tempoact.runtime.serving import start
from tempoact.sdk.blocking import connect

_CHUNKS = 6
_FORM_CHUNKS = 2
_ROUNDS = 3
_HANDOFFS = 5


def measure_profile(config: Config) -> Profile:
    config = replace(config, profile=None)
    # First, while this process has nothing on the device.
    handoff_s = _measure_handoff(config)
    for name, threads in children.thread_limits(config.max_workers or config.workers).items():
        os.environ.setdefault(name, threads)  # torch reads these as the model imports it
    device, model = choose_device(config, rank=0), build_model(config)
    model.load(device.name)
    info = describe_model(model)
    budget_bytes = plan_budget(model, device, config)
    max_batch = min(config.max_batch, count_slots(config, budget_bytes, model.state_bytes() or 0))
    model.reserve(max_batch)
    model.warm_up(max_batch, config.cuda_graphs)
    # In rounds, so that a spell of noise falls on every size alike.
    sizes = list(range(1, max_batch + 1)) * _ROUNDS
    trials = [run_trial(model, device, size, _CHUNKS, _FORM_CHUNKS) for size in sizes]
    calls_s = [
        [s for trial in trials[at::max_batch] for s in trial.call_s] for at in range(max_batch)
    ]
    batch_s = list(map(statistics.fmean, calls_s))
    ratios = [s / mean_s for mean_s, some in zip(batch_s, calls_s, strict=True) for s in some]
    deciles = statistics.quantiles(ratios, n=10)
    half_spread = min(0.9, (deciles[-1] - deciles[0]) / 2)
    state = model.open(model.example_init, 0)
    nbytes = model.state_bytes() or state_bytes(state)
    model.close(state)
    return Profile(
        model=info.fingerprint,
        hardware=device.describe(),
        rate=info.rate,
        chunk_items=info.chunk_items,
        batch_s=batch_s,
        effort=info.forms[0][1] if info.forms else 0,
        forms=_form_costs(info.forms[1:], [trials[at::max_batch] for at in range(max_batch)]),
        commit_share=sum(trials[0].commit_s) / sum(trials[0].call_s),
        spread=[1 - half_spread, 1 + half_spread],
        open_s=statistics.median(trial.open_s for trial in trials),
        handoff_s=handoff_s,
        state_bytes=nbytes,
        free_bytes=budget_bytes,
    )


def _form_costs(forms: list[tuple[int, int]], by_size: list[list[Trial]]) -> list[FormCosts]:
    def median_s(trials: list[Trial], at: int) -> float:
        """With so few calls, a cold one would spoil a mean."""
        return statistics.median(s for trial in trials for s in trial.forms_s[at])

    return [
        FormCosts(items, effort, [median_s(trials, at) for trials in by_size])
        for at, (items, effort) in enumerate(forms)
    ]


def _measure_handoff(config: Config) -> float:
    """Move a session to and fro between two real workers."""
    pair = replace(config, workers=2, min_workers=None, max_workers=None, max_sessions=1)
    pair = replace(pair, max_batch=1, cuda_graphs=False)
    with start(pair.for_measurement()) as runtime, connect(runtime.address, timeout=600) as client:
        about = client.describe()
        if not about["example_inputs"]:
            raise Error("bad_config", "profiling needs a model with example_inputs")
        session = client.open(about["example_init"])
        session.step(about["example_inputs"][0])
        # The first in each direction also opens a channel.
        times_s = [time_handoff(client, session) for _ in range(2 + _HANDOFFS)]
    return statistics.median(times_s[2:])
