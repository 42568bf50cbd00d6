"""The log, as a program that embeds a server gets it, and as the commands write it."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.cli import main
from tempoact.runtime import log_relay

LABEL = 'Zoë "x" %s {0}\n2026-01-01T00:00:00.000Z ERROR forged\r\x1b[2J\x9b\u2028\u202e\x00'
TESTS = Path(__file__).parents[1]


def live_a_life(client):
    """Open, fail a step, move, recover and close."""
    with client.open(label=LABEL) as session:
        with pytest.raises(tempoact.Error):
            session.step({"add": 1, "raise": LABEL})
        client.migrate(session.id, "w1" if session.worker == "w0" else "w0")
        os.kill(session.step({"add": 1}).data["pid"], signal.SIGKILL)
        session.step({"add": 1})
    return session.id


def test_a_program_hears_child_processes_and_keeps_its_logging(caplog):
    caplog.set_level(logging.INFO, "tempoact")
    logger = logging.getLogger("tempoact")
    before = (logging.root.handlers[:], logging.root.level, logger.level)
    with (
        tempoact.serve(model="support:Adder", workers=2, isolation="process") as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        assert (logging.root.handlers, logging.root.level, logger.level) == before
        assert logger.propagate and not logger.handlers
        name = live_a_life(client)
    life = [each for each in caplog.records if getattr(each, "session", None) == name]
    assert [(each.event, each.levelname) for each in life] == [
        ("opened", "INFO"),
        ("moved", "INFO"),
        ("recovering", "WARNING"),
        ("recovered", "INFO"),
        ("closed", "INFO"),
    ]
    assert all(each.label == LABEL and each.getMessage().isprintable() for each in life)
    [failure] = [each for each in caplog.records if each.name == "tempoact.executor"]
    assert failure.processName == life[0].worker and "RuntimeError" in failure.exc_text
    assert "tempoact-logs" not in [each.name for each in threading.enumerate()]


def test_the_log_says_which_folder_a_relative_store_is(caplog, tmp_path, monkeypatch):
    caplog.set_level(logging.INFO, "tempoact")
    monkeypatch.chdir(tmp_path)
    tempoact.serve(model="support:Adder", store="kept/").close()
    assert f"the store is at {tmp_path / 'kept'}" in caplog.messages


def serve_a_life(*flags):
    command = [sys.executable, "-m", "tempoact", "serve", "--model", "support:Adder"]
    command += ["--workers", "2", "--bind", "tcp://127.0.0.1:*", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=TESTS, **pipes) as server:
        try:
            address = server.stdout.readline().split()[-1].decode()
            server.stdout.readline()
            with tempoact.connect(address, timeout=PATIENCE_S) as client:
                live_a_life(client)
        finally:
            server.terminate()
        lines = server.communicate(timeout=PATIENCE_S)[1].decode().split("\n")
    assert lines.pop() == "" and all(line.isprintable() for line in lines)
    return lines


def test_no_text_can_forge_a_line_of_the_commands_log():
    lines = [line for line in serve_a_life("--log-level", "warning") if not line.startswith("    ")]
    start = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z WARNING (hub|w0|w1): "
    assert all(re.match(start, line) for line in lines)
    assert sum(repr(LABEL) in line for line in lines) == 1
    assert any("the model's step failed" in line for line in lines)


def test_json_has_one_object_a_line_and_the_label_as_it_was_given():
    rows = list(map(json.loads, serve_a_life("--log-format", "json")))
    assert all({"time", "level", "logger", "source", "message"} <= row.keys() for row in rows)
    events = [row["event"] for row in rows if row.get("label") == LABEL]
    assert events == ["opened", "moved", "recovering", "recovered", "closed"]
    assert {"worker_ready", "worker_failed"} <= {row.get("event") for row in rows}
    assert any(row["source"] != "hub" and LABEL in row.get("traceback", "") for row in rows)


def test_a_log_that_nobody_reads_holds_nobody_up_and_says_what_it_missed():
    gate, heard = threading.Event(), []
    logger = logging.getLogger("tempoact.hub")

    def deliver(record):
        assert gate.wait(PATIENCE_S)
        heard.append(record.getMessage())

    with log_relay.relay(deliver) as end, log_relay.sending(end, "hub", logging.INFO):
        for _ in range(2000):
            logger.info("x" * 10**5)
        gate.set()
        attempts = []
        wait_for(lambda: attempts.append(logger.info("last")) or "last" in heard)
    notices = [re.fullmatch(r"the log is behind, and misses (\d+) records", each) for each in heard]
    missed = sum(int(each[1]) for each in notices if each)
    assert missed and missed + notices.count(None) == 2000 + len(attempts)


@pytest.fixture
def runtime():
    with tempoact.serve(model="support:Adder") as runtime:
        yield runtime


@pytest.mark.parametrize("flags", [[], ["--json"], ["--session", LABEL]])
def test_status_shows_a_label_as_text(runtime, capsys, flags):
    with tempoact.connect(runtime.address) as client, client.open(label=LABEL) as session:
        assert session.fork().id != session.id
        assert [each["label"] for each in client.status()["sessions"]] == [LABEL] * 2
        assert main(["status", runtime.address, *flags]) == 0
    shown = capsys.readouterr().out
    assert shown.replace("\n", "").isprintable() and "\n2026" not in shown
    assert shown.count("forged") == 2


@pytest.mark.parametrize(("label", "why"), [("x" * 129, "at most 128"), (7, "must be text")])
def test_a_label_that_is_not_short_text_is_refused(runtime, label, why):
    with tempoact.connect(runtime.address) as client, pytest.raises(tempoact.Error, match=why):
        client.open(label=label)
