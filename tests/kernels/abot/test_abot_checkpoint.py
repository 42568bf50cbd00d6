"""Loading, tried on a small checkpoint with the released one's files and tensor names."""

import math
import shutil
from unittest.mock import Mock

import ftfy
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from abot_support import advance, assert_identical, build, play, solo, write_checkpoint
from safetensors.torch import save_file

from tempoact import Error, configs
from tempoact.actors.hub.core.versions import mismatch
from tempoact.bench.speed import kernel_speed
from tempoact.kernels.abot.model import Abot, AbotWorld
from tempoact.kernels.identity import name_of
from tempoact.kernels.wan import checkpoint, weights
from tempoact.kernels.wan.dims import Dims
from tempoact.runtime.describing import describe_model

OPTIONS = {"latent_channels": 48, "references": 1}
NO_ENCODERS = {"text_encoder": "none", "image_encoder": "none"}
IMAGE = np.random.default_rng(0).integers(0, 256, (40, 90, 3), np.uint8)


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("checkpoint"), **OPTIONS)


@pytest.fixture(scope="module")
def model(complete):
    return build(weights=str(complete), slots=8, **OPTIONS)


def test_a_folder_gives_the_model_whose_weights_it_holds(complete):
    loaded = build(weights=str(complete), **OPTIONS, **NO_ENCODERS)
    random = build(**OPTIONS, **NO_ENCODERS)
    assert_identical(solo(loaded, 0, 2), solo(random, 0, 2))
    assert name_of(loaded.fingerprint()) == name_of(random.fingerprint())


def test_each_part_of_init_reaches_the_stream(model):
    model.warm_up(1, cuda_graphs=False)
    inits = [None, {"prompt": "a hill"}, {"image": IMAGE}, {"references": IMAGE[None]}]
    streams = [solo(model, 0, 2, init)[1][1] for init in inits]
    assert all(latents.isfinite().all() for latents in streams)
    assert len({float(latents.sum()) for latents in streams}) == len(inits)


def test_prompts_are_cleaned_truncated_and_cached(model):
    embed = model.conditioner.prompt
    assert_identical(embed(" a \n&amp;amp;  hill").embedding, embed("a & hill").embedding)
    assert [len(embed(x).embedding) for x in ("", "a hill", "red " * 50)] == [1, 3, 12]
    assert embed("a red hill").embedding is embed("a red hill").embedding


def test_unknown_text_gets_the_tokenizers_own_id_and_the_end_token_survives_truncation(complete):
    seen = []
    words = checkpoint.read(complete / checkpoint.TEXT_FILE)["token_embedding.weight"].float()
    model = build(weights=complete, **OPTIONS)

    def note_ids(module, _, keywords, __):
        if isinstance(module, transformers.UMT5EncoderModel):
            seen.append([words.tolist().index(x) for x in keywords["inputs_embeds"][0].tolist()])

    with torch.nn.modules.module.register_module_forward_hook(note_ids, with_kwargs=True):
        model.conditioner.prompt("a 龘 hill")
        model.conditioner.prompt("red " * 50)
    assert seen == [[4, 3, 6, 1], [5] * 11 + [1]]


def test_the_prefix_precedes_every_prompt_once_and_makes_a_version(model, complete):
    prefixed = build(weights=complete, prompt_prefix="a red", **OPTIONS)
    for typed, encoded in [("hill", "a red hill"), ("", "a red"), ("a red hill", "a red hill")]:
        prompt = prefixed.conditioner.prompt(typed)
        assert prompt.text == typed
        assert_identical(prompt.embedding, model.conditioner.prompt(encoded).embedding)
    assert prefixed.fingerprint() != model.fingerprint()


