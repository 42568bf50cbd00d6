"""Files as people save them, and files that are written over on a full disk."""

import json
import os
import resource
import shutil
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import tempoact
from tempoact.bench.analysis.report import write_report
from tempoact.bench.run import Run, perform, record
from tempoact.bench.scripting import write_json
from tempoact.bench.traces.generate import generate_trace, write_trace
from tempoact.config import BUILTIN_FOLDER, load_config, read_toml
from tempoact.files import replacing, write_file
from tempoact.kernels.profile import read_profile
from tempoact.kernels.state import snapshot
from tempoact.logs import CLIENT_LOG, read_log
from tempoact.transport import curve

FIXTURES = Path(__file__).parent / "fixtures"
READERS = {
    BUILTIN_FOLDER / "demo.toml": read_toml,
    FIXTURES / "key-v1.json": curve.read_keys,
    FIXTURES / "logs-v1/client.jsonl": lambda path: read_log(path, CLIENT_LOG),
    FIXTURES / "profile-v2.json": read_profile,
}


@pytest.mark.parametrize("clean", READERS, ids=lambda path: path.name)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, clean, encoding, newline):
    saved = tmp_path / clean.name
    saved.write_text(clean.read_text("utf-8"), encoding, newline=newline)
    assert READERS[clean](saved) == READERS[clean](clean)


def test_a_public_key_that_powershell_wrote_is_allowed(tmp_path):
    keys = curve.read_keys(curve.generate_key(tmp_path, "client", "ann"))
    (tmp_path / "allowed/client/ann.pub").write_text(keys.public + "\r\n", "utf-16")
    assert curve.read_allow_list(tmp_path) == {keys.public: "client"}


@contextmanager
def full_disk():
    """A limit on the size of files stands in for it."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def write_mp4(path):
    class Grey(tempoact.Model):
        def open(self, init, seed):
            return 0

        def step(self, states, inputs):
            return [(0, {"frames": np.zeros((1, 32, 32, 3), "u1")}) for _ in states]

    with tempoact.serve(model=Grey) as runtime, tempoact.connect(runtime.address) as client:
        videos = [client.open(encoding="h264").step(None).videos["frames"]]
    tempoact.write_mp4(path, videos, 12)


WRITERS = {
    "mp4": write_mp4,
    "profile": lambda path: read_profile(FIXTURES / "profile-v2.json").write(path),
    "report": lambda path: write_report([FIXTURES / "logs-v1"], path),
    "results": lambda path: write_json(path, list(range(100))),
    "save": lambda path: snapshot.write_file(path, [bytes(100)]),
    "trace": lambda path: write_trace(generate_trace(0, 30, 2), path),
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_full_disk_leaves_the_old_file_whole(tmp_path, write):
    write(tmp_path / "old")
    before = contents(tmp_path)
    with pytest.raises(tempoact.Error, match=r"cannot write .*old: File too large"), full_disk():
        write(tmp_path / "old")
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_an_earlier_run_whole(tmp_path):
    shutil.copytree(FIXTURES / "logs-v1", tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    run = Run(generate_trace(0, 2, 1), load_config("h100-published"), "", "sim", "latency")
    logs = perform(run)
    with pytest.raises(tempoact.Error, match="File too large"), full_disk():
        record(run, logs, tmp_path)
    assert contents(tmp_path) == before


def test_keys_can_be_made_once_a_full_disk_has_room_again(tmp_path):
    with pytest.raises(tempoact.Error, match="File too large"), full_disk():
        curve.generate_key(tmp_path, "client", "ann")
    assert stat.S_IMODE(curve.generate_key(tmp_path, "client", "ann").stat().st_mode) == 0o600


def test_a_replaced_file_keeps_its_links_and_its_permissions(tmp_path):
    (real := tmp_path / "real").touch(0o640)
    (link := tmp_path / "link").symlink_to(real)
    write_file(link, b"new", "bad_log")
    assert link.is_symlink()
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (b"new", 0o640)


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file(pipe, b"new", "bad_log")
        assert reader.read() == b"new"
    assert pipe.is_fifo()


def test_an_interrupted_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "new", "bad_log") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert not contents(tmp_path)


def test_a_profile_may_write_its_forms_counts_as_floats(tmp_path):
    clean = FIXTURES / "profile-v2.json"
    (saved := tmp_path / "p.json").write_text(
        json.dumps(json.loads(clean.read_text(), parse_int=float))
    )
    assert read_profile(saved) == read_profile(clean)
    assert {type(form.items) for form in read_profile(saved).forms} == {int}


def test_a_number_that_no_message_could_carry_is_refused(tmp_path):
    profile = json.loads((FIXTURES / "profile-v2.json").read_text()) | {"state_bytes": 10**400}
    (tmp_path / "p.json").write_text(json.dumps(profile))
    with pytest.raises(tempoact.Error, match="'state_bytes' must be a whole number"):
        read_profile(tmp_path / "p.json")


def test_a_secret_that_every_user_can_read_is_reported(caplog):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # others cannot enter pytest's folders
        folder = Path(name)
        key = curve.generate_key(folder, "client", "ann")
        (plain := folder / "plain.toml").write_text('model = "a:B"\n[web]')
        (secret := folder / "secret.toml").write_text('model = "a:B"\n[web]\ntoken = "sesame"')
        for folder_mode, file_mode, count in [
            (0o700, 0o644, 0),
            (0o755, 0o640, 0),
            (0o755, 0o644, 2),
        ]:
            folder.chmod(folder_mode)
            for each in (key, plain, secret):
                each.chmod(file_mode)
            curve.read_keys(key), load_config(plain), load_config(secret)
            assert caplog.text.count("can read the secret in") == count
        assert "plain.toml" not in caplog.text
