"""torchvision's transforms by name, and what each asks of its input."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torchvision import transforms as v1
from torchvision.transforms import v2

from avalanche_nice.training.augmentation.batched import Step, batched

SHORT_NAMES: dict[str, tuple[str, dict[str, Any]]] = {
    "crop": ("RandomCrop", {}),
    "resized-crop": ("RandomResizedCrop", {"scale": (0.5, 1.0)}),
    "flip": ("RandomHorizontalFlip", {}),
    "vertical-flip": ("RandomVerticalFlip", {}),
    "colour": ("ColorJitter", {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4}),
    "grey": ("RandomGrayscale", {}),
    "cutout": ("RandomErasing", {}),
}
# These move or cover pixels, whatever their scale. The others take 0 as black and 1 as white.
_ANY_SCALE = ("Crop", "Flip", "Erasing", "Rotation", "Affine", "Perspective", "Elastic", "Pad", "Resize")
_NOT_FOR_IMAGES_ALONE = (v2.CutMix, v2.MixUp)
_ROUNDING = 1e-3


def named(name: str, size: Sequence[int], arguments: dict[str, Any]) -> v2.Transform:
    """Sizes default to the image's, and a crop's padding to an eighth of it."""
    class_name, defaults = SHORT_NAMES.get(name, (name, {}))
    kind = getattr(v2, class_name, None)
    if not (isinstance(kind, type) and issubclass(kind, v2.Transform)):
        raise ValueError(
            f"Unknown augmentation {name!r}; use {', '.join(SHORT_NAMES)}, or the name of a class in "
            "torchvision.transforms.v2."
        )
    if "size" in inspect.signature(kind).parameters:
        defaults = defaults | {"size": list(size)}
    if kind is v2.RandomCrop:
        defaults = defaults | {"padding": max(min(size) // 8, 1)}
    try:
        return kind(**defaults | arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Augmentation {name} cannot be built from {arguments}: {error}") from error


def steps_for(transform: Any, x: Tensor) -> Iterator[Step]:
    """For batches like `x`. A callable that is not torchvision's gets the whole batch."""
    name = type(transform).__name__
    if type(transform) in (v1.Compose, v2.Compose):
        for part in transform.transforms:
            yield from steps_for(part, x)
    elif not any(base.__module__.startswith("torchvision.") for base in type(transform).__mro__):
        yield transform
    elif isinstance(transform, _NOT_FOR_IMAGES_ALONE):
        raise ValueError(f"augment cannot use {name}, which changes labels too.")
    elif x.ndim != 4:
        raise ValueError(
            f"augment: {name} needs images of shape (channels, height, width), and the model's inputs have "
            f"shape {tuple(x.shape[1:])}. Remove augment, or train on pixels without a backbone. In Python, "
            "a strategy also takes any function on a batch."
        )
    elif x.is_floating_point() and _needs_pixels(transform) and not _are_pixels(x):
        raise ValueError(
            f"augment: {name} needs pixels from 0 to 1, and these run from {x.min():.3g} to {x.max():.3g}. "
            "Use 8-bit images, or in Python pass Augmentation(steps, mean=..., std=...)."
        )
    else:
        yield batched(transform)


def _needs_pixels(transform: Any) -> bool:
    if hasattr(transform, "transforms"):
        return any(map(_needs_pixels, transform.transforms))
    return not any(word in type(transform).__name__ for word in _ANY_SCALE)


def _are_pixels(x: Tensor) -> bool:
    return bool(x.min() >= -_ROUNDING and x.max() <= 1 + _ROUNDING)
