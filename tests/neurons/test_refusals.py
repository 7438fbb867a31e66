import pytest
import torch
from torch import nn

from avalanche_nice.models.resnet import ResNet18
from avalanche_nice.neurons.catalogue import UnsupportedModelError
from avalanche_nice.neurons.graph import NeuronGraph
from avalanche_nice.nice.network import AgedNetwork


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.gain


class NoisyInTraining(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


def with_doubling_hook():
    module = nn.ReLU()
    module.register_forward_hook(lambda _, __, output: 2 * output + 1)
    return module


def twice():
    layer = nn.Conv2d(8, 8, 1)
    return nn.Sequential(layer, layer)


UNSPLITTABLE = [
    (lambda: nn.GroupNorm(2, 8), r"'culprit' \(GroupNorm\)"),
    (lambda: nn.LayerNorm([8, 4, 4]), r"'culprit' \(LayerNorm\)"),
    (lambda: nn.LocalResponseNorm(2), r"'culprit' \(LocalResponseNorm\)"),
    (lambda: nn.Softmax(1), r"'culprit' \(Softmax\)"),
    (nn.PReLU, r"'culprit'.*PReLU\(8\)"),
    (lambda: nn.AvgPool3d((3, 1, 1), 1, (1, 0, 0)), r"'culprit' \(AvgPool3d\).*across channels"),
    (lambda: nn.Conv2d(8, 8, 1).requires_grad_(False), "'culprit'.*frozen but comes after"),
    (lambda: nn.Linear(4, 4), "'culprit'.*channels on axis 1"),
    (lambda: Apply(lambda x: x - x.mean(1, keepdim=True)), r"mean\(\) in 'culprit'"),
    (lambda: Apply(lambda x: x @ x), r"matmul\(\) in 'culprit'"),
    (lambda: Apply(lambda x: x * x[:, :1]), r"mul\(\) in 'culprit'.*spreads"),
    (lambda: Apply(lambda x: 1 / x), r"truediv\(\) in 'culprit'"),
    (lambda: Apply(lambda x: x.transpose(1, 2).reshape(-1, 8, 4, 4).relu()), "one neuron for each index"),
    (lambda: Apply(lambda x: x if x.sum() > 0 else -x), "last step is"),
    (Scaled, "'culprit.gain'"),
    (NoisyInTraining, None),
    (twice, "'culprit.0'.*used twice"),
    (with_doubling_hook, None),
]
ACROSS_SAMPLES = [
    (lambda: nn.BatchNorm2d(8, track_running_stats=False), "'culprit'.*track_running_stats=True"),
    (lambda: Apply(lambda x: x - x.mean(0)), r"mean\(\) in 'culprit'"),
    (lambda: Apply(lambda x: x.cumsum(0)), r"cumsum\(\) in 'culprit'"),
]


def ending_in(culprit):
    model = nn.Sequential(nn.Conv2d(3, 8, 1))
    model.add_module("culprit", culprit)
    return model


@pytest.mark.parametrize("build", [build for build, _ in UNSPLITTABLE])
def test_an_operation_that_would_leak_joins_the_front_with_all_before_it(build):
    model = ending_in(build())
    front = [weight for weight in model.parameters() if weight.requires_grad]
    model.add_module("head", nn.Sequential(nn.Flatten(), nn.Linear(128, 8), nn.ReLU(), nn.Linear(8, 4)))
    graph = AgedNetwork(model, torch.zeros(2, 3, 4, 4)).graph
    assert [layer.name for layer in graph.weighted] == ["head.1", "head.3"]
    assert set(graph.front_weights) == set(front)


@pytest.mark.parametrize("build", [build for build, _ in ACROSS_SAMPLES])
def test_a_front_that_mixes_the_samples_of_a_batch_is_refused(build):
    model = ending_in(build())
    model.add_module("head", nn.Sequential(nn.Flatten(), nn.Linear(128, 4)))
    with pytest.raises(UnsupportedModelError, match="depends on the rest of the batch"):
        AgedNetwork(model, torch.zeros(2, 3, 4, 4))


@pytest.mark.parametrize(("build", "message"), [case for case in UNSPLITTABLE + ACROSS_SAMPLES if case[1]])
def test_with_no_layer_behind_it_the_operation_is_refused_by_name(build, message):
    model = ending_in(build())
    model.add_module("pool", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    with pytest.raises(UnsupportedModelError, match=f"{message}.*trainable nn.Linear behind it"):
        AgedNetwork(model, torch.zeros(2, 3, 4, 4))


def test_a_hook_that_changes_the_logits_is_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    model[2].register_forward_hook(lambda _, __, output: output.flip(1))
    with pytest.raises(UnsupportedModelError, match="hook that changes a result"):
        AgedNetwork(model, torch.zeros(2, 4))


def test_logits_that_untraceable_code_changes_in_place_are_refused():
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.offset = nn.Linear(4, 4), nn.Parameter(torch.zeros(4))

        def forward(self, x):
            logits = self.head(x.view(len(x), -1))
            logits += self.offset
            return logits

    with pytest.raises(UnsupportedModelError, match=r"last step is add_\(\)"):
        AgedNetwork(Skipping(), torch.zeros(2, 4))


def test_a_final_softmax_is_sent_outside_the_model():
    with pytest.raises(UnsupportedModelError, match="belongs outside"):
        NeuronGraph(nn.Sequential(nn.Linear(4, 4), nn.LogSoftmax(1)), torch.zeros(2, 4))


def test_an_output_tied_to_a_hidden_neuron_is_refused():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            hidden = self.first(x)
            return hidden + self.second(hidden)

    with pytest.raises(UnsupportedModelError, match="tied to no hidden neuron"):
        NeuronGraph(Tied(), torch.zeros(2, 4))


def test_identity_shortcuts_tie_the_stem_to_the_first_stage():
    # 4,107 recorded activations, less 3 inputs and twice 64 tied channels.
    assert NeuronGraph(ResNet18(), torch.zeros(2, 3, 64, 64)).n_neurons == 4107 - 3 - 2 * 64
