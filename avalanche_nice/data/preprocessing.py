"""What a model expects of raw inputs and how they are scaled, in plain values that a saved run carries."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from avalanche_nice.data.examples import Columns, Examples

_MOST_VALUES_MEASURED = 2**24


@dataclass(frozen=True)
class InputFormat:
    shape: tuple[int, ...]
    dtype: str
    columns: Columns | None

    @classmethod
    def of(cls, examples: Examples) -> "InputFormat":
        return cls(examples.inputs.shape[1:], examples.inputs.dtype.name, examples.columns)

    @property
    def sample_bytes(self) -> int:
        """A replay memory's cost for one input. Nothing is kept wider than the model's float32."""
        return math.prod(self.shape) * min(4, np.dtype(self.dtype).itemsize)

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3 and self.shape[0] in (1, 3) and self.dtype == "uint8"

    def image_shape(self, path: Path) -> tuple[int, ...]:
        if not self.is_image:
            raise ValueError(f"{path} holds images, but the training inputs are {self.dtype} {self.shape}.")
        return self.shape

    def check(self, examples: Examples, name: str) -> None:
        found = InputFormat.of(examples)
        # Float pixels may run to 1 or to 255, so they never stand in for bytes, nor bytes for them.
        has_other_range = {found.dtype[:5], self.dtype[:5]} == {"uint8", "float"} and len(self.shape) > 1
        if found.shape != self.shape or has_other_range:
            raise ValueError(
                f"{name} has inputs of {found.dtype} {found.shape}, and the training inputs are "
                f"{self.dtype} {self.shape}. Convert one to match the other."
            )


class Scaling(nn.Module):
    """(raw - offset) / scale, with one pair for each channel or table column."""

    offset: Tensor
    scale: Tensor

    def __init__(self, offset: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("offset", offset)
        self.register_buffer("scale", scale)

    @classmethod
    def fitted(cls, inputs: np.ndarray, rows: np.ndarray, normalize: str) -> "Scaling":
        """Measured on evenly spaced training `rows`."""
        is_bytes = inputs.dtype == np.uint8
        if normalize == "none" or (normalize == "unit" and is_bytes):
            return cls(torch.tensor(0.0), torch.tensor(1.0 if normalize == "none" else 255.0))
        sample = inputs[rows[:: math.ceil(len(rows) * inputs[0].size / _MOST_VALUES_MEASURED)]]
        # Flat bytes are pixels, which share one scale.
        axes = (0, 1) if is_bytes and inputs.ndim == 2 else (0, *range(2, inputs.ndim))
        low, high = (extreme(axes, keepdims=True)[0].astype(float) for extreme in (sample.min, sample.max))
        offset, scale = low, high - low
        if normalize == "standard":
            offset, scale = (moment(axes, float, keepdims=True)[0] for moment in (sample.mean, sample.std))
        return cls(torch.tensor(offset).float(), torch.tensor(np.where(high > low, scale, 1)).float())

    def forward(self, raw: Tensor) -> Tensor:
        return (raw - self.offset) / self.scale

    def read(self, inputs: np.ndarray, rows: np.ndarray | slice | int) -> Tensor:
        return self.forward(torch.from_numpy(np.array(inputs[rows], dtype=np.float32, order="C")))
