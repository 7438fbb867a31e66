"""Batch augmentation against torchvision on single images, and in every method."""

import copy

import pytest
import torch
from architectures import IMAGE, cnn
from five_strategies import EVERY_METHOD, build
from helpers import blob_benchmark, blobs, nice_for, same_weights, tensors_of, train_checking_old_logits
from PIL import Image
from scipy.stats import ks_2samp
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.transforms import v2

from avalanche_nice import Augmentation, NICEClassifier, load_checkpoint, save_checkpoint
from avalanche_nice.nice.context import Context
from avalanche_nice.nice.learner import Learner
from avalanche_nice.training.samples import Samples

TWO_EPISODES = ((0, 1), (2, 3))
STEPS = {
    "crop": ("crop", v2.RandomCrop((8, 12), padding=1)),
    "mirrored crop": (
        {"name": "crop", "padding": [3, 1], "padding_mode": "reflect"},
        v2.RandomCrop((8, 12), padding=[3, 1], padding_mode="reflect"),
    ),
    "flip": ({"name": "flip", "p": 0.3}, v2.RandomHorizontalFlip(0.3)),
    "vertical-flip": ("vertical-flip", v2.RandomVerticalFlip()),
    "grey": ({"name": "grey", "p": 0.4}, v2.RandomGrayscale(0.4)),
    "colour": ("colour", v2.ColorJitter(0.4, 0.4, 0.4)),
    "clipped colour": (v2.ColorJitter((3, 3), (0.2, 0.2)),) * 2,  # Here only the order is random.
    "hue": (v2.RandomApply([v2.ColorJitter(0.4, hue=0.3)], p=0.7),) * 2,
    "resized-crop": ("resized-crop", v2.RandomResizedCrop((8, 12), scale=(0.5, 1))),
    "oblong crop": (v2.RandomResizedCrop((8, 12), scale=(0.3, 1), ratio=(0.3, 0.5)),) * 2,
    "cutout": ({"name": "cutout", "p": 0.8}, v2.RandomErasing(0.8)),
    "large cutout": (v2.RandomErasing(1, scale=(0.6, 1), value=(0.1, 0.2, 0.3)),) * 2,
    "any other": ("RandomInvert", v2.RandomInvert()),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_batch_has_the_distribution_of_torchvision_on_single_images(name):
    step, reference = STEPS[name]
    x = torch.rand(1, 3, 8, 12).expand(1000, -1, -1, -1)
    found, expected = Augmentation(step)(x), torch.stack([reference(image) for image in x])
    for direction in (torch.ones(288), *torch.randn(3, 288)):
        # Rounding must not part two values that are one outcome.
        values = [
            ((each.flatten(1).double() @ direction.double()) * 20).round() for each in (found, expected)
        ]
        assert ks_2samp(*values, method="asymp").statistic < 0.1


@pytest.mark.parametrize("shape", [(3, 8, 12), (1, 12, 8)])
def test_without_chance_a_batch_is_exactly_torchvisions(shape):
    x = torch.rand(4, *shape)
    for transform in (
        *(v2.ColorJitter(**{name: (1.3, 1.3)}) for name in ("brightness", "contrast", "saturation")),
        *(v2.ColorJitter(hue=(turn, turn)) for turn in (-0.2, 0.4)),
        v2.RandomResizedCrop(shape[1:], scale=(2, 2), ratio=(1, 1)),
    ):
        torch.testing.assert_close(Augmentation(transform)(x), transform(x), atol=1e-5, rtol=0)


def test_steps_see_pixels_so_a_crop_pads_with_black():
    mean, std = torch.tensor([[0.2, 0.4, 0.6], [0.5, 0.25, 0.1]]).view(2, 3, 1, 1)
    white = ((1 - mean) / std).expand(50, 3, 8, 8)
    pixels = Augmentation("crop", mean.flatten(), std.flatten())(white) * std + mean
    assert pixels.round(decimals=4).unique().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("augment", "shape", "cause"),
    [
        ("crops", IMAGE, "Unknown augmentation 'crops'"),
        ("functional", IMAGE, "Unknown augmentation"),
        ({"name": "crop", "pad": 2}, IMAGE, "cannot be built"),
        ({"crop": 2}, IMAGE, "give a name"),
        ("crop", (12,), "needs images"),
        ("colour", IMAGE, "needs pixels from 0 to 1"),
        ("MixUp", IMAGE, "changes labels"),
        ({"name": "crop", "size": 4}, IMAGE, "must keep a batch's shape"),
    ],
)
def test_what_cannot_be_augmented_is_refused_before_training(augment, shape, cause):
    model = cnn() if shape == IMAGE else nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 6))
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=cause):
        nice_for(model, augment=augment).train(blob_benchmark(shape=shape, per_class=4).train_stream[0])
    assert same_weights(model, before)


