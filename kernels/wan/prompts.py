"""The embeddings of recent texts, which any thread may ask for."""

import threading
from collections import deque
from collections.abc import Callable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

CACHED_TEXTS = 64

Encode = Callable[[str, int], Tensor]  # a text and its most tokens, to [tokens, text_dim]


class TextCache:
    """It knows the latest texts, and all whose embeddings are still held elsewhere."""

    def __init__(self, encode: Encode, device: torch.device) -> None:
        self._encode = encode
        self._known = WeakValueDictionary[tuple[str, int], Tensor]()
        self._latest = deque[Tensor](maxlen=CACHED_TEXTS)
        self._lock = threading.Lock()
        self._stream = None
        if device.type == "cuda":  # on the steps' stream, they would queue behind the encoder
            self._steps_stream = torch.cuda.current_stream(device)
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            self._stream.wait_stream(self._steps_stream)  # which may still be loading its weights

    def knows(self, text: str, most_tokens: int) -> bool:
        return (text, most_tokens) in self._known

    def __call__(self, text: str, most_tokens: int) -> Tensor:
        # A known text takes no lock, so a step never waits for another session's new one.
        if (embedding := self._known.get((text, most_tokens))) is not None:
            return embedding
        with self._lock:
            if (embedding := self._known.get((text, most_tokens))) is None:
                embedding = self._known[text, most_tokens] = self._encode_aside(text, most_tokens)
                self._latest.append(embedding)
        return embedding

    @torch.inference_mode()
    def _encode_aside(self, text: str, most_tokens: int) -> Tensor:
        if self._stream is None:
            return self._encode(text, most_tokens)
        with torch.cuda.stream(self._stream):
            embedding = self._encode(text, most_tokens)
        self._stream.synchronize()
        embedding.record_stream(self._steps_stream)
        return embedding
