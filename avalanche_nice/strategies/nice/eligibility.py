"""Deciding whether the compact step can stand in for a step on the whole model."""

from collections.abc import Iterator
from typing import Any

from avalanche.core import BaseSGDPlugin, SupervisedPlugin
from avalanche.evaluation import PluginMetric
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin, LRSchedulerPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates.base_sgd import PeriodicEval

from avalanche_nice.nice.steps.compact import reason_against_compact_step
from avalanche_nice.strategies.base import Strategy
from avalanche_nice.strategies.curves import Curves
from avalanche_nice.strategies.internals import STEP_METHODS, criterion_of
from avalanche_nice.strategies.nice.plugins import AgingPlugin, learner_of
from avalanche_nice.strategies.recipe import RecipePlugin
from avalanche_nice.training.batches import Batches

_ITERATION_HOOKS = ("before_training_iteration", "after_training_iteration")
_STEP_HOOKS = (
    "before_forward",
    "after_forward",
    "before_backward",
    "after_backward",
    "before_update",
    "after_update",
)


def reason_for_masked_step(strategy: Strategy, base: type) -> str | None:
    """Why this strategy needs the whole model in each step, or None. `base` has the fast path."""
    optimizer, loader = strategy.optimizer, strategy.dataloader
    if (network := learner_of(strategy).network) is not None and network.front_learns:
        return "the model's front learns in this episode"
    if not isinstance(loader, Batches) or loader.samples is not strategy.samples:
        return "a plugin replaced the data loader"
    if reason := reason_against_compact_step(
        strategy.model, loader.samples, optimizer, criterion_of(strategy)
    ):
        return reason
    for name in (*STEP_METHODS, *(f"_{hook}" for hook in (*_ITERATION_HOOKS, *_STEP_HOOKS))):
        if getattr(type(strategy), name) is not getattr(base, name) or name in vars(strategy):
            return f"{type(strategy).__name__} overrides {name}"
    for listener in _listeners(strategy):
        hooks = _STEP_HOOKS if _only_observes(listener) else ("before_training_iteration", *_STEP_HOOKS)
        if used := [hook for hook in hooks if _overrides(listener, hook)]:
            return f"{type(listener).__name__} uses {used[0]}"
    return None


def is_watched(strategy: Strategy) -> bool:
    """Whether anything but the clock and `Curves` looks at each step."""
    return any(
        _overrides(listener, hook) and not _is_idle(listener)
        for listener in _listeners(strategy)
        for hook in _ITERATION_HOOKS
    )


def reads_model_each_step(strategy: Strategy) -> bool:
    """Whether code that we do not know runs after each step."""
    return any(
        _overrides(listener, "after_training_iteration") and not _only_observes(listener)
        for listener in _listeners(strategy)
    )


def _listeners(strategy: Strategy) -> Iterator[Any]:
    for plugin in strategy.plugins:
        if isinstance(plugin, EvaluationPlugin):
            # It answers to every hook's name, so its members are asked instead.
            yield from (*plugin.metrics, *plugin.loggers)
        elif type(plugin) is not AgingPlugin:
            yield plugin


def _overrides(listener: Any, hook: str) -> bool:
    blanks = (None, *(getattr(base, hook) for base in (SupervisedPlugin, BaseSGDPlugin, PluginMetric)))
    return hook in getattr(listener, "__dict__", ()) or getattr(type(listener), hook, None) not in blanks


def _only_observes(listener: Any) -> bool:
    """Metrics, loggers, schedulers and `augment`, which leave the weights, rows and labels alone."""
    home = type(listener).__module__
    is_stock = home.startswith(("avalanche.evaluation.", "avalanche.logging."))
    return is_stock or type(listener) in (LRSchedulerPlugin, PeriodicEval, RecipePlugin) or _is_idle(listener)


def _is_idle(listener: Any) -> bool:
    if type(listener) in (EarlyStoppingPlugin, PeriodicEval):
        return bool(listener.peval_mode != "iteration")
    return type(listener) in (Clock, Curves)