@pytest.mark.parametrize("has_backbone", [False, True])
def test_nice_takes_the_compact_step_which_learns_as_the_masked_one_and_forgets_nothing(has_backbone):
    benchmark, model = blob_benchmark(TWO_EPISODES, IMAGE, per_class=20), cnn()
    if has_backbone:
        model = nn.Sequential(nn.Conv2d(IMAGE[0], IMAGE[0], 1).requires_grad_(False), model)
    twins = []
    for options in ({}, {"fast": False}, {"augment": None}):
        torch.manual_seed(1)
        twins.append(copy.deepcopy(model).double())
        settings = {"augment": ["crop", "flip"], "scheduler": "one-cycle", "train_epochs": 4} | options
        strategy = nice_for(twins[-1], **settings)
        train_checking_old_logits(strategy, benchmark)
        assert (strategy.masked_step_reason is None) == ("fast" not in options)
    compact, masked, plain = (nn.utils.parameters_to_vector(twin.parameters()) for twin in twins)
    torch.testing.assert_close(compact, masked)
    assert (compact - plain).abs().max() > 1e-3


def test_the_learner_alone_learns_as_the_strategy_does():
    model, recipe = cnn(), {"augment": ["crop", "flip"], "scheduler": "cosine"}
    benchmark = blob_benchmark([(0, 1)], IMAGE, per_class=20)
    x, y = tensors_of(benchmark.train_stream[0])
    strategy = nice_for(copy.deepcopy(model), **recipe)
    torch.manual_seed(1)
    strategy.train(benchmark.train_stream[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-3)
    torch.manual_seed(1)
    learner = Learner(model, Context(), phase_epochs=2)
    learner.learn(Samples(TensorDataset(x, y)), optimizer, epochs=6, batch_size=16, **recipe)
    assert same_weights(model, strategy.model)
    assert optimizer.param_groups[0]["lr"] == 0.03


def test_nice_records_the_classes_as_they_come_at_test_time():
    benchmark = blob_benchmark([(0, 1)], per_class=20)
    strategy = build("NICE", augment=lambda x: x.roll(1, 1) + 3)
    strategy.train(benchmark.train_stream[0])
    x = tensors_of(benchmark.test_stream[0])[0]
    assert strategy.score_samples(x).min() > strategy.score_samples(x.roll(1, 1) + 3).max()


@pytest.mark.parametrize("name", ["NICE", "FDR"])
def test_a_checkpoint_goes_on_to_the_same_weights(name, tmp_path):
    first, second = blob_benchmark(TWO_EPISODES, IMAGE, per_class=12).train_stream
    whole, resumed = (
        build(name, model=cnn(), augment="crop", scheduler="step", train_epochs=2) for _ in "ab"
    )
    whole.train(first)
    save_checkpoint(whole, tmp_path / "saved.pt")
    whole.train(second)
    load_checkpoint(resumed, tmp_path / "saved.pt")
    resumed.train(second)
    assert same_weights(whole.model, resumed.model)


def test_a_classifiers_file_carries_augment_and_scheduler_to_later_lessons(tmp_path):
    x, y = blobs(range(4), (6, 6, 3), per_class=12)
    x, y = [*map(Image.fromarray, (128 + 30 * x).clamp(0, 255).byte().numpy())], y.numpy()
    first = NICEClassifier(epochs=2, augment=["crop", "colour"], scheduler="cosine").fit(x[:24], y[:24])
    first.save(tmp_path / "saved.pt")
    expected = first.partial_fit(x[24:], y[24:]).model_.learner.model
    for changes in ({}, {"augment": None}, {"scheduler": None}):
        loaded = NICEClassifier.load(tmp_path / "saved.pt").set_params(**changes).partial_fit(x[24:], y[24:])
        assert same_weights(loaded.model_.learner.model, expected) == (not changes)


class Marks(nn.Module):
    """Notes, for each pass, how often its rows were augmented. That adds 100 to the first feature."""

    def __init__(self):
        super().__init__()
        self.note = (seen := {True: set(), False: set()}).get
        self.seen = seen

    def forward(self, x):
        marks = (x[:, :1] / 100).round()
        self.note(self.training and torch.is_grad_enabled()).update(marks.flatten().tolist())
        return torch.cat([x[:, :1] - 100 * marks, x[:, 1:]], 1)


@pytest.mark.parametrize("name", [name for name in EVERY_METHOD if name not in ("NICE", "Sleep")])
def test_new_and_replayed_samples_are_augmented_once_and_stored_and_scored_as_they_are(name):
    marks, benchmark = Marks(), blob_benchmark(per_class=16)
    model = nn.Sequential(marks, nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 6))
    # x-DER's contrastive term makes views of its own from the plain samples.
    options = {"views": lambda x: x + 100 * torch.eye(12)[0]} if name == "XDER" else {}
    strategy = build(
        name, model=model, train_epochs=2, augment=lambda x: x + 100 * torch.eye(12)[0], **options
    )
    strategy.train(benchmark.train_stream[:2])
    assert marks.seen[True] == {1}
    marks.seen[False].clear()
    strategy.eval(benchmark.test_stream[:2])
    assert marks.seen[False] == {0}
