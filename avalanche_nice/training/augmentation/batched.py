"""torchvision's random transforms for a batch, where torchvision itself would draw once for all images.

The common ones have a form that takes the whole batch and never waits for its device. Draws are made on the
CPU, so a seed gives the same images on every device.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

Step = Callable[[Tensor], Tensor]

_ERASING_ATTEMPTS = 10  # As in torchvision.


def batched(transform: Any) -> Step:
    """A function on batches with the distribution that `transform` has on each image alone."""
    kind = type(transform)
    if kind is v2.RandomHorizontalFlip:
        return partial(sometimes, transform.p, functional.horizontal_flip)
    if kind is v2.RandomVerticalFlip:
        return partial(sometimes, transform.p, functional.vertical_flip)
    if kind is v2.RandomGrayscale:
        return partial(sometimes, transform.p, _grey)
    if kind is v2.RandomCrop and not transform.pad_if_needed and not isinstance(transform.fill, dict):
        return partial(_crop, transform)
    if kind is v2.ColorJitter and transform.hue is None:
        return partial(_jitter, transform)
    if kind is v2.RandomErasing and transform.value is not None:
        return partial(sometimes, transform.p, partial(_erase, transform))
    return partial(_one_by_one, transform)


def sometimes(p: float, change: Step, x: Tensor) -> Tensor:
    rows = _beside(x, (torch.rand(len(x)) < p).nonzero()[:, 0])
    return x.index_copy(0, rows, change(x.index_select(0, rows))) if len(rows) else x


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


def _jitter(jitter: v2.ColorJitter, x: Tensor) -> Tensor:
    """Brightness, contrast and saturation are blends with black, the mean grey and the grey image."""
    ranges = jitter.brightness, jitter.contrast, jitter.saturation
    factors = torch.stack([torch.empty(len(x)).uniform_(*each or (1, 1)) for each in ranges])
    order = torch.rand(3, len(x)).argsort(0)
    rounds = _beside(x, torch.stack([factors.gather(0, order), order == 1, order == 2], 1).to(x.dtype))
    for factor, is_contrast, is_saturation in rounds[..., None, None, None]:
        grey = functional.rgb_to_grayscale(x)
        other = torch.addcmul(is_contrast * grey.mean((2, 3), keepdim=True), is_saturation, grey)
        x = torch.addcmul((1 - factor) * other, factor, x).clamp_(0, 1)
    return x


def _erase(erasing: v2.RandomErasing, x: Tensor) -> Tensor:
    """Each image takes the first of several drawn boxes that fits, or none."""
    size, attempts = torch.tensor(x.shape[2:]), (len(x), _ERASING_ATTEMPTS)
    areas = size.prod() * torch.empty(attempts).uniform_(*erasing.scale)
    ratios = torch.empty(attempts).uniform_(*map(math.log, erasing.ratio)).exp()
    boxes = torch.stack([areas * ratios, areas / ratios], 2).sqrt().round()
    fits, first = (boxes < size).all(2).max(1)
    sides = boxes[torch.arange(len(x)), first] * fits[:, None]
    starts = (torch.rand(len(x), 2) * (size - sides + 1)).floor()
    offsets = torch.arange(max(x.shape[2:])) - starts[..., None]
    inside = _beside(x, (offsets >= 0) & (offsets < sides[..., None]))
    mask = inside[:, None, 0, : x.shape[2], None] & inside[:, None, 1, None, : x.shape[3]]
    return torch.where(mask, _beside(x, torch.tensor(erasing.value, dtype=x.dtype)).view(-1, 1, 1), x)


def _beside(x: Tensor, drawn: Tensor) -> Tensor:
    return drawn.to(x.device, non_blocking=True)
