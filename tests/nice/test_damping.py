"""Episodes whose inputs drive mature batch norms far outside their range."""

import copy

import pytest
import torch
from helpers import (
    accuracy_given_episode,
    benchmark_of,
    blobs,
    dataset_of,
    nice_for,
    train_checking_old_logits,
)
from torch import nn

from avalanche_nice.nice.steps import damping


def benchmark_with_a_large_episode():
    parts = [blobs(range(4), (4, 5), per_class=24, seed=seed) for seed in (0, 1)]
    large = [dataset_of(torch.where(y[:, None, None] < 2, x, 100 * x + 300), y) for x, y in parts]
    return benchmark_of(*large, [(0, 1), (2, 3)])


def normalised():
    first = [nn.Conv1d(4, 16, 1), nn.BatchNorm1d(16), nn.ReLU()]
    second = [nn.Conv1d(16, 16, 1, groups=2), nn.BatchNorm1d(16), nn.ReLU()]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(80, 4)).double()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_both_steps_learn_a_much_larger_episode_alike(kind):
    benchmark, model, twins = benchmark_with_a_large_episode(), normalised(), []
    for fast in (True, False):
        torch.manual_seed(1)
        twins.append(copy.deepcopy(model))
        optimizer = kind(twins[-1].parameters(), lr=0.01, weight_decay=1e-2)
        strategy = nice_for(twins[-1], optimizer, fast=fast, activation_fraction=0.7, train_epochs=20)
        train_checking_old_logits(strategy, benchmark)
        assert accuracy_given_episode(strategy, benchmark) == 1
    torch.testing.assert_close(list(twins[0].parameters()), list(twins[1].parameters()), atol=1e-6, rtol=1e-6)


def test_a_damped_step_is_the_plain_step_for_an_input_of_usual_size():
    # With an input of 8, the weight 0.25 stands for 2 on an input of 1. A step of 0.5 takes that to 1.5.
    weight = nn.Parameter(torch.tensor([0.25]))
    damped = damping.DampedWeights({weight: torch.tensor([1 / 8])})
    (8 * weight).sum().backward()
    damped.enter()
    torch.optim.SGD([weight], lr=0.5).step()
    damped.leave()
    assert 8 * weight.item() == 1.5
