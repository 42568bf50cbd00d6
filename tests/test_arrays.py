"""Whatever NumPy reads as an array is taken as that plain array, unless its meaning changes."""

import array
import collections
import ctypes
import io
import tempfile
from types import MappingProxyType

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import tempoact
from tempoact.arrays import with_plain_arrays
from tempoact.kernels.state import skeletons, snapshot
from tempoact.transport.wire import cameras
from tempoact.transport.wire.payload import Images, pack, unpack

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass")


class Readable:
    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return self._values


class Interfaced:
    def __init__(self, values):
        self._values = values
        self.__array_interface__ = values.__array_interface__


class Subclass(np.ndarray):
    pass


class FrameStack(Readable):
    def push(self, frame):
        self._values = np.concatenate([self._values[1:], [frame]])


class OnAnotherDevice:
    def __array__(self, dtype=None, copy=None):
        raise TypeError("copy it to the host first")


def memmap(values):
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, values.dtype, "w+", shape=values.shape)
    mapped[:] = values
    return mapped


# Each makes its kind from a uint8 matrix. A moved state's model could go on with the plain array:
INTERCHANGEABLE = {
    "__array__": Readable,
    "interface": Interfaced,
    "ctypes": lambda x: (ctypes.c_uint8 * x.shape[1] * len(x)).from_buffer(x),
    "memmap": memmap,
    "subclass": lambda x: x.view(Subclass),
}
# These have methods or arithmetic that it would miss:
DISTINCT = {
    "array.array": lambda x: array.array("B", x.flat),
    "memoryview": memoryview,
    "image": Image.fromarray,
    "deque": collections.deque,
    "object with methods": FrameStack,
    "matrix": np.asmatrix,
    "recarray": lambda x: x.view(np.recarray),
    "nothing masked": np.ma.array,
}
KINDS = INTERCHANGEABLE | DISTINCT
REFUSED = {
    "masked entries": lambda x: np.ma.masked_less(x, 2),
    "with a palette": lambda x: Image.fromarray(x).convert("P"),
    "pass for RGB": lambda x: Image.fromarray(x).convert("CMYK"),
    "a transparent level": lambda x: reopened(x, transparency=0),
    "copy it to the host first": lambda x: OnAnotherDevice(),
    "inhomogeneous": lambda x: collections.deque([x[0], x[1, 1:]]),
    "mixed types": lambda x: collections.deque([(2**60 + 1, 0.5)]),
    "make it a list": lambda x: collections.UserList([1, "a"]),
    "an element that has masked": lambda x: collections.deque([np.ma.masked_less(x, 2)]),
}
either_size = pytest.mark.parametrize("columns", [3, 5000])  # small parts take another path


def sample(columns=3):
    return (np.arange(4 * columns) % 251).astype(np.uint8).reshape(4, columns)


def assert_plain(got, kind, columns=3):
    expected = sample(columns).ravel() if kind == "array.array" else sample(columns)
    assert type(got) is np.ndarray
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("values", [[1, 2.5], [True, 2], ["a", "bc"], [(2**60, 0.5)], []])
def test_a_deque_whose_elements_keep_their_values_is_sent(values):
    sent = unpack(pack(collections.deque(values)))
    assert np.asarray(sent).tolist() == [list(x) if type(x) is tuple else x for x in values]


