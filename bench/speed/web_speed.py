"""How long a key press takes to reach the canvas, in headless Chromium on the demo.

A press is timed from its key event to the drawing of the first frame that the model made with it.
Presses come at random moments, so that they do not fall in step with the chunks.
"""

import random
import shutil
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from playwright.sync_api import sync_playwright

from tempoact.bench.scripting import at_least, make_parser, print_table, print_targets, write_json
from tempoact.runtime.serving import serve

MOST_P95_S = 0.5

_WARM_UP_PRESSES = 3
_HOLD_MS = (200, 700)  # after a press has shown

# The client's own figure starts in its handler. This adds the time that the event waited for that.
_SPY = """
window.latencies = [];
let waitedMs;
addEventListener("keydown", (event) => (waitedMs = performance.now() - event.timeStamp), true);
const dispatch = EventTarget.prototype.dispatchEvent;
EventTarget.prototype.dispatchEvent = function (event) {
  if (event.detail?.latencyS) latencies.push(event.detail.latencyS + waitedMs / 1000);
  return dispatch.call(this, event);
};
"""


def measure(chromium: str, presses: int) -> dict[str, Any]:
    chance = random.Random(0)
    with serve("demo", isolation="process", web={}) as runtime, sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-background-networking"]
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.add_init_script(_SPY)
        page.goto(runtime.addresses["web"])
        page.wait_for_selector("body[data-state=playing]")
        for number in range(_WARM_UP_PRESSES + presses):
            page.keyboard.down(key := "jl"[number % 2])
            page.wait_for_function("(number) => latencies.length > number", arg=number)
            page.wait_for_timeout(chance.uniform(*_HOLD_MS))
            page.keyboard.up(key)
        latencies_s = page.evaluate("latencies")[_WARM_UP_PRESSES:]
        shown = {name: page.inner_text(f"#{name}") for name in ("codec", "stalls")}
    quantiles = np.percentile(latencies_s, [50, 95, 100]).tolist()
    figures = dict(zip(("p50_s", "p95_s", "max_s"), quantiles, strict=True))
    return {"presses": len(latencies_s), **figures, **shown}


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "out")
    parser.add_argument("--presses", type=at_least(1), default=80)
    parser.add_argument("--chromium", default="chromium", help="the program")
    args = parser.parse_args(argv)
    if not (chromium := shutil.which(args.chromium)):
        parser.error(f"there is no {args.chromium} on PATH")
    row = measure(chromium, args.presses)
    met = row["p95_s"] <= MOST_P95_S
    write_json(args.out / "web.json", row | {"met": met})
    print_table([row])
    print_targets({f"p95 within {MOST_P95_S} s": met})
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
