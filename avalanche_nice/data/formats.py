"""What a model expects of raw inputs, in plain values that a saved run carries, and its checks."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from avalanche_nice.data.examples import Columns, Conventions, Examples
from avalanche_nice.models.backbones import Backbone

# Pixels run to 1, to 255 or beyond. Resampling can overshoot a little.
_TOPS = (1, 255, 65535)
_OVERSHOOT = 1.5
# Less than the 16 between 8 and 12 bits, and more than lies between a dark picture and a bright one.
_RATIO_OF_ANOTHER_SCALE = 12


@dataclass(frozen=True)
class InputFormat:
    """`pixel_range` is the lowest and highest training value, if all are on one scale as pixels are."""

    shape: tuple[int, ...]
    dtype: str
    columns: Columns | None
    conventions: Conventions = field(default_factory=Conventions)
    pixel_range: tuple[float, float] | None = None

    @classmethod
    def of(cls, examples: Examples) -> "InputFormat":
        inputs, pixel_range = examples.inputs, _range(examples) if _are_pixels(examples) else None
        return cls(inputs.shape[1:], inputs.dtype.name, examples.columns, examples.conventions, pixel_range)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "InputFormat":
        """The reverse of `dataclasses.asdict`."""
        backbone = (stored := values["conventions"].get("backbone")) and Backbone(**stored)
        return replace(
            cls(**values), conventions=replace(Conventions(**values["conventions"]), backbone=backbone)
        )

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
        self._check_range((0, 255), "uint8", str(path))
        return self.shape

    def check(self, examples: Examples, name: str, check_range: bool = True) -> None:
        shape, dtype = examples.inputs.shape[1:], examples.inputs.dtype.name
        if (backbone := self.conventions.backbone) and not examples.conventions.backbone:
            raise ValueError(f"{name} holds no {backbone.reads}, which this model's backbone reads.")
        if shape != self.shape:
            raise ValueError(
                f"{name} has inputs of {dtype} {shape}, and the training inputs are "
                f"{self.dtype} {self.shape}. Convert one to match the other."
            )
        if check_range and self.pixel_range:
            self._check_range(_range(examples), dtype, name)

    def _check_range(self, found: tuple[float, float], dtype: str, name: str) -> None:
        if (trained := self.pixel_range) and _is_another_scale(trained, found, is_flat=len(self.shape) == 1):
            raise ValueError(
                f"{name} has {dtype} values from {found[0]:.5g} to {found[1]:.5g}, and the training inputs "
                f"are {self.dtype} from {trained[0]:.5g} to {trained[1]:.5g}. Bring them to one scale or, "
                "if the values really are that different, set data.check_range=false."
            )


def _range(examples: Examples) -> tuple[float, float]:
    return float(examples.extremes.min()), float(examples.extremes.max())


def _are_pixels(examples: Examples) -> bool:
    """Images and bytes are. So are rows in which many columns span the whole of 0 to 1, or of 0 to 255."""
    if examples.inputs.ndim > 2 or examples.inputs.dtype == np.uint8:
        return True
    if examples.conventions.backbone or any((examples.columns or {}).values()):
        return False
    (low, high), spans = _range(examples), np.ptp(examples.extremes, axis=0)
    reaches_both_ends = any(0 <= low <= 0.1 * top and 0.8 * top <= high <= top for top in _TOPS)
    return reaches_both_ends and int(np.count_nonzero(spans >= high / 2)) >= max(3, len(spans) / 4)


def _is_another_scale(trained: tuple[float, float], found: tuple[float, float], is_flat: bool) -> bool:
    """True for 0 to 255 after 0 to 1, and false for a class that is only brighter, louder or heavier."""
    trained_size, found_size = (max(-low, high) for low, high in (trained, found))
    if found[0] < -0.25 * found_size:
        # Signed values are measurements, or else pictures that have been centred.
        return not is_flat and trained[0] >= 0
    small, large = sorted((trained_size, found_size))
    has_other_top = any(small <= _OVERSHOOT * top < large for top in _TOPS)
    # Standardised pictures reach 2 or 3, which is no top of its own.
    is_raw_after_centred = trained[0] < 0 and trained_size < found_size
    return small > 0 and large >= _RATIO_OF_ANOTHER_SCALE * small and (has_other_top or is_raw_after_centred)
