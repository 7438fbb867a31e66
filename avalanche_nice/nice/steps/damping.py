"""Learning from mature neurons that the new data drives far outside their range.

A mature batch norm keeps the statistics of its own episode. On unlike data its error compounds with depth:
shifted colours make DenseNet's last features hundreds of times their usual size, and steps on weights that
read them overshoot. So those weights start smaller, and are trained as if the neuron had its usual size.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from avalanche_nice.neurons.catalogue import BATCH_NORMS
from avalanche_nice.neurons.graph import NeuronGraph
from avalanche_nice.neurons.pieces import Piece, SparsePiece
from avalanche_nice.neurons.slicing import Readout, frozen_slice
from avalanche_nice.nice.ages import SPARE
from avalanche_nice.nice.episode import EpisodeData
from avalanche_nice.training.randomness import preserved_randomness

# Up to this many times its usual size, a neuron is read as it is.
TOLERATED_DRIFT = 4
_SAMPLES = 64


class Damping:
    """A factor for each column of a layer's weight. All are powers of two, so scaling rounds nothing."""

    def __init__(self, data: EpisodeData) -> None:
        drift = _drift(data)
        factors = torch.where(drift > TOLERATED_DRIFT, torch.exp2(-drift.log2().round()), 1)
        by_layer = {layer.name: factors[layer.inputs[0].labels] for layer in data.graph.weighted}
        self._columns = {name: columns for name, columns in by_layer.items() if (columns < 1).any()}

    @torch.no_grad()
    def shrink_spare_weights(self, graph: NeuronGraph, ages: Tensor) -> None:
        factors = self.factors(graph)
        for layer in graph.weighted:
            if (weight := layer.module.weight) in factors:
                rows = (ages[layer.labels] == SPARE).to(weight.device)
                weight[rows] *= factors[weight][rows]

    def factors(self, graph: NeuronGraph) -> dict[Tensor, Tensor]:
        """For each weight that reads a drifted neuron, a tensor of its shape."""
        factors = {}
        for layer in graph.weighted:
            if layer.name in self._columns:
                weight = layer.module.weight
                by_group = (
                    self._columns[layer.name].to(weight).view(layer.groups, 1, -1, *[1] * (weight.ndim - 2))
                )
                factors[weight] = by_group.expand(-1, len(weight) // layer.groups, *weight.shape[1:]).flatten(
                    0, 1
                )
        return factors


class DampedWeights:
    """Shows an optimizer, between `enter` and `leave`, the weights and gradients of usual-sized neurons."""

    def __init__(self, factors: dict[Tensor, Tensor]) -> None:
        self._factors = factors

    @classmethod
    @torch.no_grad()
    def of_pieces(
        cls, factors: dict[Tensor, Tensor], pieces: Iterable[Piece | SparsePiece]
    ) -> "DampedWeights":
        """For the stand-ins of a slice."""
        own = {}
        for piece in pieces:
            if piece.full in factors:
                own[piece.small] = torch.ones_like(piece.small)
                replace(piece, full=factors[piece.full], small=own[piece.small]).read()
        return cls(own)

    def enter(self) -> None:
        for weight, factor in self._factors.items():
            weight.data.div_(factor)
            if weight.grad is not None:
                weight.grad.mul_(factor)

    def leave(self) -> None:
        for weight, factor in self._factors.items():
            weight.data.mul_(factor)


class _MeanSquare(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], -1).square().mean(2)


@torch.no_grad()
def _drift(data: EpisodeData) -> Tensor:
    """For each neuron, its batch norms' results on this data as a multiple of their size on its own."""
    graph, mature = data.graph, data.network.readable
    norms = [
        each
        for each in graph.parametric
        if isinstance(each.module, BATCH_NORMS) and mature[each.labels].any()
    ]
    found, usual = torch.zeros(2, len(mature))
    if not norms:
        return found
    readouts = [Readout(norm, mature[norm.labels].nonzero()[:, 0], _MeanSquare()) for norm in norms]
    rows = torch.linspace(0, len(data.samples) - 1, min(_SAMPLES, len(data.samples))).long()
    with preserved_randomness():
        module = frozen_slice(graph, mature, readouts).module
        results = [module(*data.inlets(chunk)) for chunk in data.passes(rows)]
    for norm, readout, *parts in zip(norms, readouts, *results, strict=True):
        own = (
            norm.module.weight.square() + norm.module.bias.square()
            if norm.module.affine
            else torch.ones(norm.shape[0])
        )
        neurons = norm.labels[readout.channels]
        found.scatter_reduce_(0, neurons, torch.cat(parts).mean(0).float().cpu(), "amax")
        usual.scatter_reduce_(0, neurons, own.float().cpu()[readout.channels], "amax")
    return (found / usual).sqrt().nan_to_num(nan=1, posinf=1)
