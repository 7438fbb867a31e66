"""The `stream` section of a config: which rows come in which episode, and in which domain."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, model_validator
from torch import Tensor

from avalanche_nice.data.examples import Source
from avalanche_nice.data.scaling import Scaling
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.splits import Rows, Split, episodes_in_fixed_order, split_source
from avalanche_nice.training.settings import Count, Positive, Several

Shift = Callable[[Tensor], Tensor]

EPISODES = 5
_OWN_KEYS = {"first_classes": "classes", "visits": "repetition", "degrees": "rotated"}


class Scenario(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Literal["classes", "repetition", "permuted", "rotated"] = "classes"
    first_classes: Count | None = None
    visits: Several = 2
    degrees: Positive = 180
    online_batch: Count | None = None

    @model_validator(mode="after")
    def _has_its_own_keys(self) -> "Scenario":
        for key, name in _OWN_KEYS.items():
            if name != self.name and getattr(self, key) != Scenario.model_fields[key].default:
                raise ValueError(f"{key} belongs to the stream {name}, not {self.name}")
        return self

    @property
    def has_domains(self) -> bool:
        return self.name in ("permuted", "rotated")

    @property
    def repeats_classes(self) -> bool:
        return self.name != "classes" or self.online_batch is not None

    @property
    def suffix(self) -> str:
        """For the data set's name in the results."""
        words = [self.name * (self.name != "classes"), self.first_classes and f"first{self.first_classes}"]
        return "".join(f"-{word}" for word in (*words, self.online_batch and "online") if word)


def cut(source: Source, settings: DataSettings, scenario: Scenario, seed: int) -> tuple[Split, list[Rows]]:
    """The split, whose `episodes` list each class where it first comes, and the rows of each episode."""
    if scenario.name == "classes":
        split = split_source(source, _with_first_episode(source, settings, scenario.first_classes), seed)
        return split, [split.train.of_classes(classes) for classes in split.episodes]
    if isinstance(settings.episodes, list) or settings.train_per_episode:
        raise ValueError(
            f"The stream {scenario.name} deals out the rows itself. Give data.episodes as a number, and use "
            "data.train_per_class in place of train_per_episode."
        )
    count = settings.episodes or EPISODES
    split = split_source(source, settings.model_copy(update={"episodes": 1}), seed)
    if scenario.has_domains:
        return split, [split.train] * count
    episodes, seen, arrivals = _dealt(split, count, scenario.visits, seed), set[str](), []
    for rows in episodes:
        new = set(rows.labels) - seen
        arrivals.append([name for name in split.class_names if name in new])
        seen |= new
    return replace(split, episodes=[names for names in arrivals if names]), episodes


def shifts(
    scenario: Scenario, count: int, shape: tuple[int, ...], scaling: Scaling, seed: int
) -> list[Shift]:
    """For each episode, what becomes of a batch of scaled inputs. The first leaves it as it is."""
    later: list[Shift] = [_unchanged] * (count - 1)
    if scenario.name == "permuted":
        generator, positions = torch.Generator().manual_seed(seed), math.prod(shape[len(shape) > 1 :])
        later = [partial(_permuted, torch.randperm(positions, generator=generator)) for _ in later]
    elif scenario.name == "rotated":
        if len(shape) != 3:
            raise ValueError(f"The stream rotated needs images, not inputs of shape {shape}; use permuted.")
        black = scaling(torch.zeros(shape[0], 1, 1))
        later = [partial(_rotated, scenario.degrees * index / count, black) for index in range(1, count)]
    return [_unchanged, *later]


def in_batches(rows: Rows, size: int, generator: np.random.Generator) -> list[Rows]:
    """Shuffled, and as even as can be, so that no last batch is left with a single sample."""
    parts = np.array_split(generator.permutation(rows.indices), math.ceil(len(rows.indices) / size))
    return [Rows(rows.examples, part) for part in parts]


def _with_first_episode(source: Source, settings: DataSettings, first: int | None) -> DataSettings:
    if first is None:
        return settings
    if isinstance(settings.episodes, list) or settings.class_order == "shuffled-episodes":
        raise ValueError(
            "stream.first_classes needs data.episodes as a number, and a class_order of fixed or shuffled."
        )
    even = episodes_in_fixed_order(source.train.labels, settings)
    names, n_later = [name for classes in even for name in classes], (settings.episodes or len(even)) - 1
    if not 0 < n_later <= len(names) - first:
        raise ValueError(
            f"stream.first_classes={first} of {len(names)} classes does not fit {n_later + 1} episode(s): "
            "data.episodes counts the first one too, and each later one needs a class."
        )
    later = np.array_split(np.array(names[first:], dtype=object), n_later)
    return settings.model_copy(update={"episodes": [names[:first], *(part.tolist() for part in later)]})


def _dealt(split: Split, count: int, visits: int, seed: int) -> list[Rows]:
    """Each class shares its rows among `visits` episodes, drawn from those with the fewest classes so far."""
    if visits > count:
        raise ValueError(f"A class cannot visit {visits} of {count} episodes; lower stream.visits.")
    generator, parts = np.random.default_rng(seed), [list[np.ndarray]() for _ in range(count)]
    for name in generator.permutation(split.class_names):
        rows = generator.permutation(split.train.of_classes([name]).indices)
        emptiest = sorted(generator.permutation(count), key=lambda episode: len(parts[episode]))
        for episode, share in zip(emptiest, np.array_split(rows, min(visits, len(rows))), strict=False):
            parts[episode].append(share)
    if not all(parts):
        raise ValueError(
            f"{len(split.class_names)} classes with {visits} visits each cannot fill {count} episodes; "
            "raise stream.visits or lower data.episodes."
        )
    return [Rows(split.train.examples, np.sort(np.concatenate(shares))) for shares in parts]


def _unchanged(x: Tensor) -> Tensor:
    return x


def _permuted(order: Tensor, x: Tensor) -> Tensor:
    """The channels of a pixel move together."""
    return x.reshape(-1, len(order))[:, order].view(x.shape)


def _rotated(degrees: float, black: Tensor, x: Tensor) -> Tensor:
    # `predict` reads configs through this module, and torchvision takes seconds to import.
    from torchvision.transforms.v2 import InterpolationMode, functional

    return functional.rotate(x - black, degrees, InterpolationMode.BILINEAR) + black
