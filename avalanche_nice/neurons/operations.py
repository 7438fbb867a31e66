"""One handler for each kind of operation: how to compute only some of its channels, and how to widen it.

In `widen`, an *origin* has one entry for each channel after growth: its old index, or NEW.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from avalanche_nice.neurons.catalogue import Kind, kind_of, module_of, refusal
from avalanche_nice.neurons.parts import Operation, Part
from avalanche_nice.neurons.resizing import NEW, blank_copy, resize, set_widths

OPERAND = object()


@dataclass(eq=False, kw_only=True)
class Inlet(Operation):
    """The model's input, or a result of its frozen front."""


@dataclass(eq=False, kw_only=True)
class Parametric(Operation):
    """A module whose parameters and statistics have one row for each channel."""

    module: Any
    created: Tensor  # The channels that are new neurons.


@dataclass(eq=False, kw_only=True)
class Weighted(Parametric):
    """A linear layer or a convolution, grouped or not."""

    @property
    def groups(self) -> int:
        return getattr(self.module, "groups", 1)

    def allowed(self, ages: Tensor, shared: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The age rule: no younger neuron feeds an older one. Of the older, only `shared` ones may be read.

        Rows of one age and group are alike, so this gives the distinct patterns of allowed columns, and
        each row's pattern.
        """
        distinct, rank = ages[self.labels].unique(return_inverse=True)
        sources = self.inputs[0].labels.view(self.groups, 1, -1)
        lead = ages[sources] - distinct.view(1, -1, 1)
        patterns = lead >= 0 if shared is None else (lead == 0) | ((lead > 0) & shared[sources])
        group = torch.arange(self.shape[0]) // (self.shape[0] // self.groups)
        return patterns.flatten(0, 1), group * len(distinct) + rank

    def emit(self, part: Part, channels: Tensor) -> fx.Node:
        # Given and computed inputs get a weight block each, so no gradient is formed for the given ones.
        blocks = part.blocks(self.inputs[0]) or [(part.zeros(self.inputs[0]), channels[:0])]
        total = None
        for source, columns in blocks:
            block: Any = self._block(part, channels, columns, with_bias=total is None)
            if part.builder.training and overruns_onednn(block):
                steps: Any = (..., *(slice(None, None, step) for step in block.stride))
                source = part.builder.graph.call_function(operator.getitem, (source, steps))
                block.stride = (1,) * len(block.stride)
            result = part.builder.call(block, source)
            total = (
                result if total is None else part.builder.graph.call_function(operator.add, (total, result))
            )
        assert total is not None
        return total

    def _block(self, part: Part, rows: Tensor, columns: Tensor, *, with_bias: bool) -> nn.Module:
        full, block = self.module, blank_copy(self.module)
        shape = (len(rows), max(len(columns), 1), *full.weight.shape[2:])
        if self.groups == 1 and len(columns):
            block.weight = part.builder.piece(full.weight, rows, columns)
        else:
            # A grouped convolution becomes a dense one with fixed zeros between its groups.
            per_group = full.weight.shape[1]
            is_linked = (rows // (self.shape[0] // self.groups))[:, None] == columns // per_group
            row, column = is_linked.nonzero(as_tuple=True)
            place = (rows[row], columns[column] % per_group)
            block.weight = part.builder.sparse_piece(full.weight, place, shape, (row, column))
        has_bias = with_bias and full.bias is not None
        block.register_parameter("bias", part.builder.piece(full.bias, rows) if has_bias else None)  # type: ignore[arg-type]
        set_widths(block, shape[1], shape[0], groups=1)
        return block

    def widen(self, origins: list[Tensor], extra: int, protected: Tensor) -> Tensor:
        rows = torch.cat([torch.arange(self.shape[0]), torch.full((extra,), NEW)])
        if extra or (origins[0] == NEW).any():
            if self.groups > 1:
                raise refusal(self.node, "a grouped convolution cannot be widened.")
            resize(self.module, rows, origins[0], silent_rows=protected[self.labels].nonzero()[:, 0])
        return rows


def overruns_onednn(layer: Any) -> bool:
    """A strided 1x1 convolution on fewer channels than a vector holds.

    On channels-last inputs its weight gradient crashes, hangs or is wrong:
    https://github.com/uxlfoundation/oneDNN/issues/6035
    """
    is_strided = isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and max(layer.stride) > 1
    is_pointwise = is_strided and max(layer.kernel_size) == 1
    return is_pointwise and layer.in_channels < 16 and (layer.padding == "valid" or not any(layer.padding))


@dataclass(eq=False, kw_only=True)
class PerChannel(Parametric):
    """Batch norm, instance norm, PReLU or a depthwise convolution: each channel reads one channel."""

    @property
    def copies(self) -> int:
        return self.shape[0] // self.inputs[0].shape[0]

    @property
    def is_convolution(self) -> bool:
        return hasattr(self.module, "groups")

    def emit(self, part: Part, channels: Tensor) -> fx.Node:
        small = blank_copy(self.module)
        for members, register in (
            (self.module._parameters, small.register_parameter),
            (self.module._buffers, small.register_buffer),
        ):
            for name, full in members.items():
                place = () if full is None or full.ndim == 0 else (channels,)
                register(name, None if full is None else part.builder.piece(full, *place))  # type: ignore[arg-type]
        set_widths(small, len(channels), len(channels), groups=len(channels))
        source = part.gather(self.inputs[0], channels // self.copies)
        return part.builder.call(small, source, follows=self.module)

    def widen(self, origins: list[Tensor], extra: int, protected: Tensor) -> Tensor:
        rows = _repeat_origin(origins[0], self.copies)
        if (rows == NEW).any():
            resize(self.module, rows, None)
        return rows


@dataclass(eq=False, kw_only=True)
class Channelwise(Operation):
    """An activation, dropout, pooling, padding or arithmetic with a number."""

    target: Any
    # For eval and for train mode: the call's arguments, with OPERAND in the tensor's place.
    arguments: dict[bool, tuple[tuple[Any, ...], dict[str, Any]]]

    @property
    def kind(self) -> Kind:
        return kind_of(self.node)

    @property
    def call_kind(self) -> str:
        return self.node.op if isinstance(self.target, str) else "call_function"

    @property
    def is_noisy(self) -> bool:
        return self.kind is Kind.DROPOUT

    def emit(self, part: Part, channels: Tensor) -> fx.Node:
        source, builder = part.node(self.inputs[0]), part.builder
        if self.is_noisy and not builder.training:
            return source
        if (module := module_of(self.node)) is not None:
            twin = blank_copy(module)
            if hasattr(twin, "inplace"):
                twin.inplace = False  # type: ignore[assignment]
            result = builder.call(twin, source, follows=module)
        else:
            args, kwargs = self.bind(source, builder.training)
            result = builder.graph.create_node(self.call_kind, self.target, args, kwargs)
        result.meta["original"] = self.node
        return result

    def bind(self, operand: Any, training: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = self.arguments[training]
        return (
            tuple(operand if value is OPERAND else value for value in args),
            {name: operand if value is OPERAND else value for name, value in kwargs.items()},
        )


@dataclass(eq=False, kw_only=True)
class Combine(Operation):
    """Arithmetic on two tensors, or joining tensors along a spatial axis. Their channels are tied."""

    function: Any
    operands: list[Operation | Tensor]  # A tensor is a constant, with as many axes as the result.
    options: dict[str, Any]

    def emit(self, part: Part, channels: Tensor) -> fx.Node:
        nodes = []
        for operand in self.operands:
            width = operand.shape[1] if isinstance(operand, Tensor) else operand.shape[0]
            own = channels if width > 1 else channels.new_zeros(1)
            is_constant = isinstance(operand, Tensor)
            nodes.append(part.builder.constant(operand[:, own]) if is_constant else part.gather(operand, own))  # type: ignore[arg-type, index]
        args = (nodes,) if self.function is torch.cat else tuple(nodes)
        return part.builder.graph.call_function(self.function, args, self.options)

    def widen(self, origins: list[Tensor], extra: int, protected: Tensor) -> Tensor:
        widest = max(origins, key=len)
        fixed = [operand.shape[1] for operand in self.operands if isinstance(operand, Tensor)]
        if any(width not in (1, len(widest)) for width in (*fixed, *map(len, origins))):
            raise refusal(self.node, "it joins channels that would grow with channels that cannot.")
        return widest


@dataclass(eq=False, kw_only=True)
class Concat(Operation):
    """Joining tensors along their channels."""

    def emit(self, part: Part, channels: Tensor) -> fx.Node:
        nodes = [part.node(source) for source in self.inputs if len(part.channels(source))]
        return nodes[0] if len(nodes) == 1 else part.builder.graph.call_function(torch.cat, (nodes, 1))

    def widen(self, origins: list[Tensor], extra: int, protected: Tensor) -> Tensor:
        shifted, offset = [], 0
        for source, origin in zip(self.inputs, origins, strict=True):
            shifted.append(torch.where(origin == NEW, NEW, origin + offset))
            offset += source.shape[0]
        return torch.cat(shifted)


@dataclass(eq=False, kw_only=True)
class Move(Operation):
    """Any chain of reshapes, permutations and slices that leaves each channel within one neuron."""

    # Where each element of the result stands in the flattened input; None for a plain reshape.
    elements: Tensor | None

    @property
    def is_noisy(self) -> bool:
        return self.inputs[0].is_noisy

    def emit(self, part: Part, channels: Tensor) -> fx.Node:
        source, builder = self.inputs[0], part.builder
        positions = math.prod(source.shape[1:])
        if self.elements is None:
            flat = part.node(source)
        else:
            elements = self.elements[channels].reshape(len(channels), -1)
            owners, offsets = elements // positions, elements % positions
            if self.shape[1:] == source.shape[1:] and (offsets == torch.arange(positions)).all():
                return part.gather(source, owners[:, 0])
            places = torch.searchsorted(part.channels(source), owners) * positions + offsets
            flat = builder.select(
                builder.graph.call_method("flatten", (part.node(source), 1)), places.flatten()
            )
        return builder.graph.call_method("reshape", (flat, -1, len(channels), *self.shape[1:]))

    def widen(self, origins: list[Tensor], extra: int, protected: Tensor) -> Tensor:
        copies, rest = divmod(self.shape[0], self.inputs[0].shape[0])
        if self.elements is None and not rest:
            return _repeat_origin(origins[0], copies)
        # A fixed selection of channels stays as it is; a trial run shows whether that holds.
        return torch.arange(self.shape[0])


def _repeat_origin(origin: Tensor, copies: int) -> Tensor:
    return torch.where(origin[:, None] == NEW, NEW, origin[:, None] * copies + torch.arange(copies)).flatten()