@pytest.mark.parametrize("name", [checkpoint.TEXT_FILE, checkpoint.VAE_FILE, "taew2_2.pth"])
def test_one_changed_weight_of_any_network_makes_a_version(model, complete, tmp_path, name):
    folder = shutil.copytree(complete, tmp_path / "copy")
    tensors = {key: x.clone() for key, x in checkpoint.read(folder / name).items()}
    tensors[min(tensors)].view(-1)[-1] += 1
    torch.save(tensors, folder / name)
    ours, other = describe_model(model), describe_model(build(weights=folder, **OPTIONS))
    assert f"they differ in {name[:4]}" in mismatch(other, ours)
    assert other.accepted == {name_of(other.fingerprint): False}


@pytest.mark.parametrize("options", [{"image_encoder": "taehv"}, {"event_len": 64}])
def test_options_that_released_weights_were_not_trained_for_are_refused(options):
    with pytest.raises(Error, match=next(iter(options))):
        AbotWorld("iris", **options)
    AbotWorld("iris", weights="random", **options)


def test_iris_encodes_its_two_texts_apart_and_an_event_lasts_while_it_is_sent(complete):
    model = build(weights=complete, version="iris", event_len=3, **OPTIONS)
    conditioner, encode = model.conditioner, model.conditioner.encode_text
    rows = conditioner.text_rows(conditioner.prompt("a hill"), "red " * 9)
    assert_identical(
        rows, torch.cat([encode("a hill", 9), torch.zeros(6, 8), encode("red red", 3)])
    )
    rows = conditioner.text_rows(conditioner.prompt("red " * 20), "")
    assert_identical(rows, torch.cat([encode("red " * 8, 9), encode("", 3)]))

    def stream(*events):
        states = [model.open({"prompt": "a hill"}, 0)]
        latents = [play(model, states, 1, {"keys": "W"} | each)[1] for each in events]
        twins = [model.restore(model.export(states[0]))]
        last = {"keys": "W"} | events[-1]
        assert_identical(play(model, twins, 1, last), play(model, states, 1, last))
        model.close(states[0]), model.close(twins[0])
        return latents[-1]

    ended = stream({}, {"event": "red"}, {})
    assert_identical(ended, stream({}, {"event": "red"}, {"event": ""}))
    assert not torch.equal(ended, stream({}, {"event": "red"}, {"event": "red"}))


@pytest.mark.parametrize("prefix", ["model.", "module._orig_mod."])
def test_a_prefix_on_every_name_is_taken_off(model, complete, tmp_path, prefix):
    folder = shutil.copytree(complete, tmp_path / "copy")
    for name in (Abot.dit_file, "taew2_2.pth", checkpoint.TEXT_FILE, checkpoint.VAE_FILE):
        tensors = {prefix + key: x.clone() for key, x in checkpoint.read(folder / name).items()}
        (save_file if name == Abot.dit_file else torch.save)(tensors, folder / name)
    loaded, init = build(weights=folder, **OPTIONS), {"prompt": "a hill", "image": IMAGE}
    assert_identical(solo(loaded, 0, 1, init), solo(model, 0, 1, init))
    assert loaded.fingerprint() == model.fingerprint()


def test_a_file_with_two_models_is_refused(complete, tmp_path):
    folder = shutil.copytree(complete, tmp_path / "copy")
    stored = checkpoint.read(complete / Abot.dit_file)
    both = {f"{part}.{key}": x.clone() for key, x in stored.items() for part in ("ema", "model")}
    save_file(both, folder / Abot.dit_file)
    with pytest.raises(Error, match=r"several models: ema\., model\."):
        build(weights=folder, **OPTIONS, **NO_ENCODERS)


@pytest.mark.parametrize(
    ("place", "extra"),
    [
        ("ABot-World-0-5-5B-Iris", ""),
        ("models--acvlab--ABot-World-0-5-5B-Iris/snapshots/0a1b", ""),
        ("Iris", ""),
        ("ABot-World-0.5", ""),
        ("Iris-5B", ""),
        ("iris-weights", ""),
        ("weights", "FantasyDecoder"),
    ],
)
def test_a_folder_of_iris_is_refused_as_version_0(complete, tmp_path, place, extra):
    folder = shutil.copytree(complete, tmp_path / place)
    (folder / extra).mkdir(exist_ok=True)
    with pytest.raises(Error, match='version = "iris"'):
        build(weights=folder, **OPTIONS, **NO_ENCODERS)
    model = build(weights=folder, version="iris", event_len=2, **OPTIONS, **NO_ENCODERS)
    assert len(solo(model, 0, 1)[0]) == 13


