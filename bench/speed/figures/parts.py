"""For each table, the benchmarks that measure it, and how their reports become its rows."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tempoact.bench.speed.simulated import SLOW_HANDOFF_S

Report = dict[str, Any]
Row = tuple[str, ...]
Table = Sequence[Row]  # the first row is the head

_PEERS = Path(__file__).parents[1] / "peers/requirements.txt"
_OUR_WAYS = {"threads": "threads", "processes": "processes", "TCP": "processes over TCP"}


class Part(NamedTuple):
    commands: list[str]  # each is a script of bench/speed/, with its options
    tabulate: Callable[[Report], Table]  # raises KeyError if a benchmark has not reported


def show(values: float | Iterable[float], unit: str = "") -> str:
    """A figure, or the range of several, to three digits. A share's unit is "%"."""
    scale = 100 if unit == "%" else 1
    numbers = sorted(values) if isinstance(values, Iterable) else [values]
    ends = (f"{float(f'{round(scale * numbers[at], 3):.3g}'):,.9g}" for at in (0, -1))
    return " to ".join(dict.fromkeys(ends)) + (unit if unit in ("", "%") else f" {unit}")


def _each(rows: list[Report], key: str) -> list[float]:
    """The values of a column, whose cells may be lists."""
    return [x for row in rows for x in (row[key] if isinstance(row[key], list) else [row[key]])]


def _pick(rows: list[Report], **cells: object) -> Report:
    (row,) = (each for each in rows if cells.items() <= each.items())
    return row


def _peers(report: Report) -> Table:
    pins = dict(re.findall(r"^(\w+)==(.*)", _PEERS.read_text("utf-8"), re.MULTILINE))
    labels = {f"tempoact, {way}": f"tempoact, {label}" for way, label in _OUR_WAYS.items()}
    labels |= {name: f"{name} {pins[name.lower()]}" for name in ("Mosec", "LitServe")}
    table: list[Row] = [
        ("Server", "A small call", "1.8 MB of images", "Calls a second, 64 clients")
    ]
    for name, label in (labels | {"openpi": "openpi's protocol"}).items():
        x = report["servers"][name]
        table.append((label, show(x["small"], "ms"), show(x["images"], "ms"), show(x["many"])))
    return table


def _vectors(report: Report) -> Table:
    return [("Width", "Direct steps a CPU second", "A vector's share of that")] + [
        (str(x["width"]), show(x["direct_per_cpu_s"]), show(x["share"], "%"))
        for x in report["transformer"]
    ]


def _robots(report: Report) -> Table:
    def link(client: str, encoding: str) -> str:
        row = _pick(report["links"], client=client, encoding=encoding)
        ages = f", with actions {show(row['age_ms'], 'ms')} old" if row["age_ms"] else ""
        return f"{show(row['starved'] / row['ticks'], '%')} starve{ages}"

    tick = _pick(report["ticks"], isolation="process", rate=50)
    fast = _pick(report["fast"], case="wait_s")
    missed = show(fast["missed"] / fast["ticks"], "%")
    back_s = _pick(report["faults"], fault="drop-out")["back_after_s"]
    resumed = "stay starved" if back_s is None else f"resume {show(back_s, 's')} after its end"
    return [
        ("Control loop", "Its ticks"),
        ("At 50 Hz", f"take {show(tick['p50_us'], 'µs')}, or {show(tick['p99_us'], 'µs')} at p99"),
        ("At 500 Hz, waiting for each action", f"{missed} starve, on {fast['cores']:.2f} cores"),
        ("Two JPEG cameras on 10 Mbit/s", link("loop", "jpeg")),
        ("Two raw cameras on 40 Mbit/s", link("loop", "raw")),
        ("A plain thread in its place", link("thread", "raw")),
        ("Through a drop-out of 30 s", resumed),
    ]


def _fleets(report: Report) -> Table:
    table: list[Row] = [
        ("Fleet", "tempoact: fast arms", "All arms", "Baseline: fast arms", "All arms")
    ]
    keys = ("fast_starved", "all_starved", "rep_fast_starved", "rep_all_starved")
    return table + [
        (x["fleet"].capitalize(), *(show(x[key], "%") for key in keys)) for x in report["armory"]
    ]


def _recovery(report: Report) -> Table:
    def again(key: str) -> str:
        return f"play again after {show(_each(report[key], 'streaming_again_s'), 's')}"

    def freeze(key: str) -> str:
        return f"freeze for {show(_each(report[key], 'worst_freeze_s'), 's')}"

    return [
        ("Model", "Event", "Its streams"),
        ("Demo", "The worker is killed", again("recoveries")),
        ("Demo", "The hub is killed", freeze("hub_restarts")),
        ("2.2 GB, with records", "The worker is killed", again("rebuilds")),
        ("2.2 GB, with records", "The worker gets SIGTERM", freeze("records_sigterms")),
        ("2.2 GB, without", "The worker gets SIGTERM", freeze("snapshots_sigterms")),
    ]


