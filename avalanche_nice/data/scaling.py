"""Scaling raw inputs for a model, by what was measured before it began to train."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from avalanche_nice.data.examples import Examples, Source
from avalanche_nice.data.splits import Rows, Split

_MOST_VALUES_MEASURED = 2**24
# No measurement lies this many deviations out.
_LARGEST_SCALED = 1e12
_KNEE = 5.0


class Scaling(nn.Module):
    """(raw - offset) / scale, with one pair for each channel or table column.

    Beyond a `knee`, if there is one, values grow only as a logarithm. A later class can lie a thousand
    deviations from the first episode, and gradients of that size would wreck what has been learned.
    """

    offset: Tensor
    scale: Tensor
    knee: Tensor | None

    def __init__(self, offset: Tensor, scale: Tensor, knee: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("offset", offset)
        self.register_buffer("scale", scale)
        self.register_buffer("knee", knee)

    @classmethod
    def before_training(cls, source: Source, split: Split, normalize: str, joint: bool = False) -> "Scaling":
        """A user's data is measured on the first episode. The papers measure all that they train on."""
        rows = split.train if joint or source.is_standard else split.train.of_classes(split.episodes[0])
        # Measured on a few classes, a scale for each feature would harm a backbone's vectors.
        if source.train.conventions.backbone and normalize == "standard" and _is_all_embedded(source.train):
            normalize = "common"
        scaling = cls.fitted(source.train.inputs, rows.indices, normalize)
        if source.is_standard:
            return scaling
        for part in source.parts:
            scaling.check(part, part.name)
        # Bytes are bounded, and colour augmentation must be able to undo their scaling.
        if normalize not in ("none", "common") and source.train.inputs.dtype != np.uint8:
            scaling.knee = torch.tensor(_KNEE)
        return scaling

    @classmethod
    def fitted(cls, inputs: np.ndarray, rows: np.ndarray, normalize: str) -> "Scaling":
        """Measured on evenly spaced training `rows`. "common" divides all values by their one mean size."""
        is_bytes = inputs.dtype == np.uint8
        if normalize == "none" or (normalize == "unit" and is_bytes):
            return cls(torch.tensor(0.0), torch.tensor(1.0 if normalize == "none" else 255.0))
        rows = rows[:: math.ceil(len(rows) * inputs[0].size / _MOST_VALUES_MEASURED)]
        sample = inputs[rows]
        _check_no_stray_value(sample, rows)
        if normalize == "common":
            # One huge column must not turn the others into zeros.
            size = min(np.square(sample, dtype=float).mean() ** 0.5, _LARGEST_SCALED * _usual_size(sample))
            return cls(torch.tensor(0.0), torch.tensor(size or 1).float())
        # Flat bytes are pixels, which share one scale.
        axes = (0, 1) if is_bytes and inputs.ndim == 2 else (0, *range(2, inputs.ndim))
        low, high = (extreme(axes, keepdims=True)[0].astype(float) for extreme in (sample.min, sample.max))
        offset, scale = low, high - low
        if normalize == "standard":
            offset, scale = (moment(axes, float, keepdims=True)[0] for moment in (sample.mean, sample.std))
        return cls(torch.tensor(offset).float(), torch.tensor(np.where(high > low, scale, 1)).float())

    def check(self, examples: Examples, name: str) -> None:
        """Refuse values that can only be mistakes, such as 1e30 for a missing one."""
        if examples.inputs.dtype == np.uint8:
            return
        distances = np.abs((examples.extremes - self.offset.numpy()) / self.scale.numpy())
        if distances.max() > _LARGEST_SCALED:
            value = examples.extremes.flat[distances.argmax()]
            position = np.unravel_index(distances.argmax(), distances.shape)[1:]
            sample = 1 + np.argmax(examples.inputs[:, *position] == value)
            raise ValueError(
                f"Sample {sample} of {name} holds {value:.3g}, which is too far from the training values to "
                "compute with. Correct or remove it."
            )

    def forward(self, raw: Tensor) -> Tensor:
        scaled = (raw - self.offset) / self.scale
        if self.knee is None:
            return scaled
        size = scaled.abs()
        return torch.where(
            size > self.knee, scaled.sign() * (self.knee + (size - self.knee + 1).log()), scaled
        )

    def read(self, inputs: np.ndarray, rows: np.ndarray | slice | int) -> Tensor:
        return self.forward(torch.from_numpy(np.array(inputs[rows], dtype=np.float32, order="C")))


class ScaledRows(Dataset):
    """Some rows of a raw array. They stay raw, in memory or on disk, and are scaled as they are read."""

    def __init__(self, rows: Rows, names: Sequence[str | None], scaling: Scaling) -> None:
        self.inputs, self.rows, self.scaling = rows.examples.inputs, rows.indices, scaling
        label_of = {name: label for label, name in enumerate(names)}
        self.targets = [label_of[name] for name in rows.labels]
        self.labels = torch.tensor(self.targets, dtype=torch.int64)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.scaling.read(self.inputs, self.rows[index]), self.targets[index]

    def read_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        return self.scaling.read(self.inputs, self.rows[indices.numpy()]), self.labels[indices]


def _check_no_stray_value(sample: np.ndarray, rows: np.ndarray) -> None:
    """It would set the scale, and so pass `Scaling.check`. Large values must be the rule in their column."""
    sizes = np.abs(sample.reshape(len(sample), -1))
    for column in np.flatnonzero(sizes.max(0) > _LARGEST_SCALED):
        own = sizes[:, column]
        if np.ptp(own) and own.max() > _LARGEST_SCALED * _usual_size(own[own < own.max()]):
            row = own.argmax()
            raise ValueError(
                f"Sample {1 + rows[row]} holds {sample[row].flat[column]:.3g}, which is too far from the "
                "other values to compute with. Correct or remove it."
            )


def _usual_size(values: np.ndarray) -> float:
    """Of those that are not 0, and at least 1."""
    sizes = np.abs(values[values != 0])
    return max(float(np.quantile(sizes, 0.5, method="lower")), 1.0) if len(sizes) else 1.0


def _is_all_embedded(examples: Examples) -> bool:
    return all(isinstance(own, int) for own in (examples.columns or {}).values())
