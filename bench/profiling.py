"""Measuring a profile, with the threads and processes that the model will be served with."""

import logging
import os
import statistics
import sys
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial

from tempoact.actors.worker.outputs import Output, with_record
from tempoact.bench.scripting import status_of, time_handoff
from tempoact.config import Config
from tempoact.errors import Error, require
from tempoact.kernels.device.backends import Device
from tempoact.kernels.model import Model, Tree
from tempoact.kernels.profile import FormCosts, HandoffPath, Profile, Trial, run_trial
from tempoact.kernels.state.leaves import clone, host_buffer
from tempoact.kernels.state.skeletons import flatten, state_bytes, unflatten
from tempoact.kernels.state.snapshot import Encoder, decode
from tempoact.runtime import children
from tempoact.runtime.describing import describe_model
from tempoact.runtime.fitting import fit_config
from tempoact.runtime.importing import build_model
from tempoact.runtime.loading import choose_device, count_slots, plan_budget
from tempoact.runtime.serving import start
from tempoact.sdk.blocking import connect
from tempoact.transport.wire.payload import pack, unpack

_log = logging.getLogger("tempoact.bench")

_CHUNKS = 6
_FORM_CHUNKS = 2
_ROUNDS = 3
_HANDOFFS = 5
_PATHS: dict[str, HandoffPath] = {"zeromq": "pieces", "records": "rebuild"}  # by the status's name


def measure_profile(config: Config) -> Profile:
    config = replace(config, profile=None)
    # First, while this process has nothing on the device.
    handoff = _try_handoff(config)
    for name, threads in children.thread_limits(config.max_workers or config.workers).items():
        os.environ.setdefault(name, threads)  # torch reads these as the model imports it
    device, model = choose_device(config, rank=0), build_model(config)
    config = fit_config(model, device, config)
    model.load(device.name)
    info = describe_model(model)
    _require_examples(model.example_inputs)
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
    state, records = _play(model, device, keep_records=info.has_records)
    nbytes = model.state_bytes() or state_bytes(state)
    snapshot_s = _measure_snapshot(model, device, state)
    open_s = statistics.median(trial.open_s for trial in trials)
    model.close(state)
    redo_s = _measure_redo(model, device, records) if records else None
    handoff_s, handoff_path = handoff or _estimate_handoff(model, device, open_s, redo_s)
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
        open_s=open_s,
        handoff_s=handoff_s,
        state_bytes=nbytes,
        free_bytes=budget_bytes,
        snapshot_s=snapshot_s,
        handoff_path=handoff_path,
        recovery=info.recovery,
        redo_share=None if redo_s is None else redo_s / batch_s[0],
        kept_records=info.kept_records,
        handoff_estimated=handoff is None,
    )


def pair_shares_a_gpu(device: str) -> bool:
    """Whether two workers with this `device` in their config are on the same GPU."""
    if device == "cuda":
        return bool(require("torch", "server").cuda.device_count() == 1)
    return device.startswith("cuda")


def _require_examples(example_inputs: object) -> None:
    if not example_inputs:
        raise Error("bad_config", "profiling needs a model with example_inputs")


def _form_costs(forms: list[tuple[int, int]], by_size: list[list[Trial]]) -> list[FormCosts]:
    def median_s(trials: list[Trial], at: int) -> float:
        """With so few calls, a cold one would spoil a mean."""
        return statistics.median(s for trial in trials for s in trial.forms_s[at])

    return [
        FormCosts(items, effort, [median_s(trials, at) for trials in by_size])
        for at, (items, effort) in enumerate(forms)
    ]


def _play(model: Model, device: Device, *, keep_records: bool) -> tuple[Tree, list[Tree]]:
    """A state that has made some chunks, and their records as `redo` would get them."""
    state, records = model.open(model.example_init, 0), []
    for _ in range(_CHUNKS):
        ((state, _),) = model.step([state], [model.example_inputs[0]])
        if keep_records:
            output = with_record(
                Output(0, False, pack(None)), model.record(state), device, sys.maxsize
            )
            for wait in output.copies:
                wait()
            assert output.record is not None
            records.append(deepcopy(unpack(output.record)))
        model.commit([state])
    device.wait()
    return state, records


def _measure_snapshot(model: Model, device: Device, state: Tree) -> float:
    """Copy it as a worker does: on the device if there is room, or else into a reused buffer."""
    encoder = Encoder(flatten(model.export(state))[0], fingerprint="", index=0)
    device_bytes = sum(spec.nbytes for spec in encoder.specs if spec.on_accelerator)
    on_device = device_bytes > 0 and device.has_room_to_copy(device_bytes)
    buffer = None if on_device else host_buffer(encoder.nbytes)

    def copy() -> None:
        _, leaves = flatten(model.export(state))
        if buffer is None:
            leaves[:] = map(clone, leaves)
        else:
            encoder.fill(buffer, leaves)

    return statistics.median(_time_s(copy, device) for _ in range(_ROUNDS))


def _measure_redo(model: Model, device: Device, records: list[Tree]) -> float:
    states = [model.open(model.example_init, 0)]

    def redo(record: Tree) -> None:
        states[:] = model.redo(list(states), [record])

    times_s = [_time_s(partial(redo, record), device) for record in records]
    model.close(states[0])
    return statistics.median(times_s)


def _time_s(work: Callable[[], None], device: Device) -> float:
    started_at = time.perf_counter()
    work()
    device.wait()
    return time.perf_counter() - started_at


def _estimate_handoff(
    model: Model, device: Device, open_s: float, redo_s: float | None
) -> tuple[float, HandoffPath]:
    """The work of both ends, on the path of two workers that share a GPU, but no messages."""
    if redo_s is not None:
        return open_s + redo_s, "rebuild"
    state, _ = _play(model, device, keep_records=False)
    started_at = time.perf_counter()
    skeleton, leaves = flatten(model.export(state))
    encoder = Encoder(skeleton, fingerprint="", index=0)
    encoder.fill(buffer := host_buffer(encoder.nbytes), leaves)
    model.close(state)  # there may be only one slot
    del state, leaves
    arrived = decode(encoder.seal(buffer), fingerprint="")
    state = model.restore(unflatten(arrived.skeleton, arrived.buffers, device.name))
    device.wait()
    took_s = time.perf_counter() - started_at
    model.close(state)
    return took_s, "pieces"


def _try_handoff(config: Config) -> tuple[float, HandoffPath] | None:
    """None if two workers fail on one GPU. A fault of the model's own comes again with one."""
    if not pair_shares_a_gpu(config.device):
        return _measure_handoff(config)
    try:
        # Only a process is sure to give its memory back. Neither kind has a channel on one GPU.
        return _measure_handoff(replace(config, isolation="process"))
    except Error as error:
        _log.warning("two workers could not share the GPU, so a handoff is estimated: %s", error)
        return None


def _measure_handoff(config: Config) -> tuple[float, HandoffPath]:
    """Move a session to and fro between two real workers."""
    pair = replace(config, workers=2, min_workers=None, max_workers=None, max_sessions=1)
    pair = replace(pair, max_batch=1, cuda_graphs=False)
    with start(pair.for_measurement()) as runtime, connect(runtime.address, timeout=600) as client:
        about = client.describe()
        _require_examples(about["example_inputs"])
        session = client.open(about["example_init"])
        session.step(about["example_inputs"][0])
        # The first in each direction also opens a channel.
        times_s = [time_handoff(client, session) for _ in range(2 + _HANDOFFS)]
        path = status_of(client, "sessions", session.id)["handoff_path"]
    return statistics.median(times_s[2:]), _PATHS.get(path, "channel")
