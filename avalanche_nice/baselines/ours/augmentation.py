"""Separating a benchmark's samples from its augmentation, so that replay can augment each draw afresh."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from avalanche_nice.strategies.datasets import locate
from avalanche_nice.strategies.internals import origins
from avalanche_nice.training.randomness import has_drawn_since, preserved_randomness, random_state
from avalanche_nice.training.samples import Samples

Step = Callable[..., Any]

_Storable = Tensor | np.ndarray | Image.Image

_PROBE_SIZE = 32
# The modes that an image gets back from its array.
_ARRAY_MODES = ("1", "L", "LA", "I", "I;16", "F", "RGB", "RGBA")


class RawInputs:
    """An episode's inputs as they are before any transform, and the transforms that lead on from there."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self._origins = origins(samples.dataset)
        self._origin_of_row, self._row_in_holder = (column.tolist() for column in locate(self._origins))
        self._first_item, self._steps = self._item(0)

    @property
    def is_storable(self) -> bool:
        """Whether the inputs are arrays or images, from which `transform` gives the model's inputs."""
        if self.samples.has_own_collate or not isinstance(self._first_item[0], _Storable):
            return False
        with preserved_randomness():
            x = self.transform(self.take(torch.tensor([0])), "train")
        return x.shape[1:] == self.samples.example.shape[1:]

    @property
    def is_fixed(self) -> bool:
        """Whether all randomness is left to the transforms."""
        with preserved_randomness():
            before = random_state()
            self.take(torch.linspace(0, len(self.samples) - 1, _PROBE_SIZE).long())
            return not has_drawn_since(before)

    def take(self, rows: Tensor) -> list[Tensor]:
        return [_as_tensor(self._item(row)[0][0]) for row in rows.tolist()]

    def transform(self, raw: list[Tensor], group: str) -> Tensor:
        """Model inputs from raw ones, through the "train" or "eval" transforms."""
        # Transforms are written for one sample, and some of them work in place.
        x = torch.stack([self._transform_one(one.clone(), group) for one in raw])
        return x.to(self.samples.device, self.samples.example.dtype)

    def fingerprint(self, like: Tensor) -> float:
        """A number that changes with the eval transforms, from a made-up input of this shape and type."""
        ramp = (torch.arange(like.numel()) % 251).to(like.dtype).view(like.shape)
        with preserved_randomness():
            torch.default_generator.manual_seed(0)
            values = self.transform([ramp], "eval").cpu().flatten().double()
        return float(values @ torch.arange(len(values)).double().sqrt())

    def _item(self, row: int) -> tuple[Any, list[Step]]:
        """One item as its source holds it, and the steps that lead to `dataset[row]`, innermost first."""
        origin = self._origins[self._origin_of_row[row]]
        item, steps = _untransformed(origin.holder, self._row_in_holder[row])
        return item, steps + [groups for groups, _ in origin.transforms]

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


def _as_tensor(x: _Storable) -> Tensor:
    """A copy on the CPU, since a view would keep its whole dataset alive."""
    if isinstance(x, Image.Image):
        x = np.array(x if x.mode in _ARRAY_MODES else x.convert("RGBA" if x.has_transparency_data else "RGB"))
    return torch.as_tensor(x).detach().to("cpu", copy=True)
