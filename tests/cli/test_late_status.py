"""Real streams are made late, and `tempoact status --session` must name the cause."""

import json
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.cli import main
from tempoact.transport.wire import jpeg

DELAY_S = 1.5
PLAYER = """
import signal, sys, tempoact
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
session = tempoact.connect(sys.argv[1]).open(label=sys.argv[2], encoding="jpeg")
session.send({})
for number, _ in enumerate(session.frames()):
    if number == 3:
        print(flush=True)
"""


class Painter(tempoact.Model):
    rate = 10

    def __init__(self):
        self.delays_s = {}  # that the next such call takes

    def delay(self, call):
        time.sleep(self.delays_s.pop(call, 0))

    def open(self, init, seed):
        self.delay("open")
        return {}

    def restore(self, exported):
        self.delay("restore")
        return exported

    def step(self, states, inputs):
        self.delay("step")
        return [({}, {"frames": np.zeros((1, 16, 16, 3), np.uint8)}) for _ in states]


@pytest.fixture(scope="module")
def server():
    model = Painter()
    with (
        tempoact.serve(model=model, workers=2) as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        yield runtime.address, client, model


@pytest.mark.parametrize("cause", ["queue", "model", "encoding", "move", "client"])
def test_status_names_the_cause(server, cause, capsys, monkeypatch):
    address, client, model = server
    compress = jpeg.compress
    monkeypatch.setattr(jpeg, "compress", lambda *given: model.delay("jpeg") or compress(*given))

    def long_delays():
        """A busy machine makes other chunks late too, but by less."""
        assert main(["status", address, "--session", cause, "--json"]) == 0
        [session] = json.loads(capsys.readouterr().out)["late_chunks"]
        return [each["cause"] for each in session["recent"] if each["late_s"] > DELAY_S / 2]

    command = [sys.executable, "-c", PLAYER, address, cause]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as player:
        try:
            player.stdout.readline()
            [session] = [each for each in client.status()["sessions"] if each["label"] == cause]
            other = "w1" if session["worker"] == "w0" else "w0"
            call = {"queue": "open", "model": "step", "encoding": "jpeg", "move": "restore"}
            if cause == "queue":
                client.drain(other)
            model.delays_s = {call.get(cause): DELAY_S}
            if cause == "queue":
                client.open().close()
                client.drain(other, undo=True)
            elif cause == "move":
                client.migrate(session["id"], other)
            elif cause == "client":
                player.send_signal(signal.SIGSTOP)
                threading.Timer(DELAY_S, player.send_signal, [signal.SIGCONT]).start()
            wait_for(lambda: cause in long_delays())
            assert main(["status", address, "--session", session["id"]]) == 0
            title, header, *rows = capsys.readouterr().out.splitlines()
            assert title.startswith(f"session {session['id']} '{cause}' is open. Late chunks: ")
            assert cause in [row.split()[header.split().index("cause")] for row in rows]
            player.send_signal(signal.SIGINT)  # so that it closes its session
            player.wait(PATIENCE_S)
        finally:
            player.kill()


def test_a_name_that_no_session_has_is_an_error(server, capsys):
    assert main(["status", server[0], "--session", "nobody"]) == 1
    assert "no open or recent session has the id or label 'nobody'" in capsys.readouterr().err