@pytest.mark.parametrize(
    "place", ["iris/weights", "abot-irish-village", "abot-iris-tests/ABot-World-0-5B-LF"]
)
def test_version_0_loads_from_a_path_that_only_resembles_iris(complete, tmp_path, place):
    folder = shutil.copytree(complete, tmp_path / place)
    assert len(solo(build(weights=folder, **OPTIONS, **NO_ENCODERS), 0, 1)[0]) == 9


@pytest.mark.parametrize(
    "place", ["models--acvlab--ABot-World-0-5B-LF/snapshots/0a1b", "ABot-World-0-5B-LF-bf16"]
)
def test_a_folder_of_version_0_is_refused_as_iris(complete, tmp_path, place):
    folder = shutil.copytree(complete, tmp_path / place)
    with pytest.raises(Error, match="set version = 0"):
        build(weights=folder, version="iris", event_len=2, **OPTIONS, **NO_ENCODERS)


@pytest.mark.parametrize(
    ("name", "version", "named"),
    [
        ("acvlab/ABot-World-0-5-5B-Iris", 0, 'version = "iris"'),
        ("acvlab/ABot-World-0-5-5B-Iris-BiT", "iris", "cannot stream"),
        ("acvlab/ABot-World-0-5B-LF", "iris", "version = 0"),
    ],
)
def test_a_name_of_the_wrong_version_is_refused_before_any_download(
    name, version, named, monkeypatch
):
    monkeypatch.setattr(checkpoint, "require", lambda *_: pytest.fail("it went to the hub"))
    monkeypatch.setattr("tempoact.kernels.wan.paths.choose", Mock())  # a minute at full size
    with pytest.raises(Error, match=named):
        AbotWorld(weights=name, version=version).load("cpu")


def test_a_prompt_cannot_make_its_cleaning_repeat(model, monkeypatch):
    rounds = []
    fix = ftfy.fix_encoding_and_explain
    monkeypatch.setattr(ftfy, "fix_encoding_and_explain", lambda *x: rounds.append(x) or fix(*x))
    model.conditioner.prompt("Ã©\n" * 1000 + "&" + "amp;" * 1000)
    assert 0 < len(rounds) < 5


def test_the_example_opening_runs_the_image_encoder(model):
    assert not torch.equal(solo(model, 0, 1, model.example_init)[1], solo(model, 0, 1)[1])


def test_a_prompt_is_written_only_when_it_changes(model, monkeypatch):
    written, write = [], model.engine.write_prompt
    monkeypatch.setattr(model.engine, "write_prompt", lambda *x: (written.append(x), write(*x)))
    states = [model.open({"prompt": "a hill"}, 0)]
    for prompt in ("a hill", "a hill", "red", "red"):
        advance(model, states, [{"keys": "", "prompt": prompt}])
    advance(model, states, [{"keys": ""}])
    assert [len(embedding) for _, embedding in written] == [3, 2]


def test_a_new_prompt_counts_only_if_its_step_does_and_survives_export(model):
    unchanged = solo(model, 0, 3, {"prompt": "a hill"})[1]
    states = [model.open({"prompt": "a hill"}, 0)]
    play(model, states, 1)
    model.step(states, [{"keys": "", "prompt": "red"}])
    assert_identical(play(model, states, 1)[1][0], unchanged[1])

    changed = play(model, states, 1, {"keys": "AJ", "prompt": "red"})[1][0]
    assert not torch.equal(changed, unchanged[2])
    twins = [model.restore(model.export(states[0]))]
    assert_identical(play(model, twins, 2), play(model, states, 2))


def rewrite(path, change):
    tensors = torch.load(path, weights_only=True)
    change(tensors)
    torch.save(tensors, path)


