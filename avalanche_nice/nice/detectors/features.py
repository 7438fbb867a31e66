"""Which activations the Gaussians read, and how they are scaled: one rule, from model, data and budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.nice.detectors.packing import pack, unpack
from avalanche_nice.nice.network import Layer, Tap, positions_of

MOST_FEATURES = 2048
MOST_INPUTS = 4096
_MANY_FEATURES = 1200
_FEW_FEATURES = 32
# Fewer channels than this are raw colours or signals; more are a frozen backbone's features.
_LEAST_BACKBONE_CHANNELS = 16
# Neurons fit their own samples too well to be read unless each class has so many for every feature.
SAMPLES_PER_DENSE_UNIT = 32
SAMPLES_PER_LATER_FEATURE = 4
# Later episodes may add this many features for each one of episode 1, while a feature has so many bytes.
LATER_FEATURES = 0.5
LATER_BYTES = 12


@dataclass(eq=False)
class View:
    """The channels in `mask` of one layer, averaged over the cells of `grid`, which is empty if flat."""

    layer: str
    mask: Tensor
    grid: list[int]
    text_length: int = 0  # In training, if the layer runs along a padded text.

    @property
    def width(self) -> int:
        return int(self.mask.sum()) * math.prod(self.grid)

    def tap(self) -> Tap:
        return Tap(self.layer, self.mask.nonzero()[:, 0], GridMeans(self.grid, self.text_length))

    def store(self, features: Tensor, is_input: bool, room: int) -> dict[str, Any]:
        """With the scaling that suits these features. Scales for single inputs may take `room` bytes."""
        # The root of an activation is nearer to Gaussian.
        features = signed_root(features, torch.tensor(not is_input))
        scale = _scales(features) if is_input and 2 * self.width <= room else _common_scale(features)
        return {
            "name": self.layer,
            "mask": pack(self.mask, 1),
            "grid": self.grid,
            "text_length": self.text_length,
            "is_rooted": not is_input,
            "scale": scale.bfloat16(),
        }

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> "View":
        mask = unpack(stored["mask"], 1, 8 * len(stored["mask"])).bool()
        return cls(stored["name"], mask, stored["grid"], stored.get("text_length", 0))


class Features(nn.Module):
    """From the results of stored views' taps to one scaled vector."""

    is_rooted: Tensor
    scale: Tensor

    def __init__(self, views: Sequence[dict[str, Any]]) -> None:
        super().__init__()
        widths = [View.restore(stored).width for stored in views]
        for name, kind in (("is_rooted", torch.bool), ("scale", torch.float32)):
            parts = [torch.as_tensor(each[name]).expand(n) for each, n in zip(views, widths, strict=True)]
            self.register_buffer(name, torch.cat(parts).to(kind))

    def forward(self, parts: list[Tensor]) -> Tensor:
        return signed_root(torch.cat(parts, 1), self.is_rooted) / self.scale


class GridMeans(nn.Module):
    def __init__(self, grid: Sequence[int], text_length: int = 0) -> None:
        super().__init__()
        self.grid, self.text_length = tuple(grid), text_length

    def forward(self, x: Tensor) -> Tensor:
        if not self.grid:
            return x
        if self.text_length not in (0, x.shape[2]):
            # The mean at the trained length. Wherever there is much padding, the median is the padding's.
            return torch.lerp(x.median(2).values, x.mean(2), x.shape[2] / self.text_length)
        pool = getattr(nn.functional, f"adaptive_avg_pool{len(self.grid)}d")
        return pool(x.flatten(2, -len(self.grid)), self.grid).flatten(1)


def signed_root(features: Tensor, is_rooted: Tensor) -> Tensor:
    return torch.where(is_rooted, features.abs().sqrt() * features.sign(), features)


