"""torchvision's random transforms for a batch, where torchvision itself would draw once for all images.

The common ones have a form that takes the whole batch and never waits for its device. Draws are made on the
CPU, so a seed gives the same images on every device.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

Step = Callable[[Tensor], Tensor]

_ATTEMPTS = 10  # To draw a box that fits, as in torchvision.
_BILINEAR = ("bilinear", v2.InterpolationMode.BILINEAR)


def batched(transform: Any) -> Step:
    """A function on batches with the distribution that `transform` has on each image alone."""
    kind = type(transform)
    if kind is v2.RandomHorizontalFlip:
        return partial(_sometimes, transform.p, functional.horizontal_flip)
    if kind is v2.RandomVerticalFlip:
        return partial(_sometimes, transform.p, functional.vertical_flip)
    if kind is v2.RandomGrayscale:
        return partial(_sometimes, transform.p, _grey)
    if kind is v2.RandomCrop and not transform.pad_if_needed and not isinstance(transform.fill, dict):
        return partial(_crop, transform)
    if kind is v2.RandomResizedCrop and transform.interpolation in _BILINEAR:
        return partial(_resized_crop, transform)
    if kind is v2.RandomApply:
        return partial(_sometimes, transform.p, partial(_in_turn, [*map(batched, transform.transforms)]))
    if kind is v2.ColorJitter:
        return partial(_jitter, transform)
    if kind is v2.RandomErasing and transform.value is not None:
        return partial(_sometimes, transform.p, partial(_erase, transform))
    return partial(_one_by_one, transform)


def _sometimes(p: float, change: Step, x: Tensor) -> Tensor:
    rows = _beside(x, (torch.rand(len(x)) < p).nonzero()[:, 0])
    return x.index_copy(0, rows, change(x.index_select(0, rows))) if len(rows) else x


def _in_turn(steps: list[Step], x: Tensor) -> Tensor:
    for step in steps:
        x = step(x)
    return x


def _one_by_one(transform: Step, x: Tensor) -> Tensor:
    return torch.stack([transform(image) for image in x])


def _grey(x: Tensor) -> Tensor:
    return functional.rgb_to_grayscale(x).expand_as(x)


def _crop(crop: v2.RandomCrop, x: Tensor) -> Tensor:
    if crop.padding is not None:
        left, right, top, bottom = crop.padding
        x = functional.pad(x, [left, top, right, bottom], crop.fill, crop.padding_mode)
    windows = x.unfold(2, crop.size[0], 1).unfold(3, crop.size[1], 1)
    tops, lefts = (torch.randint(count, (len(x),)) for count in windows.shape[2:4])
    images, tops, lefts = _beside(x, torch.stack([torch.arange(len(x)), tops, lefts]))
    return windows[images, :, tops, lefts]


def _resized_crop(crop: v2.RandomResizedCrop, x: Tensor) -> Tensor:
    height, width = x.shape[2:]
    if height > crop.size[0] or width > crop.size[1] or not x.is_floating_point():
        return _one_by_one(crop, x)  # Shrinking needs torchvision's antialiasing.
    size = torch.tensor([height, width])
    sides, starts, fits = _boxes(len(x), size, crop.scale, [1 / each for each in crop.ratio], (1, size))
    # Where no box fits, the largest central one with an allowed shape serves.
    central = size.minimum(torch.tensor([round(width / min(crop.ratio)), round(height * max(crop.ratio))]))
    sides, starts = sides.where(fits, central), starts.where(fits, (size - central) // 2)
    axes = []
    for axis, count in enumerate(crop.size):
        side, start = sides[:, axis, None], starts[:, axis, None]
        centres = ((torch.arange(count) + 0.5) * side / count).clamp(min=0.5).minimum(side - 0.5)
        axes.append(_beside(x, (2 * (start + centres) / size[axis] - 1).to(x.dtype)))
    grid = torch.stack(torch.broadcast_tensors(axes[1][:, None], axes[0][..., None]), 3)
    return grid_sample(x, grid, padding_mode="border", align_corners=False)


def _jitter(jitter: v2.ColorJitter, x: Tensor) -> Tensor:
    """Each image takes the changes in an order of its own."""
    if not x.is_floating_point():
        return _one_by_one(jitter, x)
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    used = [kind for kind, bounds in enumerate(ranges) if bounds is not None]
    for kinds in torch.tensor(used, dtype=torch.long)[torch.rand(len(used), len(x)).argsort(0)]:
        x = x.clone()
        for kind in kinds.unique().tolist():
            rows = (kinds == kind).nonzero()[:, 0]
            amounts = _beside(x, torch.empty(len(rows), 1, 1, 1).uniform_(*ranges[kind]).to(x.dtype))
            rows = _beside(x, rows)
            x.index_copy_(0, rows, _recoloured(kind, amounts, x.index_select(0, rows)).clamp_(0, 1))
    return x


def _recoloured(kind: int, amounts: Tensor, x: Tensor) -> Tensor:
    """Brightness, contrast and saturation are blends with black, the mean grey and the grey image."""
    if kind == 0:
        return x * amounts
    if kind == 3:
        return _turned_hue(amounts, x) if x.shape[1] == 3 else x
    grey = functional.rgb_to_grayscale(x)
    return torch.addcmul((1 - amounts) * (grey.mean((2, 3), keepdim=True) if kind == 1 else grey), amounts, x)


def _turned_hue(turns: Tensor, x: Tensor) -> Tensor:
    """Through HSV and back, with the hue in sixths of a turn."""
    (red, green, blue), high = x.split(1, 1), x.amax(1, keepdim=True)
    chroma = high - x.amin(1, keepdim=True)
    hue = torch.where(high == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(high == red, green - blue, hue) / chroma.clamp(min=1e-12) + 6 * turns
    angles = torch.cat([hue + 5, hue + 3, hue + 1], 1).remainder_(6)
    return high - chroma * torch.minimum(angles, 4 - angles).clamp_(0, 1)


def _erase(erasing: v2.RandomErasing, x: Tensor) -> Tensor:
    size = torch.tensor(x.shape[2:])
    sides, starts, fits = _boxes(len(x), size, erasing.scale, erasing.ratio, (0, size - 1))
    offsets = torch.arange(max(x.shape[2:])) - starts[..., None]
    inside = _beside(x, (offsets >= 0) & (offsets < (sides * fits)[..., None]))
    mask = inside[:, None, 0, : x.shape[2], None] & inside[:, None, 1, None, : x.shape[3]]
    return torch.where(mask, _beside(x, torch.tensor(erasing.value, dtype=x.dtype)).view(-1, 1, 1), x)


def _boxes(
    count: int, size: Tensor, scale: Sequence[float], ratio: Sequence[float], bounds: tuple[int, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Sides and corner of each image's first drawn box whose sides are within bounds, and whether one is."""
    areas = size.prod() * torch.empty(count, _ATTEMPTS).uniform_(*scale)
    ratios = torch.empty(count, _ATTEMPTS).uniform_(*sorted(map(math.log, ratio))).exp()
    boxes = torch.stack([areas * ratios, areas / ratios], 2).sqrt().round()
    fits, first = ((boxes >= bounds[0]) & (boxes <= bounds[1])).all(2).max(1)
    sides = boxes[torch.arange(count), first]
    return sides, (torch.rand(count, 2) * (size - sides + 1)).floor(), fits[:, None]


def _beside(x: Tensor, drawn: Tensor) -> Tensor:
    return drawn.to(x.device, non_blocking=True)
