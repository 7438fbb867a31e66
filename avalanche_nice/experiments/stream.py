"""Split and scaled data as a class-incremental stream for Avalanche."""

from dataclasses import dataclass

import torch
from avalanche.benchmarks import NCScenario
from torch import Tensor

from avalanche_nice.data.examples import Source
from avalanche_nice.data.formats import InputFormat
from avalanche_nice.data.scaling import ScaledRows, Scaling
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.splits import Split, split_source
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


def make_stream(source: Source, settings: DataSettings, seed: int, joint: bool = False) -> Stream:
    """`joint` is for a method that sees all episodes at once, and so may be scaled by all of them."""
    split = split_source(source, settings, seed)
    scaling = Scaling.before_training(source, split, settings.normalize, joint)
    return Stream.of(split, split.class_names, InputFormat.of(source.train), scaling)
