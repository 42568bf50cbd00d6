import collections
import contextlib
import json
import struct
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tempoact import Error
from tempoact.kernels.state import snapshot
from tempoact.kernels.state.leaves import copy_to_host
from tempoact.kernels.state.skeletons import (
    MAX_DEPTH,
    as_byte_tensors,
    flatten,
    has_tensors,
    leaf_bytes,
    state_bytes,
    unflatten,
)


def through_tensors(tree, device="cpu"):
    skeleton, leaves = flatten(tree)
    return unflatten(skeleton, [flat.clone() for flat in as_byte_tensors(leaves)], device)


def through_snapshot(tree, device="cpu"):
    pieces = snapshot.encode(*flatten(tree), fingerprint="model", index=0)
    decoded = snapshot.decode(pieces, fingerprint="model")
    return unflatten(decoded.skeleton, decoded.buffers, device)


either_way = pytest.mark.parametrize("move", [through_tensors, through_snapshot])


def exactly(value):
    """A form of `value` that is equal only for the same types, order and bits."""
    kind = type(value)
    if kind is dict:
        return kind, [(exactly(key), exactly(item)) for key, item in value.items()]
    if kind in (list, tuple):
        return kind, [exactly(item) for item in value]
    if kind is float:
        return kind, struct.pack("d", value)
    if kind is torch.Tensor:
        return kind, value.dtype, value.shape, value.device, repr(value.tolist())
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, isinstance(value, np.ndarray), value.shape, value.tobytes()
    return kind, value


texts = st.text(st.characters(exclude_categories=()))
dtypes = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes()
trees = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers(),
        st.floats(),
        texts,
        st.binary(),
        dtypes.flatmap(arrays.from_dtype),
        arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    ),
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(texts | st.integers(), inner)
    ),
    max_leaves=8,
)


@either_way
@settings(deadline=None, derandomize=True, max_examples=150)
@given(tree=trees)
def test_any_numpy_state_comes_back_exactly(move, tree):
    assert exactly(move(tree)) == exactly(tree)


@either_way
def test_values_that_json_would_change_come_back_exactly(move):
    tree = {
        1: [float("nan"), -float("nan"), -float("inf"), -0.0, 1e16, 2**63, -(10**5000)],
        "1": ("\ud83d\ude00", "😀", b"", b"\0", np.str_("a\0"), np.bytes_(b"a\0"), np.str_("")),
        "leaf": {"leaf": 0},
        2**70: [np.float64(1), np.float32(1), np.bool_(True), np.array(1.0), True, 1, 1.0],
    }
    assert exactly(move(tree)) == exactly(tree)


@either_way
def test_a_random_generator_continues_its_stream(move):
    generator, twin = np.random.default_rng(7), np.random.default_rng()
    twin.bit_generator.state = move(generator.bit_generator.state)
    assert twin.random() == generator.random()


@either_way
@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int64", "float8_e5m2", "bfloat16", "float32", "complex128"]
)
def test_tensors_of_any_layout_come_back_exactly(move, dtype):
    cube = torch.arange(24).reshape(2, 3, 4).to(getattr(torch, dtype))
    tree = [b"odd", cube, cube.permute(2, 0, 1), cube[:, 1, ::2], cube[0, 1, 2], cube[:, :0]]
    tree += [cube[:1, 0, 0], cube[0, 0].expand(2, 4), cube.conj()]
    assert exactly(move(tree)) == exactly(tree)


@either_way
def test_arrays_of_any_layout_come_back_exactly(move):
    cube = np.arange(24.0).reshape(2, 3, 4)
    tree = [cube.T, cube[::-1, :, ::2], cube[:1, 0, 0], np.broadcast_to(cube[0, 0], (2, 4))]
    assert exactly(move(tree)) == exactly(tree)


@either_way
def test_memory_order_is_kept_because_rounding_depends_on_it(move):
    array = np.zeros((2, 3, 4)).transpose(1, 2, 0)
    tensor = torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last)
    new_array, new_tensor = move((array, tensor))
    assert (new_array.strides, new_tensor.stride()) == (array.strides, tensor.stride())


@either_way
def test_a_tensor_moves_without_its_gradient(move):
    assert move(torch.ones(2, requires_grad=True) * 2).tolist() == [2, 2]


@either_way
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_each_tensor_returns_to_its_kind_of_device(move):
    tree = [torch.ones(2), torch.rand(3, 4, device="cuda:0").bfloat16().T[::2], np.ones(2)]
    torch.cuda.synchronize()
    assert exactly(move(tree, "cuda:0")) == exactly(tree)


