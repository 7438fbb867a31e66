"""Numbers stored in few bits."""

import math
from bisect import bisect
from typing import Any

import numpy as np
import torch
from torch import Tensor

LEAST_ROW_BITS = 4
MOST_BITS = 16
_REFITS = 3
_HARMLESS_UPDATES = 16


def pack(codes: Tensor, bits: int) -> Tensor:
    """Bytes that hold `codes`, which lie in [0, 2**bits), for up to 16 bits."""
    pairs = codes.cpu().numpy().astype("<u2").reshape(-1, 1).view(np.uint8)
    return torch.from_numpy(np.packbits(np.unpackbits(pairs, axis=1, count=bits, bitorder="little")))


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes, as a flat tensor."""
    rows = np.unpackbits(packed.numpy(), count=count * bits).reshape(count, bits)
    return torch.from_numpy(rows @ (1 << np.arange(bits, dtype=np.int32)))


def floats(values: Tensor) -> Tensor:
    return values.to(torch.get_default_dtype())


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
    levels = torch.cat([low, step], 1).to(_level_type(bits))
    low, step = floats(levels).split(1, 1)
    return {"bits": bits, "levels": levels, "codes": pack(nearest_codes(), bits)}


def restored(stored: dict[str, Any], width: int) -> Tensor:
    """The rows that `quantised` stored."""
    low, step = floats(stored["levels"]).split(1, 1)
    return low + step * unpack(stored["codes"], stored["bits"], len(low) * width).view(len(low), width)


def row_bits(count: float, n_added: float) -> int:
    """The bits of the shortest row. Each update rounds afresh, so many small ones need a finer scale."""
    n_updates = count / n_added if n_added else 1
    return LEAST_ROW_BITS + max(math.ceil(math.log(max(n_updates, 1) / _HARMLESS_UPDATES, 4)), 0)


def extra_mean_bits(count: float, n_added: float) -> int:
    """A mean stops following its samples once an update is smaller than half a step of its scale."""
    return max(math.ceil(math.log2(count / n_added / _HARMLESS_UPDATES * 4)), 0) if n_added else 0


def quantised_rows(rows: Tensor, room: float, least_bits: int) -> list[dict[str, Any]]:
    """As many of `rows`, which come longest first, as fit into `room` bytes, in groups of equal bits.

    An error does the same harm in any row, so a row gets one more bit for each doubling of its length.
    """
    levels = rows.norm(dim=1).clamp(min=1e-20).log2().cummin(0).values
    costs = torch.tensor([quantised_bytes(rows.shape[1], bits) for bits in range(MOST_BITS + 1)])

    def bits_of(count: int, least: int) -> Tensor:
        return (least + levels[:count] - levels[count - 1]).round().clamp(max=MOST_BITS).long()

    def is_too_much(count: int, least: int) -> bool:
        return bool(costs[bits_of(count, least)].sum() > room)

    count = bisect(range(1, len(rows) + 1), False, key=lambda count: is_too_much(count, least_bits))
    if not count:
        return []
    spare = bisect(range(least_bits + 1, MOST_BITS + 1), False, key=lambda least: is_too_much(count, least))
    bits = bits_of(count, least_bits + spare)
    return [quantised(rows[:count][bits == each], int(each)) for each in bits.unique().flip(0)]


def restored_rows(groups: list[dict[str, Any]], width: int) -> Tensor:
    return torch.cat([torch.zeros(0, width), *(restored(group, width) for group in groups)])


def most_rows(width: int, room: float, bits: int = LEAST_ROW_BITS) -> int:
    return max(int(room // quantised_bytes(width, bits)), 0)


def quantised_bytes(width: int, bits: int) -> int:
    """The most that one row takes."""
    return 2 * _level_type(bits).itemsize + math.ceil(width * bits / 8)


def finest_bits(width: int, room: float) -> int:
    """The most bits in which a row fits into `room` bytes, and 1 if none does."""
    return 1 + bisect(range(2, MOST_BITS + 1), room, key=lambda bits: quantised_bytes(width, bits))


def _level_type(bits: int) -> torch.dtype:
    return torch.bfloat16 if bits <= 8 else torch.float32
