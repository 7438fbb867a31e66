"""NICE on unmodified torchvision models."""

from collections.abc import Iterator

import torch
import torchvision

from timings.common import Options, Row
from timings.nice import cifar, race

# Samples on a CPU; a GPU gets ten times as many.
MODELS = {"resnet18": 6400, "resnet50": 1600, "vgg11_bn": 320, "densenet121": 1600, "mobilenet_v2": 1600}


def run(options: Options) -> Iterator[Row]:
    for name, count in MODELS.items():
        torch.manual_seed(0)
        x, y, data = cifar(options, count if options.device == "cpu" else 10 * count)
        model = getattr(torchvision.models, name)(num_classes=10)
        yield next(race(f"{name}, {data}", model, x, y, options, epochs=5, lr=0.005))
        if options.quick:
            break
