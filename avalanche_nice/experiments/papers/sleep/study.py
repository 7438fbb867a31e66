"""Running a config's `sleep` method while keeping the network as it was after each phase."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from avalanche.benchmarks import CLExperience
from avalanche.core import SupervisedPlugin
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

from avalanche_nice.experiments.config.files import load_config
from avalanche_nice.experiments.config.plan import Run, plan_runs
from avalanche_nice.experiments.reporting.figures import as_png
from avalanche_nice.experiments.running.folder import spreadsheet_csv
from avalanche_nice.experiments.running.learning import start
from avalanche_nice.experiments.stream import ScaledRows
from avalanche_nice.strategies.sleep import Sleep
from avalanche_nice.training.checks import evaluating


@dataclass(frozen=True)
class Finding:
    """`summary` is short enough to print; `tables` hold each replicate's numbers."""

    summary: pd.DataFrame
    tables: dict[str, pd.DataFrame]
    figure: Figure

    def files(self) -> dict[str, str | bytes]:
        tables = {"summary": self.summary.reset_index(), **self.tables}
        texts = {f"{name}.csv": spreadsheet_csv(table) for name, table in tables.items()}
        return {**texts, "figure.png": as_png(self.figure)}


@dataclass(frozen=True)
class Replicate:
    """One seed's networks and test data; the paper calls it a trial.

    `models` has the key T1 after the first awake training, S1 after its sleep, and so on.
    """

    seed: int
    models: dict[str, nn.Module]
    x: Tensor
    y: Tensor
    episodes: list[list[int]]
    class_names: list[str]

    @property
    def around_last_sleep(self) -> dict[str, nn.Module]:
        return dict(zip(("before sleep", "after sleep"), [*self.models.values()][-2:], strict=True))

    def accuracy(self, predictions: Tensor, classes: Sequence[int] | None = None) -> float:
        rows = slice(None) if classes is None else torch.isin(self.y, torch.tensor(classes))
        return 100 * float((predictions == self.y)[rows].double().mean())


@dataclass(frozen=True)
class Study:
    """A config with the user's changes. `n_seeds` replaces its seeds with 0, 1, ..."""

    config: str
    overrides: Sequence[str] = ()
    n_seeds: int | None = None
    device: str = "cpu"
    changes: Mapping[str, Any] = field(default_factory=dict)

    def replicates(self, *fixed: str, n_episodes: int | None = None) -> Iterator[Replicate]:
        """An experiment's `fixed` KEY=VALUE pairs beat the user's. `n_episodes` stops training early."""
        seeds = [f"seeds={[*range(self.n_seeds)]}"] if self.n_seeds else []
        overrides = [*self.overrides, *fixed, *seeds, "methods=[sleep]"]
        runs = plan_runs(load_config(self.config, overrides, self.changes), self.device)
        for run in tqdm(runs, unit="seed", leave=False, disable=None):
            yield _replicate(run, self.device, n_episodes)


def train_with_snapshots(strategy: Sleep, experiences: Sequence[CLExperience]) -> dict[str, nn.Module]:
    """Train a `Sleep` strategy, and return a CPU copy of its model after each awake and sleep phase."""
    snapshots = _Snapshots()
    strategy.plugins.insert(0, snapshots)
    for number, experience in enumerate(experiences, 1):
        strategy.sleep_plugin.reports = []
        strategy.train(experience)
        if strategy.sleep_plugin.reports:
            snapshots.take(f"S{number}", strategy.model)
    return snapshots.models


def predictions_of(model: nn.Module, x: Tensor) -> Tensor:
    with evaluating(model):
        return torch.cat([model(batch).argmax(1) for batch in x.split(1024)])


class _Snapshots(SupervisedPlugin):
    def __init__(self) -> None:
        super().__init__()
        self.models: dict[str, nn.Module] = {}

    def take(self, phase: str, model: nn.Module) -> None:
        self.models[phase] = copy.deepcopy(model).cpu()

    def after_training_exp(self, strategy: Sleep, **kwargs: Any) -> None:
        self.take(f"T{len(strategy.episode_classes)}", strategy.model)


def _replicate(run: Run, device: str, n_episodes: int | None) -> Replicate:
    stream = run.stream()
    experiences = [*stream.benchmark().train_stream][:n_episodes]
    models = train_with_snapshots(start(run, stream, device), experiences)
    if f"S{len(experiences)}" not in models:
        raise ValueError("This experiment needs a sleep phase after each episode; use when=each.")
    return Replicate(run.seed, models, *_tensors(stream.test), stream.episodes, stream.class_names)


def _tensors(rows: ScaledRows) -> tuple[Tensor, Tensor]:
    return rows.read_batch(torch.arange(len(rows)))
