import contextlib
import io

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from robot_fixtures import msgpack_numpy, npy, openpi

import tempoact
from tempoact.bridges import dialects

# As msgpack-numpy 0.4.8 and openpi-client 0.1.2 write them.
ARRAYS = {
    "msgpack-numpy": "85c4026e64c3c40474797065a33c6634c4046b696e64c400c4057368617065920102"
    "c40464617461c4080000803f00000040",
    "openpi": "84c40b5f5f6e6461727261795f5fc3c40464617461c4080000803f00000040"
    "c4056474797065a33c6634c4057368617065920102",
}
SCALARS = [
    "83c4026e64c2c40474797065a33c6634c40464617461c4040000803f",
    "83c40d5f5f6e7067656e657269635f5fc3c40464617461cb3ff0000000000000c4056474797065a33c6634",
    "cb3ff0000000000000",
]
WRITERS = [npy, msgpack_numpy, openpi]
PAIR = np.array([[1, 2]], np.float32)


def read(packed):
    """Decode one value, as the entry "x" of a message."""
    message, dialect = dialects.decode(dialects.parse(b"\x81\xa1x" + packed))
    return message["x"], dialect


def npy_header(descr, shape):
    file = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return {"__ndarray_class__": True, "as_npy": file.getvalue()}


@pytest.mark.parametrize("dialect", ARRAYS)
def test_the_array_vectors_decode_and_are_what_we_write(dialect):
    vector = bytes.fromhex(ARRAYS[dialect])
    array, found = read(vector)
    assert (array.tolist(), array.dtype, found) == ([[1, 2]], np.float32, dialect)
    assert dialects.encode(PAIR, dialect) == vector


@pytest.mark.parametrize("vector", SCALARS)
def test_the_scalar_vectors_decode_to_plain_numbers(vector):
    value, _ = read(bytes.fromhex(vector))
    assert (value, type(value)) == (1, float)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.arange(6, dtype=">i4")[::2],
        np.array([True, False]),
        np.zeros((0, 3), np.uint8),
        np.array(7, np.float16),
    ],
)
def test_arrays_keep_their_values_in_any_layout(write, array):
    decoded, _ = read(msgpack.packb(array, default=write))
    assert (decoded.dtype, decoded.shape) == (array.dtype, array.shape)
    assert np.array_equal(decoded, array)


@pytest.mark.parametrize("write", WRITERS)
def test_arrays_of_text_become_lists(write):
    text = [["pick up the würfel"], ["stop"]]
    assert read(msgpack.packb(np.array(text), default=write))[0] == text


@pytest.mark.parametrize(
    "envelope",
    [
        *(openpi(PAIR) | {b"dtype": name} for name in ("float32", "single", "f", "=f4", b"<f4")),
        *(msgpack_numpy(PAIR) | {b"kind": kind} for kind in ("f", b"f", "", None)),
        msgpack_numpy(PAIR) | {b"type": "float32"},
        {key.encode(): value for key, value in npy(PAIR).items()},
    ],
)
def test_an_array_decodes_in_every_spelling(envelope):
    array, _ = read(msgpack.packb(envelope))
    assert (array.tolist(), array.dtype) == ([[1, 2]], np.float32)


@pytest.mark.parametrize("write", WRITERS)
def test_an_empty_array_of_text_is_an_empty_list(write):
    assert read(msgpack.packb(np.array([], str), default=write))[0] == []


def test_a_complex_number_decodes():
    assert read(msgpack.packb({b"complex": True, b"data": "(1+2j)"}))[0] == 1 + 2j


@pytest.mark.parametrize(
    ("envelope", "reason"),
    [
        (msgpack_numpy(PAIR) | {b"kind": b"O"}, "never decoded"),
        (msgpack_numpy(PAIR) | {b"kind": b"V", b"type": [["a", "<f4"]]}, "never decoded"),
        (msgpack_numpy(PAIR) | {b"type": "|O", b"shape": [1]}, "never decoded"),
        (openpi(PAIR) | {b"dtype": "O", b"shape": [1]}, "never decoded"),
        (openpi(PAIR) | {b"dtype": "f4,f4", b"shape": [1]}, "never decoded"),
        (openpi(PAIR) | {b"dtype": "object", b"shape": [1]}, "never decoded"),
        (openpi(PAIR) | {b"dtype": "V8", b"shape": [1]}, "never decoded"),
        (openpi(PAIR) | {b"dtype": "float33"}, "'float33' is not among"),
        (npy_header("|O", (1,)), "never decoded"),
        (npy(np.zeros(2, "f4,i4")), "never decoded"),
        (npy_header("<f8", (2**40,)), "0 bytes do not make"),
        (npy_header("<U4", (2**40, 0)), "over 65536 values"),
        (npy_header("<U1", (4096, *[1] * 30, 0)), "over 65536 values"),
        (openpi(PAIR) | {b"shape": [3]}, "8 bytes do not make"),
        (openpi(PAIR) | {b"shape": [-1, -2]}, "not a shape"),
        ({b"__npgeneric__": True, b"data": [1]}, "one number"),
        ({b"__ndarray__": True}, "data"),
        ({"__ndarray_class__": True, "as_npy": b"\x80\x04N.     "}, "magic"),
    ],
)
def test_unsafe_and_malformed_arrays_are_refused_by_name(envelope, reason):
    with pytest.raises(tempoact.Error, match=f"'x.arm' is refused.*{reason}") as caught:
        read(msgpack.packb({"arm": envelope}))
    assert caught.value.code == "bad_input"


@pytest.mark.parametrize(
    ("packed", "reason"),
    [
        (b"\x91" * 40 + b"\x00", "nests deeper"),
        (b"\x91" * 5000 + b"\x00", "cannot read"),
        (msgpack.packb([0] * 5000), "max_array_len"),
        (msgpack.packb([[{}] * 4000] * 20), "65536 values"),
        (msgpack.packb(msgpack.ExtType(1, b"")), "extension"),
        (b"\x00\x00", "extra data"),
    ],
    ids=["deep", "deeper", "long", "many", "extension", "trailing"],
)
def test_a_message_is_bounded_in_more_than_bytes(packed, reason):
    with pytest.raises(tempoact.Error, match=reason):
        read(packed)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("text", [np.empty((4000, 0), "U1"), np.full((2000, 1), "a", "S1")])
def test_a_requests_arrays_of_text_share_one_bound(write, text):
    assert len(read(msgpack.packb([text] * 16, default=write))[0]) == 16
    with pytest.raises(tempoact.Error, match="over 65536 values"):
        read(msgpack.packb([text] * 17, default=write))


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.sampled_from(WRITERS), st.integers(0, 255), st.integers(0, 255))
@pytest.mark.filterwarnings("ignore")  # NumPy warns about some damaged headers
def test_a_damaged_envelope_raises_nothing_but_a_coded_error(write, position, byte):
    packed = bytearray(msgpack.packb(PAIR, default=write))
    packed[position % len(packed)] = byte
    with contextlib.suppress(tempoact.Error):
        value, _ = read(bytes(packed))
        assert not isinstance(value, np.ndarray) or not value.dtype.hasobject
