"""The precision of training passes. Weights, losses, records and answers never follow it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, get_args

import torch

Precision = Literal["float32", "bfloat16"]


def checked_precision(precision: Any) -> Precision:
    if precision not in get_args(Precision):
        raise ValueError(f"precision={precision!r} is not supported; use 'float32' or 'bfloat16'.")
    return precision


def computing_in(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    if precision == "float32":
        return nullcontext()
    # A CUDA graph cannot hold autocast's cache of weights.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
