"""Without keys, only the server's own user may join or operate."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest
import support
from durable_support import HERE, open_account, run_command
from support import PATIENCE_S, require

import tempoact


def as_nobody(*arguments):
    require(os.geteuid() == 0, "root, to become the user nobody")
    done = subprocess.run(
        [sys.executable, HERE / "as_nobody.py", *arguments],
        env=os.environ | {"PYTHONPATH": str(Path(support.__file__).parent)},
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        # `insecure` is for a bridge here, and opens a hub only if that is beyond loopback.
        {"bind": f"ipc://@tempoact-test-{secrets.token_hex(8)}", "insecure": True},
    ],
    ids=["tcp", "ipc"],
)
def test_another_user_is_a_client_and_neither_a_worker_nor_an_operator(settings):
    with (
        tempoact.serve(model="durable_models:Ledger", workers=2, **settings) as runtime,
        tempoact.connect(runtime.address) as owner,
    ):
        account = open_account(owner)
        account.step()
        tried = as_nobody("try_hub", runtime.address, account.session.id)
        for command in ("drain", "worker"):
            assert "only the user who runs the server may" in tried.pop(command)
        assert tried == {
            "total": 2,
            "sees only its own": True,
            "migrate": "forbidden",
            "join": "forbidden",
            "supervise": "bad_message",
        }
        assert [each["state"] for each in owner.status()["workers"]] == ["ready", "ready"]
        drained = run_command("drain", account.session.worker, "--address", runtime.address)
        assert drained.returncode == 0, drained.stderr
        account.step()
