"""Renders the chart, and runs what `deploy/` starts, for tests/deploy and tests/integrations."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import yaml
from support import PATIENCE_S, require, succeeds, wait_for

TESTS = Path(__file__).parent
DEPLOY = TESTS.parent / "deploy"
CHART = DEPLOY / "helm" / "tempoact"
TEMPOACT = Path(sys.executable).with_name("tempoact")
# Where the commands find `tempoact`, and the models of `support`.
ENVIRONMENT = os.environ | {
    "PATH": f"{TEMPOACT.parent}:{os.environ['PATH']}",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
}


def run(*command, **options):
    """Return what the command printed."""
    options.setdefault("env", ENVIRONMENT)
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


@contextmanager
def running(*command, **options):
    options.setdefault("env", ENVIRONMENT)
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)  # after SIGTERM, a worker would wait out its grace
            try:
                process.wait(PATIENCE_S)
            finally:
                process.kill()


def key_options(keys):
    """As in docs/server.md, for a folder from `tempoact keygen`."""
    files = {
        "keys.hub": "hub.key",
        "keys.worker": "worker.key",
        "allowed.client.client": "allowed/client/client.pub",
        "allowed.operator.operator": "allowed/operator/operator.pub",
    }
    return [f"--set-file={value}={keys / path}" for value, path in files.items()]


def render(keys, values, *options):
    """The objects of a release named `play`, by their kinds and names."""
    require(
        succeeds("helm", "template", "--kube-version=1.34.0", "--help"),
        "Helm 3 or 4: micromamba install --channel conda-forge kubernetes-helm",
    )
    command = ["helm", "template", "play", CHART, "--values=-", "--kube-version=1.34.0"]
    text = run(*command, *key_options(keys), *options, input=yaml.safe_dump(values))
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text)}


def ready_workers(client, count):
    def find():
        ready = [each for each in client.status()["workers"] if each["state"] == "ready"]
        return len(ready) == count and ready

    return wait_for(find)


class Tally:
    """A stream of `support.Adder`, in which every chunk is checked."""

    def __init__(self, client, **options):
        self.session = client.open(delivery="lossless", **options)
        self.session.send({"add": 1})
        self._chunks = self.session.chunks(timeout=PATIENCE_S)
        self._index = 0

    def take(self, count=1):
        for _ in range(count):
            chunk = next(self._chunks)
            assert (chunk.index, chunk.data["values"][0]) == (self._index, self._index + 1)
            assert not chunk.reset
            self._index += 1

    def take_until(self, condition):
        wait_for(lambda: self.take() or condition())
        self.take(10)  # more than were on their way
