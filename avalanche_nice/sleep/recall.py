"""The default sleep phase: the network dreams of each class, as spiking neurons under two local rules.

A dream is noise around a class's mean. A neuron integrates its drive through the dream, and fires once for
each threshold's worth of charge. First the hidden neurons find their set points (homeostasis). Then the
output neurons compete for each dream while that of its class is cued, and when another one wins::

    weights of the cued neuron += step * trace of the input spikes
    weights of the winner      -= step * trace of the input spikes

No error travels between layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from avalanche_nice.sleep.dreams import ClassStatistics
from avalanche_nice.sleep.kernel import compiled
from avalanche_nice.sleep.layer import Layer, stretches
from avalanche_nice.sleep.settings import SleepSettings

DREAM_SECONDS = 0.02
# The dreams on which neurons find their set points, unless there are more classes.
SETTLING_DREAMS = 512
# The first step's effect on an output's drive, and the noise in that drive, in units of the outputs' spread.
STEP, NOISE = 0.6, 0.1
# The energy that inhibition leaves to the pattern which all dreams share, relative to the rest of a trace.
COMMON_SHARE = 0.25


def recall_phase(
    layers: Sequence[Layer],
    statistics: ClassStatistics,
    settings: SleepSettings,
    steps: int,
    generator: torch.Generator,
) -> list[Tensor]:
    """Change `layers` in place over `steps` dreams, and return how often each of their neurons fired."""
    *hidden, output = layers
    values, n_classes = settings.per_layer(len(layers)), len(statistics.labels)
    typical_spikes = settings.input_rate * DREAM_SECONDS

    x = statistics.dream(torch.arange(max(SETTLING_DREAMS, n_classes)) % n_classes, generator)
    # An input has two channels, for values above and below its mean. The mean itself is a steady current.
    rest = x.mean(0)
    populations = [Neurons.tuned_to(x - rest, typical_spikes)]
    x = rest + populations[0].transmit(x - rest, generator)
    for layer, value in zip(hidden, values, strict=False):
        x = settle(layer, x, value["activity"], value["depression"], value["potentiation"])
        populations.append(Neurons.tuned_to(x, typical_spikes))
        x = populations[-1].transmit(x, generator)
    competition = Competition(output, x, values[-1]["depression"], values[-1]["potentiation"])

    for stretch in stretches(layers, steps):
        times = torch.arange(stretch.start, stretch.stop)
        rows = (times % n_classes)[torch.randperm(len(times), generator=generator)]
        x = populations[0].transmit(statistics.dream(rows, generator).sub_(rest), generator).add_(rest)
        for layer, neurons in zip(hidden, populations[1:], strict=True):
            x = neurons.transmit(layer.output(x), generator)
        competition.run(x, statistics.labels[rows], 1 - times / steps, generator)
    competition.end()
    return [*(neurons.spike_counts for neurons in populations[1:]), competition.spike_counts]


@dataclass
class Neurons:
    """Integrate-and-fire neurons without a leak, from whose potential a spike takes one threshold."""

    thresholds: Tensor
    spike_counts: Tensor

    @classmethod
    def tuned_to(cls, charges: Tensor, typical_spikes: float) -> "Neurons":
        """Each neuron answers its typical charge, of those in (dream, neuron), with that many spikes."""
        typical = charges.square().sum(0) / charges.abs().sum(0)
        thresholds = torch.where(typical > 0, typical / typical_spikes, 1.0)
        return cls(thresholds, torch.zeros(len(thresholds), dtype=torch.int64))

    def transmit(self, charges: Tensor, generator: torch.Generator) -> Tensor:
        """Fire, from a random potential at the start of each dream. A spike passes on one threshold."""
        potentials = torch.rand(charges.shape, generator=generator, dtype=torch.float32)
        spikes = potentials.addcdiv_(charges, self.thresholds).floor_()
        self.spike_counts += spikes.sum(0).long()
        return spikes.mul_(self.thresholds)


def settle(layer: Layer, x: Tensor, activity: float, depression: float, potentiation: float) -> Tensor:
    """Homeostasis: each neuron comes to fire in `activity` of the dreams `x`. Return the layer's new output.

    Training on new classes alone silences many neurons, and lets a few drown the others.
    """
    drive = layer.drive(x)
    excess = drive.kthvalue(max(1, round((1 - activity) * len(x))), dim=0).values
    excess *= torch.where(excess > 0, min(1, depression), min(1, depression * potentiation))
    if layer.bias is not None:
        layer.bias.sub_(excess)
    elif (common := x @ x.mean(0)).any():
        # The nearest thing to a bias: the inputs' mean pattern, at the size that brings it closest to 1.
        layer.weights.addr_(excess, x.mean(0) * common.mean() / common.square().mean(), alpha=-1)
    # Synaptic scaling takes the spread of each neuron's drive halfway to the layer's median.
    spread = drive.std(0)
    factors = (spread.median() / spread) ** (min(1, depression) / 2)
    factors = torch.where(factors.isfinite() & (factors > 0), factors, 1.0)
    layer.weights.mul_(factors[:, None])
    if layer.bias is not None:
        layer.bias.mul_(factors)
    return layer.output(x)


class Competition:
    """The output layer as a winner-take-all circuit, whose constants are measured on the inputs `x`."""

    def __init__(self, layer: Layer, x: Tensor, depression: float, potentiation: float) -> None:
        self.layer = layer
        self.spike_counts = torch.zeros(len(layer.weights), dtype=torch.int64)
        # A bias is the weight of one more input, which is always on and as strong as all the others.
        self.always_on = float(x.square().sum(1).mean().sqrt()) or 1.0
        bias = [] if layer.bias is None else [layer.bias[:, None] / self.always_on]
        self.weights = torch.cat([layer.weights, *bias], 1)
        self.x = x = self._with_bias(x)
        self.common = torch.nn.functional.normalize(x.mean(0), dim=0, eps=1e-30)
        along = x @ self.common
        shared = float(along.square().mean())
        distinct = float(x.addr(along, self.common, alpha=-1).square().sum(1).mean())
        self.inhibition = max(0.0, 1 - COMMON_SHARE * distinct / shared) if shared else 0.0
        spread, energy = self._spread() or 1.0, distinct + (1 - self.inhibition) * shared
        self.noise = NOISE * spread
        self.loss = depression * STEP * spread / energy if energy else 0.0
        self.gain = potentiation * self.loss

    def run(self, x: Tensor, cues: Tensor, plasticity: Tensor, generator: torch.Generator) -> None:
        """One dream for each row of `x`. `plasticity` falls from 1 to 0 over the phase."""
        x = self._with_bias(x)
        traces = x.addr(x @ self.common, self.common, alpha=-self.inhibition).mul_(plasticity[:, None])
        noise = self.noise * torch.randn(
            (len(x), len(self.weights)), generator=generator, dtype=torch.float32
        )
        arrays = (each.numpy() for each in (self.weights, x, traces, noise, cues, self.spike_counts))
        _compete(*arrays, np.float32(self.gain), np.float32(self.loss))

    def end(self) -> None:
        """Scale the outputs down to a spread of 1, which changes no answer.

        A confident network would meet the next episode with gradients that silence its hidden layers.
        """
        if self.loss:
            weights = self.weights / max(1.0, self._spread())
            self.layer.weights.copy_(weights[:, : self.layer.weights.shape[1]])
            if self.layer.bias is not None:
                self.layer.bias.copy_(weights[:, -1] * self.always_on)

    def _with_bias(self, x: Tensor) -> Tensor:
        return x if self.layer.bias is None else torch.nn.functional.pad(x, (0, 1), value=self.always_on)

    def _spread(self) -> float:
        return float((self.x @ self.weights.T).std(1, correction=0).mean())


@partial(compiled, fastmath={"reassoc", "contract"})
def _compete(
    weights: np.ndarray,
    inputs: np.ndarray,
    traces: np.ndarray,
    noise: np.ndarray,
    cues: np.ndarray,
    spike_counts: np.ndarray,
    gain: np.float32,
    loss: np.float32,
) -> None:
    potentials = np.empty(len(weights), np.float32)
    for dream, cue in enumerate(cues):
        for j in range(len(weights)):
            potential = noise[dream, j]
            for i in range(weights.shape[1]):
                potential += weights[j, i] * inputs[dream, i]
            potentials[j] = potential
        winner = potentials.argmax()
        spike_counts[winner] += 1
        if winner != cue:
            for i in range(weights.shape[1]):
                weights[cue, i] += gain * traces[dream, i]
                weights[winner, i] -= loss * traces[dream, i]
