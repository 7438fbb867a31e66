"""The copy of a linear layer that a sleep phase works on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

# Time passes in stretches of at most this many steps x neurons, so a longer phase needs no more memory.
STRETCH_CELLS = 2**23


@dataclass(frozen=True)
class Layer:
    """Float32 tensors on the CPU. The next layer reads `gain * relu(weights @ x + bias)`."""

    weights: Tensor
    bias: Tensor | None = None
    gain: float = 1.0

    @property
    def tensors(self) -> list[Tensor]:
        return [self.weights] if self.bias is None else [self.weights, self.bias]

    def drive(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weights, self.bias)

    def output(self, x: Tensor) -> Tensor:
        return self.drive(x).relu_().mul_(self.gain)

    def towards(self, other: "Layer", share: float) -> "Layer":
        """The layer that lies this share of the way to `other`."""
        weights, *bias = (a.lerp(b, share) for a, b in zip(self.tensors, other.tensors, strict=True))
        return Layer(weights, bias[0] if bias else None, self.gain)


def logits_of(layers: Sequence[Layer], x: Tensor) -> Tensor:
    for layer in layers[:-1]:
        x = layer.output(x)
    return layers[-1].drive(x)


def stretches(layers: Sequence[Layer], steps: int) -> list[range]:
    longest = max(1, STRETCH_CELLS // max(max(layer.weights.shape) for layer in layers))
    return [range(start, min(start + longest, steps)) for start in range(0, steps, longest)]


def cpu_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
