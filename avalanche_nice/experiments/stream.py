"""Split and scaled data as a stream for Avalanche."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLExperience, NCScenario, benchmark_from_datasets, with_classes_timeline
from torch import Tensor

from avalanche_nice.data.examples import Source, listed
from avalanche_nice.data.formats import InputFormat
from avalanche_nice.data.scaling import ScaledRows, Scaling
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.splits import Rows, Split
from avalanche_nice.experiments.scenarios import Scenario, Shift, cut, in_batches, shifts
from avalanche_nice.strategies.internals import as_benchmark_dataset


@dataclass(frozen=True)
class Stream:
    """Label k is `class_names[k]`, and labels are numbered in the order in which they are learned."""

    train: ScaledRows
    test: ScaledRows
    episodes: list[list[int]]
    class_names: list[str]
    input_format: InputFormat
    scaling: Scaling
    split: Split

    @classmethod
    def of(cls, split: Split, names: list[str], input_format: InputFormat, scaling: Scaling) -> "Stream":
        """`names` lists all classes by label. Without test rows, the training rows stand in."""
        label_of = {name: label for label, name in enumerate(names)}
        episodes = [[label_of[name] for name in classes] for classes in split.episodes]
        train, test = (ScaledRows(rows, names, scaling) for rows in (split.train, split.test or split.train))
        return cls(train, test, episodes, names, input_format, scaling, split)

    @property
    def example(self) -> Tensor:
        return self.train.read_batch(torch.arange(2))[0]

    def benchmark(self, joint: bool = False) -> NCScenario:
        """An Avalanche benchmark of the episodes, or of one episode with all classes."""
        order = [label for classes in self.episodes for label in classes]
        episodes = [order] if joint else self.episodes
        train, test = as_benchmark_dataset(self.train, "train"), as_benchmark_dataset(self.test, "eval")
        # Avalanche looks up every class in the test data, which may lack some.
        for label in order:
            test.targets.val_to_idx.setdefault(label, [])
        return NCScenario(
            train,
            test,
            len(episodes),
            task_labels=False,
            fixed_class_order=order,
            per_experience_classes={index: len(classes) for index, classes in enumerate(episodes)},
        )

    def lessons(self, benchmark: Any) -> list[list[CLExperience]]:
        """The training experiences of this stream's `benchmark` that lie between one scoring and the next."""
        return [[experience] for experience in benchmark.train_stream]

    def count_tests(self, n_episodes: int) -> int:
        """How many test experiences hold what these first episodes teach, each sample once."""
        return n_episodes


@dataclass(frozen=True)
class OpenStream(Stream):
    """Classes return, so `episodes` may overlap. Each episode has its experiences and its new test rows."""

    batches: Sequence[Sequence[ScaledRows]]
    tests: Sequence[ScaledRows]

    def benchmark(self, joint: bool = False) -> Any:
        train = [as_benchmark_dataset(rows, "train") for episode in self.batches for rows in episode]
        tests = [as_benchmark_dataset(rows, "eval") for rows in self.tests if len(rows)]
        train = [reduce(lambda a, b: a.concat(b), train)] if joint else train
        # Avalanche's `dataset_benchmark` takes time that grows with the square of the experiences.
        benchmark = with_classes_timeline(benchmark_from_datasets(train=train, test=tests))
        for experience in (*benchmark.train_stream, *benchmark.test_stream):
            experience.task_label, experience.task_labels = 0, [0]  # Some of its strategies ask.
        return benchmark

    def lessons(self, benchmark: Any) -> list[list[CLExperience]]:
        experiences = iter(benchmark.train_stream)
        return [[next(experiences) for _ in episode] for episode in self.batches]

    def count_tests(self, n_episodes: int) -> int:
        return sum(len(rows) > 0 for rows in self.tests[:n_episodes])


class ShiftedRows(ScaledRows):
    def __init__(self, rows: Rows, names: Sequence[str], scaling: Scaling, shift: Shift) -> None:
        super().__init__(rows, names, scaling)
        self.shift = shift

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        x, label = super().__getitem__(index)
        return self.shift(x[None])[0], label

    def read_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        x, labels = super().read_batch(indices)
        return self.shift(x), labels


def make_stream(
    source: Source, settings: DataSettings, seed: int, joint: bool = False, scenario: Scenario | None = None
) -> Stream:
    """`joint` is for a method that sees all episodes at once, and so may be scaled by all of them."""
    scenario = scenario or Scenario()
    split, parts = cut(source, settings, scenario, seed)
    scaling = Scaling.before_training(source, split, settings.normalize, joint)
    plain = Stream.of(split, split.class_names, InputFormat.of(source.train), scaling)
    return _opened(plain, parts, scenario, seed) if scenario.repeats_classes else plain


def _opened(plain: Stream, parts: list[Rows], scenario: Scenario, seed: int) -> OpenStream:
    names, test, generator = plain.class_names, plain.split.test, np.random.default_rng(seed)
    assert test is not None
    episodes, batches, tests, seen = [], [], [], set[str]()
    domains = shifts(scenario, len(parts), plain.input_format.shape, plain.scaling, seed)
    for rows, shift in zip(parts, domains, strict=True):
        dataset = partial(ShiftedRows, names=names, scaling=plain.scaling, shift=shift)
        own = set(rows.labels)
        if own.isdisjoint(test.labels):
            raise ValueError(
                f"The episode of classes {listed(sorted(own), 30)} has no test samples; add some."
            )
        episodes.append([label for label, name in enumerate(names) if name in own])
        size = scenario.online_batch
        batches.append([dataset(each) for each in (in_batches(rows, size, generator) if size else [rows])])
        tests.append(dataset(test.of_classes(list(own if scenario.has_domains else own - seen))))
        seen |= own
    return OpenStream(**vars(replace(plain, episodes=episodes)), batches=batches, tests=tests)
