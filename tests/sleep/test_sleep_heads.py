import copy
import re

import pytest
import torch
from avalanche.models import MTSimpleMLP, SimpleMLP
from helpers import same_weights
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sleep_helpers import mlp
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from avalanche_nice.models.sleep_mlp import SleepMLP
from avalanche_nice.sleep import sleep_once
from avalanche_nice.sleep.head import find_head


class Wired(nn.Module):
    """Three layers, registered out of order, and a forward pass of the test's choosing."""

    def __init__(self, wiring):
        super().__init__()
        self.c, self.a, self.b, self.wiring = nn.Linear(8, 3), nn.Linear(8, 8), nn.Linear(8, 8), wiring

    def forward(self, x):
        return self.wiring(self, x)


def between(module):
    return nn.Sequential(nn.Linear(8, 8), module, nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))


def altered(change):
    model = between(nn.ReLU())
    change(model[0])
    return model


def changed_names(model, x, **options):
    before = copy.deepcopy(model.state_dict())
    # Each input is a class of its own, which the untrained model has yet to learn.
    sleep_once(model, x[:3], range(3), seed=0, **options)
    return {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}


def test_head_is_found_in_call_order_however_it_is_spelt():
    model = Wired(lambda m, x: F.log_softmax(m.c(input=m.b(F.relu(m.a(x), inplace=True)).clamp(min=0)), 1))
    assert [*find_head(model, torch.rand(2, 8)).layers] == ["a", "b", "c"]


def test_both_forms_of_dropout_are_understood():
    x = torch.rand(2, 1, 28, 28)
    old, new = find_head(SleepMLP(hidden=[9], dropout=0.25), x), find_head(SimpleMLP(hidden_size=9), x)
    assert old.gains == pytest.approx([0.75, 1]) and new.gains == [1, 1]
    assert old.image_size == new.image_size == (28, 28)


def test_only_the_head_of_a_conv_net_sleeps():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), mlp(64, 20, 3)).train()
    assert changed_names(model, torch.randn(40, 1, 6, 6)) == {
        "3.1.weight",
        "3.1.bias",
        "3.3.weight",
        "3.3.bias",
    }
    assert all(module.training for module in model.modules())


def test_frozen_backbone_is_left_alone():
    model = between(nn.GELU())
    model[0].requires_grad_(False)
    assert changed_names(model, torch.rand(40, 8)) == {"2.weight", "2.bias", "4.weight", "4.bias"}


@pytest.mark.parametrize("frozen", [2, 4])
def test_a_frozen_layer_behind_a_trainable_one_is_named(frozen):
    model = between(nn.ReLU())
    model[frozen].bias.requires_grad = False
    with pytest.raises(ValueError, match=f"Layer '{frozen}' is frozen"):
        sleep_once(model, torch.rand(40, 8))


def test_features_with_gradients_are_taken_and_a_loader_is_named():
    model, x = between(nn.ReLU()), torch.rand(40, 8, requires_grad=True)
    assert len(changed_names(model, x)) > 3
    with pytest.raises(ValueError, match="data is a DataLoader"):
        sleep_once(model, torch.utils.data.DataLoader(x))


def test_integer_inputs_reach_the_head_through_an_embedding():
    model = nn.Sequential(nn.Embedding(9, 4), mlp(12, 3))
    assert changed_names(model, torch.randint(9, (40, 3))) == {"1.1.weight", "1.1.bias"}


