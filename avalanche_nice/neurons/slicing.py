"""Cutting a smaller network, with its own copy of the weights, out of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from avalanche_nice.neurons.catalogue import short_name
from avalanche_nice.neurons.graph import NeuronGraph
from avalanche_nice.neurons.operations import Operation, Source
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
    builder = Builder(graph, training=False)
    part = Part(builder, neurons)
    part.nodes = {source: builder.placeholder(source) for source in graph.sources}
    return builder.finish(part, readouts)


def learner_slice(graph: NeuronGraph, learners: Tensor, given: Tensor) -> Slice:
    """Computes the learners' logits, with gradients, from the `given` neurons' activations."""
    builder = Builder(graph, training=True)
    part = Part(builder, learners, given=Part(builder, given))
    return builder.finish(part, [Readout(graph.output, part.channels(graph.output))])


def channels_last(tensor: Tensor) -> Tensor:
    """The layout in which 2-D convolution and pooling are fastest."""
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


class Builder:
    """Collects the nodes, modules and weights of one slice."""

    def __init__(self, neurons: NeuronGraph, *, training: bool) -> None:
        self.neurons = neurons
        self.training = training
        self.device = neurons.weighted[0].module.weight.device
        self.graph = fx.Graph()
        self._root = nn.Module()
        self._placeholders: dict[Operation, fx.Node] = {}
        self._pieces: list[Piece | SparsePiece] = []
        self._followers: list[tuple[nn.Module, nn.Module]] = []

    def placeholder(self, operation: Operation) -> fx.Node:
        if operation not in self._placeholders:
            last = next(reversed(self._placeholders.values()), None)
            with self.graph.inserting_after(last):
                self._placeholders[operation] = self.graph.placeholder(f"given_{len(self._placeholders)}")
        return self._placeholders[operation]

    def call(self, module: nn.Module, source: fx.Node, follows: nn.Module | None = None) -> fx.Node:
        name = f"step_{len(self._root._modules)}"
        self._root.add_module(name, module)
        if follows is not None:
            self._followers.append((module, follows))
        return self.graph.call_module(name, (source,))

    def constant(self, value: Tensor) -> fx.Node:
        name = f"constant_{len(self._root._buffers)}"
        self._root.register_buffer(name, value.detach().to(self.device))
        return self.graph.get_attr(name)

    def select(self, source: fx.Node, channels: Tensor) -> fx.Node:
        return self.graph.call_function(torch.index_select, (source, 1, self.constant(channels)))

    def piece(self, full: Tensor, *indices: Tensor) -> Any:
        """A copy of these rows, or rows and columns, of `full`. The indices are in ascending order."""
        shape = (*map(len, indices), *full.shape[len(indices) :])
        kept = [
            None if len(each) == size else each.to(self.device)
            for each, size in zip(indices, full.shape, strict=False)
        ]
        rows, columns, *_ = *kept, None, None
        return self._add(Piece(full, self._like(full, shape), rows, columns))

    def sparse_piece(
        self, full: Tensor, place: tuple[Tensor, ...], shape: tuple[int, ...], small_place: tuple[Tensor, ...]
    ) -> Any:
        """A piece that is zero outside `small_place`, and stays so."""
        place, small_place = (tuple(index.to(self.device) for index in each) for each in (place, small_place))
        small, mask = self._like(full, shape), full.new_zeros(shape)
        small.data.zero_()
        mask[small_place] = 1
        if small.requires_grad:
            small.register_hook(mask.mul)
        return self._add(SparsePiece(full, small, place, small_place))

    def finish(self, part: "Part", readouts: Sequence[Readout]) -> Slice:
        results: dict[Readout, fx.Node] = {}
        for operation in self.neurons.needed(part.neurons, [readout.operation for readout in readouts]):
            if not isinstance(operation, Source):
                part.nodes[operation] = operation.emit(part, part.channels(operation))
            # Reducing at once lets large activations be freed.
            for readout in readouts:
                if readout.operation is operation:
                    node = part.gather(operation, readout.channels)
                    results[readout] = node if readout.reduce is None else self.call(readout.reduce, node)
        self.graph.output(tuple(results[readout] for readout in readouts))
        _pool_before_relu(self.graph)
        module = fx.GraphModule(self._root, self.graph).train(self.training)
        return Slice(module, list(self._placeholders), self._pieces, self._followers)

    @torch.no_grad()
    def _add(self, piece: Piece | SparsePiece) -> Tensor:
        piece.read()
        self._pieces.append(piece)
        return piece.small

    def _like(self, full: Tensor, shape: tuple[int, ...]) -> Tensor:
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        value = torch.empty(shape, dtype=full.dtype, device=self.device, memory_format=layout)
        if isinstance(full, nn.Parameter):
            return nn.Parameter(value, requires_grad=self.training and full.requires_grad)
        return value


class Part:
    """The channels of every tensor that belong to one set of neurons, in their original order."""

    def __init__(self, builder: Builder, neurons: Tensor, given: "Part | None" = None) -> None:
        self.builder = builder
        self.neurons = neurons
        self.given = given
        self.nodes: dict[Operation, fx.Node] = {}
        self._channels: dict[Operation, Tensor] = {}

    def channels(self, operation: Operation) -> Tensor:
        if operation not in self._channels:
            self._channels[operation] = self.neurons[operation.labels].nonzero()[:, 0]
        return self._channels[operation]

    def node(self, operation: Operation) -> fx.Node:
        """What was not computed is an input, taken before any dropout so that it can be cached."""
        if operation not in self.nodes:
            self.nodes[operation] = (
                operation.emit(self, self.channels(operation))
                if operation.is_noisy
                else self.builder.placeholder(operation)
            )
        return self.nodes[operation]

    def blocks(self, operation: Operation) -> list[tuple[fx.Node, Tensor]]:
        """The given and the computed channels of a tensor, each with its node; empty ones are left out."""
        parts = [(part, part.channels(operation)) for part in (self.given, self) if part is not None]
        return [(part.node(operation), channels) for part, channels in parts if len(channels)]

    def gather(self, operation: Operation, channels: Tensor) -> fx.Node:
        """A node with exactly these channels, computed or given."""
        is_own = self.neurons[operation.labels[channels]]
        if is_own.all():
            node, held = self.node(operation), self.channels(operation)
        elif self.given is not None and not is_own.any():
            return self.given.gather(operation, channels)
        else:
            nodes, groups = zip(*self.blocks(operation), strict=True)
            node, held = self.builder.graph.call_function(torch.cat, (list(nodes), 1)), torch.cat(groups)
        if torch.equal(held, channels):
            return node
        places = torch.empty_like(operation.labels)
        places[held] = torch.arange(len(held))
        return self.builder.select(node, places[channels])

    def zeros(self, operation: Operation) -> fx.Node:
        """One silent channel, for a layer none of whose inputs is in use."""
        graph, batch = self.builder.graph, self.builder.placeholder(self.builder.neurons.sources[0])
        shape: Any = (graph.call_method("size", (batch, 0)), 1, *operation.shape[1:])
        return graph.call_method("new_zeros", (batch, shape))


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
