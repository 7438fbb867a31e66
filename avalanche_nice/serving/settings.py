"""How a NICE model learns, in plain values that its file carries."""

from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from torch import nn

from avalanche_nice.data.formats import InputFormat
from avalanche_nice.data.scaling import Scaling
from avalanche_nice.models.recipe import ModelRecipe
from avalanche_nice.models.sleep_mlp import rectified_error
from avalanche_nice.nice.detectors import DEFAULT_DETECTOR
from avalanche_nice.nice.learner import EPOCHS, LEAST_SAMPLES, LEAST_STEPS
from avalanche_nice.nice.steps.compact import Criterion
from avalanche_nice.training.augmentation.pipeline import Augmentation
from avalanche_nice.training.precision import Precision
from avalanche_nice.training.samples import DEFAULT_CACHE_BYTES
from avalanche_nice.training.settings import (
    Count,
    Named,
    NonNegative,
    Positive,
    SeveralNamed,
    Whole,
    as_section,
)

# 128 bytes a feature: even the first few classes have room for the whole of their shared covariance.
MEMORY_FOR_VECTORS = 1024
MEMORY_FOR_IMAGES = 150


class Settings(BaseModel):
    """The keys of a config's training and of `NICE`, with the defaults of `train`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: Annotated[ModelRecipe, BeforeValidator(as_section)] = ModelRecipe()
    seed: Whole = 0
    epochs: Count = EPOCHS
    least_steps: Whole = LEAST_STEPS
    batch_size: Count = 32
    optimizer: Literal["sgd", "adam", "adamw"] = "adam"
    lr: Positive = 1e-3
    momentum: Annotated[NonNegative, Field(lt=1)] = 0.9
    weight_decay: NonNegative = 0
    loss: Literal["cross-entropy", "rectified-error"] = "cross-entropy"
    label_smoothing: Annotated[NonNegative, Field(lt=1)] = 0
    augment: SeveralNamed = []
    scheduler: Named | None = None
    precision: Precision = "float32"
    cache_bytes: Whole = DEFAULT_CACHE_BYTES

    phase_epochs: Count | None = None
    activation_fraction: Annotated[float, Field(gt=0, le=1)] = 0.95
    last_episode: Count | None = None
    max_growth: Annotated[float, Field(ge=1)] | None = None
    least_samples: Count = LEAST_SAMPLES
    columns: Count | None = None
    turns: bool = False
    memory_per_class: Count | None = None
    detector: str = DEFAULT_DETECTOR
    detector_options: dict[str, Any] | None = None

    def resolved(self, shape: tuple[int, ...], n_classes: int) -> "Settings":
        """Vectors need no hidden neurons: the class records read them as they are."""
        model, is_flat = self.model, len(shape) == 1
        if is_flat and model.name == "auto":
            model = ModelRecipe.model_validate({"hidden": []} | model.model_dump() | {"name": "mlp"})
        memory = self.memory_per_class or (MEMORY_FOR_VECTORS if is_flat else MEMORY_FOR_IMAGES)
        return self.model_copy(update={"model": model.resolved(shape, n_classes), "memory_per_class": memory})

    @property
    def has_neurons(self) -> bool:
        return self.model.name != "mlp" or (self.model.model_extra or {}).get("hidden") != []


def pixel_statistics(input_format: InputFormat, scaling: Scaling) -> dict[str, list[float]]:
    """Each channel's `mean` and `std` for pixels that run from 0 to 1. Empty for all but 8-bit images."""
    parts = {"mean": scaling.offset, "std": scaling.scale} if input_format.is_image else {}
    return {
        name: (part.flatten() / 255).expand(input_format.shape[0]).tolist() for name, part in parts.items()
    }


def make_augmentation(settings: Any, input_format: InputFormat, scaling: Scaling) -> Augmentation | None:
    """From the `augment` of these settings."""
    return (
        Augmentation(settings.augment, **pixel_statistics(input_format, scaling))
        if settings.augment
        else None
    )


def make_criterion(settings: Any) -> Criterion:
    """From the `loss` and `label_smoothing` of these settings."""
    if settings.loss == "cross-entropy":
        return nn.CrossEntropyLoss(label_smoothing=settings.label_smoothing)
    if settings.label_smoothing:
        raise ValueError("label_smoothing needs the loss cross-entropy.")
    return rectified_error


def make_optimizer(settings: Any, model: nn.Module) -> torch.optim.Optimizer:
    """From the `optimizer`, `lr`, `momentum` and `weight_decay` of these settings."""
    common: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if settings.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), momentum=settings.momentum, **common)
    kinds = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    return kinds[settings.optimizer](model.parameters(), **common)
