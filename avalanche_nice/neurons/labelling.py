"""Turning a traced model into operations whose channels are labelled with neurons."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from avalanche_nice.neurons.catalogue import (
    BATCH_NORMS,
    Kind,
    UnsupportedModelError,
    kind_of,
    module_of,
    path_of,
    refusal,
    short_name,
    weights_of,
)
from avalanche_nice.neurons.operations import (
    OPERAND,
    Channelwise,
    Combine,
    Concat,
    Inlet,
    Move,
    PerChannel,
    Weighted,
)
from avalanche_nice.neurons.parts import INPUT, Operation
from avalanche_nice.neurons.tracing import is_learning, learning_nodes, with_sources

_LEAK = "it would let new neurons change old ones."
_ARITHMETIC = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "truediv": torch.div, "div": torch.div}


@dataclass(frozen=True)
class _Moved:
    """A result of rearranging `base`; `elements` is the same rearrangement of its element numbers."""

    base: Operation
    elements: Any
    is_selection: bool


class Labeller(fx.Interpreter):
    """Runs one batch through the graph. Labels that `ties` pairs up are still to be merged.

    What cannot be split into neurons joins `opaque`, with all that feeds it, and leaves its reason in
    `refusals`. The labels of such a run are void.
    """

    def __init__(self, traced: fx.GraphModule, opaque: set[fx.Node]) -> None:
        super().__init__(traced)
        self.extra_traceback = False
        self.opaque = opaque
        self.learning = learning_nodes(traced, opaque)
        self.refusals: list[UnsupportedModelError] = []
        self.operations: list[Operation] = []
        self.ties: list[Tensor] = []
        self.n_labels = 0
        self.logits: Operation | None = None
        self._results: dict[fx.Node, Operation | _Moved] = {}
        self._constants: set[fx.Node] = set()
        self._trained_constants: set[fx.Node] = set()  # Computed from weights and not from the input.
        self._used_modules = {id(weight) for node in opaque for weight in weights_of(node)}

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n.op == "placeholder":
            self.batch_size = len(value)
        elif n.op == "output":
            if isinstance(n.args[0], fx.Node) and n.args[0] in self.learning:
                self.logits = self._operand(n.args[0], n)
        elif n in self.learning and is_learning(n, self.learning):
            try:
                self._label(n, value)
            except UnsupportedModelError as error:
                self.refusals.append(error)
                self.learning -= with_sources([n], self.opaque)
                self._results = {node: each for node, each in self._results.items() if node in self.learning}
        else:
            self.learning.discard(n)
        if n.op != "placeholder" and n not in self.learning:
            sources = set(n.all_input_nodes) - self._constants
            if sources <= self._trained_constants:
                (self._trained_constants if sources or weights_of(n) else self._constants).add(n)
        return value

    def _label(self, node: fx.Node, value: Any) -> None:
        kind = kind_of(node)
        for source in node.all_input_nodes:
            if source in self._trained_constants:
                raise refusal(node, f"it reads '{path_of(source)}', which all episodes would share.")
        is_fed = node.op == "get_attr" or any(source in self._results for source in node.all_input_nodes)
        if not _holds_tensors(value) and (kind is Kind.SHAPE or not is_fed):
            return
        handlers = {
            Kind.WEIGHTED: self._weighted,
            Kind.PER_CHANNEL: self._per_channel,
            Kind.ACTIVATION: self._channelwise,
            Kind.DROPOUT: self._channelwise,
            Kind.SPATIAL: self._channelwise,
            Kind.ARITHMETIC: self._arithmetic,
            Kind.CONCAT: self._concat,
        }
        if node.args and isinstance(node.args[0], fx.Node) and _takes_maxima(node, node.args[0]):
            self._results[node] = self._results[node.args[0]]
        elif kind is Kind.MOVE:
            self._results[node] = self._move(node)
        elif kind in handlers:
            value = value.values if isinstance(value, torch.return_types.max) else value
            if not isinstance(value, Tensor) or value.ndim < 2 or len(value) != self.batch_size:
                raise refusal(node, _LEAK)
            self._keep(handlers[kind](node, tuple(value.shape[1:])))
        elif "softmax" in short_name(node):
            raise refusal(node, f"{_LEAK} A final softmax belongs outside the model: return logits.")
        else:
            raise refusal(node, f"it is not known to keep channels apart, so {_LEAK}")

    def _keep(self, operation: Operation) -> Operation:
        self.operations.append(operation)
        self._results[operation.node] = operation
        return operation

    def _operand(self, node: Any, reader: fx.Node) -> Operation:
        result, value = self._results.get(node), self.env[node]
        if isinstance(result, Operation):
            return result
        if not isinstance(value, Tensor) or value.ndim < 2 or len(value) != self.batch_size:
            raise refusal(reader, "its input must have the batch on axis 0 and channels on axis 1.")
        if result is not None:
            return self._settle(node, result, reader)
        shape = tuple(value.shape[1:])
        return self._keep(Inlet(node=node, shape=shape, labels=torch.full(shape[:1], INPUT)))

    def _new_labels(self, count: int) -> Tensor:
        self.n_labels += count
        return torch.arange(self.n_labels - count, self.n_labels)

    def _own_module(self, node: fx.Node) -> Any:
        module = module_of(node)
        assert module is not None
        identities = {id(module), *map(id, module.parameters())}
        if identities & self._used_modules:
            raise refusal(node, "its parameters are used twice; give each use a layer of its own.")
        self._used_modules |= identities
        return module

    def _weighted(self, node: fx.Node, shape: tuple[int, ...]) -> Operation:
        module, source = self._own_module(node), self._operand(node.all_input_nodes[0], node)
        if not module.weight.requires_grad:
            raise refusal(
                node,
                "it is frozen but comes after a trainable layer, whose new neurons it would pass on to "
                "old ones.",
            )
        if len(source.shape) != module.weight.ndim - 1:
            raise refusal(node, "it must read channels on axis 1; flatten or pool first.")
        labels, created = self._new_labels(shape[0]), torch.arange(shape[0])
        return Weighted(
            node=node, shape=shape, labels=labels, inputs=[source], module=module, created=created
        )

    def _per_channel(self, node: fx.Node, shape: tuple[int, ...]) -> Operation:
        module, source = self._own_module(node), self._operand(node.all_input_nodes[0], node)
        if isinstance(module, BATCH_NORMS) != getattr(module, "track_running_stats", False):
            wanted = isinstance(module, BATCH_NORMS)
            raise refusal(node, f"old outputs would not stay fixed; set track_running_stats={wanted}.")
        if isinstance(module, nn.PReLU) and module.num_parameters != shape[0]:
            raise refusal(node, f"its slope is shared by all channels; use PReLU({shape[0]}).")
        labels = source.labels.repeat_interleave(shape[0] // source.shape[0])
        created = (labels == INPUT).nonzero()[:, 0]
        labels[created] = self._new_labels(len(created))
        return PerChannel(
            node=node, shape=shape, labels=labels, inputs=[source], module=module, created=created
        )

    def _channelwise(self, node: fx.Node, shape: tuple[int, ...]) -> Operation:
        tensors = [source for source in node.all_input_nodes if isinstance(self.env[source], Tensor)]
        if len(tensors) != 1:
            raise refusal(node, _LEAK)
        source, twin = self._operand(tensors[0], node), node.meta["training"]
        values: dict[str, Any] = {
            other.name: OPERAND if other is tensors[0] else self.env[other] for other in node.all_input_nodes
        }
        arguments = {}
        for training, call in ((False, node), (True, twin)):
            args, kwargs = fx.map_arg((call.args, call.kwargs), lambda other: values[other.name])
            arguments[training] = (args, {name: value for name, value in kwargs.items() if name != "inplace"})
        operation = Channelwise(
            node=node,
            shape=shape,
            labels=source.labels,
            inputs=[source],
            target=_out_of_place(node),
            arguments=arguments,
        )
        if shape[0] != source.shape[0] or not self._keeps_channels_apart(operation):
            raise refusal(node, f"it works across channels or samples, so {_LEAK}")
        return operation

    def _keeps_channels_apart(self, operation: Channelwise) -> bool:
        """Pooling, padding and reductions can be aimed at any axis, so try them on one channel alone."""
        if operation.kind is not Kind.SPATIAL:
            return True

        def run(x: Tensor) -> Tensor:
            args, kwargs = operation.bind(x, False)
            return getattr(self, operation.call_kind)(operation.target, args, kwargs)

        x = torch.randn(2, *operation.inputs[0].shape)
        try:
            alone, together = run(x[:1, -1:]), run(x)[:1, -1:]
        except RuntimeError:
            return False
        return alone.shape == together.shape and torch.allclose(alone, together, rtol=1e-3, atol=1e-3)

    def _arithmetic(self, node: fx.Node, shape: tuple[int, ...]) -> Operation:
        operands = [
            arg for arg in node.args if isinstance(arg, fx.Node) and isinstance(self.env[arg], Tensor)
        ]
        function = _ARITHMETIC[short_name(node)]
        # Dividing by a spare channel could give an infinity, which a zero weight does not stop.
        if function is torch.div and node.args[-1] in operands and node.args[-1] in self.learning:
            raise refusal(node, _LEAK)
        if len(operands) < 2:
            return self._channelwise(node, shape)
        return self._combine(node, shape, function, operands, self.fetch_args_kwargs_from_env(node)[1])

    def _combine(
        self, node: fx.Node, shape: tuple[int, ...], function: Any, nodes: list[Any], options: dict[str, Any]
    ) -> Operation:
        operands: list[Operation | Tensor] = []
        labels = torch.full(shape[:1], INPUT)
        for source in nodes:
            value = self.env[source]
            if source in self._constants:
                operands.append(value.reshape((1,) * (len(shape) + 1 - value.ndim) + value.shape))
                continue
            operand = self._operand(source, node)
            operands.append(operand)
            is_neuron = operand.labels != INPUT
            if len(operand.shape) != len(shape) or (operand.shape[0] != shape[0] and is_neuron.any()):
                raise refusal(node, f"it spreads one neuron over many channels, so {_LEAK}")
            if operand.shape[0] == shape[0]:
                self.ties.append(torch.stack([labels, operand.labels])[:, is_neuron & (labels != INPUT)])
                labels = torch.where(is_neuron, operand.labels, labels)
        inputs = [operand for operand in operands if isinstance(operand, Operation)]
        return Combine(
            node=node,
            shape=shape,
            labels=labels,
            inputs=inputs,
            function=function,
            operands=operands,
            options=dict(options),
        )

    def _concat(self, node: fx.Node, shape: tuple[int, ...]) -> Operation:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        nodes: Any = node.args[0] if node.args else node.kwargs["tensors"]
        if isinstance(nodes, fx.Node):
            raise refusal(node, "pass it a list of tensors.")
        axis = (args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))) % (len(shape) + 1)
        if axis != 1:
            return self._combine(node, shape, torch.cat, nodes, {"dim": axis})
        inputs = [self._operand(source, node) for source in nodes]
        return Concat(
            node=node, shape=shape, labels=torch.cat([each.labels for each in inputs]), inputs=inputs
        )

    def _move(self, node: fx.Node) -> _Moved:
        source: Any = node.args[0]
        earlier = self._results.get(source)
        has_learned_index = short_name(node) in ("getitem", "indexselect") and any(
            other in self._results for other in node.all_input_nodes[1:]
        )
        if earlier is None or has_learned_index:
            raise refusal(node, _LEAK)
        if isinstance(earlier, Operation):
            numbers = torch.arange(self.env[source].numel(), device=self.env[source].device)
            earlier = _Moved(earlier, numbers.view(self.env[source].shape), is_selection=False)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        elements = getattr(self, node.op)(node.target, (earlier.elements, *args[1:]), kwargs)
        return _Moved(earlier.base, elements, earlier.is_selection or short_name(node) == "indexselect")

    def _settle(self, node: fx.Node, moved: _Moved, reader: fx.Node) -> Operation:
        base, size = moved.base, math.prod(moved.base.shape)
        numbers = moved.elements.cpu()
        elements, shape = numbers[0], tuple(numbers.shape[1:])
        owners = (elements // math.prod(base.shape[1:])).reshape(shape[0], -1)
        starts = size * torch.arange(self.batch_size).view(-1, *[1] * len(shape))
        if not torch.equal(numbers, elements + starts) or (owners != owners[:, :1]).any():
            raise refusal(reader, "its input no longer has one neuron for each index of axis 1.")
        is_reshape = not moved.is_selection and torch.equal(elements.flatten(), torch.arange(size))
        if is_reshape and shape == base.shape:
            return base
        labels = base.labels[owners[:, 0]]
        return self._keep(
            Move(
                node=node,
                shape=shape,
                labels=labels,
                inputs=[base],
                elements=None if is_reshape else elements,
            )
        )


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, tuple | list) and any(map(_holds_tensors, value)))


def _takes_maxima(node: fx.Node, source: fx.Node) -> bool:
    """`x.max(dim)[0]` or `x.max(dim).values`."""
    is_part = node.target in (operator.getitem, getattr) and node.args[1] in (0, "values")
    return is_part and source.op != "placeholder" and short_name(source) == "max"


def _out_of_place(node: fx.Node) -> Any:
    if node.op == "call_module":
        return node.target
    if short_name(node) == "max":
        return torch.amax
    if isinstance(node.target, str):
        return node.target.rstrip("_")
    name = node.target.__name__
    return getattr(torch.nn.functional, name.rstrip("_"), node.target) if name.endswith("_") else node.target
