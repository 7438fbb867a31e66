"""Patches, the sleep paper's toy data: four binary images that share some of their pixels."""

import numpy as np
import torch
from torch import Tensor

N_IMAGES = 4


def make_patches(
    overlap: int = 15, side: int = 10, pixels_on: int = 25, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Images of shape (4, 1, side, side) and labels 0 to 3.

    `overlap` pixels are on in all four images; each image's other pixels are on in that image alone.
    """
    if not 0 <= overlap <= pixels_on:
        raise ValueError(f"overlap={overlap} is out of range; use 0 to pixels_on, which is {pixels_on}.")
    own = pixels_on - overlap
    if side < 1 or overlap + N_IMAGES * own > side**2:
        raise ValueError(f"side={side} is too small for {overlap} shared pixels and 4 x {own} others.")
    pixels = np.random.default_rng(seed).permutation(side**2)
    images = np.zeros((N_IMAGES, side**2), np.float32)
    images[:, pixels[:overlap]] = 1
    np.put_along_axis(images, pixels[overlap : overlap + N_IMAGES * own].reshape(N_IMAGES, own), 1, axis=1)
    return torch.from_numpy(images).reshape(N_IMAGES, 1, side, side), torch.arange(N_IMAGES)
