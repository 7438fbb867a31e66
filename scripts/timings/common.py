"""What the sections of scripts/benchmark.py share."""

import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    unit: str = "s"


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


def in_new_process(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result of `work`, and the peak memory of its process in GB."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [f"avalanche_nice.{name}" for name in ("strategies.nice", "baselines", "strategies.sleep")]
    )
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_with_peak, torch.get_num_threads(), work, *arguments).result()


def _with_peak(threads: int, work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    return work(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def _drain() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
