"""The five sleep phases of `sleep/mnist`, stimulus included, against a dense NumPy step loop."""

import copy
import tracemalloc
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.utils.data import TensorDataset
from torchvision.datasets import MNIST

from avalanche_nice.experiments.config.files import load_config
from avalanche_nice.models.sleep_mlp import SleepMLP, rectified_error
from avalanche_nice.sleep import SleepSettings
from avalanche_nice.sleep.conversion import Observation, observe, sleep_head
from avalanche_nice.sleep.head import Head, find_head
from avalanche_nice.sleep.rules import published_rules
from avalanche_nice.sleep.stimulus import InputStatistics
from avalanche_nice.training.samples import Samples
from timings.common import Options, Row, seconds_of


@dataclass(frozen=True)
class Phase:
    """A network as awake training left it, with all that its sleep phase reads."""

    head: Head
    statistics: InputStatistics
    observation: Observation
    settings: SleepSettings
    steps: int


def run(options: Options) -> Iterator[Row]:
    phases = _awake_states(options)
    ours = _seconds_of_sleep(phases)
    dense = seconds_of(lambda: [dense_sleep(phase) for phase in phases])
    case = f"Five sleep phases, {sum(phase.steps for phase in phases):,} steps"
    yield Row(case, "dense NumPy step loop", dense, ours)

    longer = [replace(phase, steps=10 * phase.steps) for phase in phases]
    memory = f"peak memory {_peak_megabytes(longer[-1]):.0f} MB against {_peak_megabytes(phases[-1]):.0f} MB"
    yield Row(f"Ten times the steps ({memory})", "10 x our time above", 10 * ours, _seconds_of_sleep(longer))


def dense_sleep(phase: Phase) -> list[np.ndarray]:
    """One matrix-vector product for each layer and step, in float32, updating only the rows that fired."""
    weights = [layer.weight.detach().numpy().copy() for layer in phase.head.layers.values()]
    rules = published_rules(weights, phase.observation.peaks, phase.settings.per_layer(len(weights)))
    potentials = [np.zeros(len(matrix), np.float32) for matrix in weights]
    probabilities = 0.002 * phase.settings.input_rate * phase.statistics.mean.numpy().reshape(28, 28)
    side, rng = round(28 * phase.settings.window), np.random.default_rng(0)
    for top, left in rng.integers(29 - side, size=(phase.steps, 2)).tolist():
        image, window = np.zeros((28, 28), np.float32), np.s_[top : top + side, left : left + side]
        image[window] = rng.random((side, side)) < probabilities[window]
        spikes = image.ravel()
        for matrix, potential, rule in zip(weights, potentials, rules, strict=True):
            potential *= rule.decay
            potential += matrix @ spikes
            fired = potential >= rule.threshold
            if fired.any():
                potential[fired] = 0
                changes = np.where(spikes > 0, rule.increase, -rule.decrease).astype(np.float32)
                matrix[fired] += changes * 2 * expit(-rule.steepness * matrix[fired])
            spikes = fired.astype(np.float32)
    return weights


def _sleep(phase: Phase, head: Head) -> None:
    sleep_head(
        head, phase.statistics, phase.observation, phase.settings, phase.steps, np.random.default_rng(0)
    )


def _seconds_of_sleep(phases: list[Phase], repeats: int = 3) -> float:
    """Sleep changes the network, so each repeat gets copies, which are made off the clock."""
    copies = [[copy.deepcopy(phase.head) for phase in phases] for _ in range(repeats)]
    return seconds_of(lambda: list(map(_sleep, phases, copies.pop())), repeats)


def _peak_megabytes(phase: Phase) -> float:
    head = copy.deepcopy(phase.head)
    tracemalloc.start()
    try:
        _sleep(phase, head)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def _awake_states(options: Options) -> list[Phase]:
    torch.manual_seed(0)
    config = load_config("sleep/mnist")
    settings, shrink = SleepSettings(**config.settings["sleep"]), 50 if options.quick else 1
    model = SleepMLP(hidden=(64, 64) if options.quick else (1200, 1200))
    optimizer = torch.optim.SGD(model.parameters(), lr=config.lr, momentum=config.momentum)
    (x, y), statistics, phases = _images(options), InputStatistics(), []
    for episode in range(5):
        rows = (y // 2 == episode).nonzero()[: config.data.train_per_episode // shrink, 0]
        for _ in range(config.epochs):
            for batch in rows[torch.randperm(len(rows))].split(config.batch_size):
                optimizer.zero_grad()
                rectified_error(model(x[batch]), y[batch]).backward()
                optimizer.step()
        optimizer.zero_grad()
        head = find_head(model, x[:2])
        observation = observe(head, Samples(TensorDataset(x[rows], y[rows])), 256, statistics, True)
        steps = (settings.steps + episode * settings.extra_steps) // shrink
        phases.append(Phase(copy.deepcopy(head), copy.deepcopy(statistics), observation, settings, steps))
        _sleep(phases[-1], head)
    return phases


def _images(options: Options) -> tuple[Tensor, Tensor]:
    if options.data_root is not None:
        mnist = MNIST(options.data_root, download=False)
        return mnist.data[:, None] / 255, mnist.targets
    # Noisy class patterns with about as much ink as a digit, inside an empty border.
    y = torch.arange(500 if options.quick else 25_000) % 10
    patterns = torch.nn.functional.pad(0.65 * torch.rand(10, 1, 20, 20) ** 1.5, (4, 4, 4, 4))
    return torch.bernoulli(patterns[y]), y
