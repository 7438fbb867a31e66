"""Episodes with a single epoch, and episodes that learn nothing."""

import copy
import warnings

import pytest
import torch
from architectures import mlp
from avalanche.core import SupervisedPlugin
from helpers import accuracy_given_episode, blob_benchmark, nice_for, train_checking_old_logits
from torch import nn


def test_one_epoch_learns_every_episode_and_leaves_neurons_on_both_steps():
    benchmark, model, twins = blob_benchmark(per_class=160), mlp().double(), []
    for fast in (True, False):
        torch.manual_seed(1)
        twins.append(copy.deepcopy(model))
        strategy = nice_for(twins[-1], fast=fast, train_epochs=1, phase_epochs=None, activation_fraction=0.8)
        train_checking_old_logits(strategy, benchmark)
        assert accuracy_given_episode(strategy, benchmark) == 1
        assert all(all(layer.by_episode) for layer in strategy.summary().layers)
    torch.testing.assert_close(twins[0].state_dict(), twins[1].state_dict())


@pytest.mark.parametrize(("per_class", "spare_in_step"), [(8, [False]), (32, [False, False, True, True])])
def test_a_lone_epoch_selects_halfway_or_after_its_only_step(per_class, spare_in_step):
    class Watch(SupervisedPlugin):
        def after_training_iteration(self, strategy, **kwargs):
            seen.append(strategy.summary().capacity_left > 0)

    seen, strategy = [], nice_for(mlp(), train_epochs=1, plugins=[Watch()])
    strategy.train(blob_benchmark(per_class=per_class).train_stream[0])
    assert seen == spare_in_step
    assert strategy.summary().capacity_left > 0


class Kill(SupervisedPlugin):
    def after_training_epoch(self, strategy, **kwargs):
        strategy.model[3].bias.data.fill_(-1000)


def silent_from_the_start():
    model = mlp()
    model[3].bias.data.fill_(-1000)
    return nice_for(model)


def undertrained():
    model = mlp()
    model[-1].bias.data[0] = 5
    return nice_for(model, torch.optim.SGD(model.parameters(), lr=1e-6))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nice_for(mlp(), plugins=[Kill()]), "layer '3' died in training: use a lower learning rate"),
        (silent_from_the_start, "layer '3' responded .* first step, so the learning rate is not the cause"),
        (undertrained, "train longer"),
        (lambda: nice_for(nn.Sequential(nn.Threshold(100, 0), *mlp())), "inputs are all alike"),
    ],
)
def test_an_episode_that_learned_nothing_is_reported_with_its_cause(build, cause):
    with pytest.warns(UserWarning, match=f"episode 1 put class . first for all 16 .*{cause}"):
        build().train(blob_benchmark().train_stream[0])


def test_a_healthy_episode_is_not_reported():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The outputs of episode")
        nice_for(mlp()).train(blob_benchmark().train_stream)
