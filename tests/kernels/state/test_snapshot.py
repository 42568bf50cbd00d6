import copy
import errno
import hashlib
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tempoact import Error
from tempoact.kernels.state import snapshot
from tempoact.kernels.state.skeletons import flatten, unflatten
from tempoact.kernels.state.snapshot import PIECE_BYTES, decode, encode, read_file, write_file

MODEL = "example:Model"
STATE = {
    "flags": np.array([True, False, True]),
    "cache": [torch.arange(6).reshape(2, 3).bfloat16(), np.arange(4.0).reshape(2, 2)],
    "phase": np.array([1j]),
    7: (np.int16(3), 2**100, float("inf"), b"raw", np.str_("text"), torch.zeros(0, 2)),
}


def save(tree, index=5):
    return encode(*flatten(tree), fingerprint=MODEL, index=index)


def load(pieces):
    decoded = decode(pieces, fingerprint=MODEL)
    return unflatten(decoded.skeleton, decoded.buffers, "cpu")


def refusal(file):
    with pytest.raises(Error) as info:
        load([file])
    assert info.value.code == "bad_snapshot"
    return info.value.message


FILE = b"".join(save(STATE))
DATA_START = 8 + int.from_bytes(FILE[:8], "little")
HEADER = json.loads(FILE[8:DATA_START])


def sealed(header):
    """FILE under another header, with the checksum that makes it look intact."""
    text = (
        json.dumps(header).encode().replace(HEADER["__metadata__"]["checksum"].encode(), b"0" * 64)
    )
    file = len(text).to_bytes(8, "little") + text + FILE[DATA_START:]
    return file.replace(b"0" * 64, hashlib.sha256(file).hexdigest().encode(), 1)


def with_metadata(**changes):
    return sealed({**HEADER, "__metadata__": {**HEADER["__metadata__"], **changes}})


