"""Separating a benchmark's samples from its augmentation, so that replay can augment each draw afresh."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from avalanche_nice.strategies.datasets import locate
from avalanche_nice.strategies.internals import origins
from avalanche_nice.training.randomness import has_drawn_since, preserved_randomness, random_state
from avalanche_nice.training.reading import collate_of
from avalanche_nice.training.samples import Samples

Step = Callable[..., Any]

_PROBE_SIZE = 32
_ARRAY_MODES = ("L", "RGB", "RGBA")


class RawInputs:
    """An episode's inputs as they are before any transform, and the transforms that lead on from there."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self._origins = origins(samples.dataset)
        self._origin_of_row, self._row_in_holder = (column.tolist() for column in locate(self._origins))
        self._first_item, self._steps = self._item(0)

    @property
    def is_storable(self) -> bool:
        """Whether the inputs are arrays of one shape, with all randomness left to the transforms."""
        rows = torch.linspace(0, len(self.samples) - 1, _PROBE_SIZE).long().tolist()
        with preserved_randomness():
            before = random_state()
            layouts = {_layout(self._input(row)) for row in rows}
            is_fixed = not has_drawn_since(before)
        is_plain = collate_of(self.samples.dataset) is default_collate
        return is_fixed and is_plain and len(layouts) == 1 and None not in layouts

    def take(self, rows: Tensor) -> Tensor:
        return torch.stack([self._as_tensor(self._input(row)) for row in rows.tolist()])

    def transform(self, raw: Tensor, group: str) -> Tensor:
        """Model inputs from raw ones, through the "train" or "eval" transforms."""
        # Transforms are written for one sample, and some of them work in place.
        x = torch.stack([self._transform_one(one, group) for one in raw.to("cpu", copy=True)])
        return x.to(self.samples.device, self.samples.example.dtype)

    def fingerprint(self) -> float:
        """A number that changes with the eval transforms, computed from a made-up input."""
        like = self._as_tensor(self._first_item[0])
        ramp = (torch.arange(like.numel()) % 251).to(like.dtype).view(1, *like.shape)
        with preserved_randomness():
            torch.default_generator.manual_seed(0)
            values = self.transform(ramp, "eval").cpu().flatten().double()
        return float(values @ torch.arange(len(values)).double().sqrt())

    def _item(self, row: int) -> tuple[Any, list[Step]]:
        """One item as its source holds it, and the steps that lead to `dataset[row]`, innermost first."""
        origin = self._origins[self._origin_of_row[row]]
        item, steps = _untransformed(origin.holder, self._row_in_holder[row])
        return item, steps + [groups for groups, _ in origin.transforms]

    def _input(self, row: int) -> Any:
        return self._item(row)[0][0]

    def _as_tensor(self, x: Any) -> Tensor:
        if not isinstance(x, Image.Image):
            return torch.as_tensor(x)
        # `is_storable` looks at a few rows only, so a rare image may still differ from the rest.
        first = self._first_item[0]
        return torch.from_numpy(np.array(x.convert(first.mode).resize(first.size)))

    def _transform_one(self, raw: Tensor, group: str) -> Tensor:
        first, *others = self._first_item
        x: Any = raw if isinstance(first, Tensor) else raw.numpy()
        item = [Image.fromarray(x) if isinstance(first, Image.Image) else x, *others]
        for step in self._steps:
            item = step(item, group_name=group)
        return torch.as_tensor(item[0])


def _untransformed(data: Any, row: int) -> tuple[Any, list[Step]]:
    """One item without the transform that its own dataset would apply, and that transform as a step."""
    if transform := getattr(data, "__dict__", {}).get("transform"):
        # A torchvision data set applies its own transform, whichever group is asked for.
        bare = copy.copy(data)
        bare.transform = _unchanged
        return bare[row], [partial(_apply_to_input, transform)]
    return data[row], []


def _unchanged(x: Any) -> Any:
    return x


def _apply_to_input(transform: Step, item: list[Any], group_name: str) -> list[Any]:
    return [transform(item[0]), *item[1:]]


def _layout(x: Any) -> tuple[Any, ...] | None:
    if isinstance(x, Image.Image):
        return (x.mode, x.size) if x.mode in _ARRAY_MODES else None
    return (x.dtype, x.shape) if isinstance(x, Tensor | np.ndarray) else None
