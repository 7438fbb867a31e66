"""Learning rate schedules that span all steps of one episode."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from avalanche_nice.training.settings import name_and_arguments

# From an optimizer and an episode's number of steps.
Factory = Callable[[Optimizer, int], Any]


def _one_cycle(optimizer: Optimizer, steps: int, pct_start: float = 0.3, **arguments: Any) -> Any:
    """The optimizer's rate is the peak, and its momentum stays unless `cycle_momentum` is set."""
    arguments.setdefault("cycle_momentum", False)
    # torch divides by zero where the peak falls on the first or after the last step.
    if not 0 < pct_start < 1:
        raise ValueError("pct_start must lie between 0 and 1")
    steps += pct_start * steps == 1
    peaks = [group["lr"] for group in optimizer.param_groups]
    return lr_scheduler.OneCycleLR(optimizer, peaks, steps, pct_start=pct_start, **arguments)


def _cosine(optimizer: Optimizer, steps: int, eta_min: float = 0.0) -> Any:
    return lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min)


def _linear(optimizer: Optimizer, steps: int, start_factor: float = 1.0, end_factor: float = 0.0) -> Any:
    return lr_scheduler.LinearLR(optimizer, start_factor, end_factor, steps)


def _step(optimizer: Optimizer, steps: int, at: Sequence[float] = (0.5, 0.75), gamma: float = 0.1) -> Any:
    if not all(0 < share < 1 for share in at) or not gamma > 0:
        raise ValueError("`at` lists shares of the episode between 0 and 1, and gamma is above 0")
    return lr_scheduler.MultiStepLR(optimizer, [max(round(share * steps), 1) for share in at], gamma)


SCHEDULERS: dict[str, Any] = {"one-cycle": _one_cycle, "cosine": _cosine, "linear": _linear, "step": _step}


def as_factory(scheduler: Any) -> Factory | None:
    """From a name, a dict of `name` and arguments, or a factory."""
    if scheduler is None or callable(scheduler):
        return scheduler
    if isinstance(scheduler, lr_scheduler.LRScheduler):
        raise ValueError(
            "scheduler starts anew in each episode, so give a name or a function of (optimizer, steps). "
            "For one scheduler across episodes, use Avalanche's LRSchedulerPlugin."
        )
    name, arguments = name_and_arguments("scheduler", scheduler)
    if name not in SCHEDULERS:
        raise ValueError(f"Unknown scheduler {name!r}; use one of {', '.join(SCHEDULERS)}.")
    factory = partial(SCHEDULERS[name], **arguments)
    try:
        trial = Schedule(factory, torch.optim.SGD([torch.zeros(())], lr=1), steps=10)
        for _ in range(2):
            trial.before_step()
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(f"Scheduler {name} cannot be built from {arguments}: {error}") from error
    return factory


class Schedule:
    """One episode's schedule. `close` gives the optimizer its own settings back."""

    def __init__(self, factory: Factory, optimizer: Optimizer, steps: int) -> None:
        self.optimizer = optimizer
        self._settings = [(group, dict(group)) for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group.pop("initial_lr", None)  # An earlier scheduler's would outrank the present rate.
        self._scheduler = factory(optimizer, steps)
        self._steps, self._taken = steps, 0

    def before_step(self) -> None:
        if self._taken == 1 < self._steps:
            # NICE's compact step uses a stand-in, so torch would warn that this optimizer has not stepped.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                self._scheduler.step()
        elif 0 < self._taken < self._steps:
            self._scheduler.step()
        self._taken += 1

    def close(self) -> None:
        for group, settings in self._settings:
            weights = group["params"]
            group.clear()
            group.update(settings, params=weights)
