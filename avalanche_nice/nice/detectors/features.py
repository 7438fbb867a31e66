"""Which activations the Gaussians read: one rule, from model, data and budget."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from avalanche_nice.nice.detectors.views import View
from avalanche_nice.nice.network import Layer, positions_of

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
LATER_FEATURES = 1
LATER_BYTES = 8
LATER_VIEW_FEATURES = 108
_LATER_CELLS = 3
# Of the budget, for the weights that mix channels.
MIXING_SHARE = 1 / 6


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


def mix_first_views(views: Sequence[View], layers: Sequence[Layer], spare_bytes: int) -> None:
    """Mix the channels of convolutions, as far as the weights for that fit."""
    hidden = {layer.name for layer in layers if layer.role == "hidden"}
    for view in views:
        size = view.n_channels * view.bytes_per_mixture
        if view.grid and view.layer in hidden and size <= spare_bytes:
            view.n_mixtures, spare_bytes = view.n_channels, spare_bytes - size


def later_views(
    first: Sequence[View], layers: Sequence[Layer], episode: int, room: int, spare_bytes: int
) -> list[View]:
    """The episode's own neurons in the layers of the `first` views, as far as they fit.

    Each feature costs all later classes some of their directions. So a convolution adds only what episode 1's
    channels do not explain, on a coarse grid.
    """
    owners = {layer.name: layer.episodes for layer in layers}
    views: list[View] = []
    for old in reversed(first):
        is_own, left = owners[old.layer] == episode, room - _width(views)
        view = View(old.layer, is_own & (is_own.cumsum(0) <= left), [])
        if old.grid:
            given = nn.functional.pad(old.mask, (0, len(is_own) - len(old.mask)))
            grid = [min(cells, _LATER_CELLS) for cells in old.grid]
            view = View(old.layer, is_own | given, grid, old.text_length, given=given)
            fitting = min(left, LATER_VIEW_FEATURES) // math.prod(grid)
            view.n_mixtures = min(int(is_own.sum()), fitting, spare_bytes // view.bytes_per_mixture)
            if view.n_mixtures <= 0:
                continue
            spare_bytes -= view.n_mixtures * view.bytes_per_mixture
        if view.width:
            views.append(view)
    return views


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
        length = layer.shape[1] if layer.is_text else 0
        # Soft cells would make an input's blank border vary a little, like a column in other units.
        views.append(View(layer.name, mask, grid, length, has_soft_cells=layer.role != "input"))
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
