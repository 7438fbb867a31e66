"""What a user calls a layer changes nothing."""

from collections import OrderedDict

import pytest
import torch
from helpers import blobs, same_weights
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_nice.nice.context import Context
from avalanche_nice.nice.learner import Learner
from avalanche_nice.training.samples import Samples


def trained(names):
    """The names are those of a frozen layer, two hidden layers with their activations, and a head."""
    torch.manual_seed(0)
    layers = [nn.Linear(12, 12).requires_grad_(False), nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 24)]
    model = nn.Sequential(OrderedDict(zip(names, [*layers, nn.ReLU(), nn.Linear(24, 4)], strict=True)))
    learner, optimizer = Learner(model, Context()), torch.optim.SGD(model.parameters(), lr=0.05)
    for classes in ((0, 1), (2, 3)):
        learner.learn(Samples(TensorDataset(*blobs(classes, per_class=16))), optimizer, epochs=2)
        learner.growth.widen(learner.require_network(), {names[1]: 4})
    return learner


@pytest.mark.parametrize(
    "names",
    [
        ("x", "output", "relu", "input", "torch", "head"),
        ("output", "x", "self", "output (hidden)", "getattr", "input"),
        ("graph", "code", "meta", "recompile", "_graph", "root"),
        ("_call_model", "minimum", "member_0", "class", "my layer", 'a"b'),
    ],
    ids=lambda names: names[0],
)
def test_the_names_of_layers_change_no_weight_and_no_answer(names):
    plain, named, x = trained("abcdef"), trained(names), blobs(range(4), seed=1)[0]
    assert same_weights(nn.Sequential(*plain.model), nn.Sequential(*named.model))
    assert torch.equal(plain.scores(x), named.scores(x))
    assert [layer.by_episode for layer in named.summary().layers] == [
        layer.by_episode for layer in plain.summary().layers
    ]
