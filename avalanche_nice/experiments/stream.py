"""Cutting raw examples into a class-incremental stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from avalanche.benchmarks import nc_benchmark
from torch import Tensor
from torch.utils.data import Dataset

from avalanche_nice.data.examples import (
    Examples,
    Source,
    check_no_lookalikes,
    in_natural_order,
    label_names,
)
from avalanche_nice.data.preprocessing import InputFormat, Scaling
from avalanche_nice.data.settings import DataSettings

MOST_DEFAULT_EPISODES = 10
# Held-out rows are the same for every run, so that seeds differ in training alone.
_SPLIT_SEED = 0


class ScaledRows(Dataset):
    """Some rows of a raw array. They stay raw, in memory or on disk, and are scaled as they are read."""

    def __init__(self, examples: Examples, rows: np.ndarray, names: Sequence[str], scaling: Scaling) -> None:
        self.inputs, self.rows, self.scaling = examples.inputs, rows, scaling
        self.labels = torch.tensor(pd.Index(names).get_indexer(examples.labels[rows]), dtype=torch.int64)
        self.targets: list[int] = self.labels.tolist()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.scaling.read(self.inputs, self.rows[index]), self.targets[index]

    def read_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        return self.scaling.read(self.inputs, self.rows[indices.numpy()]), self.labels[indices]


@dataclass(frozen=True)
class Stream:
    """Label k is `class_names[k]`, and labels are numbered in the order in which they are learned."""

    train: ScaledRows
    test: ScaledRows
    episodes: list[list[int]]
    class_names: list[str]
    input_format: InputFormat
    scaling: Scaling

    @property
    def example(self) -> Tensor:
        return self.train.read_batch(torch.arange(2))[0]

    def benchmark(self, joint: bool = False) -> Any:
        """An Avalanche benchmark of the episodes, or of one episode with all classes."""
        order = [label for classes in self.episodes for label in classes]
        episodes = [order] if joint else self.episodes
        return nc_benchmark(
            self.train,
            self.test,
            len(episodes),
            task_labels=False,
            fixed_class_order=order,
            per_exp_classes={index: len(classes) for index, classes in enumerate(episodes)},
        )


def make_stream(source: Source, settings: DataSettings, seed: int) -> Stream:
    """With a `validation_fraction`, the stream's test data is held-out training data."""
    episodes = plan_episodes(in_natural_order(set(source.train.labels)), settings, seed)
    names = [name for classes in episodes for name in classes]
    train, test = source.train, source.test or source.train
    if unseen := set(test.labels) - set(train.labels):
        raise ValueError(f"Class {min(unseen)!r} has test samples but no training samples.")
    train_rows, test_rows = rows_by_class(train, names), rows_by_class(test, names)
    if source.test is None:
        train_rows, test_rows = _hold_out(train_rows, settings.test_fraction)
    if settings.validation_fraction:
        test = train
        train_rows, test_rows = _hold_out(train_rows, settings.validation_fraction)
    kept_train = _first_rows(train_rows, episodes, settings.train_per_class, settings.train_per_episode)
    kept_test = _first_rows(test_rows, episodes, settings.test_per_class, None)
    scaling = Scaling.fitted(train.inputs, kept_train, settings.normalize)
    label_of = {name: label for label, name in enumerate(names)}
    return Stream(
        ScaledRows(train, kept_train, names, scaling),
        ScaledRows(test, kept_test, names, scaling),
        [[label_of[name] for name in classes] for classes in episodes],
        names,
        InputFormat.of(train),
        scaling,
    )


def plan_episodes(names: list[str], settings: DataSettings, seed: int) -> list[list[str]]:
    """The class names of each episode. Earlier episodes take the classes left over by an uneven cut."""
    check_no_lookalikes(names)
    if isinstance(settings.episodes, list):
        episodes = [label_names(classes).tolist() for classes in settings.episodes]
        listed = [name for classes in episodes for name in classes]
        for name in listed:
            if name not in names or listed.count(name) > 1:
                problem = "is listed twice" if name in names else f"is not among {', '.join(names[:30])}"
                raise ValueError(f"data.episodes: class {name!r} {problem}.")
    else:
        count = settings.episodes or min(MOST_DEFAULT_EPISODES, max(2, len(names) // 2))
        if count > len(names):
            raise ValueError(f"{len(names)} class(es) cannot fill {count} episodes; lower data.episodes.")
        episodes = [part.tolist() for part in np.array_split(np.array(names, dtype=object), count)]
    generator = np.random.default_rng(seed)
    if settings.class_order == "shuffled-episodes":
        return [episodes[index] for index in generator.permutation(len(episodes))]
    if settings.class_order == "shuffled":
        shuffled = iter(generator.permutation([name for classes in episodes for name in classes]).tolist())
        return [[next(shuffled) for _ in classes] for classes in episodes]
    return episodes


def rows_by_class(examples: Examples, names: Sequence[str]) -> dict[str, np.ndarray]:
    groups = pd.Series(examples.labels).groupby(examples.labels).indices
    return {name: groups.get(name, np.array([], dtype=int)) for name in names}


def _hold_out(
    rows: dict[str, np.ndarray], fraction: float
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each class keeps at least one row on either side, and splits the same whatever the other classes."""
    kept, held = {}, {}
    for name, own in rows.items():
        if len(own) < 2:
            raise ValueError(
                f"Class {name!r} has a single sample (number {own[0] + 1}), so none can be held out. "
                "Remove it, add samples, or check that the labels are classes."
            )
        count = min(len(own) - 1, max(1, math.floor(fraction * len(own) + 0.5)))
        order = np.random.default_rng([_SPLIT_SEED, int(own[0])]).permutation(own)
        held[name], kept[name] = np.sort(order[:count]), np.sort(order[count:])
    return kept, held


def _first_rows(
    rows: dict[str, np.ndarray], episodes: list[list[str]], per_class: int | None, per_episode: int | None
) -> np.ndarray:
    kept = []
    for classes in episodes:
        own = np.sort(np.concatenate([rows[name][:per_class] for name in classes]))[:per_episode]
        if len(own) == 0:
            raise ValueError(f"The episode of classes {', '.join(classes)} has no test samples.")
        if lost := [name for name in classes if len(rows[name]) and rows[name][0] > own[-1]]:
            raise ValueError(f"data.train_per_episode leaves no sample of {lost[0]!r}; use train_per_class.")
        kept.append(own)
    return np.sort(np.concatenate(kept))
