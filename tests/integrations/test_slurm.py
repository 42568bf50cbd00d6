"""deploy/slurm/worker.sbatch under a real Slurm, on a host of its own."""

import os
import socket
import stat
from contextlib import ExitStack
from pathlib import Path

import pytest
from deploy_support import DEPLOY, ENVIRONMENT, TEMPOACT, Tally, ready_workers, run, running
from namespaces import network
from support import wait_for

import tempoact

# The node claims to have what two of the script's jobs ask for.
SLURM_CONF = """
ClusterName=test
SlurmctldHost={name}({ip})
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
MailProg=/bin/true
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={name} NodeAddr={ip} CPUs=16 RealMemory=100000 Gres=gpu:2
PartitionName=gpus Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(tmp_path):
    """A function that runs one of Slurm's commands."""
    environment = ENVIRONMENT | {"SLURM_CONF": str(tmp_path / "slurm.conf")}

    def call(*command):
        return run(*command, env=environment, cwd=tmp_path).strip()

    for number in range(2):
        os.mknod(tmp_path / f"gpu{number}", stat.S_IFCHR, Path(os.devnull).stat().st_rdev)
    (tmp_path / "gres.conf").write_text(f"Name=gpu File={tmp_path}/gpu[0-1]\n")
    with network(1) as [host], host, ExitStack() as stack:
        name = socket.gethostname().partition(".")[0]
        settings = SLURM_CONF.format(name=name, ip=host.ip, folder=tmp_path)
        (tmp_path / "slurm.conf").write_text(settings)
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(running(daemon, "-D", env=environment))
        wait_for(lambda: call("sinfo", "--noheader", "--format=%T") == "idle")
        try:
            yield call
        finally:
            call("scancel", "--partition=gpus")
            wait_for(lambda: not call("squeue", "--noheader"))


def test_scancel_loses_no_chunk(slurm, tmp_path):
    keys, address = tmp_path / "keys", "tcp://127.0.0.1:5870"
    run(TEMPOACT, "keygen", keys)
    with (
        running(TEMPOACT, "serve", "--model=support:Adder", "--workers=0", "--keys", keys),
        tempoact.connect(address, key=keys / "operator.key") as client,
    ):
        script = DEPLOY / "slurm/worker.sbatch"
        slurm("sbatch", "--array=1-2", script, "--join", address, "--key", keys / "worker.key")
        ready_workers(client, 2)
        tally = Tally(client)
        tally.take(10)

        cancelled = tally.session.worker
        job = cancelled.removeprefix("slurm-")
        tasks = slurm("squeue", "--noheader", "--format=%A %i").splitlines()
        slurm("scancel", dict(map(str.split, tasks))[job])
        tally.take_until(lambda: job not in slurm("squeue", "--noheader", "--format=%A").split())

        [survivor] = ready_workers(client, 1)
        assert tally.session.worker == survivor["id"] != cancelled
        counters = client.status()["counters"]
        assert counters["worker_exits"] == 1
        assert not counters.get("worker_failures") and not counters.get("recoveries")
