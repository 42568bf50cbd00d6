"""What a player of 480×832 video costs in bytes, and in the bridge's and the hub's CPU.

The frames pan over a picture by fractions of a pixel, and zoom a little, so that no frame repeats
another's pixels. Without --picture, it is drawn from overlapping discs of all sizes, which have
much the same statistics as photographs.
"""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from websockets.sync.client import connect

from tempoact.arrays import over_white, upright
from tempoact.bench.scripting import (
    at_least,
    cpu_s,
    function_process,
    make_parser,
    print_table,
    print_targets,
    read_line,
    write_json,
)
from tempoact.bench.speed.free_models import VIDEO_SHAPE, immutable
from tempoact.kernels.model import Model, Tree
from tempoact.runtime.serving import serve
from tempoact.transport.wire import h264, jpeg, video

MOST_BYTES_SHARE, MOST_LOSS_DB, MOST_CPU_MS = 1 / 3, 2.0, 10.0

_RATE, _HEIGHT, _WIDTH, _ = VIDEO_SHAPE  # a chunk is a second
_PICTURE_SIZE = (1280, 720)
_LOOP_CHUNKS = 4  # that the served model repeats
_INPUTS_PER_CHUNK = 2  # a busy player's changes of keys


def draw_picture() -> Image.Image:
    chance, (width, height) = np.random.default_rng(0), _PICTURE_SIZE
    picture = Image.new("RGB", _PICTURE_SIZE, "grey")
    draw = ImageDraw.Draw(picture)
    for radius in np.minimum(8 / np.sqrt(1 - chance.random(6000)), 250):
        x, y = chance.uniform(0, (width, height))
        colour = np.clip(chance.normal(120, 35) + chance.normal(0, 10, 3), 0, 255)
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), tuple(map(int, colour)))
    grain = chance.normal(0, 3, (height, width, 1))
    grainy = np.asarray(picture.filter(ImageFilter.GaussianBlur(1))) + grain
    return Image.fromarray(np.clip(grainy, 0, 255).astype(np.uint8))


def pan(path: str | None, chunks: int) -> Iterator[np.ndarray]:
    """The view goes round in `_LOOP_CHUNKS`, at about 15 pixels a frame."""
    picture = over_white(upright(Image.open(path))).convert("RGB") if path else draw_picture()
    picture = ImageOps.fit(picture, _PICTURE_SIZE)
    for chunk in range(chunks):
        frames = []
        for turn in 2 * np.pi * (chunk + np.arange(_RATE) / _RATE) / _LOOP_CHUNKS:
            x, y, zoom = 170 + 160 * np.cos(turn), 90 + 60 * np.sin(turn), 1.05 + np.sin(turn) / 20
            box = (x, y, x + zoom * _WIDTH, y + zoom * _HEIGHT)
            frames.append(picture.resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC, box))
        yield np.array(frames)


def compare_encodings(path: str | None, seconds: int) -> list[dict[str, Any]]:
    """Both at the default quality. PSNR is of RGB, against the model's frames."""
    encoder, decoder = h264.Encoder(_RATE, video.DEFAULT_QUALITY), h264.Decoder()
    run: list[video.Video] = []
    totals = {"jpeg": np.zeros(3), "h264": np.zeros(3)}  # bytes, seconds and squared error
    for frames in pan(path, seconds):
        started_s = time.thread_time()
        as_jpeg, names = jpeg.compress({"frames": frames})
        between_s = time.thread_time()
        as_h264, _, key = encoder.compress({"frames": frames}, key=False)
        ended_s = time.thread_time()
        run = [*([] if key else run), video.from_wire(as_h264["frames"], key=key)]
        for name, data, took_s, decoded in [
            ("jpeg", as_jpeg, between_s - started_s, jpeg.decompress(as_jpeg, names)["frames"]),
            ("h264", as_h264, ended_s - between_s, decoder.decode(run)),
        ]:
            error = np.mean(np.square(np.subtract(decoded, frames, dtype=np.float32)))
            totals[name] += np.array([data["frames"]["bytes"].nbytes, took_s, error]) / seconds
    return [
        {
            "encoding": name,
            "mbit_per_s": float(8 * nbytes / 1e6),
            "psnr_db": float(10 * np.log10(255**2 / error)),
            "encode_ms_per_frame": float(1e3 * took_s / _RATE),
        }
        for name, (nbytes, took_s, error) in totals.items()
    ]


