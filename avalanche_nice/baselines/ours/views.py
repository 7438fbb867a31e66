"""Random views for x-DER's contrastive term: a whole batch at a time, each image with its own draw.

torchvision draws once for a batch, and kornia's crop either waits for the device or loops over the images.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample
from torchvision.transforms.v2.functional import rgb_to_grayscale

_MIN_AREA = 0.2
_MAX_RATIO = 4 / 3


def random_crops(x: Tensor) -> Tensor:
    """20% to 100% of each image, with its proportions changed by up to 4:3, resized back.

    Anything but a batch of float images, (samples, channels, height, width), comes back as it is.
    """
    if x.ndim != 4 or not x.is_floating_point():
        return x
    draws = torch.rand(4, len(x), dtype=x.dtype, device=x.device)
    log_area = (_MIN_AREA + (1 - _MIN_AREA) * draws[0]).log()
    signed = 2 * draws[1:] - 1
    # A large crop has less room to be oblong before it leaves the image.
    log_ratio = signed[0] * (-log_area).clamp(max=math.log(_MAX_RATIO))
    sides = torch.stack([log_area + log_ratio, log_area - log_ratio], 1).div(2).exp()
    centres = signed[1:].T * (1 - sides)
    maps = torch.cat([torch.diag_embed(sides), centres.unsqueeze(2)], 2)
    grid = affine_grid(maps, list(x.shape), align_corners=False)
    return grid_sample(x, grid, padding_mode="border", align_corners=False)


class ColourViews:
    """Mammoth's views for RGB images normalised by `mean` and `std`: flip, crop, colour jitter, greyscale."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean = torch.tensor(mean).view(-1, 1, 1)
        self.std = torch.tensor(std).view(-1, 1, 1)

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1] != 3:
            raise ValueError(
                f"ColourViews needs RGB images, not inputs of shape {tuple(x.shape[1:])}; leave `views` out."
            )
        self.mean, self.std = self.mean.to(x), self.std.to(x)
        x = x * self.std + self.mean
        x = random_crops(torch.where(_uniform(x) < 0.5, x.flip(3), x))
        x = torch.where(_uniform(x) < 0.8, _jitter(x), x)
        x = torch.where(_uniform(x) < 0.2, rgb_to_grayscale(x), x)
        return (x - self.mean) / self.std


def _uniform(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return x.new_empty(len(x), 1, 1, 1).uniform_(low, high)


def _jitter(x: Tensor) -> Tensor:
    """Brightness, contrast and saturation by up to 40%, then hue by up to a tenth of a turn."""
    x = (x * _uniform(x, 0.6, 1.4)).clamp(0, 1)
    x = rgb_to_grayscale(x).mean((2, 3), keepdim=True).lerp(x, _uniform(x, 0.6, 1.4)).clamp(0, 1)
    x = rgb_to_grayscale(x).lerp(x, _uniform(x, 0.6, 1.4)).clamp(0, 1)
    # Hue turns about the grey axis of the RGB cube (Rodrigues' formula).
    angle, grey = 2 * math.pi * _uniform(x, -0.1, 0.1), x.mean(1, keepdim=True)
    across = (x.roll(1, 1) - x.roll(-1, 1)) / math.sqrt(3)
    return (grey + (x - grey) * angle.cos() + across * angle.sin()).clamp(0, 1)
