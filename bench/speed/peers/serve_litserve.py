# mypy: disable-error-code="import-not-found, misc"
"""LitServe with its fast queue. It takes numbers as JSON, and images as uploaded files."""

import os
import sys
from typing import Any

import litserve

_MAX_BATCH = int(os.environ["MAX_BATCH"])
_ACTIONS = [[1.0] * 7] * 12


class Free(litserve.LitAPI):
    def setup(self, device: str) -> None:
        pass

    def decode_request(self, request):  # type: ignore[no-untyped-def]  # a type would be a schema
        return sum(4 * len(x) if type(x) is list else len(x.file.read()) for x in request.values())

    def predict(self, sizes: Any) -> Any:
        return sizes

    def encode_response(self, size):  # type: ignore[no-untyped-def]
        return {"actions": _ACTIONS, "got": size}


if __name__ == "__main__":
    api = Free(max_batch_size=_MAX_BATCH, batch_timeout=0.001 if _MAX_BATCH > 1 else 0.0)
    server = litserve.LitServer(api, accelerator="cpu", fast_queue=True)
    server.run("127.0.0.1", int(sys.argv[-1]), log_level="warning", generate_client_file=False)
