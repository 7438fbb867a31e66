"""With their defaults, x-DER, FDR and TAMiL learn the newest episode and keep the earlier ones."""

import pytest
import torch
from helpers import benchmark_of, dataset_of
from replay_helpers import OURS, build
from sklearn.datasets import load_digits
from torch import nn

from avalanche_nice.baselines import FDR, TAMiL


def accuracies(method, episodes, counts, lr):
    """After each episode, the accuracy on each of those so far."""
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    (x, test_x), (y, test_y) = (x[order].float() / 16).tensor_split([1200]), y[order].tensor_split([1200])
    rows = torch.cat([(y == label).nonzero()[:count, 0] for label, count in enumerate(counts)])
    data = dataset_of(x[rows], y[rows])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    settings = {"mem_size": 100, "train_mb_size": 32, "train_epochs": 10, "evaluator": None}
    strategy = build(method, model, lr=lr, **settings | ({"code_dim": 64} if method is TAMiL else {}))
    for index, experience in enumerate(benchmark_of(data, data, episodes).train_stream):
        strategy.train(experience)
        is_right = (strategy.predict(test_x) == test_y).float()
        yield [is_right[torch.isin(test_y, torch.tensor(each))].mean() for each in episodes[: index + 1]]


@pytest.mark.parametrize("method", OURS)
def test_every_one_of_five_episodes_is_answered_at_the_end(method):
    *_, final = accuracies(method, [(0, 1), (2, 3), (4, 5), (6, 7), (8, 9)], [200] * 10, lr=0.03)
    assert min(final) >= 0.6


@pytest.mark.parametrize("method", OURS)
def test_two_classes_of_five_samples_are_learned_and_leave_eight_others_standing(method):
    episodes, lr = [tuple(range(8)), (8, 9)], 0.01 if method is FDR else 0.03
    (before,), (after, new) = accuracies(method, episodes, [200] * 8 + [5] * 2, lr)
    assert before > 0.9 and after >= before - 0.25 and new >= 0.25
