"""What a process holds, as Linux reports it, and whether that has stayed flat."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

# The allocator keeps some freed memory. A leak of one chunk in each round passes this in ten.
MEMORY_SLACK_MB = 128


class Usage(NamedTuple):
    memory_mb: int
    descriptors: int
    threads: int

    @classmethod
    def of(cls, pid: int) -> "Usage":
        folder = Path(f"/proc/{pid}")
        sizes_kb = re.findall(
            rb"(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", (folder / "status").read_bytes()
        )
        counts = (len(list((folder / each).iterdir())) for each in ("fd", "task"))
        return cls(round(sum(map(int, sizes_kb)) * 1024 / 1e6), *counts)

    def has_more_open_than(self, other: "Usage") -> bool:
        return self.descriptors > other.descriptors or self.threads > other.threads


def start_and_end(samples: Sequence[Usage]) -> tuple[Usage, Usage]:
    """Memory comes and goes, so it is the median of the first third, and of the last."""
    third = max(1, len(samples) // 3)
    early_mb, late_mb = (
        round(median(each.memory_mb for each in part))
        for part in (samples[:third], samples[-third:])
    )
    return samples[0]._replace(memory_mb=early_mb), samples[-1]._replace(memory_mb=late_mb)


def growth(start: Usage, end: Usage) -> Iterator[str]:
    slack = Usage(MEMORY_SLACK_MB, 0, 0)
    for name, before, after, allowed in zip(Usage._fields, start, end, slack, strict=True):
        if after > before + allowed:
            yield f"{name} grew from {before} to {after}"
