"""The authors' sleep phase: noise from one mean input, and a Hebbian rule with fixed constants."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from avalanche_nice.sleep.kernel import Rule, SpikingLayer
from avalanche_nice.sleep.layer import Layer, stretches
from avalanche_nice.sleep.settings import SleepSettings
from avalanche_nice.sleep.stimulus import Stimulus

_SILENT = Rule(threshold=np.inf, decay=0.0, increase=0.0, decrease=0.0, steepness=0.0)


def published_phase(
    layers: Sequence[Layer],
    stimulus: Stimulus,
    settings: SleepSettings,
    steps: int,
    probe: Tensor,
    peaks: Sequence[float],
    rng: np.random.Generator,
) -> list[Tensor]:
    """Change the weights of `layers` in place, and return how often each of their neurons fired.

    `probe` holds some inputs of the latest episode, and `peaks` each layer's largest activation on it.
    """
    totals = _input_totals(layers, probe, stimulus)
    weights = [layer.weights.numpy() for layer in layers]
    # A spike has no sign, so the weights of an input whose mean is negative change theirs for the phase.
    weights[0] *= stimulus.signs
    rules = published_rules(weights, peaks, settings.per_layer(len(layers)))
    spiking, threads = [SpikingLayer(matrix) for matrix in weights], torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        for stretch in stretches(layers, steps):
            spikes = stimulus.draw(len(stretch), rng)
            for layer, neurons, rule, total in zip(layers, spiking, rules, totals, strict=True):
                if layer.bias is not None and total > 0 and stretch.start == 0:
                    # A bias is a steady current, as strong against the spikes as against real inputs.
                    neurons.currents[:] = layer.bias.numpy() * spikes.per_step / total
                spikes = neurons.run(spikes, rule, pool.map if threads > 1 else map)
    weights[0] *= stimulus.signs
    return [torch.from_numpy(neurons.spike_counts) for neurons in spiking]


def published_rules(
    weights: Sequence[np.ndarray], peaks: Sequence[float], values: Sequence[dict[str, float]]
) -> list[Rule]:
    """Scale each layer by its largest weight or activation (`peaks`), as in the authors' code.

    Dividing the threshold by the layer's factor gives the same spikes as multiplying its input.
    """
    rules, previous = [], 1.0
    for matrix, peak, value in zip(weights, peaks, values, strict=True):
        largest = max(float(matrix.max()), peak)
        if largest <= 0:
            rules.append(_SILENT)
            continue
        previous = largest / previous
        threshold = value["thresholds"] * previous / value["scales"]
        rules.append(
            Rule(threshold, value["decay"], value["increase"], value["decrease"], value["steepness"])
        )
    return rules


def _input_totals(layers: Sequence[Layer], probe: Tensor, stimulus: Stimulus) -> list[float]:
    """The sum of each layer's inputs when the network is awake, on average."""
    totals = [float(np.abs(stimulus.mean).sum())]
    if all(layer.bias is None for layer in layers[1:]):
        return totals + [0.0] * (len(layers) - 1)
    x = probe.double()
    for layer in layers[:-1]:
        x = layer.gain * (x @ layer.weights.double().T + (0 if layer.bias is None else layer.bias)).relu()
        # Rounding to float32 drops the last bits, in which BLAS's thread count shows.
        totals.append(float(x.sum(1).mean().float()))
    return totals
