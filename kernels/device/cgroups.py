"""The limits that Linux's control groups put on this process, as in a container.

A limit may be set on the process's own group or on any above it, in version 1 or 2 or both.
`root` is where to find /proc and /sys.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")


def free_bytes(root: Path = _ROOT) -> float:
    """What the tightest memory limit leaves. Cached files count as free, since they give way."""
    least_bytes = math.inf
    for group in _groups("memory", root):
        stat = dict(line.partition(" ")[::2] for line in _read(group / "memory.stat").splitlines())
        limits: list[str | None]
        if used := _read(group / "memory.current"):
            limits = [_read(group / "memory.max"), _read(group / "memory.high")]
            cached = [stat.get("active_file"), stat.get("inactive_file")]
        else:
            used = _read(group / "memory.usage_in_bytes")
            limits = [_read(group / "memory.limit_in_bytes"), stat.get("hierarchical_memory_limit")]
            cached = [stat.get("total_active_file"), stat.get("total_inactive_file")]
        held_bytes = max(0, int(used or 0) - sum(int(each or 0) for each in cached))
        least_bytes = min(least_bytes, min(map(_parse_limit, limits)) - held_bytes)
    return max(0, least_bytes)


def cpu_quota(root: Path = _ROOT) -> float:
    """The tightest limit on CPU time, in cores."""
    cores = math.inf
    for group in _groups("cpu", root):
        quota_us, _, period_us = _read(group / "cpu.max").partition(" ")
        quota_us = quota_us or _read(group / "cpu.cfs_quota_us")
        if period_us := period_us or _read(group / "cpu.cfs_period_us"):
            cores = min(cores, _parse_limit(quota_us) / int(period_us))
    return cores


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folders of this process's groups and of their visible ancestors."""
    paths = {}  # by the type of file system
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind in paths and (kind == "cgroup2" or controller in options):
            top, mount_point = map(_unescape, fields[3:5])
            # A container's mount starts at its own group, and may know that by another name.
            below = paths[kind].relative_to(top) if paths[kind].is_relative_to(top) else Path()
            for each in (below, *below.parents):
                yield root / mount_point.lstrip("/") / each


def _parse_limit(text: str | None) -> float:
    """No limit is spelled "max" in version 2, and -1 in version 1."""
    return int(text) if text and text.isdigit() else math.inf


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="surrogateescape").strip()
    return ""