def _store(report: Report) -> Table:
    def column(store: str) -> Row:
        one, many = (_pick(report["calls"], store=store, sessions=n) for n in (1, 64))
        parked = _pick(report["parked"], store=store, parked=100_000)
        return (
            show(one["named_ms"] - one["unnamed_ms"], "ms"),
            show(many["named_per_s"] / many["unnamed_per_s"], "%"),
            show(parked["worst_s"], "s"),
        )

    labels = (
        "What a name adds to a call",
        "The speed of 64 sessions, against unnamed ones",
        "The slowest first frame, with 100,000 parked",
    )
    alone = [row for row in report["failovers"] if not row["worker_killed"]]
    return [
        ("Named sessions", "SQLite", "PostgreSQL"),
        *zip(labels, column("sqlite"), column("postgres"), strict=True),
        ("Playing at a second hub, after a kill", "", show(_each(alone, "playing_again_s"), "s")),
    ]


def _video(report: Report) -> Table:
    units = {"mbit_per_s": "Mbit/s", "psnr_db": "dB", "encode_ms_per_frame": "ms"}
    table: list[Row] = [("480×832, 12 frames a second", "Bandwidth", "PSNR", "Encoding a frame")]
    for name, label in (("jpeg", "JPEG"), ("h264", "H.264")):
        row = _pick(report["encodings"], encoding=name)
        table.append((label, *(show(row[key], unit) for key, unit in units.items())))
    return table


def _web(report: Report) -> Table:
    table: list[Row] = [("The demo in Chromium", "Key to frame", "At p95", "Time frozen")]
    for link, label in (("loopback", "Loopback"), ("lossy", "80 ms round trip, 1% loss")):
        page = report[link]["page"]
        frozen = show(page["frozen_percent"] / 100, "%")
        table.append((label, show(page["p50_s"], "s"), show(page["p95_s"], "s"), frozen))
    return table


def _scale(report: Report) -> Table:
    many, idle_bytes = report["many_sessions"], report["idle_memory"]["bytes_per_session"]
    return [
        ("One hub", "Result"),
        (f"{many['admitted']:,} streams", f"frozen {show(many['stall_ratio'], '%')} of the time"),
        ("An idle session", show(idle_bytes / 1000, "kB")),
    ] + [
        (f"A {name}", f"up to {show(row['limit_chunks_per_s'])} chunks a second")
        for name, row in report["hub_limit"].items()
    ]


def _simulated(report: Report) -> Table:
    units = {"stall_ratio": "%", "action_p95_s": "s", "calls_saved": "%"}
    slow = f"Frozen, with handoffs of {SLOW_HANDOFF_S:g} s"
    head = ("Time frozen", "Key to frame, p95", "Calls saved", slow)
    table: list[Row] = [(f"Simulated on `{report['trace']}`", *head)]
    for name, runs in report["policies"].items():
        cells = [show(_each(runs["seeds"], key), unit) for key, unit in units.items()]
        label = "`latency`, adaptive" if name == "adaptive" else f"`{name}`"
        table.append((label, *cells, show(_each(runs["slow_handoffs"], "stall_ratio"), "%")))
    return table


def _kernels(report: Report) -> Table:
    return [("Batch", "Plain PyTorch", "Serving code")] + [
        (size, show(report[plain], "ms"), show(report[f"b{size}_ms"], "ms"))
        for size, plain in (("1", "plain_ms"), ("8", "plain_b8_ms"))
    ]


PARTS = {
    "peers": Part([f"peers --ways {' '.join(_OUR_WAYS)} --loads small images many"], _peers),
    "vectors": Part(["vector_speed --batches 256"], _vectors),
    "robots": Part(["control_speed --seconds 2", "link_speed --seconds 20"], _robots),
    "fleets": Part(["fleet_speed --only armory"], _fleets),
    "recovery": Part(
        [
            "recovery_speed --parts demo demo-hub records records-sigterm snapshots-sigterm"
            " --handoffs 1 --sigterms 2"
        ],
        _recovery,
    ),
    "store": Part(["store --parts calls parked failover"], _store),
    "video": Part(["video_speed --players"], _video),
    "web": Part(["web_speed --seconds 60"], _web),
    "scale": Part(["scale --only hub_limit idle_memory many_sessions"], _scale),
    "simulated": Part(["simulated"], _simulated),
    "kernels": Part(["kernel_speed --narrow --rounds 15"], _kernels),
}
