"""Hosts of the tests' own, or a skip where the system cannot make them."""

import os

import pytest

import tempoact
from tempoact.bench import namespaces


def network(size):
    require_namespaces()
    return namespaces.network(size)


def lone_host(ip=None):
    require_namespaces()
    return namespaces.lone_host(ip)


def require_namespaces():
    try:
        with namespaces.lone_host():
            pass
    except tempoact.Error as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(error.message)
