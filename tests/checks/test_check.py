"""What `tempoact.check` finds, and which models a worker refuses."""

import re

import checked_models as models
import numpy as np
import pytest
import torch

import tempoact
from tempoact.cli import main
from tempoact.config import Config
from tempoact.kernels.device.backends import Device
from tempoact.runtime.loading import bring_up

RANDOM = {
    models.GlobalNoise: "random .* NumPy's global generator",
    models.TorchNoise: "random .* torch's global generator",
    models.OwnGenerator: r"random .* self\.chance",
    models.SplitKey: r"random .* self\._rng",
    models.SeedsInOpen: "random .* Python's global generator",
    models.DrawsByState: "random .* NumPy's global generator",
    models.NumbersItsSessions: "random .* data that an earlier session has left",
    models.Clock: "random .* a clock",
    models.Coin: "random .* an unseeded generator",
}
UNSAFE = {
    models.KeepsLastPush: r"they share self\.last\. Keep",
    models.KeepsHistory: r"they share self\.history\. Keep",
    models.KeepsHistoryAndIsRandom: r"they share self\.history\. Keep",
    models.KeepsHidden: r"they share self\.net\.hidden\. Keep",
    models.KeepsItsInit: r"they share self\.wind\. Keep",
    models.KeepsItsPrompt: r"they share self\.prompt\. Keep",
    models.SharesFromOpen: r"`open` gives every session the same state\['speed'\]",
    models.SharesAView: r"`open` gives every session the same state\['speed'\]",
    models.SeedsItsGenerator: r"`open` seeds self\.chance",
    models.ReseedsItsGenerator: r"`open` seeds self\.rng",
    models.ScalesByLargest: "made-up values .* other sessions in its batch",
    models.TakesFirstFlag: "other sessions in its batch",
    models.TakesFirstAction: "other sessions in its batch",
    models.TakesFirstGreyPicture: "other sessions in its batch",
    models.PadsWithoutAMask: "other sessions in its batch",
    models.PadsItsPrompt: "other sessions in its batch",
    models.CentresBatch: r"output\['at'\] .* other sessions in its batch",
    models.CentresBatchAndIsRandom: "other sessions in its batch",
    models.SumsWholeNumbers: "other sessions in its batch",
    models.TakesFirstInput: "other sessions in its batch",
    models.TakesFirstInit: "other sessions in its batch",
    models.TakesFirstText: "other sessions in its batch",
    models.CentresBatchOfOneWind: "other sessions in its batch",
    models.ExportsTooLittle: "`export` and `restore` lose something",
    models.ExportsTooLittleAndIsRandom: "`export` and `restore` lose something",
    models.LosesItsWindow: "at chunk 6 after a move",
    models.RestoresNothing: r"fails \(TypeError.* after a move",
    models.ExportsHandle: "handle to data that the model keeps",
    models.ViewingAndCopying: "after a move.* view",
    models.RedoesTooLittle: "`record` and `redo` lose something",
    models.NoItemAxis: r"output\['at'\] has the shape \[2\].* Add the item axis",
}
SERVED = {
    models.KeepsFirst: r"they share self\.first",
    models.ScalesByBatch: "in a batch than alone",
    models.RoundsByBatchOfOneAge: "in a batch than alone",
    models.ExportsNoCount: r"state\['steps'\] .* after a move",
    models.ClosesAndExportsNoCount: r"state\['steps'\] .* after a move",
    models.RedoesNoCount: r"state\['steps'\] .* after a redo",
    models.Unexportable: r"cannot be saved.*state\['note'\] is a object",
    models.Viewing: r"state\['at'\] is a view of state\['whole'\]",
    models.Misspelt: "`step_in_place`. If you meant `steps_in_place`",
    models.MisspeltMethod: "`warmup`. If you meant `warm_up`",
    models.DeniesSteppingInPlace: "steps_in_place is False, but",
    models.OnePictureInALongChunk: "looks like one picture",
    models.NoExamples: "no example_inputs",
}
SOUND = [
    models.Glider,
    models.InSlots,
    models.Recording,
    models.Chaotic,
    models.Busy,
    models.Steered,
    models.Counts,
    models.DropsWhatItCanSpare,
    models.NamesAlike,
    models.PadsWithAMask,
    models.SeedsItsGeneratorInEachCall,
    models.Reseeds,
    models.Ends,
    models.NeedsItsFirstExampleFirst,
    models.HalfPrecision,
    models.Quantised,
]


def start(model, **settings):
    return bring_up(model, Device(), Config(model="", max_batch=2, **settings), None).ready.model


@pytest.mark.parametrize(("kind", "named"), (RANDOM | UNSAFE | SERVED).items())
def test_a_mistake_is_named(kind, named):
    first, *others = tempoact.check(kind)
    assert re.match(f"{kind.__name__}: .*{named}", first), first
    assert len(others) == kind.__name__.endswith("AndIsRandom")


@pytest.mark.parametrize(("kind", "named"), UNSAFE.items())
def test_a_worker_refuses_a_model_that_would_mix_sessions_or_corrupt_a_move(kind, named):
    with pytest.raises(tempoact.Error, match=f"cannot be served: .*{named}") as caught:
        start(kind())
    assert caught.value.code == "bad_config"


