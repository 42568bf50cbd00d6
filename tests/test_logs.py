from pathlib import Path

import numpy as np
import pytest

from tempoact import Error
from tempoact.logs import CLIENT_LOG, DISPATCH_LOG, encode_log, encode_rows, read_log

V1 = Path(__file__).parent / "fixtures" / "logs-v1"
HEADER = '{"format":"tempoact.client","version":1}\n'
OPEN = '{"t":0,"session":"a","event":"open"}\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.jsonl"


def refusal(path, format_name=CLIENT_LOG):
    with pytest.raises(Error) as caught:
        read_log(path, format_name)
    assert caught.value.code == "bad_log"
    return caught.value.message


@pytest.mark.parametrize(("name", "kind"), [("client", CLIENT_LOG), ("dispatch", DISPATCH_LOG)])
def test_version_1_is_read_and_written_byte_for_byte(name, kind):
    header, rows = read_log(V1 / f"{name}.jsonl", kind)
    facts = {key: value for key, value in header.items() if key not in ("format", "version")}
    assert encode_log(kind, rows, **facts) == (V1 / f"{name}.jsonl").read_bytes()


def test_a_log_is_readable_while_it_is_being_written(path):
    path.write_bytes(encode_log(CLIENT_LOG, [], rate=12))
    assert read_log(path, CLIENT_LOG) == ({"format": CLIENT_LOG, "version": 1, "rate": 12}, [])
    row = {"t": np.float64(0.5), "session": "a\nb", "event": "open", "extra": [1]}
    path.write_bytes(path.read_bytes() + encode_rows([row]))
    _, rows = read_log(path, CLIENT_LOG)
    assert rows == [{"t": 0.5, "session": "a\nb", "event": "open", "extra": [1]}]


def test_a_last_line_cut_anywhere_is_left_out(path):
    line = '{"t":1,"session":"é","event":"open"}'.encode()
    for length in range(len(line)):
        path.write_bytes((HEADER + OPEN).encode() + line[:length])
        assert len(read_log(path, CLIENT_LOG)[1]) == 1


def test_a_log_saved_on_windows_reads_the_same(path):
    path.write_text(HEADER + "\n" + OPEN, encoding="utf-8-sig", newline="\r\n")
    assert read_log(path, CLIENT_LOG)[1] == [{"t": 0, "session": "a", "event": "open"}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1: the file is empty"),
        ("t,session", "line 1: not valid JSON"),
        (OPEN, "line 1: expected the header"),
        (HEADER.replace("client", "dispatch"), "found 'tempoact.dispatch'"),
        (HEADER.replace("1", "2"), "line 1: this release reads version 1, not 2"),
        (HEADER + OPEN[:9] + "\n" + OPEN, "line 2: not valid JSON"),
        (HEADER + OPEN + OPEN[:9] + "\n", "line 3: not valid JSON"),
        (HEADER + "[]\n", "line 2: expected a JSON object"),
        (HEADER + HEADER, "line 2: 't' is missing"),
        (HEADER + OPEN.replace("0", '"0"'), "line 2: 't' must be a finite number, not '0'"),
        (HEADER + OPEN.replace("open", "input"), "line 2: 'input' is missing"),
    ],
)
def test_a_foreign_newer_or_damaged_log_is_refused_with_its_line(path, text, cause):
    path.write_text(text)
    assert cause in refusal(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"end": -1}, "ends before it starts"),
        ({"sessions": [1]}, "'sessions' must be a list in which each item is text, not [1]"),
    ],
)
def test_an_impossible_call_is_refused(path, damage, cause):
    call = read_log(V1 / "dispatch.jsonl", DISPATCH_LOG)[1][0] | damage
    path.write_bytes(encode_log(DISPATCH_LOG, [call]))
    assert cause in refusal(path, DISPATCH_LOG)


def test_an_unusable_path_is_a_coded_error(path):
    assert "cannot read" in refusal(path)
