"""A reader hears that the state went back, even if the chunk that said so is not played."""

from types import SimpleNamespace

from tempoact.sdk.playback import Playback


def chunk(index, items=1, reset=None, key=True):
    return SimpleNamespace(index=index, items=items, reset=reset, key=key)


def drain(playback):
    return [(x.index, x.reset) for x in (playback.take_chunk(0) for _ in range(len(playback)))]


def test_a_dropped_chunk_passes_its_reset_on_once():
    playback = Playback(10, "latest", buffer_chunks=2)
    for index in range(6):
        playback.add(chunk(index, reset="reopen" if index == 1 else None), 0)
    assert drain(playback) == [(4, "reopen"), (5, None)]


def test_chunks_are_dropped_only_as_far_as_a_key_chunk():
    playback = Playback(10, "latest", buffer_chunks=2)
    for index in range(4):
        playback.add(chunk(index, reset="reopen" if index == 1 else None, key=not index), 0)
    assert playback.is_overfull and not playback.dropped_chunks
    playback.add(chunk(4), 0)
    assert not playback.is_overfull and playback.dropped_chunks == 4
    assert drain(playback) == [(4, "reopen")]


def test_an_empty_chunk_passes_its_reset_to_one_that_comes_later():
    playback = Playback(10, "lossless", buffer_chunks=2)
    playback.add(chunk(0, items=0, reset="snapshot"), 0)
    assert playback.skip_empty()
    for index in (1, 2):
        playback.add(chunk(index), 0)
    assert drain(playback) == [(1, "snapshot"), (2, None)]
