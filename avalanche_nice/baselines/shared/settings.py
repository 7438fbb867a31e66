"""Checks on the settings that the replay methods share."""

import math
from numbers import Real

from avalanche_nice.training.checks import require_at_least


def check_memory_settings(mem_size: int, sample_bytes: int | None) -> None:
    require_at_least(1, mem_size=mem_size)
    if sample_bytes is not None:
        require_at_least(1, sample_bytes=sample_bytes)


def draw_size(name: str, size: int | None, train_mb_size: int) -> int:
    """How many entries a step replays: as many as a stream batch holds, unless setting `name` is given."""
    size = train_mb_size if size is None else size
    require_at_least(1, **{name: size})
    return size


def require_non_negative(**settings: float) -> None:
    for name, value in settings.items():
        if not isinstance(value, Real) or not 0 <= value < math.inf:
            raise ValueError(f"{name}={value!r} is out of range; use a finite number of at least 0.")


def require_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not isinstance(value, Real) or not 0 < value < math.inf:
            raise ValueError(f"{name}={value!r} is out of range; use a finite number above 0.")