@pytest.mark.parametrize("kind", [*RANDOM, models.Recording])
def test_a_worker_serves_a_random_model_and_knows_it_for_one(kind):
    # Three tosses of a coin may come out the same twice.
    assert start(kind()).repeats is False or kind is models.Coin


@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_model_gets_no_finding(kind, caplog):
    assert tempoact.check(kind) == []
    assert start(kind()).repeats is (kind is not models.Recording)
    assert not caplog.text


def test_a_worker_takes_no_difference_between_batch_sizes_for_mixing():
    assert start(models.RoundsByBatchOfOneAge()).repeats


def reset_of_a_fork(kind, push=1):
    with tempoact.serve(model=kind) as runtime, tempoact.connect(runtime.address) as client:
        (session := client.open()).step({"push": push})
        return session.fork().step({"push": 1}).reset


@pytest.mark.parametrize(
    "kind", [models.ExportsNoCount, models.ClosesAndExportsNoCount, *models.UNSEEN_LOSSES]
)
def test_a_loss_that_no_output_has_shown_yet_is_found_and_told_to_the_client(kind):
    # A table that stays short of entries may be only a memo, so it is no finding.
    assert ("not the same after a move" in str(tempoact.check(kind))) != ("Table" in kind.__name__)
    assert reset_of_a_fork(kind) == "rebuilt"


@pytest.mark.parametrize(("push", "reset"), [(1, None), (10, "rebuilt")])
def test_only_the_fields_that_the_trials_saw_renewed_are_spared(push, reset):
    assert reset_of_a_fork(models.DropsACacheAndALateField, push) == reset


def test_a_slot_is_spared():
    assert reset_of_a_fork(type("Roomy", (models.InSlots,), {"__init__": roomy})) is None


def roomy(model):
    models.InSlots.__init__(model, 64)


def test_nothing_is_known_of_a_model_without_examples():
    assert start(models.NoExamples()).repeats is None


def test_a_worker_does_not_take_the_models_word_that_it_can_be_retried():
    start(model := models.DeniesSteppingInPlace())
    assert model.steps_in_place


@pytest.mark.parametrize("settings", [{}, {"slots": 1}])
def test_one_slot_is_enough(settings):
    assert tempoact.check(models.InSlots, model_options={"most": 1}, **settings) == []


def test_a_worker_with_one_slot_still_tries_company_and_moves():
    assert start(model := models.InSlots(most=1), slots=1).repeats and model.free == [0]
    for kind in (models.KeepsHistory, models.KeepsHistoryOfKnownWords, models.ExportsTooLittle):
        with pytest.raises(tempoact.Error, match="cannot be served"):
            start(kind(), slots=1)


def test_a_model_that_is_never_batched_may_use_its_whole_batch():
    assert tempoact.check(models.CentresBatch, max_batch=1) == []


def test_a_wrapped_policy_is_tried_beside_other_observations():
    def wrapped(policy):
        return tempoact.wrap(policy, np.zeros(3, "f4"), rate=10)

    def centred(batch):
        return (batch - batch.mean(0))[:, None]

    assert tempoact.check(wrapped(lambda batch: np.tanh(batch)[:, None])) == []
    assert "other sessions in its batch" in tempoact.check(wrapped(centred))[0]


def test_the_start_leaves_generators_and_examples_as_they_were():
    class Greedy(models.OwnGenerator):
        example_init = np.zeros(2)

        def open(self, init, seed):
            if init.flags.writeable:
                init += 1
            return super().open(init, seed)

        def gust(self, state):
            return super().gust(state) + np.random.normal()

    np.random.seed(5)
    start(model := Greedy())
    assert model.chance.normal() == np.random.default_rng(0).normal()
    assert np.random.normal() == np.random.RandomState(5).normal()
    assert not model.example_init.any()


def test_a_wrapped_policys_generator_is_as_it_was():
    chance = np.random.default_rng(0)
    start(tempoact.wrap(lambda x: chance.normal(size=(len(x), 2, 2)), np.zeros(3), rate=10))
    assert chance.normal() == np.random.default_rng(0).normal()


def test_a_model_runs_without_autograd_unless_it_turns_it_on():
    seen = {}

    class Watching(models.Glider):
        def load(self, device):
            seen["load"] = torch.is_grad_enabled()

        def check_input(self, value):
            seen["check_input"] = torch.is_grad_enabled()

        def gust(self, state):
            seen["step"] = torch.is_grad_enabled()
            with torch.enable_grad():
                x = torch.tensor(3.0, requires_grad=True)
                return float(torch.autograd.grad(x * x, x)[0])

    expected = {"load": True, "check_input": False, "step": False}
    assert tempoact.check(Watching) == [] and seen == expected and torch.is_grad_enabled()
    with tempoact.serve(model=Watching) as runtime, tempoact.connect(runtime.address) as client:
        assert client.open().step({"push": 0}).data["at"].tolist() == [[7, 7]]
    assert seen == expected


def test_a_model_that_cannot_be_built_is_an_error_that_says_why():
    with pytest.raises(tempoact.Error, match=r"'mots'. It takes most .start_failed"):
        tempoact.check(models.InSlots, model_options={"mots": 1})


def test_the_command_prints_findings_and_fails(capsys):
    assert main(["check", f"{models.__file__}:Glider"]) == 0
    assert main(["check", "--model", f"{models.__file__}:Misspelt"]) == 1
    assert "If you meant `steps_in_place`" in capsys.readouterr().out
