"""A Wan model as a tempoact Model: the host's side of sessions whose tensors live in slots."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from functools import partial
from string import Formatter
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from tempoact.kernels.device.arena import Arena, slot_bytes
from tempoact.kernels.device.backends import capture_lock
from tempoact.kernels.device.graphs import GraphRunner
from tempoact.kernels.heavy import Footprint, HeavyModel, Preparation
from tempoact.kernels.identity import derive
from tempoact.kernels.model import Form, Tree
from tempoact.kernels.wan import checkpoint, paths, preflight, rehearsal, saved
from tempoact.kernels.wan.conditioning import Conditioner, Prompt, init_fields
from tempoact.kernels.wan.dims import CHUNK_LATENTS, FRAMES_PER_LATENT
from tempoact.kernels.wan.dit import Dit
from tempoact.kernels.wan.engine import Engine, Opening, decoder_dtype, slot_layout
from tempoact.kernels.wan.family import Action
from tempoact.kernels.wan.inputs import Input, parse_input
from tempoact.kernels.wan.options import USUAL_FORM, Options
from tempoact.kernels.wan.records import Record, check_follows, count_kept, parse_record
from tempoact.kernels.wan.sampler import LEVELS
from tempoact.kernels.wan.weights import decoder_shapes

Result = TypeVar("Result")

_STATE_FORMAT = 1  # raise it when older exports could no longer be continued


@dataclass
class State:
    slot: int
    seed: int
    prompt: Prompt
    opening: Opening | None  # until the first chunk is committed
    chunk: int = 0  # the number of chunks made
    start: int = 0  # the latest one's first latent frame
    end: int = 0  # and the next one's
    base: int = 0  # the frame that the latest one saw at position 0
    action: Action = None  # its action
    event: str = ""  # and its event
    noise: Tensor | None = None  # for the next one, if it has been drawn

    @property
    def length(self) -> int:
        """The latest chunk's, in latent frames."""
        return self.end - self.start


@dataclass
class _Contents:
    """What a slot holds. It can be ahead of the session's state, after a step that failed."""

    prompt: Prompt | None = None
    event: str = ""
    base: int | None = 0  # that the anchors are placed for

    def has(self, prompt: Prompt, event: str) -> bool:
        return self.prompt is prompt and self.event == event


