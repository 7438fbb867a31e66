"""Tracing a user's model with torch.fx, and telling its front from the part that has neurons."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import fx, nn

from avalanche_nice.neurons.catalogue import (
    BATCH_NORMS,
    Kind,
    UntraceableError,
    is_in_place,
    is_incremental_head,
    is_known_layer,
    kind_of,
    module_of,
    path_of,
    weights_of,
)
from avalanche_nice.training.checks import evaluating
from avalanche_nice.training.frozen import is_frozen
from avalanche_nice.training.randomness import has_drawn_since, preserved_randomness, random_state


class Opaque(nn.Module):
    """Tracing never looks inside a module of this kind."""


def trace(model: nn.Module, names: dict[nn.Module, str]) -> tuple[fx.GraphModule, set[fx.Node]]:
    """The model's eval-mode graph, and its opaque nodes: what cannot be traced, and all that feeds it.

    Such a module stays one node, as does a frozen module at the front. In each node's `meta`, "training"
    is its twin in the train-mode graph and "inside" lists the modules that it runs in.
    """
    opened: set[nn.Module] = set()
    hidden: set[nn.Module] = {module for module in model.children() if isinstance(module, Opaque)}
    while True:
        try:
            traced = _trace_in_mode(model, _Tracer(opened, hidden, names), training=False)
            opaque = with_sources(node for node in traced.graph.nodes if module_of(node) in hidden)
            closed = {
                each for node in learning_nodes(traced, opaque) if (each := module_of(node)) is not None
            }
            if late := {module for module in closed - opened if is_frozen(module)}:
                opened |= late
                continue
            _pair_with_training(traced, _trace_in_mode(model, _Tracer(opened, hidden, names), training=True))
            return traced, opaque
        except _Lost as lost:
            if not (suspects := [module for module in lost.inside if module not in hidden]):
                raise UntraceableError(f"torch.fx cannot follow the model's forward: {lost}") from lost
            hidden.add(suspects[-1])


def is_traceable(module: nn.Module) -> bool:
    """Whether torch.fx can follow all of it, and finds the same steps in both modes."""
    whole = nn.Sequential(module)
    try:
        _pair_with_training(
            *(_trace_in_mode(whole, _Tracer(set(), set(), {}), training=mode) for mode in (False, True))
        )
    except _Lost:
        return False
    return True


def with_sources(nodes: Iterable[fx.Node], known: set[fx.Node] | None = None) -> set[fx.Node]:
    """These nodes and all that they are computed from, added to `known`."""
    found, waiting = set() if known is None else known, list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def learning_nodes(traced: fx.GraphModule, opaque: set[fx.Node]) -> set[fx.Node]:
    """The nodes that come at or after something trainable which is not opaque."""
    learning: set[fx.Node] = set()
    for node in traced.graph.nodes:
        if node not in opaque and is_learning(node, learning):
            learning.add(node)
    return learning


def is_learning(node: fx.Node, learning: set[fx.Node]) -> bool:
    is_fed = any(source in learning for source in node.all_input_nodes)
    return is_fed or _learns(node) or (kind_of(node) is Kind.DROPOUT and _feeds_learners(node))


def attribute(root: nn.Module, path: Any) -> Any:
    return reduce(getattr, path.split("."), root)


class _Lost(Exception):
    def __init__(self, cause: object, inside: Iterable[nn.Module] = ()) -> None:
        super().__init__(cause)
        self.inside = list(inside)


class _Tracer(fx.Tracer):
    def __init__(self, opened: set[nn.Module], hidden: set[nn.Module], names: dict[nn.Module, str]) -> None:
        super().__init__()
        self.opened, self.hidden, self.names = opened, hidden, names
        self.inside: list[nn.Module] = []  # After an error, where it happened.
        self.under_no_grad: list[nn.Module] = []

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_closed = m in self.hidden or (is_frozen(m) and m not in self.opened)
        return is_closed or is_known_layer(m) or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if is_incremental_head(m):
            # Its own masking of unseen classes is replaced by NICE's.
            return m.get_submodule("classifier")(args[0])
        if not torch.is_grad_enabled() and any(weight.requires_grad for weight in m.parameters()):
            self.under_no_grad.append(m)
        self.inside.append(m)
        result = super().call_module(m, forward, args, kwargs)
        self.inside.pop()
        return result

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["inside"] = list(self.inside)
        node.meta["owner"] = self.names.get(self.inside[-1]) if self.inside else None
        return node


class _OneInput(nn.Module):
    """Calls the model as Avalanche does, so that optional arguments keep their defaults."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self).update(vars(model))
        self.__call_model = copy.copy(model).forward

    def forward(self, x: Any) -> Any:
        return self.__call_model(x)


