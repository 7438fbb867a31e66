"""What users do to a model or strategy around training."""

import copy

import pytest
import timm
import torch
from architectures import mlp
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import forgetting_metrics
from avalanche.models import MTSimpleMLP
from avalanche.training.plugins import EvaluationPlugin
from helpers import (
    accuracy,
    benchmark_of,
    blob_benchmark,
    blobs,
    dataset_of,
    logits_of,
    nice_for,
    tensors_of,
    train_checking_old_logits,
)
from torch import nn

from avalanche_nice import NICE, load_checkpoint, save_checkpoint


@pytest.mark.parametrize("starts_frozen", [False, True])
def test_a_refused_change_of_freezing_loses_nothing(starts_frozen):
    benchmark, model = blob_benchmark(), mlp()
    model[0].requires_grad_(not starts_frozen)
    strategy, x = nice_for(model), tensors_of(*benchmark.test_stream)[0]
    strategy.train(benchmark.train_stream[0])
    before = logits_of(model, x)[:, :2]
    model[0].requires_grad_(starts_frozen)
    for _ in range(2):
        with pytest.raises(ValueError, match="frozen after NICE trained"):
            strategy.train(benchmark.train_stream[1])
    model[0].requires_grad_(not starts_frozen)
    strategy.train(benchmark.train_stream[1:])
    assert torch.equal(logits_of(model, x)[:, :2], before)


def test_a_checkpoint_with_a_frozen_front_is_refused_by_an_unfrozen_model(tmp_path):
    model = mlp()
    model[0].requires_grad_(False)
    strategy = nice_for(model)
    strategy.train(blob_benchmark().train_stream[0])
    save_checkpoint(strategy, tmp_path / "nice.pt")
    with pytest.raises(ValueError, match="other layers frozen"):
        load_checkpoint(nice_for(mlp()), tmp_path / "nice.pt")


def test_a_trained_model_can_be_frozen_and_converted_for_inference():
    benchmark, strategy = blob_benchmark(), nice_for(mlp())
    strategy.train(benchmark.train_stream)
    strategy.model.requires_grad_(False).double()
    assert accuracy(strategy, benchmark.test_stream) > 0.9
    assert not any(weight.requires_grad for weight in strategy.model.parameters())


def test_a_trained_strategy_with_a_deep_model_can_be_copied_and_loaded_into(tmp_path):
    model = nn.Sequential(nn.LazyLinear(32), *(nn.ReLU() for _ in range(300)), nn.Linear(32, 6))
    fresh, benchmark = nice_for(copy.deepcopy(model)), blob_benchmark(per_class=8)
    strategy, x = nice_for(model, train_epochs=4), tensors_of(*benchmark.test_stream)[0]
    strategy.train(benchmark.train_stream[:2])
    expected = strategy.predict_proba(x)
    save_checkpoint(strategy, tmp_path / "nice.pt")
    for target in (strategy, fresh):
        load_checkpoint(target, tmp_path / "nice.pt")
    for each in (strategy, fresh, copy.deepcopy(strategy)):
        assert torch.equal(each.predict_proba(x), expected)


def test_avalanches_forgetting_metrics_go_on_after_a_resume(tmp_path):
    def build():
        return nice_for(mlp(), evaluator=EvaluationPlugin(forgetting_metrics(experience=True, stream=True)))

    benchmark, strategy, results = blob_benchmark(noise=2.0), build(), []
    strategy.train(benchmark.train_stream[0])
    strategy.eval(benchmark.test_stream)
    save_checkpoint(strategy, tmp_path / "nice.pt")
    for each in (strategy, build()):
        load_checkpoint(each, tmp_path / "nice.pt")
        each.train(benchmark.train_stream[1])
        results.append(
            {name: value for name, value in each.eval(benchmark.test_stream).items() if "Forg" in name}
        )
    assert results[0] == results[1]
    assert results[1]["StreamForgetting/eval_phase/test_stream"] > 0


def test_a_backbone_under_no_grad_is_told_to_be_frozen():
    class Detached(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = nn.Linear(12, 12), mlp()

        def forward(self, x):
            with torch.no_grad():
                x = self.backbone(x)
            return self.head(x)

    strategy = nice_for(Detached())
    with pytest.raises(ValueError, match=r"'backbone'.*no_grad.*requires_grad_\(False\)"):
        strategy.train(blob_benchmark().train_stream[0])
    strategy.model.backbone.requires_grad_(False)
    train_checking_old_logits(strategy, blob_benchmark())


def test_a_model_with_task_heads_is_refused():
    with pytest.raises(ValueError, match="task labels"):
        nice_for(MTSimpleMLP())


@pytest.mark.parametrize("is_frozen", [False, True])
def test_timms_fused_norms_keep_old_logits_in_both_modes(is_frozen):
    model = timm.create_model("test_efficientnet", num_classes=6, pad_type="same").requires_grad_(
        not is_frozen
    )
    model.classifier.requires_grad_(True)
    benchmark = blob_benchmark([(0, 1), (2, 3)], shape=(3, 16, 16), per_class=4)
    x, gaps = tensors_of(*benchmark.test_stream)[0], []

    class BothModes(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            if len(strategy.episode_classes) == 2:
                gaps.append((logits_of(model, x) - model.train()(x))[:, :2].abs().max().item())

    train_checking_old_logits(
        nice_for(model, train_epochs=2, phase_epochs=1, plugins=[BothModes()]), benchmark
    )
    assert max(gaps) < 1e-4


def test_columns_of_very_different_scales_are_detected_through_the_models_own_norm():
    scales, episodes = torch.logspace(0, 4, 12), ((0, 1), (2, 3), (4, 5))
    (x, y), (x_test, y_test) = blobs(range(6), per_class=80), blobs(range(6), seed=1)
    benchmark = benchmark_of(dataset_of(x * scales, y), dataset_of(x_test * scales, y_test), episodes)
    strategy = nice_for(nn.Sequential(nn.BatchNorm1d(12), *mlp()), activation_fraction=0.8)
    strategy.train(benchmark.train_stream)
    assert accuracy(strategy, benchmark.test_stream) > 0.95


def test_changes_between_epochs_and_a_subclasses_step_hook_are_honoured():
    class Annealed(NICE):
        def _before_training_epoch(self, **kwargs):
            self._criterion = nn.CrossEntropyLoss(label_smoothing=0.1 * self.clock.train_exp_epochs)
            super()._before_training_epoch(**kwargs)

    class Counting(Annealed):
        def _after_training_iteration(self, **kwargs):
            steps.append(1)
            super()._after_training_iteration(**kwargs)

    steps, models = [], []
    for kind in (Annealed, Counting):
        torch.manual_seed(1)
        models.append(mlp().double())
        optimizer = torch.optim.Adagrad(models[-1].parameters(), 0.05, initial_accumulator_value=0.1)
        strategy = kind(model=models[-1], optimizer=optimizer, train_epochs=4, phase_epochs=2, evaluator=None)
        strategy.train(blob_benchmark().train_stream[0])
        assert (strategy.masked_step_reason is None) == (kind is Annealed)
    assert len(steps) == 4 * 3
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
