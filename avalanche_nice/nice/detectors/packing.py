"""Numbers stored in few bits."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_REFITS = 3


def pack(codes: Tensor, bits: int) -> Tensor:
    """Bytes that hold `codes`, which lie in [0, 2**bits), for up to 8 bits."""
    column = codes.cpu().to(torch.uint8).reshape(-1, 1).numpy()
    return torch.from_numpy(np.packbits(np.unpackbits(column, axis=1, count=bits, bitorder="little")))


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes, as a flat tensor."""
    rows = np.unpackbits(packed.numpy(), count=count * bits).reshape(count, bits)
    return torch.from_numpy(rows @ (1 << np.arange(bits, dtype=np.uint8)))


def tensor_bytes(state: Any) -> int:
    """The size of all tensors in nested dicts and lists."""
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, list | tuple):
        return sum(map(tensor_bytes, state))
    return state.nbytes if isinstance(state, Tensor) else 0


def quantised(vectors: Tensor, bits: int) -> dict[str, Any]:
    """Each row as `bits`-bit codes on an even scale of its own."""
    top = 2**bits - 1
    low = vectors.amin(1, keepdim=True)
    step = (vectors.amax(1, keepdim=True) - low) / top

    def nearest_codes() -> Tensor:
        return ((vectors - low) / step).nan_to_num().round().clamp(0, top)

    # With few bits, the extremes are poor levels; least squares moves them inwards.
    for _ in range(_REFITS):
        codes = nearest_codes()
        centred = codes - codes.mean(1, keepdim=True)
        step = (centred * vectors).sum(1, keepdim=True) / centred.square().sum(1, keepdim=True).clamp(min=0.5)
        low = (vectors - step * codes).mean(1, keepdim=True)
    levels = torch.cat([low, step], 1).bfloat16()
    low, step = levels.float().split(1, 1)
    return {"bits": bits, "levels": levels, "codes": pack(nearest_codes(), bits)}


def restored(stored: dict[str, Any], width: int) -> Tensor:
    """The rows that `quantised` stored."""
    low, step = stored["levels"].float().split(1, 1)
    return low + step * unpack(stored["codes"], stored["bits"], len(low) * width).view(len(low), width)


def quantised_bytes(width: int, bits: int) -> int:
    """The most that one row takes."""
    return 2 * torch.bfloat16.itemsize + math.ceil(width * bits / 8)
