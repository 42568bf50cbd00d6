"""A model whose picture can be read back as numbers, and a page without a browser."""

import contextlib
import io
import json
import sqlite3
import time

import jwt
import numpy as np
import pytest
from PIL import Image
from support import PATIENCE_S
from websockets.sync.client import connect

import tempoact
from tempoact.bridges.web import wire
from tempoact.kernels.controls import WASD

LEVEL = 16  # one step of a colour, which survives JPEG
TIMING_INIT = {"image": np.full((4, 4, 3), 128, np.uint8), "prompt": "a hill", "mood": "calm"}
SECRET = "a secret that only the site and the bridge know"

DAY_S = 86_400
RELOAD = 4000  # the code with which a page that may return closes its socket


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
        if init and init.get("prompt") == "nowhere":
            raise ValueError("there is no such place")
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


class Keeper(Dial):
    """A Dial that can be saved and rewound, and declares controls, to get taps as events."""

    recovery, kept_records = "rebuild", (0, 1)
    controls = WASD

    def step(self, states, inputs):
        self.inputs += inputs
        taps = ["".join(tap["keys"] for tap in value.get("events", [])) for value in inputs]
        keys = [value.get("keys", "") + tapped for value, tapped in zip(inputs, taps, strict=True)]
        return list(map(self._advance, states, keys))

    def record(self, state):
        return state

    def redo(self, states, records):
        return [{key: int(record[key]) for key in states[0]} for record in records]


class Portrait(Keeper):
    """Needs a picture, and has a grey one only to be timed with."""

    required_init_fields = ("image",)
    example_init = TIMING_INIT


class Tab:
    """Speaks to the bridge as the JavaScript client does."""

    def __init__(self, socket):
        self.socket = socket
        self.welcome = self.world = self.chunk = self.reply = None  # the latest of each

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def receive(self):
        data = self.socket.recv(PATIENCE_S)
        if isinstance(data, str):
            message = json.loads(data)
        else:
            file = io.BytesIO(data)
            message = json.loads(file.read(int.from_bytes(file.read(4), "big")))
            message["parts"] = [file.read(size) for size in message["sizes"]]
        if message["type"] == "status":
            self.send("seen")
        elif message["type"] in ("welcome", "world", "chunk", "reply"):
            setattr(self, message["type"], message)
        return message

    def until(self, kind, holds=lambda _: True):
        deadline = time.monotonic() + PATIENCE_S
        while (message := self.receive())["type"] != kind or not holds(message):
            assert message["type"] != "ended" and time.monotonic() < deadline, message
        return message

    def reach(self, state):
        if not (self.world and self.world["state"] == state):
            self.until("world", lambda world: world["state"] == state)
        return self.world

    def ask(self, kind, file=b"", **fields):
        """Return the file that came in answer, or raise the refusal."""
        self.welcome = self.welcome or self.until("welcome")
        for start in range(0, len(file), wire.PIECE_BYTES):
            self.socket.send(file[start : start + wire.PIECE_BYTES])
        self.send(kind, **fields)
        pieces = []
        while (message := self.receive())["type"] not in ("reply", "ended"):
            if message["type"] == "piece":
                pieces += message["parts"]
                self.send("got", nbytes=sum(map(len, pieces)))
        if "code" in message:
            raise tempoact.Error(message["code"], message["message"])
        return b"".join(pieces)

    def change(self, kind, file=b"", **fields):
        """Ask for another session, and return the world once it is live."""
        before = self.world and self.world.get("session")
        self.ask(kind, file, **fields)
        while not self.world or self.world["state"] != "live" or self.world["session"] == before:
            self.until("world")
        return self.world

    def open(self, image=b"", **fields):
        return self.change("open", image, **{"seed": 0} | fields)

    def worlds(self):
        self.ask("worlds")
        return [each["id"] for each in self.reply["worlds"]]

    def report(self, credit_s=0):
        if self.chunk:
            self.send("report", number=self.chunk["number"], credit_s=credit_s)

    def steer(self, keys="", id=1, events=(), **value):
        self.send("input", id=id, value={"keys": keys, **value}, events=events)

    def take(self, chunks=1):
        """Take chunks, and ask for more at once."""
        for _ in range(chunks):
            self.report()
            self.until("chunk")
        return self.chunk

    def play(self, chunks=1, keys=""):
        self.steer(keys)
        return self.take(chunks)


@contextlib.contextmanager
def open_tab(runtime, path="play", token="", *, hello={}, **options):  # noqa: B006
    url = runtime.addresses["web"].replace("http", "ws") + path
    with connect(url, max_size=None, close_timeout=0.2, **options) as socket:
        tab = Tab(socket)
        tab.send("hello", token=token, **hello)
        yield tab


def sign(name="Ada", valid_s=600, secret=SECRET, **claims):
    return jwt.encode({"sub": name, "exp": time.time() + valid_s, **claims}, secret)


def colour(chunk):
    """Of a chunk of JPEG: how many chunks the Dial has made, and where it is turned to."""
    red, green, _ = Image.open(io.BytesIO(chunk["parts"][-1])).getpixel((0, 0))
    return round(red / LEVEL), round(green / LEVEL)


@contextlib.contextmanager
def refused(code, match=None):
    with pytest.raises(tempoact.Error, match=match) as caught:
        yield
    assert caught.value.code == code


def sessions(runtime):
    with tempoact.connect(runtime.address) as client:
        return {each["id"]: each for each in client.status()["sessions"]}


def let_time_pass(store, seconds):
    with contextlib.closing(sqlite3.connect(store / "sessions.sqlite")) as database, database:
        database.execute("UPDATE tempoact_sessions SET used_at = used_at - ?", [seconds])
        database.execute("UPDATE tempoact_worlds SET played_at = played_at - ?", [seconds])


def image_file(size, kind="PNG", colour=(0, 0, 200)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, kind)
    return file.getvalue()
