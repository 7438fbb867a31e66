"""Augmenting one batch, against one training step of slim VGG11 and against torchvision on each image."""

from collections.abc import Iterator
from functools import partial

import torch

from avalanche_nice import Augmentation
from avalanche_nice.models.chains import SlimVGG11
from avalanche_nice.training.augmentation.transforms import named
from timings.common import Options, Row, seconds_of
from timings.nice import train_step

RECIPES = (["crop", "flip"], ["crop", "flip", "colour", "cutout"], ["resized-crop"], ["TrivialAugmentWide"])


def run(options: Options) -> Iterator[Row]:
    model = SlimVGG11().to(options.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for size in (4,) if options.quick else (32, 128):
        pixels = torch.rand(size, 3, 32, 32, device=options.device)
        x, y = (pixels - 0.5) / 0.25, torch.randint(10, (size,), device=options.device)
        step = seconds_of(partial(train_step, model, optimizer, x, y), repeats=3)
        for names in RECIPES:
            ours = seconds_of(partial(Augmentation(names, [0.5], [0.25]), x), repeats=9)
            theirs = seconds_of(partial(one_by_one, [named(name, (32, 32), {}) for name in names], pixels), 3)
            yield Row(f"{', '.join(names)}, batch {size}", "slim VGG11 step", step, ours)
            yield Row("  the same", "torchvision on each image", theirs, ours)


def one_by_one(transforms: list[torch.nn.Module], x: torch.Tensor) -> torch.Tensor:
    return torch.stack([*map(torch.nn.Sequential(*transforms), x)])
