"""A chunk keeps its values, whatever the model does with its buffers afterwards."""

import mmap

import numpy as np
import pytest

from tempoact.actors.worker.outputs import read_output, with_record
from tempoact.kernels.device.backends import Device
from tempoact.transport.wire.payload import unpack

SIZE = 10_000


def frozen(array):
    array.flags.writeable = False
    return array


def broadcast():
    canvas = np.ones(SIZE, np.uint8)
    return np.broadcast_to(canvas, (1, SIZE)), lambda: canvas.fill(2)


def frozen_after_a_view_was_taken():
    canvas = np.ones(SIZE, np.uint8)
    view = canvas[:]
    return frozen(canvas), lambda: view.fill(2)


def thawed_again():
    canvas = np.ones(SIZE, np.uint8)
    return frozen(canvas), lambda: (canvas.setflags(write=True), canvas.fill(2))


def mapped():
    pages = mmap.mmap(-1, SIZE)
    pages[:] = b"\1" * SIZE
    return np.frombuffer(memoryview(pages).toreadonly(), np.uint8), lambda: pages.write_byte(2)


@pytest.mark.parametrize("make", [broadcast, frozen_after_a_view_was_taken, thawed_again, mapped])
def test_a_read_only_array_that_something_can_write_to_is_copied(make):
    array, overwrite = make()
    output = read_output({"top": array, "inner": {"x": array}}, Device(), 1, 10**6)
    output = with_record(output, array, Device(), 10**6)
    overwrite()
    data = unpack(output.data)
    assert array.max() == 2
    assert data["top"].max() == data["inner"]["x"].max() == unpack(output.record).max() == 1


def test_memory_that_cannot_change_is_not_copied():
    array = np.frombuffer(bytes(SIZE), np.uint8).reshape(2, -1)
    assert np.shares_memory(unpack(read_output({"x": array}, Device(), 2, 10**6).data)["x"], array)


def test_a_copy_that_is_still_arriving_from_the_device_is_borrowed_and_nothing_beside_it():
    pinned = np.zeros((1, SIZE), np.uint8)

    class Copying(Device):
        def start_host_copies(self, output):
            return output | {"far": frozen(pinned[:])}, lambda: pinned.fill(7)

    near, overwrite = broadcast()
    output = read_output({"far": np.zeros(1), "near": near}, Copying(), 1, 10**6)
    overwrite()
    output.copies[0]()
    assert [each.max() for each in unpack(output.data).values()] == [7, 1]
