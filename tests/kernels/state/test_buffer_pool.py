import mmap
import resource
import sys
import weakref

import numpy as np
import pytest

from tempoact import Error
from tempoact.kernels.state import buffers
from tempoact.kernels.state.buffers import BufferPool

SIZE = 2**22


@pytest.fixture
def mapped(monkeypatch):
    """Weak references to all that the pool has mapped."""
    references = []

    def map_pages(nbytes):
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        references.append(weakref.ref(pages))
        return pages

    monkeypatch.setattr(buffers, "map_pages", map_pages)
    return references


def alive(references):
    return [each() is not None for each in references]


def test_a_buffer_is_used_again_only_once_no_piece_of_it_is_left(mapped):
    pool = BufferPool()
    piece = pool.take(SIZE)[5:100].data.toreadonly()[:10]
    second = pool.take(SIZE)
    assert not np.shares_memory(second, piece) and len(mapped) == 2
    del piece
    third = pool.take(SIZE + 100)
    assert not np.shares_memory(second, third) and len(mapped) == 2


def test_one_spare_is_kept_until_it_has_long_been_idle(mapped, monkeypatch):
    pool = BufferPool()
    taken = [pool.take(SIZE) for _ in range(3)]
    taken.clear()
    assert alive(mapped) == [True] * 3  # not freed by whoever happens to drop them
    pool.tidy()
    assert sum(alive(mapped)) == 1
    monkeypatch.setattr(buffers, "SPARE_LIFETIME_S", 0)
    pool.tidy()
    assert not any(alive(mapped))


@pytest.mark.parametrize("nbytes", [SIZE // 4, 2 * SIZE])
def test_a_spare_of_the_wrong_size_is_replaced(mapped, nbytes):
    pool = BufferPool()
    pool.take(SIZE)
    assert pool.take(nbytes).size >= nbytes
    assert alive(mapped) == [False, True]


def test_a_buffer_may_outlive_its_pool(mapped):
    buffer = BufferPool().take(SIZE)
    buffer[:] = 1
    del buffer
    assert alive(mapped) == [False]


@pytest.mark.skipif(sys.platform != "linux", reason="counts one thread's page faults")
def test_writing_a_prepared_buffer_faults_no_pages_in(mapped):
    def faults_of_filling(buffer):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        buffer[:SIZE] = 1
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert faults_of_filling(BufferPool().prepare(SIZE)) < faults_of_filling(
        BufferPool().take(SIZE)
    )


def test_a_buffer_that_the_host_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr(buffers, "available_host_bytes", lambda: SIZE - 1)
    with pytest.raises(Error, match=f"takes {SIZE} bytes, but the host has") as caught:
        BufferPool().take(SIZE)
    assert caught.value.code == "at_capacity"
