"""The authors' rule on `sleep/mnist` against a dense NumPy step loop; the default rule against training."""

import copy
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset
from torchvision.datasets import MNIST

from avalanche_nice.experiments.config.files import load_config
from avalanche_nice.experiments.config.schema import Config
from avalanche_nice.models.sleep_mlp import SleepMLP, rectified_error
from avalanche_nice.sleep import SleepSettings
from avalanche_nice.sleep.conversion import new_statistics, sleep_head
from avalanche_nice.sleep.head import Head, find_head
from avalanche_nice.sleep.observation import Observation, observe
from avalanche_nice.sleep.published import published_rules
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
    yield _against_awake_training(options)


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


def _against_awake_training(options: Options) -> Row:
    """All that the plugin does in the five episodes of `sleep/mnist-tuned`, against a bare training loop."""
    torch.manual_seed(0)
    config, settings = (
        load_config("sleep/mnist-tuned", ["model.hidden=[64,64]"] * options.quick),
        SleepSettings(steps=10 if options.quick else None),
    )
    model = config.model.resolved((1, 28, 28), 10).build((1, 28, 28))
    optimizer = torch.optim.SGD(model.parameters(), lr=config.lr, momentum=config.momentum)
    statistics, awake, asleep = new_statistics(settings), 0.0, 0.0
    for x, y in _episodes(config, options):
        began = time.process_time()
        _train(model, optimizer, cross_entropy, x, y, config)
        trained = time.process_time()
        head = find_head(model, x[:2])
        statistics.update(observation := observe(head, Samples(TensorDataset(x, y)), 256, False))
        sleep_head(head, statistics, observation, settings, settings.steps_after(0), np.random.default_rng(0))
        awake, asleep = awake + trained - began, asleep + time.process_time() - trained
    return Row(
        "Five phases of the default rule, in CPU time", "the awake training before them", awake, asleep
    )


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
    statistics, phases = InputStatistics(), []
    for episode, (x, y) in enumerate(_episodes(config, options)):
        _train(model, optimizer, rectified_error, x, y, config)
        head = find_head(model, x[:2])
        observation = observe(head, Samples(TensorDataset(x, y)), 256, True)
        statistics.update(observation)
        steps = settings.steps_after(episode) // shrink
        phases.append(Phase(copy.deepcopy(head), copy.deepcopy(statistics), observation, settings, steps))
        _sleep(phases[-1], head)
    return phases


def _train(
    model: nn.Module, optimizer: torch.optim.Optimizer, loss: Callable, x: Tensor, y: Tensor, config: Config
) -> None:
    for _ in range(config.epochs):
        for batch in torch.randperm(len(x)).split(config.batch_size):
            loss(model(x[batch]), y[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()


def _episodes(config: Config, options: Options) -> Iterator[tuple[Tensor, Tensor]]:
    x, y = _images(options)
    for episode in range(5):
        rows = (y // 2 == episode).nonzero()[: config.data.train_per_episode, 0]
        yield x[rows], y[rows]


def _images(options: Options) -> tuple[Tensor, Tensor]:
    if options.data_root is not None:
        mnist = MNIST(options.data_root, download=False)
        return mnist.data[:, None] / 255, mnist.targets
    # Noisy class patterns with about as much ink as a digit, inside an empty border.
    y = torch.arange(500 if options.quick else 25_000) % 10
    patterns = torch.nn.functional.pad(0.65 * torch.rand(10, 1, 20, 20) ** 1.5, (4, 4, 4, 4))
    return torch.bernoulli(patterns[y]), y
