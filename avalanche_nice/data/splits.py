"""Cutting raw examples into episodes of classes, and into training and test rows."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from avalanche_nice.data.examples import (
    Examples,
    Source,
    check_no_lookalikes,
    class_key,
    in_natural_order,
    label_names,
    listed,
)
from avalanche_nice.data.settings import DataSettings

# What folders and arrays call their splits. Of those that are there, the first is used.
TRAIN_WORDS = ("train", "training")
TEST_WORDS = ("test", "testing", "eval", "evaluation", "holdout", "val", "valid", "validation", "dev")
MOST_DEFAULT_EPISODES = 10
# Held-out rows are the same for every run, so that seeds differ in training alone.
_SPLIT_SEED = 0

_RowsByClass = dict[str, np.ndarray]


@dataclass(frozen=True)
class Rows:
    """Some rows of raw examples."""

    examples: Examples
    indices: np.ndarray

    @property
    def labels(self) -> np.ndarray:
        return self.examples.labels[self.indices]

    def of_classes(self, names: Sequence[str]) -> "Rows":
        return Rows(self.examples, self.indices[pd.Series(self.labels).isin(names).to_numpy()])

    @classmethod
    def whole(cls, examples: Examples) -> "Rows":
        return cls(examples, np.arange(len(examples.inputs)))


@dataclass(frozen=True)
class Split:
    """The class names of each episode, and the rows to train on and to score."""

    episodes: list[list[str]]
    train: Rows
    test: Rows | None
    is_validation: bool = False

    @property
    def class_names(self) -> list[str]:
        return [name for classes in self.episodes for name in classes]


def split_source(source: Source, settings: DataSettings, seed: int) -> Split:
    """With a `validation_fraction`, the test rows are held-out training rows."""
    train, test = source.train, source.test or source.train
    check_no_lookalikes([*set(train.labels), *set(test.labels)])
    if unseen := set(test.labels) - set(train.labels):
        raise ValueError(f"Class {min(unseen)!r} has test samples but no training samples.")
    episodes = plan_episodes(train.labels, settings, seed)
    names = [name for classes in episodes_in_fixed_order(train.labels, settings) for name in classes]
    train_rows, test_rows = _rows_by_class(train, names), _rows_by_class(test, names)
    if source.test is None:
        train_rows, test_rows = _hold_out(source, train_rows, settings.test_fraction)
    if settings.validation_fraction:
        test = train
        train_rows, test_rows = _hold_out(source, train_rows, settings.validation_fraction)
    return Split(
        episodes,
        Rows(train, _first_rows(train_rows, episodes, settings.train_per_class, settings.train_per_episode)),
        Rows(test, _first_rows(test_rows, episodes, settings.test_per_class, None)),
        is_validation=settings.validation_fraction > 0,
    )


def split_new_data(source: Source, settings: DataSettings, seed: int, learned: Sequence[str]) -> Split:
    """For a model that has `learned` some classes. Nothing is held out."""
    check_no_lookalikes((name for part in source.parts for name in set(part.labels)), learned)
    episodes = plan_episodes(source.train.labels, settings, seed)
    taught = [name for classes in episodes for name in classes]
    test = Rows.whole(source.test).of_classes([*learned, *taught]) if source.test else None
    if test and len(test.indices) == 0:
        raise ValueError(f"The test data has none of the classes {listed([*learned, *taught], 30)}.")
    return Split(episodes, Rows.whole(source.train).of_classes(taught), test)


def episodes_in_fixed_order(labels: Iterable[str], settings: DataSettings) -> list[list[str]]:
    """The class names of each episode. Earlier episodes take the classes left over by an uneven cut."""
    names = in_natural_order(set(labels))
    if not isinstance(settings.episodes, list):
        count = settings.episodes or min(MOST_DEFAULT_EPISODES, max(2, len(names) // 2))
        parts = np.array_split(np.array(names, dtype=object), min(count, len(names)))
        return [part.tolist() for part in parts]
    by_key = {class_key(name): name for name in names}
    episodes, unlisted = [], set(names)
    for classes in settings.episodes:
        given: list[str] = label_names(classes).tolist()
        episodes.append([by_key.get(class_key(name), name) for name in given])
        for name in episodes[-1]:
            if name not in unlisted:
                problem = "is listed twice" if name in names else f"is not among {listed(names, 30)}"
                raise ValueError(f"data.episodes: class {name!r} {problem}.")
            unlisted.remove(name)
    return episodes


def plan_episodes(labels: Iterable[str], settings: DataSettings, seed: int) -> list[list[str]]:
    """The episodes in the order of `data.class_order`."""
    episodes = episodes_in_fixed_order(labels, settings)
    names = [name for classes in episodes for name in classes]
    if not isinstance(settings.episodes, list) and (count := settings.episodes or 2) > len(names):
        remedy = "lower data.episodes" if len(names) > 1 else f"every sample is labelled {names[0]!r}"
        raise ValueError(f"{len(names)} class(es) cannot fill {count} episodes; {remedy}.")
    generator = np.random.default_rng(seed)
    if settings.class_order == "shuffled-episodes":
        return [episodes[index] for index in generator.permutation(len(episodes))]
    if settings.class_order == "shuffled":
        shuffled = iter(generator.permutation(names).tolist())
        return [[next(shuffled) for _ in classes] for classes in episodes]
    return episodes


def _rows_by_class(examples: Examples, names: Sequence[str]) -> _RowsByClass:
    groups = pd.Series(examples.labels).groupby(examples.labels).indices
    return {name: groups.get(name, np.array([], dtype=int)) for name in names}


def _hold_out(source: Source, rows: _RowsByClass, fraction: float) -> tuple[_RowsByClass, _RowsByClass]:
    """A share of each class's different inputs. Equal inputs stay together, and later classes change nothing.

    Each class has rows on either side, unless it has a single input, or earlier classes have all of its own.
    """
    train = source.train
    input_ids = np.arange(len(train.inputs)) if source.is_standard else pd.factorize(train.fingerprints)[0]
    is_placed, is_held = np.zeros((2, len(input_ids)), dtype=bool)
    kept, held = {}, {}
    for name, own in rows.items():
        if len(own) < 2:
            raise ValueError(
                f"Class {name!r} has a single sample (number {own[0] + 1}), so none can be held out. "
                "Remove it, add samples, or check that the labels are classes."
            )
        ids = pd.unique(input_ids[own])
        count = min(len(ids) - 1, max(1, math.floor(fraction * len(ids) + 0.5))) - is_held[ids].sum()
        # In a user's file, a class's first row moves when rows of other classes come or go.
        salt = int(own[0]) if source.is_standard else zlib.crc32(ascii(name).encode())
        order = np.random.default_rng([_SPLIT_SEED, salt]).permutation(ids[~is_placed[ids]])
        is_held[order[: max(0, count)]] = True
        is_placed[ids] = True
        kept[name], held[name] = own[~is_held[input_ids[own]]], own[is_held[input_ids[own]]]
        if len(kept[name]) == 0:
            raise ValueError(
                f"Every input of class {name!r} is also a held-out input of another class, so nothing tells "
                "them apart. Add features, or give separate test data with data.test."
            )
    return kept, held


def _first_rows(
    rows: _RowsByClass, episodes: list[list[str]], per_class: int | None, per_episode: int | None
) -> np.ndarray:
    kept = []
    for classes in episodes:
        own = np.sort(np.concatenate([rows[name][:per_class] for name in classes]))[:per_episode]
        if len(own) == 0:
            raise ValueError(
                f"The episode of classes {', '.join(classes)} has no test samples. "
                "Add some that differ from its training samples, or leave it out of data.episodes."
            )
        if lost := [name for name in classes if len(rows[name]) and rows[name][0] > own[-1]]:
            raise ValueError(f"data.train_per_episode leaves no sample of {lost[0]!r}; use train_per_class.")
        kept.append(own)
    return np.sort(np.concatenate(kept))
