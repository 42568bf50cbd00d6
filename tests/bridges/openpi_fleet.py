"""Several robots on the real openpi client. This runs in that client's own environment."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy

port, robots, horizon = map(int, sys.argv[1:])
in_step = threading.Barrier(robots, timeout=30)


def drive(number):
    policy = WebsocketClientPolicy("127.0.0.1", port, api_key="sesame")
    broker = ActionChunkBroker(policy, horizon)
    observation = {
        "state": np.array([number + 1, 0], np.float32),
        "images": {"cam_high": np.zeros((3, 224, 224), np.uint8)},
        "gain": np.float32(0.5),
        "prompt": "fold the towel",
    }
    report = {"metadata": policy.get_server_metadata(), "actions": []}
    try:
        policy.infer(observation | {"state": np.array([np.inf])})
    except RuntimeError as error:
        report["error"] = str(error)
    for _ in range(3 * horizon):
        in_step.wait()
        result = broker.infer(observation)
        report["actions"].append(result["actions"].tolist())
    return report | {"timing": sorted(result["server_timing"])}


with ThreadPoolExecutor(robots) as pool:
    reports = list(pool.map(drive, range(robots)))
print(json.dumps({"version": version("openpi-client"), "robots": reports}))
