"""Building a model from plain values, so that a config or a saved run can describe it."""

import inspect
import math
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import nn

MODELS = {
    "mlp": "avalanche_nice.models.chains:MLP",
    "small-cnn": "avalanche_nice.models.chains:SmallCNN",
    "slim-vgg11": "avalanche_nice.models.chains:SlimVGG11",
    "fast-cnn": "avalanche_nice.models.chains:FastCNN",
    "resnet18": "avalanche_nice.models.resnet:ResNet18",
    "sleep-mlp": "avalanche_nice.models.sleep_mlp:SleepMLP",
}
# Avalanche's, each with its own words for the data's sizes. It is imported only when one of them is built.
AVALANCHE_MODELS = {
    "SimpleMLP": ("SimpleMLP", {"num_classes": "outputs", "input_size": "values"}),
    "SimpleCNN": ("SimpleCNN", {"num_classes": "outputs"}),
    "SlimResNet18": ("SlimResNet18", {"nclasses": "outputs"}),
    "LeNet5": ("LeNet5", {"n_classes": "outputs", "input_channels": "channels"}),
    "IcarlNet": ("make_icarl_net", {"num_classes": "outputs", "c": "channels"}),
}


class ModelRecipe(BaseModel):
    """Keys other than the three below are keywords of the model's constructor."""

    model_config = ConfigDict(extra="allow", frozen=True)

    name: str = "auto"
    outputs: PositiveInt | None = None
    init: Literal["default", "kaiming"] = "default"

    @property
    def is_built_in(self) -> bool:
        return self.name in ("auto", *MODELS, *AVALANCHE_MODELS)

    def resolved(self, input_shape: Sequence[int], n_classes: int) -> "ModelRecipe":
        """The same recipe with nothing left to infer from the data."""
        is_image = len(input_shape) == 3 and min(input_shape[1:]) >= 4
        name = self.name if self.name != "auto" else "small-cnn" if is_image else "mlp"
        return self.model_copy(update={"name": name, "outputs": self.outputs or n_classes})

    def build(self, input_shape: Sequence[int]) -> nn.Module:
        path, words = MODELS.get(self.name, self.name), {"num_classes": "outputs"}
        if self.name in AVALANCHE_MODELS:
            name, words = AVALANCHE_MODELS[self.name]
            path = f"avalanche.models:{name}"
        factory = find(path, "model", ["auto", *MODELS, *AVALANCHE_MODELS])
        sizes = {"outputs": self.outputs, "values": math.prod(input_shape), "channels": input_shape[0]}
        keywords = dict(self.model_extra or {})
        try:
            if "input_shape" in inspect.signature(factory).parameters:
                keywords["input_shape"] = tuple(input_shape)
            model = factory(**{word: sizes[size] for word, size in words.items()}, **keywords)
        except (TypeError, RuntimeError) as error:
            raise ValueError(f"Model {self.name} cannot be built from {keywords}: {error}") from error
        if not isinstance(model, nn.Module):
            raise ValueError(f"Model {self.name} gave a {type(model).__name__}, not a torch.nn.Module.")
        if self.init == "kaiming":
            model.apply(_kaiming_normal)
        return model


def find(name: str, kind: str, known: Sequence[str]) -> Any:
    """The object that `package.module:name` stands for."""
    if ":" not in name:
        raise ValueError(f"Unknown {kind} {name!r}; use one of {', '.join(known)}, or package.module:name.")
    # A user's own code may lie in the working folder.
    if not name.startswith(("avalanche_nice.", "avalanche.")) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Cannot import {kind} {name!r}: {error}. Is it installed or on PYTHONPATH?"
        ) from error


def _kaiming_normal(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d | nn.Linear):
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
