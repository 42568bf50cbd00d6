"""Frames in which a missing reference shows, and a viewer that knows only the encoded bytes."""

import av
import numpy as np

import tempoact

_TILES = np.random.default_rng(0).integers(30, 226, (16, 256, 1), np.uint8)
_WALL = np.kron(_TILES, np.ones((8, 8, 3), np.uint8))
MOST_ERROR = 4  # on average, in levels. A frame that is out by one place has over 20


def pan(start, count, height=32, width=48):
    places = [3 * number % 1024 for number in range(start, start + count)]
    return np.array([_WALL[:height, x : x + width] for x in places]).reshape(-1, height, width, 3)


def error(frames, expected):
    assert frames.shape == expected.shape
    return np.abs(frames.astype(int) - expected).mean(axis=(1, 2, 3)).max()


class Pan(tempoact.Model):
    rate = 40
    chunk_items = 4
    forms = (tempoact.Form(4, 1), tempoact.Form(1, 1))

    def open(self, init, seed):
        return {"next": 0}

    def step(self, states, inputs, form=forms[0]):
        return [self._advance(state["next"], form.items) for state in states]

    def _advance(self, start, count):
        output = {"frames": pan(start, count), "numbers": np.arange(start, start + count)}
        return {"next": start + count}, output


def expected(chunk):
    return pan(int(chunk.data["numbers"][0]), chunk.items)


class Viewer:
    def __init__(self):
        self._context = av.CodecContext.create("h264", "r")

    def show(self, video):
        """Each frame must come out as it goes in."""
        frames = [self._context.decode(av.Packet(unit)) for unit in video.frames]
        pictures = np.stack([frame.to_ndarray(format="rgb24") for [frame] in frames])
        return pictures[:, : video.height, : video.width]

    def check(self, chunk):
        """Both the chunk's bytes and its decoded data must be right."""
        assert error(self.show(chunk.videos["frames"]), expected(chunk)) < MOST_ERROR, chunk
        assert error(chunk.data["frames"], expected(chunk)) < MOST_ERROR, chunk
