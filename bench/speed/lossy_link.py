"""Two network namespaces, and between them a link that delays and loses packets.

A process carries the packets, since not every kernel has netem. TCP at both ends is the kernel's
own, so a loss costs what it really costs. This takes Linux, root and iproute2.
"""

import fcntl
import os
import random
import select
import struct
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from tempoact.bench.namespaces import Host, lone_host
from tempoact.bench.scripting import function_process, read_line
from tempoact.errors import Error

DELAY_S, JITTER_S, LOSS = 0.04, 0.02, 0.01  # each way

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MOST_PACKET_BYTES = 2048


@contextmanager
def lossy_link(seed: int) -> Iterator[tuple[Host, Host]]:
    with (
        lone_host("192.0.2.1") as near,
        lone_host("192.0.2.2") as far,
        function_process(carry, [near.name, far.name], seed) as carrier,
    ):
        if not read_line(carrier):
            raise Error("start_failed", "a lossy link needs /dev/net/tun")
        for host in (near, far):
            host.configure(f"address add {host.ip}/24 dev tun0")
            host.configure("link set dev tun0 up")
        yield near, far


def carry(namespaces: list[str], seed: int) -> None:
    """Packets keep their order, as on one real path."""
    chance, ends = random.Random(seed), [_open_device(name) for name in namespaces]
    bound_for: dict[int, deque[tuple[float, bytes]]] = {end: deque() for end in ends}
    print("ready", flush=True)
    while True:
        due = [queue[0][0] for queue in bound_for.values() if queue]
        wait_s = max(0.0, min(due) - time.monotonic()) if due else None
        for source in select.select(ends, [], [], wait_s)[0]:
            packet = os.read(source, _MOST_PACKET_BYTES)
            if chance.random() >= LOSS:
                due_at = time.monotonic() + DELAY_S + chance.uniform(-JITTER_S, JITTER_S)
                bound_for[ends[1 - ends.index(source)]].append((due_at, packet))
        for end, queue in bound_for.items():
            while queue and queue[0][0] <= time.monotonic():
                os.write(end, queue.popleft()[1])


def _open_device(namespace: str) -> int:
    host = Host()
    host.name = namespace
    with host:
        device = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"tun0", _TUN_WITHOUT_HEADER))
    return device