def test_the_safetensors_library_opens_a_snapshot(tmp_path):
    write_file(tmp_path / "saved", save(STATE))
    with safetensors.safe_open(tmp_path / "saved", "pt") as file:
        metadata = file.metadata()
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert (metadata["format"], metadata["version"]) == ("tempoact.snapshot", "1")
    assert (metadata["fingerprint"], metadata["index"]) == (MODEL, "5")
    assert metadata["skeleton"] == flatten(STATE)[0]
    assert tensors["state['cache'][0]"].dtype == torch.bfloat16
    assert tensors["state['cache'][0]"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert tensors["state['cache'][1]"].tolist() == [[0, 1], [2, 3]]
    assert tensors["state['flags']"].tolist() == [True, False, True]


def test_a_version_1_file_still_opens():
    pieces = read_file(Path(__file__).parents[2] / "fixtures" / "snapshot-v1.safetensors")
    assert decode(pieces, fingerprint=MODEL).index == 12
    state = load(pieces)
    grid = state.pop("grid")
    assert (grid.dtype, grid.tolist()) == (np.float32, [[0, 3], [1, 4], [2, 5]])
    assert state == {"total": 7, 3: (None, True, 2**100, -np.inf, 0.5, "é", b"\0\1"), "log": []}
    assert type(state["total"]) is np.int64


def test_pieces_are_bounded_read_only_copies():
    array = np.arange(PIECE_BYTES // 3)
    pieces = save(array)
    array[:] = 0
    assert len(pieces) == 3
    assert all(piece.readonly and len(piece) <= PIECE_BYTES for piece in pieces)
    assert np.array_equal(load(pieces), np.arange(PIECE_BYTES // 3))


def test_states_restored_from_one_snapshot_share_nothing():
    pieces = save(np.zeros(4))
    load(pieces)[:] = 1
    assert not load(pieces).any()


@pytest.mark.parametrize("piece_bytes", [1, 7, 64])
def test_it_does_not_matter_where_a_file_is_cut(piece_bytes):
    pieces = [b"", *(FILE[n : n + piece_bytes] for n in range(0, len(FILE), piece_bytes))]
    assert b"".join(save(load(pieces))) == FILE


def test_every_truncation_is_called_one():
    for length in range(len(FILE)):
        assert "truncated" in refusal(FILE[:length])


def test_a_change_to_any_byte_is_noticed():
    for position in range(len(FILE)):
        file = bytearray(FILE)
        file[position] ^= 1
        assert "another model" not in refusal(bytes(file))


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (FILE[:-1] + b"?", "checksum"),
        (FILE + b"??", "2 bytes follow"),
        (b"\x89PNG\r\n\x1a\n" + bytes(100), "not a tempoact snapshot"),
        (safetensors.numpy.save({"weight": np.ones(2)}), "not a tempoact snapshot"),
        (with_metadata(fingerprint="other:Model"), "another model: 'other:Model'"),
        (with_metadata(version="2", skeleton=None), "version 2, newer"),
        (with_metadata(index="-1"), "no valid index"),
        (with_metadata(skeleton="[" * 5000 + "]" * 5000), "skeleton is corrupt"),
        (with_metadata(skeleton=flatten(np.ones(1))[0]), "tensors are not those"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(file, cause):
    assert cause in refusal(file)


def test_no_snapshot_is_made_that_could_not_be_read(monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(Error, match="outside arrays"):
        save("x" * 1000)


WORDS = ["leaf", "dict", "tuple", "int", "float", "str", "str_", "bytes_", "ff", "array", "tensor"]
WORDS += ["scalar", "bytes", "|O", "<U4", "|S0", "<i3", "<M8[x]", "|V16", "torch.load", "<c16"]
junk = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 1.0, 2**62, 2**64, *WORDS]) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2)
    ),
    max_leaves=4,
)


def places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def loads_or_is_refused(file):
    try:
        load([file])
    except Error as error:
        return error.code == "bad_snapshot"
    return True


@settings(deadline=None, derandomize=True, max_examples=1000)
@given(data=st.data(), value=junk, in_skeleton=st.booleans())
def test_a_forged_header_raises_nothing_but_bad_snapshot(data, value, in_skeleton):
    skeleton = json.loads(HEADER["__metadata__"]["skeleton"])
    document = skeleton if in_skeleton else copy.deepcopy(HEADER)
    spots = list(places(document))
    parent, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    parent[key] = value
    file = with_metadata(skeleton=json.dumps(document)) if in_skeleton else sealed(document)
    assert loads_or_is_refused(file)


@settings(deadline=None, derandomize=True)
@given(start=st.integers(0, len(FILE)), length=st.integers(0, 20), patch=st.binary())
def test_spliced_bytes_raise_nothing_but_bad_snapshot(start, length, patch):
    assert loads_or_is_refused(FILE[:start] + patch + FILE[start + length :])


def test_an_empty_leaf_cannot_claim_an_enormous_shape():
    header = json.dumps(HEADER).replace("[0,2]", f"[0,{2**63}]").replace("[0, 2]", f"[0, {2**63}]")
    assert "impossible leaf" in refusal(sealed(json.loads(header)))


def test_a_file_is_replaced_whole(tmp_path):
    path = tmp_path / "saved"
    write_file(path, save(1))
    write_file(str(path), save(np.arange(PIECE_BYTES)))
    assert np.array_equal(load(read_file(path)), np.arange(PIECE_BYTES))
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "saved"
    write_file(path, save("old"))
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(Error, match=re.escape(f"{path}: No space left")):
        write_file(path, save("new"))
    assert load(read_file(path)) == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("use", [read_file, lambda path: write_file(path, [FILE])])
@pytest.mark.parametrize("name", ["missing/saved", "folder"])
def test_an_unusable_path_is_named(tmp_path, use, name):
    (tmp_path / "folder").mkdir()
    with pytest.raises(Error, match=re.escape(str(tmp_path / name))) as info:
        use(tmp_path / name)
    assert info.value.code == "bad_snapshot"
    assert list(tmp_path.iterdir()) == [tmp_path / "folder"]