def test_copies_from_a_gpu_share_one_stream(monkeypatch):
    """With stand-ins for CUDA. Torch has only 32 streams, and a state over a hundred leaves."""
    used = []
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: (device, object()))
    monkeypatch.setattr(torch.cuda, "stream", lambda x: contextlib.nullcontext(used.append(x)))
    source, target = torch.arange(4, dtype=torch.uint8), np.zeros(4, np.uint8)
    devices = [object(), object()]
    for device in devices * 40:
        on_gpu = {"is_cuda": True, "device": device, "detach": source.detach}
        copy_to_host(SimpleNamespace(dtype=source.dtype, shape=source.shape, **on_gpu), target)
    assert [device for device, _ in used] == devices * 40 and len(set(used)) == 2
    assert target.tolist() == [0, 1, 2, 3]


def test_only_tensors_from_an_accelerator_go_to_the_device():
    skeleton, leaves = flatten([torch.ones(2), torch.ones(2)])
    first, second = unflatten(skeleton.replace("false", "true", 1), as_byte_tensors(leaves), "meta")
    assert (first.device.type, second.device.type) == ("meta", "cpu")


def test_dense_leaves_are_never_copied():
    array, tensor = np.zeros((2, 3)).T, torch.zeros(2, 3, dtype=torch.bfloat16)
    skeleton, leaves = flatten([array, tensor])
    flats = as_byte_tensors(leaves)
    assert [flat.data_ptr() for flat in flats] == [array.ctypes.data, tensor.data_ptr()]
    buffers = [flat.clone() for flat in flats]
    new_array, new_tensor = unflatten(skeleton, buffers, "cpu")
    assert [new_array.ctypes.data, new_tensor.data_ptr()] == [b.data_ptr() for b in buffers]


@pytest.mark.parametrize(
    "buffer", [np.frombuffer(bytes(16), np.uint8), torch.zeros(17, dtype=torch.uint8)[1:]]
)
def test_results_are_writable_and_aligned_whatever_the_buffers(buffer):
    skeleton, _ = flatten([np.zeros(2), torch.zeros(4)])
    array, tensor = unflatten(skeleton, [buffer, buffer], "cpu")
    array += 1
    tensor += 2
    assert (array.tolist(), tensor.tolist()) == ([1] * 2, [2] * 4)
    assert array.ctypes.data % 64 == tensor.data_ptr() % 64 == 0


def test_the_skeleton_tells_the_sizes_and_whether_torch_is_needed():
    tree = {"a": np.zeros((2, 3), "f4"), "b": [np.int16(1), 5, torch.zeros(5).bfloat16()]}
    skeleton, _ = flatten(tree)
    assert json.loads(skeleton)["leaves"][0][:4] == ["state['a']", "array", "<f4", [2, 3]]
    assert leaf_bytes(skeleton) == [24, 2, 10]
    assert state_bytes(tree) == 36
    assert has_tensors(skeleton)
    assert not has_tensors(flatten(tree["a"])[0])


def test_buffers_of_the_wrong_size_are_refused():
    with pytest.raises(Error, match="sizes"):
        unflatten(flatten(np.zeros(2))[0], [np.zeros(15, np.uint8)], "cpu")


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (np.random.default_rng(), "Generator"),
        ({1, 2}, "set"),
        (collections.Counter(), "Counter"),
        (np.array([None]), "dtype object"),
        (np.zeros(1, "i4,f4"), "ndarray of dtype"),
        (np.ma.array([1]), "MaskedArray"),
        (torch.ones(2).to_sparse(), "Tensor"),
        ({(1, 2): 3}, "tuple"),
    ],
)
def test_an_unsupported_value_is_named_and_counts_as_nothing(value, named):
    tree = {"memory": [np.zeros(1), value]}
    with pytest.raises(Error, match=rf"state\['memory'\]\[1\] .*{named}.*export.*restore") as info:
        flatten(tree)
    assert info.value.code == "model_error"
    assert state_bytes(tree) == 8


def test_a_state_that_contains_itself_is_refused():
    tree = [np.zeros(1)]
    tree += [tree, tree]
    with pytest.raises(Error, match="contains itself"):
        flatten(tree)
    assert state_bytes(tree) == 8


def test_the_deepest_state_that_flattens_also_comes_back():
    tree = 0
    for _ in range(MAX_DEPTH):
        tree = {"inner": tree}
    assert through_snapshot(tree) == tree
    with pytest.raises(Error, match="deeper"):
        flatten([tree])


def test_a_numpy_state_never_imports_torch():
    script = """
import sys, numpy as np
from tempoact.kernels.state import snapshot
from tempoact.kernels.state import skeletons
pieces = snapshot.encode(*skeletons.flatten({"a": np.ones(3)}), fingerprint="m", index=0)
decoded = snapshot.decode(pieces, fingerprint="m")
tree = skeletons.unflatten(decoded.skeleton, decoded.buffers, "cpu")
print(skeletons.state_bytes([tree, object()]), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-I", "-c", script], text=True) == "24 False\n"
