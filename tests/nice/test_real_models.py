import pytest
import torch
import torchvision
from avalanche.models import SimpleCNN
from avalanche.training.plugins import LRSchedulerPlugin
from helpers import accuracy, accuracy_given_episode, blob_benchmark, nice_for, train_checking_old_logits
from torch import nn

from avalanche_nice import NICE
from avalanche_nice.models.chains import SlimVGG11, SmallCNN
from avalanche_nice.models.resnet import ResNet18
from avalanche_nice.nice.network import count_neurons

IMAGE = (3, 32, 32)


def vgg11_bn():
    model = torchvision.models.vgg11_bn(init_weights=False)
    model.classifier = nn.Linear(512 * 7 * 7, 6)
    return model


def slim_vgg11():
    model = SlimVGG11(IMAGE, 6)
    for weight in model.parameters():
        if weight.ndim > 1:
            nn.init.kaiming_normal_(weight)
    return model


# Each with the Adam learning rate and the steps a phase that it needs.
MODELS = {
    "small-cnn": (lambda: SmallCNN(IMAGE, 6), 3e-4, 15),
    "slim-vgg11": (slim_vgg11, 1e-4, 12),
    "paper-resnet18": (lambda: ResNet18(IMAGE, 6, width=16), 1e-3, 12),
    "resnet18": (lambda: torchvision.models.resnet18(num_classes=6), 1e-3, 5),
    "resnet50": (lambda: torchvision.models.resnet50(num_classes=6, zero_init_residual=True), 1e-3, 5),
    "vgg11_bn": (vgg11_bn, 1e-4, 6),
    "densenet121": (lambda: torchvision.models.densenet121(num_classes=6), 1e-3, 5),
    "mobilenet_v2": (lambda: torchvision.models.mobilenet_v2(num_classes=6), 1e-3, 10),
}


@pytest.mark.parametrize("name", MODELS)
def test_unmodified_models_learn_on_the_fast_path_and_forget_nothing(name):
    build, lr, steps = MODELS[name]
    model = build()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0  # The statistics must settle within a few steps.
    benchmark = blob_benchmark(shape=IMAGE, per_class=6, noise=0.1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    # The last step moves no weight, so the statistics are those of the final network.
    rest = LRSchedulerPlugin(torch.optim.lr_scheduler.MultiStepLR(optimizer, [2 * steps], gamma=0))
    strategy = nice_for(
        model,
        optimizer,
        train_epochs=2 * steps + 1,
        phase_epochs=steps,
        activation_fraction=0.7,
        plugins=[rest],
    )
    train_checking_old_logits(strategy, benchmark)
    assert strategy.masked_step_reason is None
    assert accuracy_given_episode(strategy, benchmark) >= 0.9


def test_avalanches_simple_cnn_learns_colour_inputs_with_default_settings():
    model, benchmark = SimpleCNN(6), blob_benchmark(shape=(3, 12, 12), per_class=320)
    strategy = NICE(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.01, 0.9), evaluator=None)
    train_checking_old_logits(strategy, benchmark)
    assert accuracy(strategy, benchmark.test_stream) > 0.9


@pytest.mark.parametrize(
    ("build", "shape", "outputs", "neurons"),
    [
        (SmallCNN, (1, 28, 28), 10, 575),
        (SmallCNN, (1, 28, 28), 26, 591),
        (SlimVGG11, IMAGE, 10, 3437),
        (SlimVGG11, IMAGE, 100, 3527),
        (ResNet18, (3, 64, 64), 200, 4107),
    ],
)
def test_neuron_counts_are_the_papers(build, shape, outputs, neurons):
    assert count_neurons(build(shape, outputs), torch.zeros(2, *shape)) == neurons


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.Dropout(0.5), nn.LayerNorm(32))
        self.samples_seen = 0

    def forward(self, x):
        self.samples_seen += len(x)
        return self.body(x) if x.sum() < float("inf") else x


@pytest.mark.parametrize("fast", [True, False])
def test_a_frozen_backbone_need_not_be_traceable_and_never_changes(fast):
    backbone = Untraceable().requires_grad_(False)
    before = {name: value.clone() for name, value in backbone.state_dict().items()}
    model = nn.Sequential(backbone, nn.Dropout(0.1), nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 6))
    benchmark, strategy = blob_benchmark(per_class=100), nice_for(model, fast=fast)
    strategy.train(benchmark.train_stream)
    if fast:
        # Once for each of the 600 samples, and a few probes.
        assert 600 <= backbone.samples_seen < 650
    torch.testing.assert_close(backbone.state_dict(), before, atol=0, rtol=0)
    assert accuracy(strategy, benchmark.test_stream) > 0.9


def small_vit():
    return torchvision.models.VisionTransformer(32, 8, 1, 2, 32, 32, num_classes=6, representation_size=48)


def test_a_frozen_vision_transformer_works():
    model, benchmark = small_vit().requires_grad_(False), blob_benchmark(shape=IMAGE)
    model.heads.requires_grad_(True)
    strategy = nice_for(model, activation_fraction=0.7)
    train_checking_old_logits(strategy, benchmark)
    assert accuracy(strategy, benchmark.test_stream) > 0.9


@pytest.mark.parametrize("part", ["encoder.ln", "encoder.layers.encoder_layer_0.self_attention"])
def test_a_trainable_part_inside_a_frozen_transformer_is_all_that_the_front_learns(part):
    model = small_vit().requires_grad_(False)
    model.get_submodule(part).requires_grad_(True)
    model.heads.requires_grad_(True)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    train_checking_old_logits(nice_for(model), blob_benchmark(shape=IMAGE, per_class=8))
    moved = {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}
    assert moved == {name for name in before if name.startswith((part, "heads"))}


def test_a_resnet_frozen_up_to_the_middle_of_a_stage_learns_with_the_rest():
    model = torchvision.models.resnet18(num_classes=6).requires_grad_(False)
    model.layer4[1].requires_grad_(True)
    model.fc.requires_grad_(True)
    benchmark, strategy = blob_benchmark(shape=IMAGE, per_class=16), nice_for(model)
    train_checking_old_logits(strategy, benchmark)
    assert [layer.name for layer in strategy.summary().layers] == [
        "layer4.1.conv1",
        "layer4.1.conv2",
        "output",
    ]
    assert accuracy_given_episode(strategy, benchmark) >= 0.9