@pytest.mark.parametrize(
    "build",
    [
        lambda: between(nn.Tanh()),
        lambda: between(nn.LeakyReLU()),
        lambda: between(nn.ReLU6()),
        lambda: between(nn.Identity()),
        lambda: between(nn.Sequential(nn.LayerNorm(8), nn.ReLU())),
        lambda: altered(parametrizations.weight_norm),
        lambda: altered(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
        lambda: Wired(lambda m, x: m.c(m.b(h := m.a(x).relu()).relu() + h)),
        lambda: Wired(lambda m, x: m.c(m.a(m.a(x).relu()).relu())),
        lambda: Wired(lambda m, x: m.c(m.b(m.a(x[:, None]).relu()[:, 0]).relu())),
    ],
)
def test_what_cannot_spike_is_refused_with_a_remedy_that_works(build):
    model, x = build(), torch.rand(40, 8)
    with pytest.raises(ValueError, match="cannot be turned into spiking neurons") as refusal:
        sleep_once(model, x)
    layers = re.findall(r"'(\w+)'", str(refusal.value).partition("layers=")[2])
    assert {name.partition(".")[0] for name in changed_names(model, x, layers=layers)} == set(layers)


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (lambda: Wired(lambda m, x: m.c(m.a(x).relu()) + 9 * m.b(x)[:, :3]), {}, "to end with"),
        (lambda: between(nn.ReLU()), {"layers": ["0", "2"]}, "to end with '2'"),
        (lambda: between(nn.ReLU()), {"layers": ["fc"]}, r"linear layers are \['0', '2', '4'\]"),
        (lambda: Wired(lambda m, x: m.c(x)), {"layers": ["b", "c"]}, "does not call"),
        (lambda: between(nn.ReLU()).requires_grad_(False), {}, "trainable nn.Linear"),
        (lambda: between(nn.ReLU()), {"thresholds": [1, 2]}, "2 values, but 3 layer"),
        (lambda: nn.DataParallel(mlp(8, 3)).cpu(), {}, "model.module"),
        (lambda: MTSimpleMLP(input_size=8), {}, "one shared head"),
        (lambda: mlp(8, 3), {"labels": [0, 1]}, "one for each of the 10 inputs"),
        (lambda: mlp(8, 3), {"labels": range(10)}, "Label 3 does not fit"),
        (lambda: mlp(7, 3), {}, r"inputs of shape \(8,\)"),
    ],
)
def test_refusals_name_the_cause_and_change_nothing(build, options, cause):
    model = build()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=cause):
        sleep_once(model, torch.rand(10, 8), **options)
    assert same_weights(model, before)


def test_float64_weights_keep_their_digits_where_sleep_changes_nothing():
    model = mlp(8, 6, 3).double()
    for weights in model.parameters():
        weights.data += 1e-12
    before = copy.deepcopy(model)
    sleep_once(model, 5 * torch.randn(3, 8).numpy(), [0, 1, 2], depression=[0, 1])
    assert torch.equal(model[1].weight, before[1].weight) and torch.equal(model[1].bias, before[1].bias)
    assert not torch.equal(model[3].weight, before[3].weight)


@pytest.mark.parametrize(
    ("x", "options", "silent"),
    [
        (torch.ones(5, 8), {"thresholds": [0.1, 1e9]}, "in '3',"),
        (torch.zeros(5, 8), {"labels": [0] * 5}, "in '1',"),
    ],
)
def test_silent_layers_are_reported(x, options, silent):
    with pytest.warns(UserWarning, match=f"No neuron fired during sleep {silent}"):
        assert min(report.spikes for report in sleep_once(mlp(8, 20, 3), x, **options)) == 0


def test_sleep_that_overflows_is_undone():
    model, before = mlp(8, 20, 3), mlp(8, 20, 3)
    with pytest.raises(ValueError, match="NaN or infinite and was undone"):
        sleep_once(model, torch.rand(5, 8), thresholds=0.1, increase=3e38, decrease=3e38)
    assert same_weights(model, before)


@pytest.mark.filterwarnings("error:No neuron fired")
@settings(max_examples=40)
@example(widths=[3, 2, 2, 2], exponent=-1, shift=-1)
@given(
    widths=st.lists(st.integers(2, 40), min_size=2, max_size=5),
    exponent=st.integers(-4, 4),
    shift=st.sampled_from([-100, -1, 0, 1, 100]),
)
def test_by_default_every_layer_fires_whatever_the_units_of_inputs_that_vary(widths, exponent, shift):
    model, x = mlp(*widths), (torch.randn(40, widths[0]) + shift) * 10.0**exponent
    reports = sleep_once(model, x, torch.arange(40) % 2, seed=0, steps=50)
    assert all(report.spikes > 0 for report in reports)