class WanWorld(HeavyModel):
    name: ClassVar[str]  # as a config's `model` gives it
    chunk_items = USUAL_FORM.items
    example_inputs = tuple({"keys": keys} for keys in ("W", "WJ", "WA", "L", "SD", "", "I", "WK"))

    graphs: GraphRunner
    engine: Engine

    def __init__(self, options: Options) -> None:
        self.options = options
        self.init_fields = init_fields(self.options)
        self.rate, self.controls = options.family.rate, options.family.controls
        self.recovery = self.options.recovery
        self._forms, self._shortest = self.options.forms, min(self.options.lengths)
        self.forms = self._forms if len(self._forms) > 1 else ()
        # `step` writes only what a retry would overwrite, unless a shorter chunk may come next.
        self.steps_in_place = len(self.options.lengths) > 1
        self.opening_items = options.prefilled_frames
        self.kept_records = count_kept(options)

    def preflight(self, device: str) -> Footprint:
        preflight.check(self.options, torch.device(device))
        return preflight.footprint(self.options, torch.device(device))

    @torch.inference_mode()
    def load(self, device: str) -> None:
        options, dims, settings = self.options, self.options.dims, self.options.settings
        self.device = torch.device(device)
        self.dtype = paths.token_dtype(options, self.device)
        self._paths = paths.choose(options, self.device, self.dtype)  # before the download
        self.fast_paths = self._paths.names
        source = checkpoint.Checkpoint(options, self.device)
        dit = source.weights(options.dit_shapes, options.family.dit_file)
        decoder = source.weights(decoder_shapes(dims), *checkpoint.TAEHV_FILES)
        self.conditioner = Conditioner(options, source, self.device, self.dtype)
        if self.conditioner.needs_picture:
            self.required_init_fields = ("image",)
            # Only for timing an opening. No player gets it, because the field is required.
            self.example_init = {"image": np.full((32, 32, 3), 128, np.uint8)}
        self._dit = Dit(dit, options, self._paths)
        dtype = decoder_dtype(self.dtype, self.device)
        self._decoder = {name: _channels_last(x.to(dtype)) for name, x in decoder.items()}
        self._layout = slot_layout(dims, settings, self._paths, self.device)
        self._fingerprint = _identify(self.name, options, self.dtype, source)
        self._allocate(0)

    def reserve(self, slots: int) -> None:
        assert not self.engine.arena.taken, "reserve() was called while sessions are open"
        self._allocate(0)  # the old arena and its graphs must go before the new one can fit
        if self.device.type == "cuda":
            with capture_lock:
                torch.cuda.empty_cache()
        self._allocate(slots)

    def warm_up(self, max_batch: int, cuda_graphs: bool) -> None:
        settings = self.options.settings
        image = np.zeros((settings.height, settings.width, 3), np.uint8)
        samples = {"prompt": "", "image": image, "references": [image] * settings.references}
        self.close(self.open({field: samples[field] for field in self.init_fields}, 0))
        slots, forms = self.engine.arena.slots, self._forms
        if self.device.type == "cpu" and not cuda_graphs:  # where a new shape costs a few ms
            forms = [USUAL_FORM]
        singly = [form for form in forms if self._runs_singly(form.items // FRAMES_PER_LATENT)]
        batched = [form for form in forms if form not in singly]
        # Slots with graphs of their own are all rehearsed, though their sessions run singly.
        rehearsals = [(slots, singly), *((n, batched) for n in range(min(max_batch, slots), 0, -1))]
        play = partial(rehearsal.play, self, has_slot_graphs=bool(self._slot_engines))
        for rehearse in (partial(play, n, chosen) for n, chosen in rehearsals if chosen):
            if cuda_graphs:
                self.graphs.capture(rehearse)
            else:
                list(rehearse(trial=0))

    def state_bytes(self) -> int:
        return slot_bytes(self._layout)

    def accepts(self, version: str) -> bool:
        is_of_family = version.startswith(f"{self.name}:")
        return is_of_family and any(fnmatchcase(version, each) for each in self.options.accepts)

    def fingerprint(self) -> str:
        return self._fingerprint

    @torch.inference_mode()
    def open(self, init: Tree, seed: int) -> State:
        seed = int(seed) % saved.SEEDS
        return self.begin(seed, *self.conditioner.open(init, seed))

    def begin(self, seed: int, prompt: Prompt, opening: Opening | None) -> State:
        """Open a session whose prompt and pictures are already encoded."""
        slot = self.engine.arena.take()
        self._contents[slot] = _Contents()
        return State(slot, seed, prompt, opening, end=self.options.prefilled_frames)

    def close(self, state: State) -> None:
        del self._contents[state.slot]
        self.engine.arena.release(state.slot)

    def reseed(self, state: State, seed: int) -> State:
        return replace(state, seed=int(seed) % saved.SEEDS, noise=None)

    def check_input(self, value: Tree) -> None:
        parse_input(value, self.options)

    def preparation(
        self, work: Literal["open", "step", "redo"], state: State, value: Tree
    ) -> Preparation | None:
        """Encoding a new text takes up to a second."""
        if not self.conditioner.encode_text:
            return None
        if work == "open":
            return self.conditioner.preparation(self.conditioner.read_init(value)[1], None)
        given = (parse_record if work == "redo" else parse_input)(value, self.options)
        text = None if given.prompt == state.prompt.text else given.prompt
        is_written = text is None and self._contents[state.slot].has(state.prompt, given.event)
        return None if is_written else self.conditioner.preparation(text, given.event)

    def batch_key(self, state: State) -> int:
        """A first chunk is unlike the rest. Sessions that run singly would only wait in a batch."""
        return state.slot if self._runs_singly(self._shortest) else state.chunk == 0

    @torch.inference_mode()
    def step(
        self, states: list[State], inputs: list[Tree], form: Form = USUAL_FORM
    ) -> list[tuple[State, dict[str, Any]]]:
        if form not in self._forms:
            raise ValueError(f"{form} is not enabled by chunk_frames and denoising_steps")
        length, levels = form.items // FRAMES_PER_LATENT, LEVELS[form.effort]
        if length < CHUNK_LATENTS and any(state.opening for state in states):
            raise ValueError("a session's first chunk cannot be a short one")
        parsed = [parse_input(value, self.options) for value in inputs]
        advanced = [self._advance(*pair, length) for pair in zip(states, parsed, strict=True)]
        noise = {s.slot: self.noise(s) if s.noise is None else s.noise for s in states}
        outputs: dict[int, dict[str, Any]] = {}
        for engine, batch in self._split(advanced):
            draws = torch.stack([noise[s.slot][level, :length] for s in batch for level in levels])
            frames = self._run(engine.step, batch, torch.unflatten(draws, 0, (len(batch), -1)))
            outputs |= {state.slot: {"frames": x} for state, x in zip(batch, frames, strict=True)}
        return [(state, outputs[state.slot]) for state in advanced]

    def noise(self, state: State) -> Tensor:
        """The next chunk's draws, of which each form takes a part.

        They are made outside any graph, whose generator is shared.
        """
        return self.conditioner.noise(state.seed, state.chunk)

    def latents(self, state: State) -> Tensor:
        """The latest chunk's, until the next overwrites them."""
        return self.engine.arena["latents"][state.slot, : state.length]

    @torch.inference_mode()
    def commit(self, states: list[State]) -> None:
        self._refresh(states)
        for state in states:
            # A GPU is still busy with the refresh, so drawing now costs no time.
            state.noise = self.noise(state)

    @torch.inference_mode()
    def record(self, state: State) -> Tree:
        # The refresh rounds the latents to the model's type, but the decoder reads all their bits.
        dtype = torch.float32 if self.recovery == "replay" else self.dtype
        # They stay on the device, so that nothing here waits for the step.
        latents = self.latents(state).to(dtype, copy=True)
        numbers = state.seed, state.chunk - 1, state.start, state.base, state.action
        return Record(*numbers, state.prompt.text, state.event, latents).to_plain()

    @torch.inference_mode()
    def redo(self, states: list[State], records: list[Tree]) -> list[State]:
        checked = [parse_record(record, self.options) for record in records]
        for s, record in zip(states, checked, strict=True):
            check_follows(record, s.seed, s.chunk, s.end, s.base, self.options.settings)
        return self.redo_checked(states, checked)

    def redo_checked(self, states: list[State], records: list[Record]) -> list[State]:
        advanced, latents = [], {}
        for state, record in zip(states, records, strict=True):
            # After a gap, the ring's stale frames stand in for the missing ones until evicted.
            skipped = replace(state, chunk=record.chunk, end=record.start, base=record.base)
            value = Input(record.action, record.prompt, record.event)
            advanced.append(self._advance(skipped, value, len(record.latents)))
            latents[state.slot] = record.latents.float()
        for _, batch in self._split(advanced):  # it has no attention, so any slot's graph serves
            recall = self._engines[batch[0].length].recall
            self._run(recall, batch, torch.stack([latents[s.slot] for s in batch]))
        self._refresh(advanced)
        return advanced

    def live_views(self, state: State, shortest: int | None = None) -> dict[str, Tensor]:
        """What a next chunk reads of its state, if that has at least so many latent frames."""
        if state.opening:
            return {name: x for name, x in state.opening._asdict().items() if x.numel()}
        return self.engine.live_views(state.slot, state.end, shortest or self._shortest)

    def export(self, state: State) -> Tree:
        views = self.live_views(state)
        position = saved.Position(state.end, state.base, self._shortest)
        session = saved.Saved(state.seed, state.chunk, *state.prompt, views, position)
        return session.to_plain()

    @torch.inference_mode()
    def restore(self, exported: Tree) -> State:
        session = saved.parse(exported, self.options, self.dtype)
        embedding = session.prompt_embedding.to(self.device, copy=True)
        opening = None if session.chunk else self.conditioner.blank_opening()
        state = self.begin(session.seed, Prompt(session.prompt, embedding), opening)
        state.chunk = session.chunk
        state.end, state.base, shortest = session.position
        try:
            saved.copy_tensors(session.tensors, self.live_views(state, shortest))
            if shortest > self._shortest:
                self.engine.cache.fill_unsaved(state.slot, state.end, shortest)
        except BaseException:
            self.close(state)
            raise
        if state.chunk:
            self._contents[state.slot].base = None  # only the anchors' originals were saved
        return state

    def _allocate(self, slots: int) -> None:
        arena = Arena(self._layout, slots, self.device)
        self.engine = Engine(self._dit, self._decoder, arena, self.options, self._paths)
        short = {length: self.engine.for_length(length) for length in range(1, CHUNK_LATENTS)}
        self._engines = short | {CHUNK_LATENTS: self.engine}
        own_graphs = range(slots if self._paths.attention.by_slot else 0)
        self._slot_engines = [self.engine.for_full_slot(slot) for slot in own_graphs]
        self.graphs = GraphRunner(self.device)
        self._contents: dict[int, _Contents] = {}

    def _refresh(self, states: list[State]) -> None:
        for engine, batch in self._split(states):
            self._run(engine.commit, batch)
        for state in states:
            self.engine.cache.keep_anchors(state.slot, state.start, state.end)
            state.opening = None

    def _advance(self, state: State, value: Input, length: int) -> State:
        """The state after the next chunk. This makes the slot ready for that chunk."""
        settings, family = self.options.settings, self.options.family
        contents = self._contents[state.slot]
        action, text, event = value
        prompt = state.prompt
        if text is not None and text != prompt.text:
            prompt = self.conditioner.prompt(text)
        if not contents.has(prompt, event):
            contents.prompt = None
            self.engine.write_prompt(state.slot, self.conditioner.text_rows(prompt, event))
            contents.prompt, contents.event = prompt, event
        if state.opening and family.prefills:
            slots, actions = torch.tensor([state.slot]), family.stack_actions([action], 1, True)
            opening = (x[None] for x in state.opening)
            self.graphs.run_eagerly(self.engine.prefill, slots, actions, *opening)
            self.engine.cache.keep_anchors(state.slot, 0, 1)
            contents.base = 0
        end = state.end + length
        base = settings.rebase(state.base, end)
        if contents.base != base and settings.rows(settings.sinks):
            contents.base = None
            self.graphs.run(self.engine.cache.move_anchors, *torch.tensor([[state.slot], [base]]))
            contents.base = base
        moved = replace(state, chunk=state.chunk + 1, start=state.end, end=end, base=base)
        moved.prompt, moved.action, moved.event, moved.noise = prompt, action, event, None
        return moved

    def _split(self, states: list[State]) -> list[tuple[Engine, list[State]]]:
        """The calls that serve a batch. Only in a redo can its chunks differ in length."""
        calls, window = [], self.options.settings.window
        # In this order, a CPU's attention takes several sessions in one call.
        states = sorted(states, key=lambda state: state.slot)
        for length, engine in self._engines.items():
            batch = [state for state in states if state.length == length]
            if self._runs_singly(length):
                own = self._slot_engines
                calls += [(own[s.slot] if s.end >= window else engine, [s]) for s in batch]
            elif batch:
                calls.append((engine, batch))
        return calls

    def _runs_singly(self, length: int) -> bool:
        """A short chunk gains more from a batch than from its slot's own graphs."""
        return bool(self._slot_engines) and length == CHUNK_LATENTS

    def _run(
        self, function: Callable[..., Result], states: Sequence[State], *more: Tensor
    ) -> Result:
        """Call the engine for the latest chunk of each state."""
        openings = [state.opening for state in states if state.opening]
        numbers = torch.tensor([[s.slot for s in states], [s.start for s in states]])
        actions = [state.action for state in states]
        stacked_actions = self.options.family.stack_actions(
            actions, states[0].length, bool(openings)
        )
        arguments = *numbers, stacked_actions, *more
        if not openings:
            return self.graphs.run(function, *arguments)
        assert len(openings) == len(states), "the batch mixes first chunks with later ones"
        stacked = (torch.stack(parts) for parts in zip(*openings, strict=True))
        return self.graphs.run_eagerly(function, *arguments, *stacked)


def _identify(
    name: str, options: Options, dtype: torch.dtype, source: checkpoint.Checkpoint
) -> str:
    """The name covers what reads a state. The rest adds what makes one of texts and pictures."""
    tables = options, options.dims, options.settings, options.family
    values = {each.name: getattr(table, each.name) for table in tables for each in fields(table)}
    values |= {"token_dtype": dtype, "fp8": " fp8" if options.dtype == "fp8" else ""}
    identity = options.family.identity.format(
        **values, state_format=_STATE_FORMAT, digests=sorted(source.digests.items())
    )
    named = {field for _, field, _, _ in Formatter().parse(options.family.identity)}
    named |= {"text_encoder", "image_encoder", "prompt_prefix"}
    parts = {f"the option {key}": repr(values[key]) for key in values if key in named}
    name = f"{name}:{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    return derive(name, parts | source.parts, name_covers_state=options.text_encoder == "none")


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
