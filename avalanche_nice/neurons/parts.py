"""What an operation must provide, and what it is given, so that some of its channels can be computed alone.

`labels[c]` is the neuron that channel c of an operation's result belongs to, or INPUT.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from avalanche_nice.neurons.catalogue import path_of
from avalanche_nice.neurons.pieces import Piece, SparsePiece

INPUT = -1


@dataclass(eq=False, kw_only=True)
class Operation:
    node: fx.Node
    shape: tuple[int, ...]
    labels: Tensor
    inputs: list["Operation"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return path_of(self.node)

    @property
    def is_noisy(self) -> bool:
        """Whether this is dropout, or only rearranges dropout's result."""
        return False

    def emit(self, part: "Part", channels: Tensor) -> fx.Node:
        """Add the nodes that compute `channels`, which are all of this operation's channels in `part`."""
        raise NotImplementedError

    def widen(self, origins: list[Tensor], extra: int, protected: Tensor) -> Tensor:
        """Follow the inputs' growth, append `extra` own neurons, and return the result's origin."""
        return origins[0] if origins else torch.arange(self.shape[0])


class Builder:
    """Collects the nodes, modules and weights of one slice."""

    def __init__(self, first_inlet: Operation, device: torch.device, *, training: bool) -> None:
        self.first_inlet = first_inlet
        self.training = training
        self.device = device
        self.graph = fx.Graph()
        self.root = nn.Module()
        self.placeholders: dict[Operation, fx.Node] = {}
        self.pieces: list[Piece | SparsePiece] = []
        self.followers: list[tuple[nn.Module, nn.Module]] = []

    def placeholder(self, operation: Operation) -> fx.Node:
        if operation not in self.placeholders:
            last = next(reversed(self.placeholders.values()), None)
            with self.graph.inserting_after(last):
                self.placeholders[operation] = self.graph.placeholder(f"given_{len(self.placeholders)}")
        return self.placeholders[operation]

    def call(self, module: nn.Module, source: fx.Node, follows: nn.Module | None = None) -> fx.Node:
        name = f"step_{len(self.root._modules)}"
        self.root.add_module(name, module)
        if follows is not None:
            self.followers.append((module, follows))
        return self.graph.call_module(name, (source,))

    def constant(self, value: Tensor) -> fx.Node:
        name = f"constant_{len(self.root._buffers)}"
        self.root.register_buffer(name, value.detach().to(self.device))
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

    @torch.no_grad()
    def _add(self, piece: Piece | SparsePiece) -> Tensor:
        piece.read()
        self.pieces.append(piece)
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
        graph, batch = self.builder.graph, self.builder.placeholder(self.builder.first_inlet)
        shape: Any = (graph.call_method("size", (batch, 0)), 1, *operation.shape[1:])
        return graph.call_method("new_zeros", (batch, shape))