def tagged(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def reopened(pixels, kind="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return Image.open(file)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_photo_is_sent_upright(kind, orientation):
    photo, converted, oracle = (reopened(sample(), kind, exif=tagged(orientation)) for _ in "abc")
    expected = np.asarray(ImageOps.exif_transpose(oracle))
    assert expected.shape[:2] == ((3, 4) if 5 <= orientation <= 8 else (4, 3))
    for image in (photo, photo, converted.convert(photo.mode)):
        np.testing.assert_array_equal(unpack(pack(image)), expected)


@pytest.mark.parametrize("place", ["XML:com.adobe.xmp", "Raw profile type exif"])
def test_an_orientation_counts_wherever_an_editor_has_put_it(place):
    is_xmp, text = "xmp" in place, PngImagePlugin.PngInfo()
    text.add_itxt(place, 'tiff:Orientation="6"' if is_xmp else f"\n\n\n{tagged(6).tobytes().hex()}")
    sent = unpack(pack(reopened(sample(), pnginfo=text)))
    np.testing.assert_array_equal(sent, np.rot90(sample(), -1))


def test_a_photo_with_damaged_tags_is_sent_as_it_is_stored():
    sent = unpack(pack(reopened(sample(), exif=b"Exif\0\0rubbish!")))
    np.testing.assert_array_equal(sent, sample())


def test_a_cameras_jpeg_file_is_turned_upright_or_else_refused():
    stored = np.zeros((16, 32, 3), np.uint8)
    stored[:, :16] = 255
    Image.fromarray(stored).save(file := io.BytesIO(), "JPEG", exif=tagged(6))
    sizes, files = [file.tell()], file.getvalue()
    got = cameras.Decoder()(Images([32, 16, 3], sizes, files))
    np.testing.assert_allclose(got, np.rot90(stored, -1) + 0.0, atol=2)
    with pytest.raises(ValueError, match="of 16x32 stands for 32x16"):
        cameras.Decoder()(Images([16, 32, 3], sizes, files))


def test_a_colour_that_a_file_marks_as_transparent_is_sent_as_white():
    pixels = np.array([[[0, 255, 0], [9, 8, 7]]], np.uint8)
    sent = unpack(pack(reopened(pixels, transparency=(0, 255, 0))))
    assert sent.tolist() == [[[255, 255, 255], [9, 8, 7]]]


def moved(tree):
    pieces = snapshot.encode(*skeletons.flatten(tree), fingerprint="model", index=0)
    decoded = snapshot.decode(pieces, fingerprint="model")
    return skeletons.unflatten(decoded.skeleton, decoded.buffers, "cpu")


@either_size
@pytest.mark.parametrize("kind", KINDS)
def test_a_value_is_sent_as_a_copy_of_its_plain_array(kind, columns):
    source = sample(columns)
    payload = pack({"x": [KINDS[kind](source)]}, borrow_read_only=True)
    source[:] = 0
    assert_plain(unpack(payload)["x"][0], kind, columns)


def test_a_read_only_view_of_anothers_memory_is_not_borrowed():
    source = sample(5000)
    payload = pack(source.data.toreadonly(), borrow_read_only=True)
    source[:] = 0
    assert_plain(unpack(payload), "memoryview", 5000)


@either_size
@pytest.mark.parametrize("words", REFUSED)
def test_a_value_whose_meaning_would_change_is_refused(words, columns):
    with pytest.raises(tempoact.Error, match=rf"value\['x'\] .*{words}") as caught:
        pack({"x": REFUSED[words](sample(columns))})
    assert caught.value.code == "bad_input"


def test_records_are_refused_by_their_dtype():
    with pytest.raises(tempoact.Error, match=r"has dtype .*'speed'"):
        pack(np.rec.fromarrays([[1.0], [2]], names="speed,gear"))


def test_a_dict_with_attributes_is_a_dict():
    class Attributes(dict):
        __getattr__ = dict.__getitem__

    assert unpack(pack(with_plain_arrays({"inner": Attributes(x=1)}))) == {"inner": {"x": 1}}


def test_any_mapping_is_a_dict_and_an_array_of_text_is_a_list():
    value = MappingProxyType({"task": np.array([["wave", "抓"]]), "n": collections.UserDict(a=1)})
    assert unpack(pack(value)) == {"task": [["wave", "抓"]], "n": {"a": 1}}


@pytest.mark.parametrize("kind", INTERCHANGEABLE)
def test_a_state_comes_back_with_the_plain_array(kind):
    tree = {"x": KINDS[kind](sample())}
    assert skeletons.state_bytes(tree) == 12
    assert_plain(moved(tree)["x"], kind)


@pytest.mark.parametrize("make", [*DISTINCT.values(), *REFUSED.values()])
def test_a_state_is_refused_rather_than_changed(make):
    with pytest.raises(tempoact.Error, match=r"state\['x'\] is a .*export"):
        moved({"x": make(sample())})


@pytest.mark.parametrize("kind", KINDS)
def test_wrap_takes_it_as_an_example_and_as_a_result(kind):
    batches = []

    def policy(batch):
        batches.append(batch)
        return MappingProxyType({"actions": Readable(batch["x"])})

    model = tempoact.wrap(policy, MappingProxyType({"x": KINDS[kind](sample())}), rate=50)
    [(_, output)] = model.step([model.open(None, 0)], list(model.example_inputs))
    assert_plain(batches[0]["x"][0], kind)
    assert_plain(output["actions"], kind)


def test_wrap_does_not_unmask():
    masked = np.ma.masked_less(sample(), 2)
    with pytest.raises(tempoact.Error, match=r"example\['x'\] has masked entries"):
        tempoact.wrap(abs, {"x": masked}, rate=50)
    with pytest.raises(tempoact.Error, match="the policy's result has masked entries"):
        tempoact.serve(model=tempoact.wrap(lambda batch: masked[None], 0.0, rate=50))