def choose_views(layers: Sequence[Layer], bytes_per_class: int, smallest_class: int) -> list[View]:
    """Views of the inputs and of episode 1's neurons, which every class is seen through.

    A class's bytes are features times directions, so the number of features grows as their square root.
    """
    affordable = max(bytes_per_class // 2, 2)
    # A small budget still leaves room for about nine directions, unless too few features would remain.
    wanted = min(round(12 * math.sqrt(bytes_per_class)), bytes_per_class // 8, MOST_FEATURES)
    wanted = min(max(wanted, _FEW_FEATURES), affordable)
    usable = [layer for layer in layers if layer.role != "output" and (layer.episodes <= 1).any()]
    maps = _stage_ends([layer for layer in usable if len(layer.shape) > 1], wanted >= _MANY_FEATURES)
    flat = [layer for layer in usable if len(layer.shape) == 1]
    inputs = [layer for layer in flat if layer.role == "input"]

    # Flat inputs hold all there is to know, so they may take more than is wanted.
    views = _coarsest_views(inputs, min(affordable, MOST_INPUTS))
    pooled = _coarsest_views(maps, wanted - _width(views))
    views += pooled
    _refine(dict(zip(pooled, maps, strict=False)), wanted - _width(views))
    # Fully connected layers are the most specialised to episode 1, so they only fill in.
    room = min(wanted // 2 - _width(views), smallest_class // SAMPLES_PER_DENSE_UNIT)
    return views + _coarsest_views([layer for layer in flat if layer.role == "hidden"], room)


def later_views(first: Sequence[View], layers: Sequence[Layer], episode: int, room: int) -> list[View]:
    """The episode's own neurons in the layers of the `first` views, as far as they fit.

    The grids are half as fine, since each feature costs all later classes some of their directions.
    """
    owners = {layer.name: layer.episodes for layer in layers}
    views: list[View] = []
    for view in first:
        grid = [max(cells // 2, 1) for cells in view.grid]
        is_own = owners[view.layer] == episode
        mask = is_own & (is_own.cumsum(0) * math.prod(grid) <= room - _width(views))
        if mask.any():
            views.append(View(view.layer, mask, grid, view.text_length))
    return views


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


def _stage_ends(maps: list[Layer], with_first: bool) -> list[Layer]:
    """The last layer at each resolution. The first convolution adds least, so it needs a large budget."""
    hidden = [layer for layer in maps if layer.role == "hidden"]
    if not hidden:
        return maps
    backbone = [
        layer for layer in maps if layer.role == "input" and layer.shape[0] >= _LEAST_BACKBONE_CHANNELS
    ]
    ends = [
        layer
        for layer, after in pairwise(hidden[1:])
        if 2 * positions_of(after.shape) <= positions_of(layer.shape)
    ]
    first = hidden[:-1][:1] if with_first else []
    return [*backbone, *first, *ends, hidden[-1]]


def _coarsest_views(layers: list[Layer], room: int) -> list[View]:
    """One feature for each channel, layer by layer until the room is used."""
    views: list[View] = []
    for layer in layers:
        channels = (layer.episodes <= 1).nonzero()[:, 0]
        count = min(len(channels), room - _width(views))
        if count <= 0:
            break
        mask = torch.zeros(layer.shape[0], dtype=torch.bool)
        mask[channels[torch.arange(count) * len(channels) // count]] = True
        # torch pools over at most three axes, so any before those are merged.
        grid = [1] * len(layer.shape[1:][-3:])
        views.append(View(layer.name, mask, grid, layer.shape[1] if layer.is_text else 0))
    return views


def _refine(layers: dict[View, Layer], room: int) -> None:
    """Give the view with the widest cells a finer grid, for as long as any finer grid fits."""
    sizes = {view: layer.shape[1:][-3:] for view, layer in layers.items() if not layer.is_text}
    while sizes:
        view = max(sizes, key=lambda each: max(sizes[each]) / max(each.grid))
        grid = [min(cells + 1, size) for cells, size in zip(view.grid, sizes[view], strict=True)]
        extra = View(view.layer, view.mask, grid).width - view.width
        if 0 < extra <= room:
            view.grid, room = grid, room - extra
        else:
            del sizes[view]


def _width(views: list[View]) -> int:
    return sum(view.width for view in views)
