"""ABot-World as the imported tempoact runs it.

`demo_release.py FOLDER` records a release's snapshots and frames. With no folder, it prints the
fingerprints of random weights, which cannot be recorded: their last bits depend on the CPU.
"""

import json
import sys
from pathlib import Path

import numpy as np

import tempoact
from tempoact.kernels.abot.model import AbotWorld

SAVED_AFTER = (0, 3)  # chunks: a state that is only an opening, and one whose window has wrapped
SEED = 7
KEYS = ("W", "WJ", "SD", "", "WL", "A")

SMALL = {
    "weights": "random",
    "dim": 32,
    "ffn_dim": 48,
    "num_layers": 2,
    "num_heads": 2,
    "latent_channels": 4,
    "text_len": 12,
    "text_dim": 8,
    "freq_dim": 8,
    "adapter_factor": 1,
    "decoder_widths": [8, 8, 8, 8],
    "encoder_width": 4,
    "height": 32,
    "width": 64,
    "window": 9,
    "reference_height": 32,
    "reference_width": 32,
}
ARRANGEMENTS = {
    "ring": {},
    "sinks": {"sinks": 3, "positions": "window", "weights_seed": 1},
    "references": {"references": 2},
}


def serve_demo():
    return tempoact.serve("demo", workers=1, max_batch=1, max_sessions=4)


def last_frame(session, index):
    chunk = session.step({"keys": KEYS[index]})
    assert chunk.index == index
    return chunk.data["frames"][-1]


def record(folder):
    frames = []
    with serve_demo() as runtime, tempoact.connect(runtime.address) as client:
        session = client.open(seed=SEED)
        for index in range(len(KEYS)):
            if index in SAVED_AFTER:
                session.save(folder / f"demo-after-{index}.safetensors")
            frames.append(last_frame(session, index))
        fingerprint = client.status()["model"]["fingerprint"]
    np.savez_compressed(folder / "demo.npz", frames=frames, fingerprint=fingerprint)


def random_fingerprints():
    found = {}
    for name, options in ARRANGEMENTS.items():
        for dtype in ("float32", "bfloat16"):
            model = AbotWorld(**SMALL | options, dtype=dtype)
            model.load("cpu")
            found[f"{name} in {dtype}"] = model.fingerprint()
    return found


if __name__ == "__main__":
    print(tempoact.__file__)
    if sys.argv[1:]:
        record(Path(sys.argv[1]))
    else:
        print(json.dumps(random_fingerprints()))