def _trace_in_mode(model: nn.Module, tracer: _Tracer, *, training: bool) -> fx.GraphModule:
    with evaluating(model), preserved_randomness(), _attributes_kept(model):
        for module in model.modules():
            module.training = training
        before, root = random_state(), _OneInput(model)
        try:
            with torch.enable_grad():
                graph = tracer.trace(root)
        except Exception as error:
            raise _Lost(error, tracer.inside) from error
        if has_drawn_since(before):
            raise _Lost("it draws random numbers")
        members = _rename_members(root, graph)
    if idle := [module for module in tracer.under_no_grad if module in tracer.names]:
        raise ValueError(
            f"NICE cannot train '{tracer.names[idle[0]]}' ({type(idle[0]).__name__}): it runs under no_grad, "
            "but its parameters are not frozen. Freeze it with requires_grad_(False)."
        )
    traced = fx.GraphModule(members, graph)
    _follow_in_place_results(traced.graph)
    return traced


@contextmanager
def _attributes_kept(model: nn.Module) -> Iterator[None]:
    """A forward that caches a result would keep torch.fx's stand-in for it."""
    stores = [(each, dict(each)) for module in model.modules() for each in (vars(module), module._buffers)]
    try:
        yield
    finally:
        for store, before in stores:
            for name in store.keys() - before.keys():
                del store[name]
            store.update(before)


def _rename_members(root: nn.Module, graph: fx.Graph) -> dict[str, Any]:
    """The user's names would become attributes and variables of fx's code, which has its own."""
    members: dict[str, Any] = {}
    for node in graph.nodes:
        if node.op in ("call_module", "get_attr"):
            name, owner = f"member_{len(members)}", node.op == "call_module" and node.meta["owner"]
            members[name], node.meta["path"] = attribute(root, node.target), owner or node.target
            node.target = node.name = name
    return members


def _follow_in_place_results(graph: fx.Graph) -> None:
    """After `x.relu_()`, later readers of x read its result; say so in the graph."""
    for node in graph.nodes:
        if is_in_place(node) and node.args and isinstance(changed := node.args[0], fx.Node):
            for user in [user for user in changed.users if user > node]:
                user.replace_input_with(changed, node)


def _learns(node: fx.Node) -> bool:
    module = module_of(node)
    return bool(weights_of(node)) or (isinstance(module, BATCH_NORMS) and not is_frozen(module))


def _feeds_learners(node: fx.Node) -> bool:
    """Dropout between the front and the first trainable layer belongs to training."""
    return all(
        _learns(user) or (kind_of(user) in (Kind.MOVE, Kind.DROPOUT) and _feeds_learners(user))
        for user in node.users
        if kind_of(user) is not Kind.SHAPE
    )


def _pair_with_training(traced: fx.GraphModule, training: fx.GraphModule) -> None:
    for node, twin in zip(traced.graph.nodes, training.graph.nodes, strict=False):
        is_same = node.target == twin.target and (node.op != "call_module" or path_of(node) == path_of(twin))
        if node.op != twin.op or not is_same:
            raise _Lost("it takes other steps in train mode", twin.meta["inside"])
        node.meta["training"] = twin
