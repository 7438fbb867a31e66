"""Cutting a smaller network, with its own copy of the weights, out of a model."""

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
