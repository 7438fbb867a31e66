"""The global random generators of Python, NumPy and torch, handled as one."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def random_state() -> dict[str, Any]:
    """Tensors and plain values only, so that a checkpoint can hold it."""
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None,
    }


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


def has_drawn_since(state: dict[str, Any]) -> bool:
    now = random_state()
    return any(now[name] != state[name] for name in ("python", "numpy")) or not torch.equal(
        now["torch"], state["torch"]
    )


@contextmanager
def preserved_randomness() -> Iterator[None]:
    """Whatever the block draws does not change what is drawn after it."""
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)


def derived_generator() -> torch.Generator:
    """A CPU generator that follows the user's seed without advancing the global one."""
    fork = torch.Generator().set_state(torch.get_rng_state())
    return torch.Generator().manual_seed(int(torch.randint(2**62, (), generator=fork)) + 1)
