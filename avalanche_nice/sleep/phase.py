"""One sleep phase of a chain of layers, on NumPy arrays."""

import copy
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from avalanche_nice.sleep.kernel import SpikingLayer
from avalanche_nice.sleep.layer import LayerArrays, keep_activity
from avalanche_nice.sleep.rules import CALIBRATION_STEPS, SILENT, Calibration, published_rules
from avalanche_nice.sleep.settings import SleepSettings
from avalanche_nice.sleep.stimulus import Stimulus

# Depression silences the neurons that fire, so calibrated thresholds are set this many times a phase.
ROUNDS = 4
# Time passes in stretches of at most this many steps x neurons, so a longer phase needs no more memory.
STRETCH_CELLS = 2**23


def run_phase(
    layers: Sequence[LayerArrays],
    stimulus: Stimulus,
    settings: SleepSettings,
    *,
    steps: int,
    probe: np.ndarray,
    peaks: Sequence[float],
    rng: np.random.Generator,
    threads: int = 1,
) -> list[np.ndarray]:
    """Change `layers` in place, and return how often each of their neurons fired.

    `probe` holds some inputs of the latest episode, and `peaks` each layer's largest activation on it.
    """
    values = settings.per_layer(len(layers))
    first = layers[0]
    # The network is rewritten to read x - floor, which is seldom negative; its first bias takes the rest.
    offset = _times(first.weights, stimulus.floor)
    biases = [np.zeros(len(layer.weights)) + (0 if layer.bias is None else layer.bias) for layer in layers]
    biases[0] += offset
    heights = probe - stimulus.floor
    kept_shares = [value.get("kept_activity", 0) for value in values]
    awake = [
        copy.deepcopy(layer) if share else layer for layer, share in zip(layers, kept_shares, strict=True)
    ]

    spiking = [SpikingLayer(layer.weights) for layer in layers]
    if settings.is_calibrated:
        rounds, rules = ROUNDS, [SILENT] * len(layers)
        calibrations = [
            Calibration(neurons, value, steps, adapts_bias=layer is layers[-1] and layer.bias is not None)
            for layer, neurons, value in zip(layers, spiking, values, strict=True)
        ]
    else:
        rounds, rules = 1, published_rules([layer.weights for layer in layers], peaks, values)
        calibrations = []
    widest = max(max(layer.weights.shape) for layer in layers)
    longest = max(CALIBRATION_STEPS, STRETCH_CELLS // widest)

    with ThreadPoolExecutor(threads) as pool:
        for round_steps in _split(steps, -(-steps // rounds)):
            totals = _input_totals(layers, biases, heights, stimulus)
            spikes_per_unit = [0.0] * len(layers)
            fired_before = spiking[-1].spike_counts.copy()
            for position, stretch in enumerate(_split(round_steps, longest)):
                spikes = stimulus.draw(stretch, rng)
                for k, neurons in enumerate(spiking):
                    if position == 0:
                        # A bias is a steady current, as strong against the spikes as against real inputs.
                        spikes_per_unit[k] = spikes.per_step / totals[k] if totals[k] > 0 else 0.0
                        neurons.currents[:] = biases[k] * spikes_per_unit[k]
                        if calibrations:
                            rules[k] = calibrations[k].next_rule(spikes)
                    spikes = neurons.run(spikes, rules[k], pool.map if threads > 1 else map)
            if spikes_per_unit[-1]:
                fired = spiking[-1].spike_counts - fired_before
                biases[-1] -= fired * rules[-1].fatigue / spikes_per_unit[-1]

    if first.bias is None and stimulus.floor.any():
        _restore_offset(first.weights, offset, stimulus)
    biases[0] -= _times(first.weights, stimulus.floor)
    for layer, bias in zip(layers, biases, strict=True):
        if layer.bias is not None:
            layer.bias[:] = bias
    keep_activity(layers, awake, probe, kept_shares)
    return [neurons.spike_counts for neurons in spiking]


def _split(total: int, longest: int) -> Iterator[int]:
    return (min(longest, total - done) for done in range(0, total, longest))


def _times(weights: np.ndarray, vector: np.ndarray) -> np.ndarray:
    # Not BLAS, whose rounding depends on the number of threads.
    return np.einsum("ji,i->j", weights, vector)


def _input_totals(
    layers: Sequence[LayerArrays], biases: Sequence[np.ndarray], probe: np.ndarray, stimulus: Stimulus
) -> list[float]:
    """The sum of each layer's inputs when the network is awake, on average."""
    totals = [float(np.maximum(stimulus.mean - stimulus.floor, 0).sum())]
    if all(layer.bias is None for layer in layers[1:]):
        return totals + [0.0] * (len(layers) - 1)
    x = probe.astype(np.float64)
    for layer, bias in zip(layers[:-1], biases, strict=False):
        x = layer.gain * np.maximum(x @ layer.weights.T + bias, 0)
        # Rounding to float32 drops the last bits, in which BLAS's thread count shows.
        totals.append(float(np.float32(x.sum(1).mean())))
    return totals


def _restore_offset(weights: np.ndarray, offset: np.ndarray, stimulus: Stimulus) -> None:
    """With no bias to cancel the change in `weights @ floor`, cancel it along the mean input."""
    mean, floor = stimulus.mean, stimulus.floor
    # The second term limits the correction for centred inputs, whose mean is too short to carry it.
    direction = mean / (np.square(mean).sum() + 0.1 * np.square(floor).sum())
    weights += np.outer(offset - _times(weights, floor), direction)
