"""The systemd units, with their paths moved to a folder of the test's."""

import configparser
import shlex
from contextlib import ExitStack

import pytest
from deploy_support import DEPLOY, ENVIRONMENT, TEMPOACT, Tally, run, running
from namespaces import lone_host
from support import require, succeeds

import tempoact

HUB, WORKER = "tempoact-hub.service", "tempoact-worker@.service"


@pytest.fixture
def folder(tmp_path):
    for name in (HUB, WORKER):
        text = (DEPLOY / "systemd" / name).read_text()
        text = text.replace("/opt/tempoact/bin/tempoact", str(TEMPOACT))
        (tmp_path / name).write_text(text.replace("/etc/tempoact", str(tmp_path)))
    return tmp_path


def service_of(unit, substitutions):
    text = unit.read_text().replace("\\\n", "")
    for old, new in substitutions.items():
        text = text.replace(old, new)
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(text)
    return parser["Service"]


def test_systemd_finds_no_fault_in_them(folder):
    verify = ["systemd-analyze", "verify", "--recursive-errors=no"]
    require(succeeds(*verify, "--version"), "systemd 250 or later: apt-get install systemd")
    units = [folder / HUB, folder / WORKER.replace("@", "@0")]
    run(*verify, *units)


def test_their_commands_serve_a_session(folder):
    run(TEMPOACT, "keygen", folder / "keys")
    (folder / "keys/worker.key").rename(folder / "worker.key")
    (folder / "hub.toml").write_text('model = "support:Adder"')
    address = "tcp://127.0.0.1:5870"
    expanded = {"${HUB}": address, "$OPTIONS": "", "%l": "gpus", "%i": "0"}
    with lone_host() as host, host, ExitStack() as stack:
        hub = service_of(folder / HUB, {"%S": str(folder / "state")})
        environment = ENVIRONMENT | dict([hub["Environment"].split("=")])
        stack.enter_context(running(*shlex.split(hub["ExecStart"]), env=environment))
        command = shlex.split(service_of(folder / WORKER, expanded)["ExecStart"])
        environment = ENVIRONMENT | {"LOCAL_RANK": "0"}
        stack.enter_context(running(*command, env=environment))
        with tempoact.connect(address, key=folder / "keys/client.key") as client:
            tally = Tally(client)
            tally.take(3)
            assert tally.session.worker == "gpus-0"
            client.open(name="ann").step({"add": 1})
            assert list((folder / "state" / hub["StateDirectory"]).iterdir())
