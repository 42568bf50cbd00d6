# mypy: disable-error-code="import-not-found, misc"
"""Mosec with msgpack, as its guide to tuning advises. It reads its own options."""

import os
from typing import Any

import numpy as np
from mosec import Server, Worker
from mosec.mixin import MsgpackMixin

_MAX_BATCH = int(os.environ["MAX_BATCH"])
_ACTIONS = np.ones((12, 7), np.float32)


class Free(MsgpackMixin, Worker):
    def forward(self, data: Any) -> Any:
        return [_answer(each) for each in data] if _MAX_BATCH > 1 else _answer(data)


def _answer(request: dict[str, bytes]) -> dict[str, Any]:
    return {"actions": _ACTIONS.tobytes(), "got": sum(map(len, request.values()))}


if __name__ == "__main__":
    server = Server()
    server.append_worker(Free, max_batch_size=_MAX_BATCH, max_wait_time=1)
    server.run()
