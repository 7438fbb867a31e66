"""NICE's promises on a second device: replay, old outputs, detectors, growth and export."""

import copy
import warnings

import pytest
import torch
from architectures import IMAGE, ZOO, cnn, mlp
from helpers import blob_benchmark, logits_of, nice_for, tensors_of, train_checking_old_logits
from simulated_device import state
from simulation import SIM, also_on_a_gpu, simulated
from torch import nn

from avalanche_nice import Augmentation, load_checkpoint, save_checkpoint
from avalanche_nice.models.resnet import ResNet18
from avalanche_nice.training.augmentation.transforms import SHORT_NAMES

TWO_EPISODES = ((0, 1), (2, 3))


def assert_agree(found, expected, tolerance=1e-6):
    torch.testing.assert_close(found, expected, check_device=False, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", ZOO)
@also_on_a_gpu
@simulated
def test_replayed_and_masked_steps_learn_as_the_cpu_does_and_forget_nothing(device, name):
    build, shape = ZOO[name]
    model, twins = build().double(), []
    # 60 samples leave a short last batch, which runs outside the graph.
    benchmark = blob_benchmark(TWO_EPISODES, shape, per_class=30)
    for place, fast in (("cpu", True), (device, True), (device, False)):
        torch.manual_seed(1)
        twins.append(copy.deepcopy(model))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*CUDA graph")
            train_checking_old_logits(nice_for(twins[-1], fast=fast, device=place, train_epochs=4), benchmark)
    assert device != SIM or state.replays > 0
    for twin in twins[1:]:
        assert_agree(list(twin.parameters()), list(twins[0].parameters()))


@pytest.mark.parametrize("detector", ["gaussian", "logistic"])
@also_on_a_gpu
@simulated
def test_a_grown_model_answers_as_on_the_cpu_and_so_do_its_checkpoint_and_export(device, detector, tmp_path):
    benchmark = blob_benchmark(shape=IMAGE, per_class=24)
    x, answers = tensors_of(*benchmark.test_stream)[0].double(), []

    def new(place):
        torch.manual_seed(0)
        return nice_for(cnn(4).double(), device=place, max_growth=2, detector=detector, train_epochs=4)

    for place in ("cpu", device):
        strategy = new(place)
        strategy.train(benchmark.train_stream[:2])
        # New weights are drawn on the CPU or on the device, so only the simulated one keeps in step.
        strategy.widen({"4": 4})
        strategy.deepen(8)
        strategy.train(benchmark.train_stream[2])
        answers.append(
            [strategy.predict_proba(x), strategy.predict_episode(x), strategy.predict(x, episode=1)]
        )
    if device == SIM:
        assert_agree(answers[1], answers[0], 1e-4)
    assert strategy.summary().memory_bytes == strategy.memory_bytes
    assert_agree(strategy.export()(x).exp(), answers[1][0], 1e-4)
    assert not next(strategy.model.parameters()).is_cpu
    save_checkpoint(strategy, tmp_path / "nice.pt")
    for place in ("cpu", device):
        loaded = new(place)
        load_checkpoint(loaded, tmp_path / "nice.pt")
        assert_agree(loaded.predict_proba(x), answers[1][0], 1e-4)


@simulated
def test_an_adopted_model_with_a_frozen_backbone_goes_on_as_on_the_cpu():
    benchmark, outcomes = blob_benchmark(), []
    x, _ = tensors_of(*benchmark.test_stream)
    for device in ("cpu", SIM):
        torch.manual_seed(0)
        backbone = nn.Sequential(nn.Linear(12, 12), nn.LayerNorm(12)).requires_grad_(False)
        strategy = nice_for(nn.Sequential(backbone, mlp(dropout=0.2)), device=device, train_epochs=4)
        strategy.adopt(benchmark.train_stream[0])
        strategy.train(benchmark.train_stream[1], eval_streams=[benchmark.test_stream])
        outcomes.append((strategy.model.state_dict(), strategy.predict_proba(x), strategy.activations(x)))
    assert_agree(outcomes[1], outcomes[0], 1e-4)


@simulated
def test_under_tf32_a_deep_model_passes_its_self_checks_and_growth_only_rounds_old_logits():
    state.uses_tf32 = True
    benchmark = blob_benchmark(TWO_EPISODES, IMAGE, per_class=8)
    x, _ = tensors_of(*benchmark.test_stream)
    strategy = nice_for(ResNet18(IMAGE, 4, width=8), device=SIM, max_growth=2, train_epochs=2, phase_epochs=1)
    strategy.train(benchmark.train_stream[0])
    before, size = logits_of(strategy.model, x)[:, :2], sum(map(torch.numel, strategy.model.parameters()))
    strategy.train(benchmark.train_stream[1])
    assert sum(map(torch.numel, strategy.model.parameters())) > size
    change = (logits_of(strategy.model, x)[:, :2] - before).abs().max()
    assert change <= 1e-2 * before.abs().max()


@also_on_a_gpu
@simulated
def test_graphs_are_replayed_under_augmentation_and_a_schedule_to_the_cpus_result(device):
    benchmark, model, twins = blob_benchmark(TWO_EPISODES, IMAGE, per_class=24), cnn().double(), []
    for place in ("cpu", device):
        torch.manual_seed(1)
        twins.append(copy.deepcopy(model))
        recipe = {"augment": ["crop", "flip", "cutout"], "scheduler": "one-cycle"}
        train_checking_old_logits(nice_for(twins[-1], device=place, train_epochs=4, **recipe), benchmark)
    assert device != SIM or state.replays > 0
    assert_agree(list(twins[1].parameters()), list(twins[0].parameters()))


@simulated
def test_augmentation_never_waits_for_the_device():
    augment = Augmentation([*SHORT_NAMES, {"name": "colour", "hue": 0.1}], [0.5], [0.25])
    x = torch.rand(32, *IMAGE).to(SIM)
    augment.check(x)
    state.sync_mode = "error"
    assert augment(x).device == x.device


@also_on_a_gpu
@simulated
def test_columns_and_turns_answer_as_on_the_cpu(device):
    benchmark, model, answers = blob_benchmark(TWO_EPISODES, IMAGE, per_class=24), cnn().double(), []
    options = {"columns": 2, "turns": True, "detector_options": {"logit_weight": 1}, "train_epochs": 4}
    for place in ("cpu", device):
        torch.manual_seed(1)
        strategy = nice_for(copy.deepcopy(model), device=place, **options)
        strategy.train(benchmark.train_stream)
        answers.append(strategy.predict(tensors_of(*benchmark.test_stream)[0]))
    assert device != SIM or state.replays > 0
    assert_agree(*answers)
