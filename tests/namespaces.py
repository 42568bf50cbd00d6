"""Hosts of the tests' own: network namespaces that reach each other and nothing else."""

import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

_CLONE_NEWNET = 0x40000000


class Host:
    """As a context manager, it is where this thread, and whatever that starts, opens sockets."""

    def __init__(self, ip=None):
        self.ip = ip
        self.name = f"tempoact-{secrets.token_hex(4)}"

    def configure(self, command):
        subprocess.run(["ip", "-netns", self.name, *command.split()], check=True)

    def __enter__(self):
        self._home = Path("/proc/thread-self/ns/net").open()
        with Path("/var/run/netns", self.name).open() as namespace:
            _enter(namespace)
        return self

    def __exit__(self, *_):
        with self._home:
            _enter(self._home)


@contextmanager
def network(size):
    """Hosts on one switch, each with an eth0."""
    with ExitStack() as stack:
        switch = stack.enter_context(lone_host())
        switch.configure("link add name switch up type bridge")
        hosts = [stack.enter_context(lone_host(f"192.0.2.{n + 1}")) for n in range(size)]
        for n, host in enumerate(hosts):
            switch.configure(f"link add name port{n} type veth peer name eth0 netns {host.name}")
            switch.configure(f"link set dev port{n} master switch up")
            host.configure(f"address add {host.ip}/24 dev eth0")
            host.configure("link set dev eth0 up")
        yield hosts


@contextmanager
def lone_host(ip=None):
    """A host with only its loopback."""
    host = Host(ip)
    if os.geteuid() != 0:
        _unavailable("making network namespaces takes root")
    if not shutil.which("ip"):
        _unavailable("making network namespaces takes iproute2")
    added = subprocess.run(["ip", "netns", "add", host.name], capture_output=True, text=True)
    if added.returncode:
        _unavailable(f"this system allows no network namespaces: {added.stderr.strip()}")
    try:
        host.configure("link set dev lo up")
        yield host
    finally:
        subprocess.run(["ip", "netns", "delete", host.name], check=True)


def _unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
