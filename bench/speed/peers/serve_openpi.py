# mypy: disable-error-code="import-not-found"
"""openpi's WebSocket server, which answers one request at a time and has no batches."""

import sys
from typing import Any

import numpy as np
from openpi_server import WebsocketPolicyServer

_ACTIONS = np.ones((12, 7), np.float32)


class Free:
    def infer(self, observation: dict[str, np.ndarray]) -> dict[str, Any]:
        return {"actions": _ACTIONS, "got": sum(each.nbytes for each in observation.values())}


if __name__ == "__main__":
    WebsocketPolicyServer(Free(), "127.0.0.1", int(sys.argv[-1])).serve_forever()