class Panning(Model):
    rate = chunk_items = _RATE

    def __init__(self, picture: str = "") -> None:
        self._chunks = [immutable(chunk) for chunk in pan(picture, _LOOP_CHUNKS)]

    def open(self, init: Tree, seed: int) -> Tree:
        return 0

    def step(self, states: list[Tree], inputs: list[Tree]) -> Sequence[tuple[Tree, dict[str, Any]]]:
        return [(made + 1, {"frames": self._chunks[made % _LOOP_CHUNKS]}) for made in states]


def play(address: str, encoding: str) -> None:
    """Speak as a page does, and print each chunk's bytes."""
    with connect(address.replace("http", "ws") + "play", max_size=None, compression=None) as socket:

        def send(kind: str, **fields: Any) -> None:
            socket.send(json.dumps({"type": kind, **fields}))

        send("hello", h264=encoding == "h264")
        send("open", seed=0)
        ids, dry_at = count(1), 0.0
        for message in socket:
            if isinstance(message, bytes):
                chunk = json.loads(message[4 : 4 + int.from_bytes(message[:4], "big")])
                assert (chunk["codec"] == "jpeg") == (encoding == "jpeg")
                dry_at = max(dry_at, now := time.monotonic()) + len(chunk["sizes"]) / _RATE
                send("report", number=chunk["number"], credit_s=dry_at - now)
                os.write(1, b"%d\n" % len(message))
            elif json.loads(message)["type"] != "reply":
                continue
            for _ in range(_INPUTS_PER_CHUNK):
                time.sleep(0.1)  # so that each wakes the bridge
                send("input", id=next(ids), value={"keys": "W"})


def play_all(address: str, encoding: str, players: int) -> None:
    with ThreadPoolExecutor(players) as pool:
        list(pool.map(play, [address] * players, [encoding] * players))


def measure_relay(path: str | None, seconds: int, players: Sequence[int]) -> list[dict[str, Any]]:
    """This process is the bridge. All its CPU counts, and all the hub's, even that of idling."""
    options: dict[str, Any] = {"model_options": {"picture": path or ""}, "isolation": "process"}
    model, rows = "tempoact.bench.speed.video_speed:Panning", []
    for encoding, number in [(name, each) for name in ("jpeg", "h264") for each in players]:
        with (
            TemporaryDirectory() as store,
            serve(model=model, web={}, store=store, **options) as runtime,
            function_process(play_all, runtime.addresses["web"], encoding, number) as pages,
        ):
            for _ in range(3 * number):  # until their buffers are full
                int(read_line(pages))
            started = np.array([time.monotonic(), time.process_time(), cpu_s(runtime._hub_pid)])
            nbytes = sum(int(read_line(pages)) for _ in range(seconds * number))
            ended = np.array([time.monotonic(), time.process_time(), cpu_s(runtime._hub_pid)])
        took_s, bridge_s, hub_s = map(float, ended - started)
        played_s = seconds * number
        rows.append(
            {
                "encoding": encoding,
                "players": number,
                "frames_per_s": _RATE * seconds / took_s,
                "mbit_per_s": 8e-6 * nbytes / played_s,
                "bridge_ms": 1e3 * bridge_s / played_s,
                "hub_ms": 1e3 * hub_s / played_s,
            }
        )
    return rows


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "out")
    parser.add_argument("--picture", help="a photograph to pan over")
    parser.add_argument("--seconds", type=at_least(1), default=20, help="of video, in each case")
    parser.add_argument("--players", type=at_least(1), nargs="*", default=[1, 4], help="at once")
    args = parser.parse_args(argv)
    encodings = as_jpeg, as_h264 = compare_encodings(args.picture, args.seconds)
    relay = measure_relay(args.picture, args.seconds, args.players)
    targets = {
        "bytes": as_h264["mbit_per_s"] <= MOST_BYTES_SHARE * as_jpeg["mbit_per_s"],
        "quality": as_h264["psnr_db"] >= as_jpeg["psnr_db"] - MOST_LOSS_DB,
    }
    for row in (each for each in relay if each["encoding"] == "h264"):
        targets[f"CPU with {row['players']} playing"] = (
            row["bridge_ms"] + row["hub_ms"] <= MOST_CPU_MS
        )
    write_json(
        args.out / "video.json", {"encodings": encodings, "relay": relay, "targets": targets}
    )
    print_table(encodings)
    print_table(relay)
    print_targets(targets)
    return int(not all(targets.values()))


if __name__ == "__main__":
    sys.exit(main())
