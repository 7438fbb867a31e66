"""What the sections of scripts/benchmark.py share."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Options:
    device: str
    data_root: Path | None
    quick: bool


@dataclass(frozen=True)
class Row:
    case: str
    baseline: str
    baseline_seconds: float
    seconds: float


def seconds_of(work: Callable[[], object], repeats: int = 1) -> float:
    """The shortest wall time of `work`, with the GPU's queue drained on both sides."""
    times = []
    for _ in range(repeats):
        _drain()
        start = time.perf_counter()
        work()
        _drain()
        times.append(time.perf_counter() - start)
    return min(times)


def _drain() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
