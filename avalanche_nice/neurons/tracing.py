"""Tracing a user's model with torch.fx, and telling its frozen front from the part that learns."""

import copy
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import fx, nn

from avalanche_nice.neurons.catalogue import (
    BATCH_NORMS,
    Kind,
    UnsupportedModelError,
    is_in_place,
    is_incremental_head,
    is_known_layer,
    kind_of,
    module_of,
    path_of,
    refusal,
)
from avalanche_nice.training.checks import check_not_compiled, evaluating
from avalanche_nice.training.frozen import is_frozen
from avalanche_nice.training.randomness import has_drawn_since, preserved_randomness, random_state

FREEZE_ADVICE = "Freeze it and everything before it with requires_grad_(False), or replace it."


def trace(model: nn.Module) -> tuple[fx.GraphModule, set[fx.Node]]:
    """The model's eval-mode graph, and its nodes that come at or after something trainable.

    A frozen module at the front stays one node, so it need not be traceable. Each node's
    `meta["training"]` is its twin in the train-mode graph.
    """
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UnsupportedModelError("The model has no trainable parameter; leave at least its head unfrozen.")
    check_not_compiled(model)
    opened: set[nn.Module] = set()
    while True:
        traced = _trace_in_mode(model, opened, training=False)
        learning = _learning_nodes(traced)
        closed = {module for node in learning if (module := module_of(node)) is not None}
        if not (late := {module for module in closed - opened if is_frozen(module)}):
            break
        opened |= late
    _pair_with_training(traced, _trace_in_mode(model, opened, training=True))
    return traced, learning


def attribute(root: nn.Module, path: Any) -> Any:
    return reduce(getattr, path.split("."), root)


class _Tracer(fx.Tracer):
    def __init__(self, opened: set[nn.Module]) -> None:
        super().__init__()
        self.opened = opened
        self.failed_in: str | None = None

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_closed = is_frozen(m) and m not in self.opened
        return is_closed or is_known_layer(m) or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if is_incremental_head(m):
            # Its own masking of unseen classes is replaced by NICE's.
            return m.get_submodule("classifier")(args[0])
        try:
            if not torch.is_grad_enabled() and any(weight.requires_grad for weight in m.parameters()):
                raise ValueError("it runs under no_grad, but its parameters are not frozen")
            return super().call_module(m, forward, args, kwargs)
        except Exception:
            self.failed_in = self.failed_in or f"'{self.path_of_module(m)}' ({type(m).__name__})"
            raise


class _OneInput(nn.Module):
    """Calls the model as Avalanche does, so that optional arguments keep their defaults."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self).update(vars(model))
        self.__call_model = copy.copy(model).forward

    def forward(self, x: Any) -> Any:
        return self.__call_model(x)


def _trace_in_mode(model: nn.Module, opened: set[nn.Module], *, training: bool) -> fx.GraphModule:
    if not any(model.children()) or is_incremental_head(model):
        raise UnsupportedModelError("The model is a single layer; wrap it in torch.nn.Sequential.")
    tracer = _Tracer(opened)
    with evaluating(model), preserved_randomness():
        for module in model.modules():
            module.training = training
        before, root = random_state(), _OneInput(model)
        try:
            with torch.enable_grad():
                graph = tracer.trace(root)
        except Exception as error:
            place = tracer.failed_in or "the model's forward"
            raise UnsupportedModelError(
                f"NICE cannot follow {place} with torch.fx ({error}). {FREEZE_ADVICE}"
            ) from error
        finally:
            for module in model.modules():
                module.training = False
        if has_drawn_since(before):
            raise UnsupportedModelError(
                "The model's forward draws random numbers; move augmentation to the dataset's transform."
            )
    traced = fx.GraphModule(_rename_members(root, graph), graph)
    _follow_in_place_results(traced.graph)
    return traced


def _rename_members(root: nn.Module, graph: fx.Graph) -> dict[str, Any]:
    """The user's names would become attributes and variables of fx's code, which has its own."""
    members: dict[str, Any] = {}
    for node in graph.nodes:
        if node.op in ("call_module", "get_attr"):
            name = f"member_{len(members)}"
            members[name], node.meta["path"] = attribute(root, node.target), node.target
            node.target = node.name = name
    return members


def _follow_in_place_results(graph: fx.Graph) -> None:
    """After `x.relu_()`, later readers of x read its result; say so in the graph."""
    for node in graph.nodes:
        if is_in_place(node) and node.args and isinstance(changed := node.args[0], fx.Node):
            for user in [user for user in changed.users if user > node]:
                user.replace_input_with(changed, node)


def _learning_nodes(traced: fx.GraphModule) -> set[fx.Node]:
    learning: set[fx.Node] = set()
    for node in traced.graph.nodes:
        is_fed = any(source in learning for source in node.all_input_nodes)
        if (
            is_fed
            or _learns(traced, node)
            or (kind_of(node) is Kind.DROPOUT and _feeds_learners(traced, node))
        ):
            learning.add(node)
    return learning


def _learns(traced: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "get_attr":
        return bool(getattr(attribute(traced, node.target), "requires_grad", False))
    module = module_of(node)
    if module is None or is_frozen(module):
        return False
    return isinstance(module, BATCH_NORMS) or any(True for _ in module.parameters())


def _feeds_learners(traced: fx.GraphModule, node: fx.Node) -> bool:
    """Dropout between the frozen front and the first trainable layer belongs to training."""
    return all(
        _learns(traced, user)
        or (kind_of(user) in (Kind.MOVE, Kind.DROPOUT) and _feeds_learners(traced, user))
        for user in node.users
        if kind_of(user) is not Kind.SHAPE
    )


def _pair_with_training(traced: fx.GraphModule, training: fx.GraphModule) -> None:
    for node, twin in zip(traced.graph.nodes, training.graph.nodes, strict=False):
        is_same = node.target == twin.target and (node.op != "call_module" or path_of(node) == path_of(twin))
        if node.op != twin.op or not is_same:
            raise refusal(
                twin,
                "it runs in train mode only. Turn off auxiliary outputs, and move augmentation to the "
                "dataset's transform.",
            )
        node.meta["training"] = twin
