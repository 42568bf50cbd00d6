import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tempoact import Error
from tempoact.actors.messages import client, kinds_in
from tempoact.transport.wire.codec import Codec, Packet, Unreadable
from tempoact.transport.wire.payload import MAX_DEPTH, MAX_PARTS, Payload, pack, unpack

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
CODEC = Codec(kinds_in(client))
LINK = bytes(16)

dtypes = st.sampled_from(["?", "i1", "u2", ">i4", "i8", "f2", "f4", ">f8", "c8"])
leaves = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.binary()
    | st.just(b"x" * 5000)
    | arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0)).map(np.transpose)
)
values = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)
plain = st.recursive(
    st.none() | st.integers(-5, 5) | st.floats() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


def over_the_wire(value):
    message = client.Input("s", 1, 1, "step", pack(value))
    frames = [bytes(frame) for frame in CODEC.encode(Packet(LINK, 1, 0, message))]
    return unpack(CODEC.decode(frames).message.value)


@seeded
@given(values)
def test_any_value_survives_the_wire(value):
    np.testing.assert_equal(over_the_wire(value), value)


def test_dtype_and_shape_survive():
    array = over_the_wire(np.zeros((0, 3), np.float16))
    assert (array.dtype, array.shape) == (np.float16, (0, 3))


@seeded
@given(st.lists(st.binary(), min_size=1, max_size=3))
def test_junk_frames_raise_only_coded_errors(frames):
    with pytest.raises(Error) as caught:
        CODEC.decode(frames)
    assert caught.value.code in ("bad_message", "unsupported_version")


@seeded
@given(st.sampled_from(["session", "epoch", "id", "mode", "value"]), plain)
def test_a_wrong_field_is_named(field, value):
    fields = {"session": "s", "epoch": 1, "id": 1, "mode": "step", "value": [b"\xc0", 0]}
    message = CODEC.decode(
        [msgpack.packb([1, LINK, 1, 0, "Input", fields | {field: value}])]
    ).message
    if isinstance(message, Unreadable):
        assert f"'{field}'" in message.message
    else:
        assert type(value) is type(fields[field])


@seeded
@given(values, st.data())
def test_a_damaged_payload_unpacks_or_raises_a_coded_error(value, data):
    payload = pack(value)
    header = bytearray(payload.header)
    header[data.draw(st.integers(0, len(header) - 1))] = data.draw(st.integers(0, 255))
    try:
        pack(unpack(Payload(bytes(header), payload.parts)))
    except Error as error:
        assert error.code == "bad_message"


def test_unknown_fields_are_ignored_so_that_peers_can_be_newer():
    frame = msgpack.packb([1, LINK, 1, 0, "Close", {"session": "s", "later": 1}])
    assert CODEC.decode([frame]).message == client.Close("s")


@pytest.mark.parametrize("size", [10, 100_000])
def test_the_caller_may_reuse_its_buffer(size):
    buffer = np.ones(size)
    payload = pack(buffer)
    buffer[:] = 2
    assert (unpack(payload) == 1).all()
    assert not unpack(payload).flags.writeable


def test_an_unaligned_part_is_copied():
    payload = pack(np.arange(4.0))
    shifted = memoryview(b"x" + payload.parts[0])[1:]
    assert unpack(Payload(payload.header, (shifted,))).flags.aligned


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("value", "code", "named"),
    [
        ({"a": [object()]}, "bad_input", "value['a'][0] is a object"),
        ({"a": np.array([{}])}, "bad_input", "dtype object"),
        ({1: 2}, "bad_input", "keys must be text"),
        (2**70, "bad_input", "cannot be sent"),
        ("\ud800", "bad_input", "cannot be sent"),
        (nested(MAX_DEPTH + 1), "too_large", "nests deeper"),
        ([np.zeros(1)] * (MAX_PARTS + 1), "too_large", "257 arrays"),
        ([0.5] * 10_000, "too_large", "outside arrays"),
    ],
    ids=range(8),
)
def test_what_cannot_be_sent_is_named(value, code, named):
    with pytest.raises(Error) as caught:
        pack(value)
    assert caught.value.code == code
    assert named in caught.value.message


