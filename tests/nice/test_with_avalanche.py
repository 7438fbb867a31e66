import copy
import warnings

import pytest
import torch
from architectures import IMAGE, cnn, mlp
from avalanche.benchmarks.classic import SplitMNIST
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics, forgetting_metrics, loss_metrics
from avalanche.logging import InteractiveLogger, TensorboardLogger
from avalanche.models import SimpleMLP
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin, LRSchedulerPlugin
from helpers import (
    accuracy,
    accuracy_given_episode,
    blob_benchmark,
    logits_of,
    nice_for,
    same_weights,
    tensors_of,
    train_checking_old_logits,
    write_mnist,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from avalanche_nice import NICE, SleepPlugin
from avalanche_nice.nice.steps.compact import MatureActivations


def test_a_first_try_with_stock_avalanche_parts(tmp_path):
    write_mnist(tmp_path)
    benchmark, model = SplitMNIST(5, seed=1, dataset_root=tmp_path), SimpleMLP()
    board = TensorboardLogger(tmp_path / "board")
    evaluator = EvaluationPlugin(
        accuracy_metrics(minibatch=True, epoch=True, experience=True, stream=True),
        loss_metrics(epoch=True, stream=True),
        forgetting_metrics(experience=True, stream=True),
        loggers=[InteractiveLogger(), board],
    )
    strategy = NICE(
        model=model, optimizer=torch.optim.SGD(model.parameters(), 0.01, 0.9), evaluator=evaluator
    )
    for experience in benchmark.train_stream:
        strategy.train(experience)
        results = strategy.eval(benchmark.test_stream)
    board.writer.close()

    assert strategy.masked_step_reason is None
    assert results["Top1_Acc_Stream/eval_phase/test_stream/Task000"] > 0.9
    assert results["Top1_Acc_Epoch/train_phase/train_stream/Task000"] > 0.9
    assert 0 <= results["Loss_Stream/eval_phase/test_stream/Task000"] < 1
    assert results["StreamForgetting/eval_phase/test_stream"] < 0.1
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    assert len(events.Scalars("Top1_Acc_MB/train_phase/train_stream/Task000")) == 5 * 200
    for tag in ("NICE/context_accuracy/test_stream", "NICE/memory_bytes", "Neurons/features.0/spare"):
        assert [event.step for event in events.Scalars(tag)] == [1, 2, 3, 4, 5]


def test_two_parameter_groups_follow_one_cycle_as_on_the_masked_step():
    model, twins = mlp().double(), []
    for fast in (True, False):
        torch.manual_seed(1)
        twin = copy.deepcopy(model)
        groups = [{"params": twin[:-1].parameters()}, {"params": twin[-1].parameters(), "weight_decay": 0.1}]
        optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.2], total_steps=31)
        plugin = LRSchedulerPlugin(schedule, step_granularity="iteration")
        strategy = nice_for(twin, optimizer, fast=fast, plugins=[plugin])
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*lr_scheduler.step")
            strategy.train(blob_benchmark().train_stream[:2])
        assert (strategy.masked_step_reason is None) == fast
        twins.append(twin)
    torch.testing.assert_close(twins[0].state_dict(), twins[1].state_dict())


@pytest.mark.parametrize("mode", ["epoch", "iteration"])
@pytest.mark.parametrize("phase_epochs", [1, 10])
@pytest.mark.filterwarnings("ignore:Metric Top1_Acc_Stream")
def test_later_episodes_learn_after_an_early_stop(mode, phase_epochs):
    benchmark = blob_benchmark()
    strategy = nice_for(
        mlp(),
        train_epochs=20,
        phase_epochs=phase_epochs,
        activation_fraction=0.8,
        plugins=[EarlyStoppingPlugin(3 if mode == "epoch" else 15, "train_stream", peval_mode=mode)],
        evaluator=EvaluationPlugin(accuracy_metrics(stream=True)),
        eval_every=1,
        peval_mode=mode,
    )
    train_checking_old_logits(strategy, benchmark)
    assert strategy.clock.train_iterations < 3 * 20 * 5 / 2
    assert all(all(layer.by_episode) for layer in strategy.summary().layers)
    assert accuracy_given_episode(strategy, benchmark) > 0.9


def test_weights_taken_back_to_phase_one_take_their_ages_along():
    class GoBack(SupervisedPlugin):
        def before_training_epoch(self, strategy, **kwargs):
            if strategy.clock.train_exp_epochs == 1:
                self.weights = copy.deepcopy(strategy.model.state_dict())
            if strategy.clock.train_exp_epochs == 5:
                strategy.model.load_state_dict(self.weights)
                strategy.stop_training()

    class Stop(SupervisedPlugin):
        def before_training_epoch(self, strategy, **kwargs):
            if strategy.clock.train_exp_epochs == 1:
                strategy.stop_training()

    models = []
    for plugin in (GoBack(), Stop()):
        torch.manual_seed(1)
        strategy = nice_for(mlp(), plugins=[plugin])
        strategy.train(blob_benchmark().train_stream[0])
        models.append(strategy.model)
    assert strategy.summary().capacity_left > 0
    assert same_weights(*models)


