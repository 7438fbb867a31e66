"""Which activations the Gaussian detector reads: one rule, from the model's shape and the budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from avalanche_nice.nice.network import Layer, Tap, positions_of

MOST_FEATURES = 2048
MOST_INPUTS = 4096
_MANY_FEATURES = 1200
_FEW_FEATURES = 32
# Fewer channels than this are raw colours or signals; more are a frozen backbone's features.
_LEAST_BACKBONE_CHANNELS = 16


@dataclass(eq=False)
class View:
    """The channels in `mask` of one layer, averaged over the cells of `grid`, which is empty if flat."""

    layer: str
    mask: Tensor
    grid: list[int]

    @property
    def width(self) -> int:
        return int(self.mask.sum()) * math.prod(self.grid)

    def tap(self) -> Tap:
        return Tap(self.layer, self.mask.nonzero()[:, 0], GridMeans(self.grid))


class GridMeans(nn.Module):
    def __init__(self, grid: Sequence[int]) -> None:
        super().__init__()
        self.grid = tuple(grid)

    def forward(self, x: Tensor) -> Tensor:
        if not self.grid:
            return x
        pool = getattr(nn.functional, f"adaptive_avg_pool{len(self.grid)}d")
        return pool(x.flatten(2, -len(self.grid)), self.grid).flatten(1)


def choose_views(layers: Sequence[Layer], bytes_per_class: int) -> list[View]:
    """Views of the inputs and of episode 1's neurons, which are all that every class is seen through.

    A class's bytes are features times loadings, so the number of features grows as their square root.
    """
    affordable = max(bytes_per_class // 2, 2)
    # A small budget still leaves room for about nine loadings, unless too few features would remain.
    wanted = min(round(7 * math.sqrt(bytes_per_class)), bytes_per_class // 8, MOST_FEATURES)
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
    return views + _coarsest_views(
        [layer for layer in flat if layer.role == "hidden"], wanted // 2 - _width(views)
    )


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
        views.append(View(layer.name, mask, [1] * len(layer.shape[1:][-3:])))
    return views


def _refine(layers: dict[View, Layer], room: int) -> None:
    """Give the view with the widest cells a finer grid, for as long as any finer grid fits."""
    sizes = {view: layer.shape[1:][-3:] for view, layer in layers.items()}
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
