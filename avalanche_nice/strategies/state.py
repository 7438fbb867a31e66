"""All that a strategy has learned, as tensors and plain values.

A strategy or plugin joins by defining `state_dict()` and `load_state_dict(state)`. One that changes the
model's shape also defines `reshape_model(strategy, state)`, which runs before the weights are loaded.
"""

import copy
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from avalanche.models import IncrementalClassifier
from avalanche.training.plugins import LRSchedulerPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_nice.strategies.internals import criterion_of


class Snapshot:
    """A strategy's state as it is now. Frozen weights are shared with the model, and all else is copied."""

    def __init__(self, strategy: SupervisedTemplate, *, without: Collection[object] = ()) -> None:
        self._without = without
        state = capture_state(strategy, without=without)
        names = {name for name, _ in strategy.model.named_parameters(remove_duplicate=False)}
        self._shared = names & state["model"].keys()
        kept_as_is = [state["model"][name] for name in self._shared]
        self._state = copy.deepcopy(state, {id(weight): weight for weight in kept_as_is})
        self.copy_changeable_weights(strategy)

    def copy_changeable_weights(self, strategy: SupervisedTemplate) -> None:
        """Stop sharing those that are trained, and those of a plugin's `rewritten_layers`."""
        layers = tuple(
            f"{name}." for plugin in strategy.plugins for name in vars(plugin).get("rewritten_layers", ())
        )
        for name, weight in strategy.model.named_parameters(remove_duplicate=False):
            if name in self._shared and (weight.requires_grad or name.startswith(layers)):
                self._shared.remove(name)
                self._state["model"][name] = self._state["model"][name].clone()

    def restore(self, strategy: SupervisedTemplate) -> None:
        restore_state(strategy, self._state, without=self._without)


def stateful_parts(strategy: SupervisedTemplate, without: Collection[object] = ()) -> dict[str, Any]:
    """The strategy, its plugins, its schedulers and a loss that learns, under names free of their order."""
    parts = {"strategy": strategy} if hasattr(strategy, "state_dict") else {}
    if isinstance(criterion := criterion_of(strategy), nn.Module) and list(criterion.parameters()):
        parts["criterion"] = criterion
    counts: dict[str, int] = defaultdict(int)
    for plugin in strategy.plugins:
        part = plugin.scheduler if isinstance(plugin, LRSchedulerPlugin) else plugin
        if hasattr(part, "state_dict") and part not in without:
            kind = type(part).__name__
            counts[kind] += 1
            parts[kind if counts[kind] == 1 else f"{kind} {counts[kind]}"] = part
    return parts


def capture_state(strategy: SupervisedTemplate, *, without: Collection[object] = ()) -> dict[str, Any]:
    """The result shares its tensors with the strategy. `without` may hold the model and plugins."""
    return {
        "model": {} if strategy.model in without else dict(strategy.model.state_dict()),
        "optimizer": _capture_optimizer(strategy),
        "clock": dict(vars(strategy.clock)),
        "parts": {name: part.state_dict() for name, part in stateful_parts(strategy, without).items()},
    }


def restore_state(
    strategy: SupervisedTemplate, state: dict[str, Any], *, without: Collection[object] = ()
) -> None:
    parts = stateful_parts(strategy, without)
    if missing := [name for name in parts if name not in state["parts"] and _is_ours(parts[name])]:
        raise ValueError(f"it holds no state for this strategy's {missing[0]}")
    if unknown := [name for name in state["parts"] if name not in parts]:
        raise ValueError(f"it holds the state of a {unknown[0]}, which this strategy does not have")
    saved = {name: (part, state["parts"][name]) for name, part in parts.items() if name in state["parts"]}
    strategy.model.to(strategy.device)
    for part, part_state in saved.values():
        if hasattr(part, "reshape_model"):
            part.reshape_model(strategy, part_state)
    if strategy.model not in without:
        _restore_model(strategy.model, state["model"])
    for part, part_state in saved.values():
        part.load_state_dict(part_state)
    _restore_optimizer(strategy, state["optimizer"])
    vars(strategy.clock).update(state["clock"])


def _is_ours(part: Any) -> bool:
    return type(part).__module__.startswith("avalanche_nice.")


def _restore_model(model: nn.Module, weights: dict[str, Tensor]) -> None:
    for path, module in model.named_modules():
        if isinstance(module, IncrementalClassifier):
            _resize_classifier(module, weights, f"{path}." if path else "")
    own = model.state_dict()
    for name in (*own, *weights):
        if name in weights and nn.parameter.is_lazy(own.get(name)):  # type: ignore[arg-type]
            continue
        shapes = [tuple(side[name].shape) if name in side else "missing" for side in (weights, own)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"it was saved from another model: {name} is {shapes[0]} in the file and {shapes[1]} here"
            )
    model.load_state_dict(weights)


def _resize_classifier(head: IncrementalClassifier, weights: dict[str, Tensor], prefix: str) -> None:
    for name, tensor in head.state_dict(keep_vars=True).items():
        if prefix + name in weights and len(weights[prefix + name]) != len(tensor):
            tensor.data = tensor.new_zeros((len(weights[prefix + name]), *tensor.shape[1:]))
            tensor.grad = None
    head.classifier.out_features = len(head.classifier.weight)


def _parameter_names(strategy: SupervisedTemplate) -> dict[Tensor, str]:
    """Model parameters go by name, since growth changes their order; others by their position."""
    names: dict[Tensor, str] = {weight: name for name, weight in strategy.model.named_parameters()}
    others = [p for group in strategy.optimizer.param_groups for p in group["params"] if p not in names]
    return names | {weight: f"#{position}" for position, weight in enumerate(others)}


def _capture_optimizer(strategy: SupervisedTemplate) -> dict[str, Any]:
    optimizer, names = strategy.optimizer, _parameter_names(strategy)
    return {
        "kind": type(optimizer).__name__,
        "names": [[names[weight] for weight in group["params"]] for group in optimizer.param_groups],
        "state": optimizer.state_dict(),
        "in_use": strategy.optimized_param_id is not None,
    }


def _restore_optimizer(strategy: SupervisedTemplate, saved: dict[str, Any]) -> None:
    optimizer = strategy.optimizer
    theirs, ours = (
        (saved["kind"], len(saved["names"])),
        (type(optimizer).__name__, len(optimizer.param_groups)),
    )
    if theirs != ours:
        raise ValueError(
            "its optimizer is {} with {} parameter group(s), and this strategy's is {} with {}".format(
                *theirs, *ours
            )
        )
    weights = {name: weight for weight, name in _parameter_names(strategy).items()}
    for group, names in zip(optimizer.param_groups, saved["names"], strict=True):
        # Avalanche leaves a replaced head's parameters in the optimizer; a placeholder keeps their slot.
        group["params"] = [weights[name] if name in weights else torch.empty(0) for name in names]
    optimizer.load_state_dict(saved["state"])
    # Avalanche wipes the optimizer's state at the next episode if this is None.
    strategy.optimized_param_id = dict(strategy.model.named_parameters()) if saved["in_use"] else None
