"""With their defaults, x-DER, FDR and TAMiL learn the newest episode and keep the earlier ones."""

import pytest
import torch
from helpers import benchmark_of, dataset_of
from replay_helpers import OURS, build
from sklearn.datasets import load_digits
from torch import nn

from avalanche_nice.baselines import FDR, XDER, TAMiL


def accuracies(method, episodes, counts, lr, **options):
    """After each episode, the accuracy on each of those so far."""
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    (x, test_x), (y, test_y) = (x[order].float() / 16).tensor_split([1200]), y[order].tensor_split([1200])
    rows = torch.cat([(y == label).nonzero()[:count, 0] for label, count in enumerate(counts)])
    data = dataset_of(x[rows], y[rows])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    settings = {"mem_size": 100, "train_mb_size": 32, "train_epochs": 10, "evaluator": None, **options}
    strategy = build(method, model, lr=lr, **settings | ({"code_dim": 64} if method is TAMiL else {}))
    for index, experience in enumerate(benchmark_of(data, data, episodes).train_stream):
        strategy.train(experience)
        is_right = (strategy.predict(test_x) == test_y).float()
        yield [is_right[torch.isin(test_y, torch.tensor(each))].mean() for each in episodes[: index + 1]]


@pytest.mark.parametrize("method", OURS)
def test_every_one_of_five_episodes_is_answered_at_the_end(method):
    *_, final = accuracies(method, [(0, 1), (2, 3), (4, 5), (6, 7), (8, 9)], [200] * 10, lr=0.03)
    assert min(final) >= 0.6


def with_a_small_episode(method, **options):
    """The accuracy on eight classes before and after two more of five samples each, and on those two."""
    episodes, lr = [tuple(range(8)), (8, 9)], 0.01 if method is FDR else 0.03
    (before,), (after, new) = accuracies(method, episodes, [200] * 8 + [5] * 2, lr, **options)
    return before, after, new


@pytest.mark.parametrize("method", OURS)
def test_two_classes_of_five_samples_are_learned_and_leave_eight_others_standing(method):
    before, after, new = with_a_small_episode(method)
    assert before > 0.9 and after >= before - 0.25 and new >= 0.25


@pytest.mark.parametrize(
    ("method", "reference"), [(XDER, {"balance_weight": 0}), (FDR, {"alpha": 1}), (TAMiL, {"beta": 0.5})]
)
def test_the_references_value_alone_loses_the_old_classes_or_the_new(method, reference):
    before, after, new = with_a_small_episode(method, **reference)
    assert before > 0.9 and (new if method is XDER else after) < 0.5
