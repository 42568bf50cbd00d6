import av
import numpy as np
import pytest
from video_fixtures import MOST_ERROR, Viewer, error, pan

import tempoact
from tempoact.transport.wire import h264, video

SPS, PPS, IDR, SLICE, SEI = 7, 8, 5, 1, 6


def encode(encoder, frames, key=False):
    data, names, key = encoder.compress({"frames": frames}, key=key)
    assert names == ["frames"]
    return video.from_wire(data["frames"], key=key)


def kinds(unit):
    return [kind for part in unit.split(b"\0\0\1")[1:] if (kind := part[0] & 31) != SEI]


def test_only_a_key_chunk_has_a_key_frame_and_it_brings_its_parameter_sets():
    encoder = h264.Encoder(12, 85)
    for number, asked in enumerate([False, False, True, True, False]):
        frames = pan(100 * number, 3)  # a cut, at which x264 would like a key frame
        made = encode(encoder, frames, asked)
        assert made.key == (asked or not number)
        first = [SPS, PPS, IDR] if made.key else [SLICE]
        assert list(map(kinds, made.frames)) == [first, [SLICE], [SLICE]]
        assert made.codec.startswith("avc1.42C0")  # Constrained Baseline
        if made.key:
            assert error(Viewer().show(made), frames) < MOST_ERROR


def test_key_chunks_come_unasked_at_the_interval():
    encoder, count = h264.Encoder(12, 85), h264.KEY_INTERVAL_FRAMES // 3
    keys = [encode(encoder, pan(0, count)).key for _ in range(7)]
    assert keys == [True, False, False, True, False, False, True]


def test_colours_survive_and_the_stream_names_them():
    colours = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [255] * 3, [0] * 3, [200, 120, 40]])
    frames = np.tile(colours.astype(np.uint8)[:, None, None], (1, 32, 32, 1))
    made = encode(h264.Encoder(12, 85), frames)
    assert np.abs(h264.Decoder().decode([made]).astype(int) - frames).max() <= 3
    [red] = av.CodecContext.create("h264", "r").decode(av.Packet(made.frames[0]))
    assert (red.colorspace, red.color_range) == (1, 1)  # BT.709, limited
    assert abs(int(red.to_ndarray()[0, 0]) - 63) <= 1  # BT.601 has 81


@pytest.mark.parametrize("size", [(1, 1), (33, 48), (32, 47), (17, 19)])
def test_an_odd_size_comes_back_as_it_was(size):
    frames = pan(0, 3, *size)
    made = encode(h264.Encoder(12, 85), frames)
    assert (made.height, made.width) == size
    assert error(h264.Decoder().decode([made]), frames) < MOST_ERROR


def test_other_outputs_pass_and_any_change_of_videos_makes_a_key_chunk():
    encoder, depth = h264.Encoder(12, 85), np.ones((2, 8, 8, 3), np.float32)
    one, two = {"a": pan(0, 2)}, {"a": pan(0, 2), "b": pan(0, 2, 16, 16)}
    larger, empty = {"a": pan(0, 2, 64)}, {"a": np.zeros((0, 8, 8, 3), np.uint8)}
    chunks = [one, one, two, two, one, larger, empty, empty, larger, larger]
    results = [encoder.compress(each | {"depth": depth}, key=False) for each in chunks]
    assert "".join("k" if key else "-" for _, _, key in results) == "k-k-kkkkk-"
    assert [names for _, names, _ in results[3:7]] == [["a", "b"], ["a"], ["a"], []]
    assert all(data["depth"] is depth for data, _, _ in results)


def test_a_higher_quality_takes_more_bytes_for_a_smaller_error():
    frames = pan(0, 12, 64, 96)
    made = [encode(h264.Encoder(12, quality), frames) for quality in (1, 50, 100)]
    sizes = [sum(map(len, each.frames)) for each in made]
    errors = [error(Viewer().show(each), frames) for each in made]
    assert sizes[0] < sizes[1] < sizes[2] and errors[0] > errors[1] > errors[2]


def test_a_decoder_takes_chunks_in_any_order_and_outlives_a_damaged_one():
    encoder, decoder = h264.Encoder(12, 85), h264.Decoder()
    run = [encode(encoder, pan(2 * number, 2)) for number in range(6)]
    damaged = tempoact.Video(run[0].codec, 48, 32, False, [b"\0\0\1\x41"])
    for number in (2, 3, 5, 5, 0, 4, 1):
        assert error(decoder.decode(run[: number + 1]), pan(2 * number, 2)) < MOST_ERROR
    with pytest.raises(tempoact.Error, match="cannot be decoded"):
        decoder.decode([*run[:3], damaged])
    assert error(decoder.decode(run[:4]), pan(6, 2)) < MOST_ERROR