@pytest.mark.parametrize(
    ("description", "part", "named"),
    [
        (["|O", [1]], bytes(8), "dtype"),
        (["<f4", [3]], bytes(8), "8 bytes do not make"),
        (["<f4", [-1]], bytes(8), "impossible shape"),
    ],
)
def test_an_array_that_lies_is_refused(description, part, named):
    header = msgpack.packb(msgpack.ExtType(1, msgpack.packb(description)))
    with pytest.raises(Error, match=named):
        unpack(Payload(header, (part,)))


def test_depth_is_limited_on_receipt_too():
    assert unpack(pack(nested(MAX_DEPTH))) == nested(MAX_DEPTH)
    with pytest.raises(Error, match="nests deeper"):
        unpack(Payload(msgpack.packb(nested(MAX_DEPTH + 1))))


def closing(session):
    return [msgpack.packb([1, LINK, 1, 0, "Close", {"session": None}])[:-1] + session]


def test_a_deeply_nested_field_gets_a_coded_error():
    assert "'session' must be text" in CODEC.decode(closing(b"\x91" * 500 + b"\0")).message.message
    with pytest.raises(Error, match="recursion"):
        CODEC.decode(closing(b"\x91" * 140_000 + b"\0"))


def test_a_message_has_the_bytes_of_a_plain_map_with_all_of_its_fields():
    value = pack(np.zeros(2))
    frames = CODEC.encode(Packet(LINK, 3, 2, client.Input("s", 1, 7, "step", value)))
    fields = {"session": "s", "epoch": 1, "id": 7, "mode": "step", "value": [value.header, 1]}
    defaults = {"received": 0, "form": None, "observed": None}
    header = msgpack.packb([1, LINK, 3, 2, "Input", fields | defaults])
    assert frames == [header, *value.parts]


def test_numpys_floats_and_text_are_sent_as_plain_ones():
    frames = CODEC.encode(Packet(LINK, 1, 0, client.Report(np.str_("s"), 0, 1, np.float64(0.5))))
    assert CODEC.decode(frames).message == client.Report("s", 0, 1, 0.5)


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"rate": float("nan")}, "bad_message", "'rate' must be a finite number"),
        ({"rate": float("inf")}, "bad_message", "'rate' must be a finite number"),
        ({"token": "dGV4dA=="}, "bad_message", "'token' must be bytes"),
        ({"seed": True}, "bad_message", "'seed' must be a whole number"),
        ({"delivery": "x" * 100_000}, "bad_message", "'delivery' must be one of latest, lossless"),
        ({"init": [b"\xc0", 1]}, "bad_message", "'init' names 1 parts"),
        ({"init": [bytes(70_000), 0]}, "too_large", "outside arrays"),
    ],
    ids=range(7),
)
def test_a_bad_field_gets_a_short_answer_that_names_it(fields, code, named):
    good = {"session": "s", "token": b"t", "init": [b"\xc0", 0]}
    answer = CODEC.decode([msgpack.packb([1, LINK, 1, 0, "Open", good | fields])]).message
    assert answer.code == code
    assert named in answer.message
    assert len(answer.message) < 1000


@pytest.mark.parametrize("kind", [b"\xdd", b"\xdf", b"\xdb"], ids=["list", "map", "text"])
def test_a_length_is_not_believed_beyond_the_bytes_that_came(kind):
    with pytest.raises(Error, match="truncated"):
        CODEC.decode(closing(kind + b"\xff" * 4))


def test_an_open_names_no_more_records_than_a_save_can_hold():
    spec = client.Open("s", b"t", pack(None), chunks=[0] * (client.MOST_SAVED_RECORDS + 1))
    assert "'chunks'" in CODEC.decode(CODEC.encode(Packet(LINK, 1, 0, spec))).message.message


@pytest.mark.parametrize("plain", [3, 1.5, "text"])
def test_a_scalars_subclass_is_sent_as_what_it_holds(plain):
    overrides = {"__int__": lambda _: 9, "__float__": lambda _: 9.0, "__str__": lambda _: "9"}
    value = type("Odd", (type(plain),), overrides)(plain)
    assert pack([value]).header == msgpack.packb([plain])
