"""A policy to serve, and the robots' side of each array dialect, written without the bridges."""

import io
import threading

import msgpack
import numpy as np
from support import wait_for

import tempoact

HORIZON = 4
PATIENCE_S = 30


class Odometer(tempoact.Model):
    """Every action is the sum of all that its session has observed as an arm's state."""

    rate = 0.01  # with deadlines this far off, no batch is ever split to meet one
    chunk_items = HORIZON

    def __init__(self):
        self.seen = []
        self.opened = []
        self.stepping = threading.Event()
        self.may_step = threading.Event()
        self.may_step.set()

    def open(self, init, seed):
        self.opened.append((init, seed))
        return {"total": float((init or {}).get("start", 0))}

    def check_input(self, value):
        if _arm(value) is None:
            raise ValueError("the arm's state is missing")

    def step(self, states, inputs):
        self.seen += inputs
        self.stepping.set()
        assert self.may_step.wait(PATIENCE_S)
        return [self._act(state, each) for state, each in zip(states, inputs, strict=True)]

    def _act(self, state, observation):
        total = state["total"] + float(np.sum(_arm(observation)))
        actions = np.full((HORIZON, 2), total, np.float32)
        output = {"actions": actions, "total": np.array(total)}
        match observation.get("trick"):
            case "nan":
                actions[1, 1] = np.nan
            case "short":
                output["actions"] = actions[: int(total)]
            case "narrow":
                output["actions"] = actions[:, :1]
            case "wide":
                output["actions"] = np.tile(actions, 2)
            case "lone":
                output["actions"] = actions[0, : int(total)]
            case "list":
                output["actions"] = {"arm": actions[:, : int(total)].tolist()}
            case "error":
                output["error"] = actions
            case "final":
                output = tempoact.Final(output)
        return {"total": total}, output


class Forgetful(Odometer):
    recovery = "reopen"


def _arm(observation):
    state = observation.get("state.arm", observation.get("state"))
    return state.get("arm") if isinstance(state, dict) else state


def status(runtime):
    with tempoact.connect(runtime.address) as client:
        return client.status()


def wait_for_sessions(runtime, count):
    wait_for(lambda: len(status(runtime)["sessions"]) == count)


def npy(array):
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return {"__ndarray_class__": True, "as_npy": file.getvalue()}


def msgpack_numpy(array):
    fields = {b"type": array.dtype.str, b"data": array.tobytes()}
    if isinstance(array, np.generic):
        return {b"nd": False, **fields}
    return {b"nd": True, b"kind": b"", b"shape": array.shape, **fields}


def openpi(array):
    if isinstance(array, np.generic):
        return {b"__npgeneric__": True, b"data": array.item(), b"dtype": array.dtype.str}
    fields = {b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}
    return {b"__ndarray__": True, **fields}


def unpack(frame, dialect):
    """Like the real clients, this leaves another dialect's array as a plain map."""

    def read(value):
        if dialect is npy and "__ndarray_class__" in value:
            return np.load(io.BytesIO(value["as_npy"]), allow_pickle=False)
        if dialect is msgpack_numpy and b"nd" in value:
            return np.ndarray(value[b"shape"], value[b"type"], value[b"data"])
        if dialect is openpi and b"__ndarray__" in value:
            return np.ndarray(value[b"shape"], value[b"dtype"], value[b"data"])
        return value

    return msgpack.unpackb(frame, object_hook=read)
