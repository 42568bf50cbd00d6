"""On folders laid out as the kernel lays out its own."""

import math
import os

import pytest

from tempoact.kernels.device import cgroups
from tempoact.kernels.device.backends import Device
from tempoact.runtime.children import thread_limits

DISK = "25 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"
V2 = "30 25 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MEMORY = "31 25 0:27 {top} /cg/memory rw - cgroup cgroup rw,memory"
V1_CPU = "32 25 0:28 {top} /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
V1_CPUSET = "33 25 0:29 / /cg/cpuset rw - cgroup cgroup rw,cpuset"


@pytest.fixture
def limits(tmp_path):
    def read(membership, mounts, files):
        own = {"proc/self/cgroup": membership, "proc/self/mountinfo": "\n".join([DISK, *mounts])}
        for name, text in (own | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return cgroups.free_bytes(tmp_path), cgroups.cpu_quota(tmp_path)

    return read


def test_a_system_without_cgroups_has_no_limits(tmp_path):
    assert cgroups.free_bytes(tmp_path) == cgroups.cpu_quota(tmp_path) == math.inf


def test_a_container_of_version_2_counts_cached_files_as_free(limits):
    files = {
        "cg/memory.max": 1000,
        "cg/memory.high": "max",
        "cg/memory.current": 700,
        "cg/memory.stat": "anon 300\nfile 400\nshmem 100\nactive_file 100\ninactive_file 200",
        "cg/cpu.max": "250000 100000",
    }
    assert limits("0::/", [V2], files) == (600, 2.5)


def test_no_limit_is_spelled_max(limits):
    files = {"cg/a/memory.max": "max", "cg/a/memory.current": 5, "cg/a/cpu.max": "max 100000"}
    assert limits("0::/a", [V2], files) == (math.inf, math.inf)


def test_a_parent_that_siblings_have_filled_is_the_tighter_limit(limits):
    files = {
        "cg/pod/memory.max": 1000,
        "cg/pod/memory.current": 900,
        "cg/pod/cpu.max": "150000 100000",
        "cg/pod/a:b/memory.max": 500,
        "cg/pod/a:b/memory.current": 100,
        "cg/pod/a:b/cpu.max": "400000 100000",
        "cg/other/memory.max": 1,
        "cg/other/memory.current": 1,
    }
    assert limits("0::/pod/a:b", [V2], files) == (100, 1.5)


def test_nothing_is_free_beyond_the_limit_that_throttles(limits):
    files = {"cg/memory.max": 1000, "cg/memory.high": 500, "cg/memory.current": 510}
    assert limits("0::/", [V2], files)[0] == 0


@pytest.mark.parametrize(("top", "below"), [("/", "docker/1/"), ("/docker/1", ""), ("/other", "")])
def test_version_1_is_read_on_a_host_and_in_a_container(limits, top, below):
    membership = "5:cpuset:/\n4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n1:name=systemd:/\n0::/"
    mounts = [V1_CPUSET, V1_MEMORY.format(top=top), V1_CPU.format(top=top), V2]
    files = {
        f"cg/memory/{below}memory.limit_in_bytes": 1000,
        f"cg/memory/{below}memory.usage_in_bytes": 700,
        f"cg/memory/{below}memory.stat": "inactive_file 1\ntotal_inactive_file 200",
        f"cg/cpu,cpuacct/{below}cpu.cfs_quota_us": 25000,
        f"cg/cpu,cpuacct/{below}cpu.cfs_period_us": 50000,
    }
    assert limits(membership, mounts, files) == (500, 0.5)


def test_version_1_tells_of_a_parent_that_cannot_be_seen(limits):
    files = {
        "cg/memory/memory.limit_in_bytes": 9223372036854771712,
        "cg/memory/memory.usage_in_bytes": 100,
        "cg/memory/memory.stat": "hierarchical_memory_limit 400",
        "cg/cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cg/cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    mounts = [V1_MEMORY.format(top="/a/b"), V1_CPU.format(top="/a/b")]
    assert limits("4:memory:/a/b\n3:cpu,cpuacct:/a/b", mounts, files) == (300, math.inf)


def test_a_mount_point_may_hold_a_space(limits):
    mount = V2.replace("/cg", r"/my\040groups")
    assert limits("0::/", [mount], {"my groups/cpu.max": "1000 1000"})[1] == 1


def test_workers_divide_what_the_memory_limit_leaves(monkeypatch):
    monkeypatch.setattr(cgroups, "free_bytes", lambda: 1000)
    assert Device("cpu", sharers=4).free_bytes() == 250


@pytest.mark.parametrize(("quota", "threads"), [(math.inf, 31), (200, 31), (9.5, 4), (0.5, 1)])
def test_workers_divide_the_cpu_quota(monkeypatch, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)
    assert thread_limits(workers=2)["OMP_NUM_THREADS"] == str(threads)
