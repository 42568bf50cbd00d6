"""How soon a key shows and how long the picture freezes, on loopback and on a lossy link.

The page in headless Chromium and a program with the SDK play the demo at the same time. A press is
timed from its key event to the showing of the first frame that the model made with it. Presses come
at random moments, so that they do not fall in step with the chunks.
"""

import argparse
import json
import random
import secrets
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from tempfile import TemporaryDirectory
from threading import Timer
from typing import Any

import numpy as np
from playwright.sync_api import sync_playwright

from tempoact.actors.messages.client import Encoding
from tempoact.bench.scripting import (
    Outcome,
    at_least,
    function_process,
    make_parser,
    print_table,
    read_line,
    run_parts,
)
from tempoact.bench.speed.lossy_link import lossy_link
from tempoact.bench.speed.viewer import LATE_FRAMES, Row, find_freezes
from tempoact.runtime.serving import serve
from tempoact.sdk.blocking import connect

MOST_P95_S, MOST_FROZEN_SHARE = {"loopback": 0.45, "lossy": 0.75}, 0.005

_RATE = 12  # the demo's
_WARM_UP_PRESSES = 3  # whose latency is left out, since a first chunk is long
_HOLD_S = (0.2, 0.7)  # after a press has shown
_PATIENCE_S = 60

# The client's own figure starts in its handler. This adds the time that the event waited for that.
_SPY = """
window.latencies = [];
window.shownAt = [];
let waitedMs;
addEventListener("keydown", (event) => (waitedMs = performance.now() - event.timeStamp), true);
const dispatch = EventTarget.prototype.dispatchEvent;
EventTarget.prototype.dispatchEvent = function (event) {
  if (event.type === "frame") shownAt.push(performance.now() / 1000);
  if (event.detail?.latencyS) latencies.push(event.detail.latencyS + waitedMs / 1000);
  return dispatch.call(this, event);
};
"""


def play_page(chromium: str, address: str, token: str, seconds: float) -> Row:
    chance, presses = random.Random(0), 0
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-background-networking", "--no-proxy-server"]
        # As behind TLS, without which a browser decodes no H.264.
        flags.append(f"--unsafely-treat-insecure-origin-as-secure={address.rstrip('/')}")
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.add_init_script(_SPY)
        page.goto(f"{address}#token={token}")
        page.wait_for_selector("body[data-state=playing]")
        until = time.monotonic() + seconds
        while time.monotonic() < until or presses <= _WARM_UP_PRESSES:
            page.keyboard.down(key := "jl"[presses % 2])
            page.wait_for_function("(number) => latencies.length > number", arg=presses)
            presses += 1
            page.wait_for_timeout(1000 * chance.uniform(*_HOLD_S))
            page.keyboard.up(key)
        latencies_s, shown_at = page.evaluate("[latencies, shownAt]")
        return _summarise(page.inner_text("#codec"), latencies_s, shown_at)


def play_sdk(address: str, encoding: Encoding, seconds: float) -> None:
    """Print the figures. Presses come from another thread's timer, as from a keyboard."""
    chance = random.Random(1)
    latencies_s: list[float] = []
    shown_at: list[float] = []
    pressed: list[tuple[float, int]] = []  # when, and the input's id
    with (
        connect(address, insecure=True, timeout=_PATIENCE_S) as client,
        client.open(encoding=encoding, adaptive=True) as session,
    ):

        def press() -> None:
            pressed.append((time.monotonic(), session.send({"keys": "JL"[len(latencies_s) % 2]})))

        press()
        for frame in session.frames():
            shown_at.append(now := time.monotonic())
            if pressed and frame.input_id >= pressed[0][1]:
                latencies_s.append(now - pressed.pop()[0])
                if now >= shown_at[0] + seconds and len(latencies_s) > _WARM_UP_PRESSES:
                    break
                Timer(chance.uniform(*_HOLD_S), press).start()
    print(json.dumps(_summarise(encoding, latencies_s, shown_at)))


def _summarise(codec: str, latencies_s: list[float], shown_at: list[float]) -> Row:
    since, until = shown_at[0], shown_at[-1]
    freezes = find_freezes(shown_at, _RATE, since, until)
    quantiles = np.percentile(latencies_s[_WARM_UP_PRESSES:], [50, 95, 100]).tolist()
    return {
        "codec": codec,
        "presses": len(latencies_s) - _WARM_UP_PRESSES,
        **dict(zip(("p50_s", "p95_s", "max_s"), quantiles, strict=True)),
        "frozen_percent": 100 * freezes.total_s / (until - since),
        "stalls": int(np.sum(np.diff(shown_at) > (1 + 2 * LATE_FRAMES) / _RATE)),
        "longest_s": freezes.longest_s,
    }


def measure(
    link: str,
    ip: str | None,
    servers: AbstractContextManager[Any],
    players: AbstractContextManager[Any],
    args: argparse.Namespace,
) -> Outcome:
    """`servers` and `players` are the hosts that each run on."""
    token = secrets.token_urlsafe()
    web = {"bind": f"{ip}:0", "token": token}
    with ExitStack() as stack:
        store = stack.enter_context(TemporaryDirectory())
        with servers:
            options = {"isolation": "process", "bind": f"tcp://{ip}:0", "insecure": True}
            runtime = stack.enter_context(serve("demo", web=web, store=store, **options))
        with players:
            sdk = function_process(play_sdk, runtime.address, args.encoding, args.seconds)
            program = stack.enter_context(sdk)
            rows = {"page": play_page(args.chromium, runtime.addresses["web"], token, args.seconds)}
        rows["SDK"] = json.loads(read_line(program))
    print_table([{"link": link, "player": player, **row} for player, row in rows.items()])
    targets = {}
    for player, row in rows.items():
        name, most_s = f"{link}, {player}", MOST_P95_S[link]
        targets[f"{name}: p95 within {most_s} s"] = row["p95_s"] <= most_s
        is_smooth = row["frozen_percent"] <= 100 * MOST_FROZEN_SHARE
        targets[f"{name}: frozen for at most {MOST_FROZEN_SHARE:.1%}"] = is_smooth
    return {link: rows}, targets


def on_loopback(args: argparse.Namespace) -> Outcome:
    return measure("loopback", "127.0.0.1", nullcontext(), nullcontext(), args)


def on_lossy_link(args: argparse.Namespace) -> Outcome:
    with lossy_link(args.seed) as (near, far):
        return measure("lossy", near.ip, near, far, args)


def main(argv: Sequence[str] | None = None) -> int:
    parts = {"loopback": on_loopback, "lossy": on_lossy_link}
    parser = make_parser(__doc__, "out")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seconds", type=at_least(1.0), default=120.0, help="of each part")
    parser.add_argument("--seed", type=int, default=0, help="of the link's delays and losses")
    parser.add_argument(
        "--encoding", choices=["h264", "jpeg", "raw"], default="h264", help="the SDK's"
    )
    parser.add_argument("--chromium", default="chromium", help="the program")
    args = parser.parse_args(argv)
    if not (chromium := shutil.which(args.chromium)):
        parser.error(f"there is no {args.chromium} on PATH")
    args.chromium = chromium
    return run_parts(parts, args, "web.json")


if __name__ == "__main__":
    sys.exit(main())
