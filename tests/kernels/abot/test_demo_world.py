"""The shipped demo weights, played through the serving model and compared with the renderer."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tempoact.kernels.abot.model import AbotWorld
from tempoact.kernels.model import Form

sys.path.append(str(Path(__file__).resolve().parents[3] / "training"))

import evaluate
import motion
import train_demo
from demo_config import MODEL_OPTIONS, WEIGHTS_FOLDER
from scenery import render


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, threads that share such small tensors mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def closeness():
    return evaluate.next_chunk_closeness(WEIGHTS_FOLDER, starts=24)


@pytest.fixture(scope="module")
def slides_px():
    return evaluate.late_slides_px(WEIGHTS_FOLDER, starts=3, chunks=60)


@pytest.fixture(scope="module")
def demo():
    model = AbotWorld(**MODEL_OPTIONS)
    model.load("cpu")
    model.reserve(1)
    return model


def first_chunk(model, init=None, seed=0):
    [(state, output)] = model.step([model.open(init, seed)], [{"keys": ""}])
    model.commit([state])
    model.close(state)
    return torch.as_tensor(output["frames"]).movedim(-1, 1) / 255


def test_the_next_chunk_beats_a_repeated_frame_by_6_db(closeness):
    assert closeness.model_db >= closeness.repeated_frame_db + 6


def test_the_next_chunk_beats_wrong_keys_by_6_db(closeness):
    assert closeness.model_db >= closeness.wrong_keys_db + 6


def test_the_shortest_chunks_in_the_fewest_steps_beat_both_by_6_db():
    least = evaluate.next_chunk_closeness(WEIGHTS_FOLDER, starts=8, form=Form(4, 2))
    assert least.model_db >= max(least.repeated_frame_db, least.wrong_keys_db) + 6


@pytest.mark.timeout(600)  # compiling takes a minute on a busy machine
@pytest.mark.usefixtures("compiler")
def test_fp8_and_fusing_cost_less_than_1_db(closeness, caplog):
    tuned = evaluate.next_chunk_closeness(WEIGHTS_FOLDER, starts=24, dtype="fp8", compile=True)
    assert "not used" not in caplog.text
    assert 0 < abs(tuned.model_db - closeness.model_db) < 1


@pytest.mark.parametrize(("key", "direction"), [("J", 1), ("L", -1), ("", 0)])
def test_after_60_chunks_j_slides_the_picture_right_and_l_left(slides_px, key, direction):
    # A chunk turns by 0.35 rad, and 64 pixels span 1.5 rad.
    assert slides_px[key] == pytest.approx([15 * direction] * 3, abs=2)


@pytest.mark.parametrize("seed", [0, 1, 70])
def test_the_seed_picks_the_starting_view(demo, seed):
    views = render(
        motion.to_poses(load_file(WEIGHTS_FOLDER / "starts.safetensors")["latents"].float())
    )
    errors = (views - first_chunk(demo, seed=seed)[0]).square().mean((1, 2, 3))
    assert errors.argmin() == seed % len(views)


def test_a_picture_of_the_world_starts_a_session_near_where_it_was_taken(demo):
    views = render(evaluate.held_out_poses(8))
    for index, view in enumerate(views):
        image = (255 * view).byte().movedim(0, -1).numpy()
        errors = (views - first_chunk(demo, {"image": image})[-1]).square().mean((1, 2, 3))
        assert errors.argmin() == index


def test_prompts_are_ignored(demo):
    assert torch.equal(first_chunk(demo, {"prompt": "a city at night"}), first_chunk(demo))


def test_the_checkpoint_fits_in_4_mb():
    assert 0 < sum(path.stat().st_size for path in WEIGHTS_FOLDER.iterdir()) <= 4_000_000


def test_training_writes_a_checkpoint_that_the_model_serves(tmp_path):
    train_demo.train(tmp_path, effort=0.0005)
    assert {x.name for x in tmp_path.iterdir()} == {x.name for x in WEIGHTS_FOLDER.iterdir()}
    chunk = evaluate.Players(tmp_path, evaluate.held_out_poses(1)).press(["W"])
    assert chunk.shape == (1, 9, 3, 64, 64)
    assert chunk.std() > 0
