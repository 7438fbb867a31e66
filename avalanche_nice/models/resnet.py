"""The NICE authors' ResNet18: a 3x3 stem, and a stride of 2 in both blocks of the last three stages."""

from collections.abc import Sequence

from torch import Tensor, nn


class ResNet18(nn.Module):
    def __init__(
        self, input_shape: Sequence[int] = (3, 64, 64), num_classes: int = 200, width: int = 64
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = [*_normalised_conv(input_shape[0], width, 3, 1), nn.ReLU()]
        layers += [Block(width, width, 1), Block(width, width, 1)]
        for _ in range(3):
            layers += [Block(width, 2 * width, 2), Block(2 * width, 2 * width, 2)]
            width *= 2
        self.features = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.classifier = nn.Linear(width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normalised_conv(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = _normalised_conv(outputs, outputs, 3, 1)
        self.shortcut = (
            nn.Identity() if stride == 1 else nn.Sequential(*_normalised_conv(inputs, outputs, 1, stride))
        )

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (branch + self.shortcut(x)).relu()


def _normalised_conv(inputs: int, outputs: int, size: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
