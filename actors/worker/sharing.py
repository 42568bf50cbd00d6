"""Notices an `open` that gives sessions the same array or list, which a step then changes.

The trials refuse such a model as it starts, so this is only for one that has no examples.
"""

from typing import Any

from tempoact.errors import Error
from tempoact.kernels.contents import Contents
from tempoact.kernels.model import Model, Tree
from tempoact.kernels.state.digests import digest
from tempoact.kernels.state.ties import SHARED_FROM_OPEN, mutable_parts


class SharingWatch:
    def __init__(self, model: Model) -> None:
        # A model that has a `close` may rightly give one buffer to one session after another.
        is_watched = not model.example_inputs and type(model).close is Model.close
        places = Contents(model, "self").places if is_watched else []
        self._held = {id(x.value): x.value for x in places if any(mutable_parts(x.value, "", 0))}
        self._digests: dict[int, int] = {}  # by id, as each was when a session first got it
        self._shared: dict[str, Any] = {}

    def note_open(self, state: Tree) -> None:
        parts = mutable_parts(state, "state") if self._held else ()
        for key, path in {id(x): path for path, x in parts if id(x) in self._held}.items():
            if key in self._digests:
                self._shared[path] = self._held[key]
            else:
                self._digests[key] = _digest(self._held[key])
        self.check()

    def check(self) -> None:
        for path, value in self._shared.items():
            if _digest(value) != self._digests[id(value)]:
                raise Error("model_error", SHARED_FROM_OPEN.format(path))


def _digest(value: Any) -> int:
    return digest(value, lambda _: False)
