import copy
import itertools

import pytest
import torch
from helpers import blob_benchmark, nice_for, train_checking_old_logits
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from avalanche_nice.nice import ages as rule
from avalanche_nice.nice.network import LEARNER, NEVER, AgedNetwork
from avalanche_nice.nice.summary import summarise


@pytest.mark.parametrize(
    ("fraction", "kept"),
    [(0.5, [0, 1, 0, 0, 0]), (0.8, [0, 1, 0, 1, 0]), (0.95, [1, 1, 0, 1, 0]), (1, [1, 1, 0, 1, 1])],
)
def test_selection_keeps_the_fewest_neurons_that_reach_the_fraction(fraction, kept):
    assert rule.top_scorers(torch.tensor([16.0, 50, 0, 30, 4]), fraction).int().tolist() == kept


def test_only_weights_from_younger_to_older_neurons_are_cut():
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2))
    owners = {"0": torch.tensor([1, LEARNER, NEVER]), "2": torch.tensor([LEARNER, NEVER])}
    network = AgedNetwork(model, torch.zeros(2, 2), owners)
    network.set_ages(network.ages)
    assert model[0].weight.all()
    assert (model[2].weight != 0).tolist() == [[True, True, False], [True, True, True]]
    masks = rule.training_masks(network.graph, network.ages)
    assert masks[model[0].bias].tolist() == [False, True, False]
    assert masks[model[2].weight].tolist() == [[True, True, False], [False, False, False]]
    summary = summarise(network, 1)
    assert (summary.live_weights, summary.dense_weights, summary.capacity_left) == (11, 12, 1 / 3)
    assert "live weights: 11 of 12" in str(summary)


class Joined(nn.Module):
    def __init__(self, branch, how):
        super().__init__()
        self.branch, self.how = branch, how

    def forward(self, x):
        other = self.branch(x)
        if self.how == "concat":
            return torch.cat([other, x], 1)
        return x + other if self.how == "add" else x * other.sigmoid()


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell = nn.GRU(width, width, batch_first=True)

    def forward(self, x):
        return self.cell(x.transpose(1, 2))[0].transpose(1, 2)


class Branching(nn.Conv1d):
    def forward(self, x):
        return super().forward(x) if x.isfinite().all() else x


UNSPLITTABLE = {
    "layer norm": lambda width: nn.LayerNorm([width, 5]),
    "attention": lambda width: nn.TransformerEncoderLayer(5, 1, 8, dropout=0, batch_first=True),
    "recurrent": Recurrent,
    "untraceable": lambda width: Branching(width, width, 1),
    "side": lambda width: Joined(nn.Sequential(nn.Conv1d(width, width, 1), nn.GroupNorm(1, width)), "add"),
}


def random_model(kinds, n_outputs):
    layers, width = [], 4
    for kind in kinds:
        if kind in ("add", "gate", "concat"):
            layers.append(
                Joined(nn.Sequential(nn.Conv1d(width, 8, 1), nn.Tanh(), nn.Conv1d(8, width, 1)), kind)
            )
            width *= 2 if kind == "concat" else 1
        elif kind in ("conv", "grouped", "depthwise"):
            groups = {"conv": 1, "grouped": 2, "depthwise": width}[kind]
            outputs = width if kind == "depthwise" else 12
            layers += [
                nn.Conv1d(width, outputs, 3, padding=1, groups=groups),
                nn.LeakyReLU(0.1, inplace=True),
            ]
            width = outputs
        elif kind in UNSPLITTABLE:
            layers.append(UNSPLITTABLE[kind](width))
        else:
            layers.append(
                {"norm": nn.BatchNorm1d(width), "pool": nn.MaxPool1d(3, 1, 1), "relu": nn.ReLU()}[kind]
            )
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * 5, n_outputs)).double()


KINDS = st.sampled_from(["add", "gate", "concat", "conv", "grouped", "depthwise", "norm", "pool", "relu"])


@settings(max_examples=35)
@given(
    kinds=st.lists(KINDS, min_size=1, max_size=5),
    unsplittable=st.none() | st.tuples(st.integers(0, 5), st.sampled_from(list(UNSPLITTABLE))),
    order=st.permutations(range(7)),
    cuts=st.sets(st.integers(1, 6), min_size=1, max_size=2),
    fraction=st.floats(0.2, 1.0),
)
def test_on_random_models_and_streams_nothing_is_forgotten_and_both_steps_agree(
    kinds, unsplittable, order, cuts, fraction
):
    torch.manual_seed(0)
    if unsplittable:
        kinds.insert(*unsplittable)
    bounds = [0, *sorted(cuts), 7]
    benchmark = blob_benchmark([order[a:b] for a, b in itertools.pairwise(bounds)], shape=(4, 5), per_class=7)
    model, twins = random_model(kinds, 8), []
    for fast in (True, False):
        torch.manual_seed(1)
        twins.append(copy.deepcopy(model))
        strategy = nice_for(
            twins[-1], fast=fast, activation_fraction=fraction, train_epochs=3, phase_epochs=1
        )
        train_checking_old_logits(strategy, benchmark)
    torch.testing.assert_close(list(twins[0].parameters()), list(twins[1].parameters()), atol=1e-7, rtol=1e-7)
