"""A device that fails takes its worker with it, and no session."""

import pytest
from durable_support import counter, open_account, other_worker, refused, serving
from faulty_devices import OnFaultyDevice
from support import wait_for

from tempoact.kernels.device.backends import Device, DeviceFailure


@pytest.fixture(scope="module", params=["process", "thread"])
def server(request):
    with serving(
        "faulty_devices:OnFaultyDevice", workers=2, isolation=request.param, max_batch=3
    ) as client:
        yield client


def test_the_status_names_the_fast_paths_chosen_at_warm_up(client):
    for worker in client.status()["workers"]:
        assert worker["fast_paths"] == {"linear": "fp8", "batch": "3"}


@pytest.mark.parametrize("method", ["open", "step", "commit", "export", "restore", "close"])
def test_a_fault_in_any_call_replaces_the_worker(client, bystanders, method, tmp_path):
    failures = counter(client, "worker_failures")
    (tmp_path / "fuse").touch()
    fault = {"fault_in": method, "once": str(tmp_path / "fuse")}
    account = open_account(client, fault)
    account.step(**fault)
    if method == "export":
        account.session.save(tmp_path / "saved")
    elif method == "restore":
        with refused("handoff_failed"):
            client.migrate(account.session.id, other_worker(client, account.session))
    elif method == "close":
        client.migrate(account.session.id, other_worker(client, account.session))
    wait_for(lambda: counter(client, "worker_failures") == failures + 1)
    account.step(2)
    account.session.close()


def test_an_input_that_faults_every_device_ends_only_its_session(client, bystanders):
    killer = open_account(client)
    with refused("model_error", match="CUDA error: device-side assert"):
        killer.step(fault_in="step")
    assert killer.session.close_reason == "poisoned"


@pytest.mark.parametrize("text", ["no such token", "CUDA error: out of memory"])
def test_any_other_error_costs_only_its_input(client, bystanders, text):
    failures = counter(client, "worker_failures")
    with refused("model_error", match=text):
        bystanders[0].step(**{"raise": text})
    assert counter(client, "worker_failures") == failures


def test_threads_that_share_a_dead_device_say_so_and_blame_nobody():
    with serving(OnFaultyDevice()) as client:  # one instance, as there is one CUDA context
        killer, bystander = open_account(client), open_account(client)
        with refused("lost", match='set isolation = "process"'):
            killer.step(fault_in="step")
        assert wait_for(lambda: bystander.session.close_reason) == "lost"
        assert "failed for this whole process" in client.status()["error"]["message"]
        with refused("bad_config", match="device-side assert"):
            client.open()


def test_a_probe_finds_a_fault_that_the_error_does_not_name():
    class Dead(Device):
        def probe(self):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    Device().check_after(KeyError("token"))
    with pytest.raises(DeviceFailure, match="illegal memory access"):
        Dead().check_after(KeyError("token"))