def test_a_plugin_that_needs_the_real_gradients_gets_the_masked_step():
    class Clip(SupervisedPlugin):
        def after_backward(self, strategy, **kwargs):
            self.norm = nn.utils.clip_grad_norm_(strategy.model.parameters(), 1.0)

    strategy = nice_for(mlp(), plugins=[plugin := Clip()])
    train_checking_old_logits(strategy, blob_benchmark())
    assert strategy.masked_step_reason == "Clip uses after_backward"
    assert plugin.norm > 0


def test_sleep_is_refused_beside_frozen_neurons():
    with pytest.raises(ValueError, match="SleepPlugin would change"):
        nice_for(mlp(), plugins=[SleepPlugin()]).train(blob_benchmark().train_stream[0])


def test_a_plugin_that_watches_each_step_sees_the_same_on_both_paths():
    class Watch(SupervisedPlugin):
        def __init__(self):
            super().__init__()
            self.seen = []

        def after_training_iteration(self, strategy, **kwargs):
            weight = strategy.model[0].weight.detach().clone()
            self.seen.append(
                [*strategy.mbatch, strategy.mb_output.detach(), strategy.loss.detach().sum(), weight]
            )

    watchers = [Watch(), Watch()]
    for fast, watcher in zip((True, False), watchers, strict=True):
        torch.manual_seed(1)
        strategy = nice_for(mlp(), fast=fast, plugins=[watcher])
        strategy.train(blob_benchmark().train_stream[:2])
        assert (strategy.masked_step_reason is None) == fast
    torch.testing.assert_close(watchers[0].seen, watchers[1].seen, atol=1e-4, rtol=1e-4)


def test_evaluating_in_mid_episode_changes_nothing():
    benchmark, results = blob_benchmark(noise=1.5), []
    for eval_every in (-1, 1):
        torch.manual_seed(1)
        strategy = nice_for(mlp(dropout=0.2), eval_every=eval_every)
        strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream])
        results.append(strategy.predict_proba(tensors_of(*benchmark.test_stream)[0]))
    assert torch.equal(*results)


def test_augmented_inputs_are_new_at_every_epoch_and_give_the_masked_steps_result():
    model, twins = cnn().double(), []
    for fast in (True, False):
        torch.manual_seed(1)
        twins.append(copy.deepcopy(model))
        benchmark = blob_benchmark(
            shape=IMAGE, per_class=12, train_transform=lambda x: x + torch.randn_like(x)
        )
        strategy = nice_for(twins[-1], fast=fast)
        strategy.train(benchmark.train_stream)
    torch.testing.assert_close(list(twins[0].parameters()), list(twins[1].parameters()))


def test_cached_activations_stay_within_the_limit(monkeypatch):
    sizes, provider = [], MatureActivations.provider

    def measured(self, wanted):
        provide = provider(self, wanted)
        sizes.append(self.data.samples.cached_bytes + sum(cache.nbytes for cache in self._caches.values()))
        return provide

    monkeypatch.setattr(MatureActivations, "provider", measured)
    inputs = 80 * 3 * 8 * 8 * 4
    nice_for(cnn(), cache_bytes=inputs + 30_000).train(blob_benchmark(shape=IMAGE).train_stream)
    assert inputs < max(sizes) <= inputs + 30_000


def test_the_published_answer_is_the_largest_logit_of_the_detected_episode():
    benchmark = blob_benchmark(((4, 0, 2), (5,), (1, 3)), noise=3.0)
    strategy, x = nice_for(mlp(outputs=8), detector="logistic"), 3 * torch.randn(300, 12)
    strategy.train(benchmark.train_stream)
    logits, episodes = logits_of(strategy.model, x), strategy.predict_episode(x)
    expected = [
        max(strategy.episode_classes[episode], key=lambda label: row[label])
        for row, episode in zip(logits, episodes, strict=True)
    ]
    assert episodes.unique().tolist() == [0, 1, 2]
    assert strategy.predict(x).tolist() == strategy.predict(x, episodes).tolist() == expected
    probabilities = strategy.predict_proba(x)
    assert probabilities.argmax(1).tolist() == expected
    torch.testing.assert_close(probabilities.sum(1), torch.ones(300))


def test_inputs_of_another_size_can_be_learned_and_predicted():
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)
    )
    small, large = blob_benchmark([(0, 1)], IMAGE), blob_benchmark([(2, 3)], (3, 12, 12))
    strategy = nice_for(model, activation_fraction=0.7)
    for benchmark in (small, large):
        strategy.train(benchmark.train_stream[0])
    assert min(accuracy(strategy, benchmark.test_stream) for benchmark in (small, large)) > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_epochs": 5, "phase_epochs": 5}, "at least 10 epochs"),
        ({"activation_fraction": 1.4}, r"activation_fraction=1.4.*\(0, 1\]"),
        ({"memory_per_class": 0}, "memory_per_class=0"),
        ({"max_growth": 0.5}, "max_growth=0.5"),
        ({"detector": "gauss"}, "'gauss'"),
    ],
)
def test_a_bad_setting_is_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        nice_for(mlp(), **options)