@pytest.mark.parametrize(
    ("name", "damage", "named"),
    [
        (Abot.dit_file, lambda path: path.unlink(), "has no"),
        (Abot.dit_file, lambda path: path.write_bytes(b"junk"), "cannot read"),
        ("taew2_2.pth", lambda path: torch.save({"x": print}, path), "cannot read"),
        ("taew2_2.pth", lambda path: torch.save([1], path), "table of tensors"),
        ("taew2_2.pth", lambda path: rewrite(path, lambda x: x.pop("decoder.1.bias")), "1.bias"),
        (checkpoint.TEXT_FILE, lambda path: path.unlink(), "has no"),
        (checkpoint.TEXT_FILE, lambda path: rewrite(path, dict.clear), "not laid out"),
        (checkpoint.TOKENIZER_FOLDER, shutil.rmtree, "has no"),
        (checkpoint.TOKENIZER_FOLDER, lambda path: (path / "tokenizer.json").unlink(), "has no"),
        (checkpoint.VAE_FILE, lambda path: rewrite(path, lambda x: x.pop("conv1.bias")), "bias"),
        (checkpoint.STARTS_FILE, lambda path: save_file({"latents": torch.ones(2)}, path), "shape"),
    ],
)
def test_a_missing_or_damaged_file_is_named(complete, tmp_path, name, damage, named):
    folder = shutil.copytree(complete, tmp_path / "copy")
    damage(folder / name)
    with pytest.raises(Error, match=named) as caught:
        build(weights=str(folder), **OPTIONS)
    assert caught.value.code == "bad_checkpoint"
    assert name in caught.value.message


@pytest.mark.parametrize(
    ("change", "named"),
    [({"ffn_dim": 64}, "ffn.0.weight has shape"), ({"num_layers": 1}, "blocks.1")],
)
def test_other_dimensions_than_the_files_are_refused(complete, change, named):
    with pytest.raises(Error, match=named):
        build(weights=str(complete), **OPTIONS, **NO_ENCODERS, **change)


def test_a_builtin_folder_offers_starts_for_the_seed_to_pick(complete, tmp_path, monkeypatch):
    starts = torch.arange(3.0).view(3, 1, 1, 1).repeat(1, 48, 2, 4)
    folder = shutil.copytree(complete, tmp_path / "hills")
    save_file({"latents": starts}, folder / checkpoint.STARTS_FILE)
    monkeypatch.setattr(configs, "__file__", str(tmp_path / "__init__.py"))
    model = build(weights="builtin:hills", **OPTIONS, **NO_ENCODERS)
    assert_identical(solo(model, 5, 1)[1][0, 0], starts[2])
    with pytest.raises(Error, match="no folder"):
        build(weights="builtin:dales")
    with pytest.raises(Error, match="is a file: name its folder"):
        build(weights=str(folder / checkpoint.STARTS_FILE))


def test_a_hub_name_fetches_only_the_files_in_use(complete, monkeypatch):
    asked = {}

    def download(name, allow_patterns):
        asked[name] = allow_patterns
        return complete

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    build(weights="someone/small-world", **OPTIONS, **NO_ENCODERS)
    assert Abot.dit_file in asked["someone/small-world"]
    assert checkpoint.TEXT_FILE not in asked["someone/small-world"]


def test_the_full_size_model_has_the_released_tensors(monkeypatch):
    made = {}

    def record(name, *arguments):
        made[name] = weights.random_tensor(name, *arguments)
        return made[name]

    monkeypatch.setattr(checkpoint, "random_tensor", record)
    model = AbotWorld(**kernel_speed.config_options("abot-h100") | {"weights": "random"})
    model.load("meta")
    dit = [x for name, x in made.items() if not name.startswith(("decoder.", "encoder."))]
    assert (len(dit), sum(x.numel() for x in dit)) == (831, 5_270_329_536)
    assert round(sum(map(math.prod, weights.decoder_shapes(Dims()).values())) / 1e5) == 99
    assert round(model.state_bytes() / 1e9, 1) == 3.3
