"""Cutting a smaller network, with its own copy of the weights, out of a model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from avalanche_nice.neurons.catalogue import short_name
from avalanche_nice.neurons.graph import NeuronGraph
from avalanche_nice.neurons.operations import Inlet
from avalanche_nice.neurons.parts import Builder, Operation, Part
from avalanche_nice.neurons.pieces import Piece, SparsePiece


@dataclass(frozen=True, eq=False)
class Readout:
    """One result of a slice: these channels of an operation, passed through `reduce`."""

    operation: Operation
    channels: Tensor
    reduce: nn.Module | None = None


@dataclass(frozen=True, eq=False)
class Slice:
    """`module` takes one tensor for each of `inputs` and returns one for each readout."""

    module: fx.GraphModule
    inputs: list[Operation]
    pieces: list[Piece | SparsePiece]
    followers: list[tuple[nn.Module, nn.Module]]

    @torch.no_grad()
    def read(self) -> None:
        """Take the model's current weights."""
        for piece in self.pieces:
            piece.read()

    def follow_modes(self) -> None:
        for small, full in self.followers:
            small.training = full.training

    @torch.no_grad()
    def write_back(self) -> None:
        for piece in self.pieces:
            piece.write_back()


class ColumnSlices(nn.Module):
    """As a frozen slice's module, for a network whose `columns` read only themselves and `shared` neurons.

    One slice of them all would multiply mostly zeros.
    """

    def __init__(
        self, graph: NeuronGraph, columns: Tensor, shared: Tensor, readouts: Sequence[Readout]
    ) -> None:
        super().__init__()
        parts: dict[int, list[Readout]] = defaultdict(list)
        self.joins = nn.ModuleList()
        for readout in readouts:
            owners = columns[readout.operation.labels[readout.channels]]
            found = owners.unique().tolist()
            # A result from several columns is put together first, and reduced then.
            inner, outer = (readout.reduce, None) if len(found) == 1 else (None, readout.reduce)
            places = [(column, len(parts[column])) for column in found]
            self.joins.append(_Join(places, owners.argsort(stable=True).argsort(), outer))
            for column in found:
                parts[column].append(Readout(readout.operation, readout.channels[owners == column], inner))
        self.columns = list(parts)
        self.slices = nn.ModuleList(
            frozen_slice(graph, shared | (columns == column), own).module for column, own in parts.items()
        )

    def forward(self, *inlets: Tensor) -> tuple[Tensor, ...]:
        results = {column: run(*inlets) for column, run in zip(self.columns, self.slices, strict=True)}
        return tuple(join(results) for join in self.joins)


class _Join(nn.Module):
    order: Tensor

    def __init__(self, places: list[tuple[int, int]], order: Tensor, reduce: nn.Module | None) -> None:
        super().__init__()
        self.places, self.reduce = places, reduce or nn.Identity()
        self.register_buffer("order", order)

    def forward(self, results: dict[int, tuple[Tensor, ...]]) -> Tensor:
        parts = [results[column][index] for column, index in self.places]
        return parts[0] if len(parts) == 1 else self.reduce(torch.cat(parts, 1).index_select(1, self.order))


def frozen_slice(graph: NeuronGraph, neurons: Tensor, readouts: Sequence[Readout]) -> Slice:
    """Computes `neurons`, which include INPUT, in eval mode from the results of `graph.front`."""
    builder = _builder(graph, training=False)
    part = Part(builder, neurons)
    part.nodes = {inlet: builder.placeholder(inlet) for inlet in graph.inlets}
    return _finish(graph, part, readouts)


def learner_slice(graph: NeuronGraph, learners: Tensor, given: Tensor) -> Slice:
    """Computes the learners' logits, with gradients, from the `given` neurons' activations."""
    builder = _builder(graph, training=True)
    part = Part(builder, learners, given=Part(builder, given))
    return _finish(graph, part, [Readout(graph.output, part.channels(graph.output))])


def channels_last(tensor: Tensor) -> Tensor:
    """The layout in which 2-D convolution and pooling are fastest."""
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _builder(graph: NeuronGraph, *, training: bool) -> Builder:
    return Builder(graph.inlets[0], graph.weighted[0].module.weight.device, training=training)


def _finish(graph: NeuronGraph, part: Part, readouts: Sequence[Readout]) -> Slice:
    builder, results = part.builder, {}
    for operation in graph.needed(part.neurons, [readout.operation for readout in readouts]):
        if not isinstance(operation, Inlet):
            part.nodes[operation] = operation.emit(part, part.channels(operation))
        # Reducing at once lets large activations be freed.
        for readout in readouts:
            if readout.operation is operation:
                node = part.gather(operation, readout.channels)
                results[readout] = node if readout.reduce is None else builder.call(readout.reduce, node)
    builder.graph.output(tuple(results[readout] for readout in readouts))
    _pool_before_relu(builder.graph)
    module = fx.GraphModule(builder.root, builder.graph).train(builder.training)
    return Slice(module, list(builder.placeholders), builder.pieces, builder.followers)


def _pool_before_relu(graph: fx.Graph) -> None:
    """Max-pooling commutes with ReLU, and leaves it less to do."""

    def is_a(node: fx.Node, name: str) -> bool:
        return "original" in node.meta and short_name(node.meta["original"]) == name

    for relu in [node for node in graph.nodes if is_a(node, "relu") and len(node.users) == 1]:
        pool, source = next(iter(relu.users)), relu.all_input_nodes[0]
        if is_a(pool, "maxpool"):
            pool.replace_all_uses_with(relu)
            pool.replace_input_with(relu, source)
            relu.replace_input_with(source, pool)
            pool.append(relu)
