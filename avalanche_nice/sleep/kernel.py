"""One layer of integrate-and-fire neurons with the authors' rule, compiled by numba.

At each step, for each neuron::

    v = decay * v + weights @ spikes + current
    if v >= threshold:
        v = 0
        weights += (increase where the input spiked, -decrease elsewhere) * g(weights)

with `g(w) = 2 / (1 + exp(steepness * w))`. Nothing feeds back, so a neuron's history depends only on its
own row and on the input spikes. Blocks of neurons therefore run through time on their own, in any order
and on any thread, and add up only the columns that spiked.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import njit

# The transposed weights of one block stay in a core's second-level cache.
BLOCK = 128


class Spikes(NamedTuple):
    """The neurons that spiked at step t are `neurons[starts[t]:starts[t + 1]]`."""

    starts: np.ndarray
    neurons: np.ndarray

    @property
    def steps(self) -> int:
        return len(self.starts) - 1

    @property
    def per_step(self) -> float:
        return len(self.neurons) / self.steps


class Rule(NamedTuple):
    """The constants of one layer, with a positive threshold in the units of its weights."""

    threshold: float
    decay: float
    increase: float
    decrease: float
    steepness: float


class SpikingLayer:
    """Keeps the potentials between stretches of time, and changes the float32 `weights` in place."""

    def __init__(self, weights: np.ndarray) -> None:
        n_neurons, n_inputs = weights.shape
        n_blocks = -(-n_neurons // BLOCK)
        self.weights = weights
        self.spike_counts = np.zeros(n_neurons, np.int64)
        # The neurons that pad the last block have no weights and no current, so they never fire.
        self._potentials = _aligned_zeros((n_blocks, BLOCK))
        self._currents = _aligned_zeros((n_blocks, BLOCK))
        self._columns = _aligned_zeros((n_blocks, n_inputs, BLOCK))
        self.currents = self._currents.reshape(-1)[:n_neurons]
        _transpose_blocks(weights, self._columns)

    def run(self, inputs: Spikes, rule: Rule, map_blocks: Callable[..., Iterable] = map) -> Spikes:
        """Advance through the steps of `inputs` and return the layer's own spikes.

        `map_blocks` may be a thread pool's `map`: the compiled code releases the GIL.
        """
        constants = np.array(rule, np.float32)

        def run_block(block: int) -> np.ndarray:
            first = block * BLOCK
            state = self._columns[block], self._potentials[block], self._currents[block]
            events = _run_block(self.weights[first : first + BLOCK], *state, *inputs, constants)
            return events + np.array([0, first])

        events = np.concatenate(list(map_blocks(run_block, range(len(self._columns)))))
        steps, neurons = events[np.argsort(events[:, 0], kind="stable")].T
        self.spike_counts += np.bincount(neurons, minlength=len(self.spike_counts))
        per_step = np.bincount(steps + 1, minlength=len(inputs.starts))
        return Spikes(np.cumsum(per_step), neurons.astype(np.uint32))


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiled at the first call and kept on disk, or by each process if numba can write nowhere."""
    try:
        return njit(function, cache=True, nogil=True, **options)
    except RuntimeError:
        return njit(function, nogil=True, **options)


def _aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Start on a cache line: a vector load that straddles two lines costs double."""
    size = int(np.prod(shape))
    buffer = np.zeros(size + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + size].reshape(shape)


@compiled
def _transpose_blocks(weights: np.ndarray, columns: np.ndarray) -> None:
    for first in range(0, len(weights), 16):
        rows = weights[first : first + 16]
        target = columns[first // BLOCK, :, first % BLOCK :]
        for i in range(rows.shape[1]):
            for j in range(len(rows)):
                target[i, j] = rows[j, i]


@compiled
def _run_block(
    rows: np.ndarray,
    columns: np.ndarray,
    potentials: np.ndarray,
    currents: np.ndarray,
    starts: np.ndarray,
    inputs: np.ndarray,
    constants: np.ndarray,
) -> np.ndarray:
    """Return one (step, neuron) row per spike. `columns` is kept equal to the transpose of `rows`."""
    threshold, decay, increase, decrease, steepness = constants
    n_steps = len(starts) - 1
    events = np.empty((n_steps * len(rows), 2), np.int32)
    n_events = 0
    changes = np.full(rows.shape[1], -decrease, np.float32)
    for step in range(n_steps):
        start, end = starts[step], starts[step + 1]
        _integrate(potentials, columns, currents, inputs, start, end, decay)
        fired = False
        for j in range(BLOCK):
            fired |= potentials[j] >= threshold
        if not fired:
            continue
        for k in range(start, end):
            changes[inputs[k]] = increase
        for j in range(len(rows)):
            if potentials[j] >= threshold:
                potentials[j] = 0
                _update_row(rows[j], changes, steepness)
                for i in range(len(changes)):
                    columns[i, j] = rows[j, i]
                events[n_events, 0], events[n_events, 1] = step, j
                n_events += 1
        for k in range(start, end):
            changes[inputs[k]] = -decrease
    return events[:n_events].copy()


@njit(inline="always")
def _integrate(
    potentials: np.ndarray,
    columns: np.ndarray,
    currents: np.ndarray,
    inputs: np.ndarray,
    start: int,
    end: int,
    decay: np.float32,
) -> None:
    for j in range(BLOCK):
        potentials[j] = decay * potentials[j] + currents[j]
    # Four columns a pass: the potentials are loaded and stored a quarter as often.
    rest = end - (end - start) % 4
    for k in range(start, rest, 4):
        a, b, c, d = inputs[k], inputs[k + 1], inputs[k + 2], inputs[k + 3]
        for j in range(BLOCK):
            potentials[j] += (columns[a, j] + columns[b, j]) + (columns[c, j] + columns[d, j])
    for k in range(rest, end):
        a = inputs[k]
        for j in range(BLOCK):
            potentials[j] += columns[a, j]


@partial(compiled, error_model="numpy")
def _update_row(row: np.ndarray, changes: np.ndarray, steepness: np.float32) -> None:
    one = np.float32(1)
    for i in range(len(row)):
        # exp(x) as exp(x / 64) ** 64, to a relative 1e-5: a call to the C library would not vectorise.
        x = min(max(steepness * row[i], np.float32(-24)), np.float32(24)) * np.float32(1 / 64)
        power = one
        for term in range(6, 0, -1):
            power = one + power * x * np.float32(1 / term)
        for _ in range(6):
            power *= power
        row[i] += changes[i] * np.float32(2) / (one + power)
