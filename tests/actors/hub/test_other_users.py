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
from namespaces import lone_host
from support import require

import tempoact


def start_as_nobody(*arguments):
    require(os.geteuid() == 0, "root, to become the user nobody")
    return subprocess.Popen(
        [sys.executable, HERE / "as_nobody.py", *arguments],
        env=os.environ | {"PYTHONPATH": str(Path(support.__file__).parent)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def as_nobody(*arguments):
    with start_as_nobody(*arguments) as child:
        return json.loads(child.stdout.readlines()[-1])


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
            "name": "forbidden",
            "names": "forbidden",
            "join": "forbidden",
            "supervise": "bad_message",
        }
        assert [each["state"] for each in owner.status()["workers"]] == ["ready", "ready"]
        drained = run_command("drain", account.session.worker, "--address", runtime.address)
        assert drained.returncode == 0, drained.stderr
        account.step()


def test_another_user_only_watches_the_console():
    with tempoact.serve(model="durable_models:Ledger", web={}) as runtime:
        assert as_nobody("try_console", runtime.addresses["web"]) == [False, "forbidden"]


def test_a_worker_takes_no_config_from_another_users_hub():
    with lone_host() as host, host, start_as_nobody("serve_anyone") as hub:
        assert "serving\n" in hub.stdout
        joining = run_command("worker", "--join", "127.0.0.1:5870")
        assert joining.returncode == 1
        assert "belongs to another user" in joining.stderr
