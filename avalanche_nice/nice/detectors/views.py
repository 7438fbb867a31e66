"""One layer as the Gaussians see it: pooled over a grid, rooted, mixed and scaled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.nice.detectors import packing
from avalanche_nice.nice.detectors.mixing import mixtures
from avalanche_nice.nice.network import Tap

MIX_BITS = 8
# What a later episode adds is scaled down by this, so that directions go to what all classes know.
LATER_SCALE = 2.0


@dataclass(eq=False)
class View:
    """The channels in `mask` of one layer, averaged over the cells of `grid`, which is empty if flat."""

    layer: str
    mask: Tensor
    grid: list[int]
    text_length: int = 0  # In training, if the layer runs along a padded text.
    n_mixtures: int = 0  # If any, they stand in for the channels.
    given: Tensor | None = None  # Channels that another view has, and the mixtures leave out.
    has_soft_cells: bool = True

    @property
    def n_channels(self) -> int:
        return int(self.mask.sum())

    @property
    def width(self) -> int:
        return (self.n_mixtures or self.n_channels) * math.prod(self.grid)

    @property
    def bytes_per_mixture(self) -> int:
        return packing.quantised_bytes(self.n_channels, MIX_BITS)

    def tap(self) -> Tap:
        pool = GridMeans(self.grid, self.text_length, self.has_soft_cells)
        return Tap(self.layer, self.mask.nonzero()[:, 0], pool)

    def store(self, result: Tensor, is_input: bool, room: int) -> dict[str, Any]:
        """With the scaling that suits its tap's `result`. Scales for single inputs may take `room` bytes."""
        stored = {
            "name": self.layer,
            "mask": packing.pack(self.mask, 1),
            "grid": self.grid,
            "text_length": self.text_length,
            "has_soft_cells": self.has_soft_cells,
            # The root of an activation is nearer to Gaussian.
            "is_rooted": not is_input,
            "scale": torch.ones(()),
        }
        if self.n_mixtures:
            cells = _Scaler(stored)(result).unflatten(1, (self.n_channels, -1))
            is_given = (torch.zeros_like(self.mask) if self.given is None else self.given)[self.mask]
            stored["mixtures"] = packing.quantised(mixtures(cells, is_given, self.n_mixtures), MIX_BITS)
        features = _Scaler(stored)(result)
        scale = _scales(features) if is_input and 2 * self.width <= room else _common_scale(features)
        return stored | {"scale": (scale if self.given is None else LATER_SCALE * scale).bfloat16()}

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> "View":
        """Format 1 has only the first three keys."""
        return cls(
            stored["name"],
            packing.unpack(stored["mask"], 1, 8 * len(stored["mask"])).bool(),
            stored["grid"],
            stored.get("text_length", 0),
            len(stored["mixtures"]["levels"]) if "mixtures" in stored else 0,
            has_soft_cells=stored.get("has_soft_cells", False),
        )


class Features(nn.Module):
    """From the results of stored views' taps to one scaled vector."""

    def __init__(self, views: Sequence[dict[str, Any]]) -> None:
        super().__init__()
        self.scalers = nn.ModuleList(map(_Scaler, views))

    def forward(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([scaler(part) for scaler, part in zip(self.scalers, parts, strict=True)], 1)


class _Scaler(nn.Module):
    scale: Tensor
    mixtures: Tensor | None

    def __init__(self, stored: dict[str, Any]) -> None:
        super().__init__()
        self.is_rooted, n_channels = stored["is_rooted"], View.restore(stored).n_channels
        self.register_buffer("scale", packing.floats(stored["scale"]))
        is_mixed = "mixtures" in stored
        self.register_buffer(
            "mixtures", packing.restored(stored["mixtures"], n_channels) if is_mixed else None
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.abs().sqrt() * x.sign() if self.is_rooted else x
        if self.mixtures is not None:
            x = (x.unflatten(1, (self.mixtures.shape[1], -1)).mT @ self.mixtures.T).mT.flatten(1)
        return x / self.scale


class GridMeans(nn.Module):
    """Soft cells fade into their neighbours, so that a small shift changes their means only a little."""

    def __init__(self, grid: Sequence[int], text_length: int = 0, has_soft_cells: bool = False) -> None:
        super().__init__()
        self.grid, self.text_length = tuple(grid), text_length
        self.has_soft_cells = has_soft_cells and math.prod(grid) > 1

    def forward(self, x: Tensor) -> Tensor:
        if not self.grid:
            return x
        if self.text_length not in (0, x.shape[2]):
            # The mean at the trained length. Wherever there is much padding, the median is the padding's.
            return torch.lerp(x.median(2).values, x.mean(2), x.shape[2] / self.text_length)
        x = x.flatten(2, -len(self.grid))
        if not self.has_soft_cells:
            return getattr(nn.functional, f"adaptive_avg_pool{len(self.grid)}d")(x, self.grid).flatten(1)
        tents = [_tents(size, cells, x) for size, cells in zip(x.shape[2:], self.grid, strict=True)]
        return (reduce(_outer, tents) @ x.flatten(2).mT).mT.flatten(1)


def _tents(size: int, cells: int, like: Tensor) -> Tensor:
    """Each cell's weights, which fall to zero at its neighbours' centres."""
    positions = (torch.arange(size, device=like.device) + 0.5) * (cells / size)
    weights = (1 - (positions - torch.arange(cells, device=like.device)[:, None] - 0.5).abs()).clamp(min=1e-6)
    return (weights / weights.sum(1, keepdim=True)).to(like.dtype)


def _outer(first: Tensor, second: Tensor) -> Tensor:
    """`torch.kron`, which ONNX lacks."""
    return (first[:, None, :, None] * second[None, :, None, :]).flatten(2).flatten(0, 1)


def _common_scale(features: Tensor) -> Tensor:
    # The second term gives a scale to features that are constant so far.
    variance = features.var(0, correction=0).mean() + 1e-3 * features.square().mean()
    return torch.where(variance > 0, variance.sqrt(), 1)


def _scales(features: Tensor) -> Tensor:
    """One scale for all, unless some are in other units, as a table's columns can be."""
    deviations = (features - features[0]).std(0, correction=0)
    # At this ratio to the usual one, a single feature would have a fifth of all variance.
    odd = len(deviations) ** 0.5 / 2
    # One or two samples have no deviations to speak of, but a huge feature is still in other units.
    sizes = features.abs().mean(0)
    ratios = sizes / sizes[sizes > 0].median()
    if len(features) <= 2 and ratios.max() > 10 * odd:
        ratios = torch.where(ratios > odd, ratios, 1)
        return ratios * _common_scale(features / ratios)
    if not deviations.any():
        return _common_scale(features)
    usual = deviations[deviations > 0].median()
    # A feature that is often off, such as a border pixel, varies little in the same unit.
    is_often_off = (features == features.amin(0)).sum(0) > max(len(features) // 4, 1)
    is_odd = ((odd * deviations < usual) & ~is_often_off) | (deviations > odd * usual)
    # Among few samples, one of the features hardly varies by chance.
    chance = (100 * len(deviations)) ** (1 / (len(features) - 1))
    scales = torch.where(is_odd, deviations, usual)
    return scales if scales.max() > odd**2 * chance * scales.min() else usual
