"""Networks without branches: an MLP, the NICE paper's two CNNs (supplement A.2), and a quicker CNN."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


class MLP(nn.Module):
    def __init__(
        self, input_shape: Sequence[int], num_classes: int, hidden: Sequence[int] = (256, 256)
    ) -> None:
        super().__init__()
        widths = [math.prod(input_shape), *hidden]
        self.features = nn.Sequential(nn.Flatten(), *_dense_layers(widths))
        self.classifier = nn.Linear(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x))


class ConvNet(nn.Module):
    """Blocks of 3x3 convolutions, each ended by a 2x2 max-pool, then fully connected layers."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        blocks: Sequence[Sequence[int]],
        hidden: Sequence[int],
    ) -> None:
        super().__init__()
        shrink = 2 ** len(blocks)
        _check_images(self, input_shape, shrink)
        channels, height, width = input_shape
        layers: list[nn.Module] = []
        for block in blocks:
            for filters in block:
                layers += [nn.Conv2d(channels, filters, 3, padding=1), nn.ReLU()]
                channels = filters
            layers.append(nn.MaxPool2d(2))
        widths = [channels * (height // shrink) * (width // shrink), *hidden]
        self.features = nn.Sequential(*layers, nn.Flatten(), *_dense_layers(widths))
        self.classifier = nn.Linear(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x))


class SmallCNN(ConvNet):
    def __init__(
        self,
        input_shape: Sequence[int] = (1, 28, 28),
        num_classes: int = 10,
        blocks: Sequence[Sequence[int]] = ((32,), (32,)),
        hidden: Sequence[int] = (500,),
    ) -> None:
        super().__init__(input_shape, num_classes, blocks, hidden)


class SlimVGG11(ConvNet):
    def __init__(
        self,
        input_shape: Sequence[int] = (3, 32, 32),
        num_classes: int = 10,
        blocks: Sequence[Sequence[int]] = ((32, 64), (128, 128), (256, 256), (256, 256)),
        hidden: Sequence[int] = (1024, 1024),
    ) -> None:
        super().__init__(input_shape, num_classes, blocks, hidden)


class FastCNN(nn.Module):
    """Five convolutions with batch norm. Pooling comes before the norm, which saves a CPU much work."""

    def __init__(
        self, input_shape: Sequence[int] = (3, 32, 32), num_classes: int = 10, width: int = 32
    ) -> None:
        super().__init__()
        _check_images(self, input_shape, 8)
        layers = [nn.Conv2d(input_shape[0], width, 4, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        for inputs, outputs in pairwise([width, 2 * width, 2 * width, 4 * width, 4 * width]):
            layers.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
            layers += [nn.MaxPool2d(2)] if outputs > inputs else []
            layers += [nn.BatchNorm2d(outputs), nn.ReLU()]
        self.features = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.classifier = nn.Linear(4 * width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x))


def _check_images(model: nn.Module, shape: Sequence[int], least_side: int) -> None:
    if len(shape) != 3 or min(shape[1:]) < least_side:
        raise ValueError(
            f"{type(model).__name__} needs images of at least {least_side}x{least_side}, and the inputs have "
            f"shape {tuple(shape)}; set model.name to mlp or auto."
        )


def _dense_layers(widths: Sequence[int]) -> list[nn.Module]:
    return [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
