"""Hosts on one Linux machine: network namespaces that reach each other and nothing else."""

import ctypes
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from tempoact.errors import Error

_CLONE_NEWNET = 0x40000000
_QUEUE_MS = 100  # of a shaped link, beyond which it drops packets


class Host:
    """As a context manager, it is where this thread, and whatever that starts, opens sockets."""

    def __init__(self, ip: str | None = None) -> None:
        self.ip = ip
        self.name = f"tempoact-{secrets.token_hex(4)}"
        self.port: Port | None = None

    def configure(self, command: str, tool: str = "ip") -> None:
        subprocess.run([tool, "-netns", self.name, *command.split()], check=True)

    def __enter__(self) -> "Host":
        self._home = Path("/proc/thread-self/ns/net").open()
        with Path("/var/run/netns", self.name).open() as namespace:
            _enter(namespace)
        return self

    def __exit__(self, *_: object) -> None:
        with self._home:
            _enter(self._home)


class Port:
    """Where a switch leads to a host. Neither host learns of what is done here, but by losses."""

    def __init__(self, switch: Host, name: str) -> None:
        self._switch = switch
        self._name = name

    def shape(self, mbit: float) -> None:
        """Limit what reaches the host."""
        bucket = f"tbf rate {mbit}mbit burst 16kb latency {_QUEUE_MS}ms"
        self._switch.configure(f"qdisc replace dev {self._name} root {bucket}", "tc")

    def plug(self) -> None:
        self._switch.configure(f"link set dev {self._name} master switch up")

    def unplug(self) -> None:
        self._switch.configure(f"link set dev {self._name} nomaster")


@contextmanager
def network(size: int) -> Iterator[list[Host]]:
    """Hosts on one switch, each with an eth0."""
    with ExitStack() as stack:
        switch = stack.enter_context(lone_host())
        switch.configure("link add name switch up type bridge")
        hosts = [stack.enter_context(lone_host(f"192.0.2.{n + 1}")) for n in range(size)]
        for n, host in enumerate(hosts):
            switch.configure(f"link add name port{n} type veth peer name eth0 netns {host.name}")
            host.port = Port(switch, f"port{n}")
            host.port.plug()
            host.configure(f"address add {host.ip}/24 dev eth0")
            host.configure("link set dev eth0 up")
        yield hosts


@contextmanager
def lone_host(ip: str | None = None) -> Iterator[Host]:
    """A host with only its loopback."""
    host = Host(ip)
    if os.geteuid() != 0:
        raise Error("start_failed", "making network namespaces takes root")
    if not shutil.which("ip"):
        raise Error("start_failed", "making network namespaces takes iproute2")
    added = subprocess.run(["ip", "netns", "add", host.name], capture_output=True, text=True)
    if added.returncode:
        text = f"this system allows no network namespaces: {added.stderr.strip()}"
        raise Error("start_failed", text)
    try:
        host.configure("link set dev lo up")
        yield host
    finally:
        subprocess.run(["ip", "netns", "delete", host.name], check=True)


def _enter(namespace: IO[str]) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
