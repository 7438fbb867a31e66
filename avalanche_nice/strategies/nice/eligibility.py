"""Deciding whether the compact step can stand in for a step on the whole model."""

from collections.abc import Iterator
from typing import Any

import torch
from avalanche.core import BaseSGDPlugin, SupervisedPlugin
from avalanche.evaluation import PluginMetric
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin, LRSchedulerPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates.base_sgd import PeriodicEval

from avalanche_nice.nice.statistics import FixedStatistics
from avalanche_nice.strategies.internals import criterion_of
from avalanche_nice.strategies.nice.aging import AgingPlugin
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
_ELEMENTWISE = "SGD Adam AdamW RMSprop Adagrad Adadelta Adamax NAdam RAdam Rprop ASGD"
_ELEMENTWISE_OPTIMIZERS = tuple(getattr(torch.optim, name) for name in _ELEMENTWISE.split())


def reason_for_masked_step(strategy: Any, base: type) -> str | None:
    """Why this strategy needs the whole model in each step, or None. `base` has the fast path."""
    optimizer, loader = strategy.optimizer, strategy.dataloader
    if not isinstance(loader, Batches) or loader.samples is not strategy.samples:
        return "a plugin replaced the data loader"
    if loader.samples.has_own_collate:
        return "the dataset has its own collate function"
    if type(optimizer) not in _ELEMENTWISE_OPTIMIZERS:
        return f"{type(optimizer).__name__} is not known to treat each weight on its own"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "the optimizer has step hooks"
    if isinstance(criterion_of(strategy), torch.nn.Module) and any(
        True for _ in criterion_of(strategy).parameters()
    ):
        return "the criterion has parameters"
    methods = ("forward", "criterion", "backward", "optimizer_step", "_unpack_minibatch")
    for name in (*methods, *(f"_{hook}" for hook in (*_ITERATION_HOOKS, *_STEP_HOOKS))):
        if getattr(type(strategy), name) is not getattr(base, name) or name in vars(strategy):
            return f"{type(strategy).__name__} overrides {name}"
    for listener in _listeners(strategy):
        hooks = _STEP_HOOKS if _only_observes(listener) else ("before_training_iteration", *_STEP_HOOKS)
        if used := [hook for hook in hooks if _overrides(listener, hook)]:
            return f"{type(listener).__name__} uses {used[0]}"
    return "the model has hooks" if _has_hooks(strategy.model) else None


def is_watched(strategy: Any) -> bool:
    """Whether anything but the clock looks at each step."""
    return any(
        _overrides(listener, hook) and not _is_idle(listener)
        for listener in _listeners(strategy)
        for hook in _ITERATION_HOOKS
    )


def reads_model_each_step(strategy: Any) -> bool:
    """Whether code that we do not know runs after each step."""
    return any(
        _overrides(listener, "after_training_iteration") and not _only_observes(listener)
        for listener in _listeners(strategy)
    )


def _listeners(strategy: Any) -> Iterator[Any]:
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
    """Avalanche's own metrics, loggers and schedulers, which leave the batch and the weights alone."""
    home = type(listener).__module__
    is_stock = home.startswith(("avalanche.evaluation.", "avalanche.logging."))
    return is_stock or type(listener) in (LRSchedulerPlugin, PeriodicEval) or _is_idle(listener)


def _is_idle(listener: Any) -> bool:
    if type(listener) in (EarlyStoppingPlugin, PeriodicEval):
        return bool(listener.peval_mode != "iteration")
    return type(listener) is Clock


def _has_hooks(model: torch.nn.Module) -> bool:
    for module in model.modules():
        forward = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        users = [hook for hook in forward if not isinstance(getattr(hook, "__self__", hook), FixedStatistics)]
        is_trained = any(weight.requires_grad for weight in module.parameters())
        has_frozen_weights = not is_trained and any(True for _ in module.parameters())
        if (users and not has_frozen_weights) or module._backward_hooks or module._backward_pre_hooks:
            return True
    return any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in model.parameters())
