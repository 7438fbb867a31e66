"""A failed episode leaves each of the five strategies as it was."""

import copy
import math
import warnings

import pytest
import torch
from avalanche.core import SupervisedPlugin
from five_strategies import SETTINGS, build
from helpers import blob_benchmark, blobs, dataset_of, from_datasets, same_weights, tensors_of
from torch import nn

from avalanche_nice.strategies.state import Snapshot


class Sabotage(SupervisedPlugin):
    def __init__(self, harm):
        super().__init__()
        self.harm = harm

    def before_training_epoch(self, strategy, **kwargs):
        if self.harm and (strategy.clock.train_exp_counter, strategy.clock.train_exp_epochs) == (1, 2):
            harm, self.harm = self.harm, None
            harm(strategy)


def interrupt(strategy):
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("cause", ["nan input", "nan from a transform", "divergence", "interrupt"])
def test_a_failed_episode_is_named_and_undone_and_can_be_repeated(name, cause):
    harms = {
        "divergence": lambda each: each.optimizer.param_groups[0].update(lr=1e30),
        "interrupt": interrupt,
    }
    strategy, good = build(name, plugins=[Sabotage(harms.get(cause))]), blob_benchmark()
    strategy.train(good.train_stream[0])
    x = tensors_of(*good.test_stream)[0]
    weights, answers = [each.clone() for each in strategy.model.parameters()], strategy.predict(x)

    bad = good.train_stream[1]
    if cause == "nan input":
        inputs, labels = blobs((2, 3))
        inputs[7, 3] = math.nan
        bad = from_datasets(dataset_of(inputs, labels)).train_stream[0]
    elif cause == "nan from a transform":
        bad = blob_benchmark(train_transform=lambda x: x / 0 if torch.rand(()) < 0.05 else x).train_stream[1]
    expected = (
        pytest.raises(KeyboardInterrupt)
        if cause == "interrupt"
        else pytest.raises(ValueError, match="episode 2")
    )
    with expected, warnings.catch_warnings(action="ignore"):
        strategy.train(bad)

    assert all(map(torch.equal, weights, strategy.model.parameters()))
    assert torch.equal(strategy.predict(x), answers)
    strategy.train(good.train_stream[1])
    assert strategy.episode_classes == [[0, 1], [2, 3]]


def with_frozen_front():
    front = nn.Linear(12, 12).requires_grad_(False)
    return nn.Sequential(front, nn.ReLU(), nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 6))


def test_a_snapshot_copies_trained_weights_and_not_frozen_ones():
    model = with_frozen_front()
    strategy, head = build("Sleep", model=model), model[4].weight.clone()
    snapshot = Snapshot(strategy)
    for layer in (model[0], model[4]):
        nn.init.zeros_(layer.weight)
    snapshot.restore(strategy)
    assert torch.equal(model[4].weight, head)
    assert not model[0].weight.any()


class FailsAtTheEnd(SupervisedPlugin):
    def __init__(self, unfreezes):
        super().__init__()
        self.unfreezes = unfreezes

    def before_training_epoch(self, strategy, **kwargs):
        if self.unfreezes and strategy.clock.train_exp_epochs == 1:
            strategy.model.requires_grad_(True)

    def after_training_exp(self, strategy, **kwargs):
        self.front = strategy.model[0].weight.clone()
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("name", "settings"),
    [("FDR", {}), ("Sleep", {"layers": ["0", "2", "4"], "thresholds": 0.2})],
    ids=["unfrozen", "slept"],
)
def test_frozen_weights_that_an_episode_changes_are_undone_too(name, settings):
    model, failure = with_frozen_front(), FailsAtTheEnd(unfreezes=not settings)
    strategy, before = build(name, model=model, **settings), copy.deepcopy(model)
    strategy.plugins.append(failure)
    with pytest.raises(KeyboardInterrupt):
        strategy.train(blob_benchmark().train_stream[0])
    assert not torch.equal(failure.front, before[0].weight)
    assert same_weights(model, before)
