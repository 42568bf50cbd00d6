"""A model whose picture can be read back as numbers, and a page without a browser."""

import base64
import contextlib
import io
import json
import time

import numpy as np
from PIL import Image
from support import PATIENCE_S
from websockets.sync.client import connect

import tempoact

LEVEL = 16  # one step of a colour, which survives JPEG


class Dial(tempoact.Model):
    """Red counts chunks, green is turned by J and L, and blue is the first image's."""

    rate = 20
    chunk_items = 4
    example_inputs = ({"keys": "J"}, {"keys": "L"})

    def __init__(self, fields=(), side=16, noisy=False, chunks=0):
        self.init_fields, self.side, self.noisy, self.chunks = fields, side, noisy, chunks
        self.opened, self.inputs = [], []

    def forget(self):
        """The server's own trial sessions are of no interest."""
        self.opened.clear()
        self.inputs.clear()

    def open(self, init, seed):
        self.opened.append((init, seed))
        blue = int(init["image"][0, 0, 2]) if init and "image" in init else 0
        return {"chunks": 0, "turn": 8, "blue": blue}

    def check_input(self, value):
        if not set(value["keys"]) <= set("WASDIJKL"):
            raise ValueError(f"no such keys: {value['keys']}")
        if value.get("prompt", "").endswith("refuse me"):
            raise ValueError(value["prompt"])

    def step(self, states, inputs):
        self.inputs += inputs
        return [
            self._advance(state, value["keys"]) for state, value in zip(states, inputs, strict=True)
        ]

    def _advance(self, state, keys):
        turn = min(15, max(0, state["turn"] + ("L" in keys) - ("J" in keys)))
        state = state | {"chunks": state["chunks"] + 1, "turn": turn}
        shape = (self.chunk_items, self.side, self.side, 3)
        colour = (state["chunks"] % 16 * LEVEL, turn * LEVEL, state["blue"])
        video = np.full(shape, colour, np.uint8)
        if self.noisy:
            video = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        output = {"reward": np.zeros(self.chunk_items), "video": video}
        return state, tempoact.Final(output) if state["chunks"] == self.chunks else output


class Tab:
    """Speaks to the bridge as the page's script does."""

    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def receive(self):
        data = self.socket.recv(PATIENCE_S)
        if isinstance(data, str):
            if (message := json.loads(data))["type"] == "status":
                self.send("seen")
            return message
        file = io.BytesIO(data)
        chunk = json.loads(file.read(int.from_bytes(file.read(4), "big")))
        return chunk | {"files": [file.read(size) for size in chunk["sizes"]]}

    def until(self, kind, holds=lambda _: True):
        deadline = time.monotonic() + PATIENCE_S
        while (message := self.receive())["type"] != kind or not holds(message):
            assert message["type"] != "ended" and time.monotonic() < deadline, message
        return message

    def open(self, **fields):
        self.until("welcome")
        self.send("open", **{"seed": 0} | fields)
        return self.until("assigned")

    def play(self, chunks=1):
        """Take chunks, and ask for more at once."""
        self.send("input", id=1, keys="")
        for _ in range(chunks):
            chunk = self.until("chunk")
            self.send("report", index=chunk["index"], credit_s=0)
        return chunk


@contextlib.contextmanager
def open_tab(runtime, path="play", token="", **options):
    url = runtime.addresses["web"].replace("http", "ws") + path
    with connect(url, max_size=None, close_timeout=0.2, **options) as socket:
        tab = Tab(socket)
        tab.send("hello", token=token)
        yield tab


def sessions(runtime):
    with tempoact.connect(runtime.address) as client:
        return {each["id"]: each for each in client.status()["sessions"]}


def image_file(size, kind="PNG", colour=(0, 0, 200)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, kind)
    return file.getvalue()


def upload(*arguments):
    return base64.b64encode(image_file(*arguments)).decode()
