"""NCCL is pointed at the interface that has `link_host`, on a host of the test's own."""

import os
from pathlib import Path

import pytest
from namespaces import lone_host
from support import require

from tempoact.transport.tensors.endpoints import configure_nccl


@pytest.fixture
def settings_for(monkeypatch):
    def settings_for(link_host, **environment):
        with host, monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            configure_nccl(link_host, timeout_s=1)
        return environment.get("NCCL_SOCKET_IFNAME"), environment.get("NCCL_SOCKET_FAMILY")

    require(Path("/proc/net/if_inet6").exists(), "Linux with IPv6: boot without ipv6.disable=1")
    with lone_host() as host:
        host.configure("link add name front type veth peer name back")
        host.configure("address add 192.0.2.1/24 dev front")
        host.configure("address add 198.51.100.1/24 dev back")
        host.configure("address add 198.51.100.2/24 dev back")
        host.configure("address add 2001:db8::1/64 dev back nodad")
        yield settings_for


def test_the_interface_is_the_one_with_the_address(settings_for):
    assert settings_for("192.0.2.1") == ("=front", "AF_INET")
    assert settings_for("198.51.100.2") == ("=back", "AF_INET")
    assert settings_for("2001:db8::1") == ("=back", "AF_INET6")


def test_the_operators_own_choice_stands(settings_for):
    assert settings_for("192.0.2.1", NCCL_SOCKET_IFNAME="ib") == ("ib", None)


def test_an_address_of_another_host_is_a_warning(settings_for, caplog):
    assert settings_for("192.0.2.9") == (None, None)
    assert "no interface has the link_host 192.0.2.9" in caplog.text
