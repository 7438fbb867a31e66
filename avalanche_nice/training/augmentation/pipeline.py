"""The `augment` setting: steps by name or from Python, as one function on a batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from avalanche_nice.training.inputs import Fields
from avalanche_nice.training.randomness import preserved_randomness
from avalanche_nice.training.settings import name_and_arguments

_ANY_SIZE = (32, 32)


class Augmentation:
    """Applies `steps` in turn to a batch, on its device, with a draw of its own for each image.

    A step is a name, a dict of `name` and arguments, a torchvision transform, or a function on a batch.
    Inputs that were normalised by `mean` and `std` are turned back into pixels for the steps.
    """

    def __init__(self, steps: Any, mean: Sequence[float] = (0,), std: Sequence[float] = (1,)) -> None:
        self.steps = list(steps) if isinstance(steps, list | tuple) else [steps]
        self.mean, self.std = (torch.as_tensor(each).float().view(-1, 1, 1) for each in (mean, std))
        self._is_normalised = bool(self.mean.any() or (self.std != 1).any())
        self._built: dict[tuple[int, ...], list[Any]] = {}
        for step in self.steps:
            _transform(step, _ANY_SIZE)

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(x, Fields):
            raise ValueError("augment needs each input as one tensor, not a dict.")
        if not self._is_normalised:
            return self._apply(x)
        if x.ndim != 4 or any(len(each) not in (1, x.shape[1]) for each in (self.mean, self.std)):
            raise ValueError(f"augment: mean and std do not fit inputs of shape {tuple(x.shape[1:])}.")
        self.mean, self.std = self.mean.to(x), self.std.to(x)
        return (self._apply((x * self.std).add_(self.mean)) - self.mean).div_(self.std)

    def batch(self, columns: Sequence[Tensor]) -> list[Tensor]:
        """The inputs augmented, and the labels and further columns as they are."""
        return [self(columns[0]), *columns[1:]]

    def check(self, example: Tensor) -> None:
        """Refuse now what would fail on batches like this one."""
        try:
            with preserved_randomness():
                self(example.clone())
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"augment fails on inputs of shape {tuple(example.shape[1:])}: {error}"
            ) from error

    @torch.no_grad()
    def _apply(self, x: Tensor) -> Tensor:
        from avalanche_nice.training.augmentation.transforms import steps_for

        shape, dtype = x.shape, x.dtype
        if shape[1:] not in self._built:
            transforms = [_transform(step, (1, *shape)[-2:]) for step in self.steps]
            self._built[shape[1:]] = [step for each in transforms for step in steps_for(each, x)]
        for step in self._built[shape[1:]]:
            x = step(x)
        if not isinstance(x, Tensor) or (x.shape, x.dtype) != (shape, dtype):
            found = f"{tuple(x.shape)}, {x.dtype}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
            raise ValueError(
                f"augment must keep a batch's shape and type, and made {found} of {tuple(shape)}, {dtype}."
            )
        return x


def as_augmentation(augment: Any) -> Augmentation | None:
    if augment is None or (isinstance(augment, list | tuple) and not augment):
        return None
    return augment if isinstance(augment, Augmentation) else Augmentation(augment)


def _transform(step: Any, size: Sequence[int]) -> Any:
    # Importing torchvision takes seconds, which only those who augment should pay.
    from avalanche_nice.training.augmentation.transforms import named

    if callable(step):
        return step
    name, arguments = name_and_arguments("augment", step)
    return named(name, size, arguments)
