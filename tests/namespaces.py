"""Hosts of the tests' own, or a skip where the system cannot make them."""

import subprocess
from functools import cache

from support import require

import tempoact
from tempoact.bench import namespaces


def network(size):
    require_namespaces()
    return namespaces.network(size)


def lone_host(ip=None):
    require_namespaces()
    return namespaces.lone_host(ip)


def require_namespaces():
    need = "root, iproute2, and network namespaces with veth, bridge and tbf"
    require(not _obstacle(), f"{need}: {_obstacle()}")


@cache
def _obstacle():
    """A sandbox may allow a namespace, and not what the tests put in it."""
    try:
        with namespaces.network(1) as [host], host:
            host.port.shape(mbit=1)
    except (tempoact.Error, OSError, subprocess.CalledProcessError) as error:
        return str(error)
    return None
