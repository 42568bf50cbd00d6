"""ABot-World as a tempoact Model: the host's side of sessions whose tensors live in slots."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from tempoact.kernels.abot import checkpoint, inputs, saved
from tempoact.kernels.abot.conditioning import Conditioner, Prompt, init_fields
from tempoact.kernels.abot.dims import CHUNK_LATENTS, FRAMES_PER_LATENT
from tempoact.kernels.abot.dit import Dit
from tempoact.kernels.abot.engine import Engine, Opening, decoder_dtype, slot_layout
from tempoact.kernels.abot.options import Options
from tempoact.kernels.abot.weights import decoder_shapes, dit_shapes
from tempoact.kernels.arena import Arena, slot_bytes
from tempoact.kernels.device import capture_lock
from tempoact.kernels.graphs import GraphRunner
from tempoact.kernels.model import Model, Tree

Result = TypeVar("Result")

_STATE_FORMAT = 1  # raise it when `export`, the cache's layout or the noise changes


@dataclass
class State:
    slot: int
    seed: int
    prompt: Prompt
    opening: Opening | None  # until the first chunk is committed
    chunk: int = 0  # the number of chunks made
    action: int = 0  # the key state of the latest


class AbotWorld(Model):
    """Takes the keys of a config's [model_options]; the defaults are the released 5B model's."""

    rate = 12
    chunk_items = CHUNK_LATENTS * FRAMES_PER_LATENT
    example_inputs = tuple({"keys": keys} for keys in ("W", "WJ", "WA", "L", "SD", "", "I", "WK"))

    graphs: GraphRunner
    engine: Engine

    def __init__(self, **options: Any) -> None:
        self.options = Options.parse(options)
        self.init_fields = init_fields(self.options)
        if self.options.image_encoder == "wan":
            # The runtime plans an opening's time and memory by this, and the encoder sets both.
            self.example_init = {"image": np.full((32, 32, 3), 128, np.uint8)}

    @torch.inference_mode()
    def load(self, device: str) -> None:
        options, dims, settings = self.options, self.options.dims, self.options.settings
        self.device = torch.device(device)
        narrow = (
            self.device.type != "cpu" if options.dtype == "auto" else options.dtype != "float32"
        )
        self.dtype = torch.bfloat16 if narrow else torch.float32
        source = checkpoint.Checkpoint(options, self.device)
        dit = source.weights(dit_shapes(dims), checkpoint.DIT_FILE)
        decoder = source.weights(decoder_shapes(dims), *checkpoint.TAEHV_FILES)
        self.conditioner = Conditioner(options, source, self.device, self.dtype)
        self._dit = Dit(dit, dims, settings, self.dtype, options.compile)
        dtype = decoder_dtype(self.dtype, self.device)
        self._decoder = {name: _channels_last(x.to(dtype)) for name, x in decoder.items()}
        self._layout = slot_layout(dims, settings, self.dtype, self.device)
        identity = (_STATE_FORMAT, dims, settings, self.dtype, sorted(source.digests.items()))
        self._fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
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
        for batch in range(min(max_batch, self.engine.arena.slots), 0, -1):
            if cuda_graphs:
                self.graphs.capture(partial(self._rehearse, batch))
            else:
                list(self._rehearse(batch, trial=0))

    def state_bytes(self) -> int:
        return slot_bytes(self._layout)

    def fingerprint(self) -> str:
        return f"abot-world:{self._fingerprint}"

    @torch.inference_mode()
    def open(self, init: Tree, seed: int) -> State:
        seed = int(seed) % saved.SEEDS
        return self.begin(seed, *self.conditioner.open(init, seed))

    def begin(self, seed: int, prompt: Prompt, opening: Opening | None) -> State:
        """Open a session whose prompt and pictures are already encoded."""
        return State(self.engine.arena.take(), seed, prompt, opening)

    def close(self, state: State) -> None:
        self._written_prompts.pop(state.slot, None)
        self.engine.arena.release(state.slot)

    def check_input(self, value: Tree) -> None:
        inputs.parse_input(value)

    def batch_key(self, state: State) -> bool:
        """A first chunk has other tokens and noise levels than the rest."""
        return state.chunk == 0

    @torch.inference_mode()
    def step(self, states: list[State], inputs: list[Tree]) -> list[tuple[State, dict[str, Any]]]:
        advanced = [self._advance(*pair) for pair in zip(states, inputs, strict=True)]
        noise = torch.stack([self.noise(state) for state in _by_slot(states)])
        batch = _by_slot(advanced)
        frames = self._run(self.engine.step, batch, noise)
        outputs = {state.slot: {"frames": x} for state, x in zip(batch, frames, strict=True)}
        return [(state, outputs[state.slot]) for state in advanced]

    def noise(self, state: State) -> Tensor:
        """The next chunk's draws. They are made outside any graph, whose generator is shared."""
        return self.conditioner.noise(state.seed, state.chunk)

    def commit(self, states: list[State]) -> None:
        self._run(self.engine.commit, _by_slot(states))
        for state in states:
            state.opening = None

    def export(self, state: State) -> Tree:
        views = self._live_views(state)
        return saved.Saved(state.seed, state.chunk, *state.prompt, views)._asdict()

    @torch.inference_mode()
    def restore(self, exported: Tree) -> State:
        session = saved.parse(exported, self.options.dims, self.dtype)
        embedding = session.prompt_embedding.to(self.device, copy=True)
        opening = None if session.chunk else self.conditioner.blank_opening()
        state = self.begin(session.seed, Prompt(session.prompt, embedding), opening)
        state.chunk = session.chunk
        try:
            saved.copy_tensors(session.tensors, self._live_views(state))
            if state.chunk:
                numbers = torch.tensor([[state.slot], [state.chunk]], device=self.device)
                self.engine.cache.position_anchors(*numbers)
        except BaseException:
            self.close(state)
            raise
        return state

    def _allocate(self, slots: int) -> None:
        arena = Arena(self._layout, slots, self.device)
        dims, settings = self.options.dims, self.options.settings
        self.engine = Engine(self._dit, self._decoder, arena, dims, settings)
        self.graphs = GraphRunner(self.device)
        self._written_prompts: dict[int, Prompt] = {}

    def _advance(self, state: State, value: Tree) -> State:
        action, text = inputs.parse_input(value)
        prompt = state.prompt
        if text is not None and text != prompt.text:
            prompt = self.conditioner.prompt(text)
        # Go by what the slot holds, not by `state`: a failed step may have changed it.
        if self._written_prompts.get(state.slot) is not prompt:
            self._written_prompts.pop(state.slot, None)
            self.engine.write_prompt(state.slot, prompt.embedding)
            self._written_prompts[state.slot] = prompt
        return replace(state, prompt=prompt, chunk=state.chunk + 1, action=action)

    def _run(
        self, function: Callable[..., Result], states: Sequence[State], *more: Tensor
    ) -> Result:
        """Call the engine for the latest chunk of each state."""
        numbers = zip(*((s.slot, s.chunk - 1, s.action) for s in states), strict=True)
        arguments = *torch.tensor(list(numbers)), *more
        openings = [state.opening for state in states if state.opening]
        if not openings:
            return self.graphs.run(function, *arguments)
        assert len(openings) == len(states), "the batch mixes first chunks with later ones"
        stacked = (torch.stack(parts) for parts in zip(*openings, strict=True))
        return self.graphs.run_eagerly(function, *arguments, *stacked)

    def _live_views(self, state: State) -> dict[str, Tensor]:
        if state.opening:
            return {name: x for name, x in state.opening._asdict().items() if x.numel()}
        return self.engine.live_views(state.slot, state.chunk)

    def _rehearse(self, batch: int, trial: int) -> Iterator[Tensor]:
        """Play throwaway sessions, and yield their frames and a summary of their state."""
        states: list[State] = []
        try:
            for index in range(batch):
                states.append(self.open(None, seed=trial * batch + index))
            for turn in range(2 + trial):
                keys = [
                    self.example_inputs[(s.seed + turn) % len(self.example_inputs)] for s in states
                ]
                results = self.step(states, keys)
                states = [state for state, _ in results]
                self.commit(states)
                yield from (output["frames"] for _, output in results)
                # Skip ahead, so that ages differ, windows wrap and anchors move.
                for index, state in enumerate(states):
                    state.chunk += trial * turn * (100 + index)
            for state in states:
                yield from (
                    x.sum(-1, dtype=torch.float32) for x in self._live_views(state).values()
                )
        finally:
            for state in states:  # the next trial gets other slots, which have been free longer
                self.close(state)


def _by_slot(states: list[State]) -> list[State]:
    """In this order, a CPU's attention takes several sessions in one call."""
    return sorted(states, key=lambda state: state.slot)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
