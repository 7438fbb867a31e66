"""The typed config of a comparison."""

import difflib
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_serializer

from avalanche_nice.data.settings import DataSettings
from avalanche_nice.experiments.scenarios import Scenario
from avalanche_nice.models.recipe import ModelRecipe
from avalanche_nice.training.precision import Precision
from avalanche_nice.training.settings import Named, SeveralNamed, as_section

Model = TypeVar("Model", bound=BaseModel)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_distinct_list(value: Any) -> Any:
    values = value if isinstance(value, list) else [value]
    return [each for index, each in enumerate(values) if each not in values[:index]]


Count = Annotated[int, Field(gt=0), BeforeValidator(_not_boolean)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Seed = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_not_boolean)]
_several = (Field(min_length=1), BeforeValidator(_as_distinct_list))
EXTRAS = ("label_smoothing", "augment", "scheduler", "plugins", "precision")


class Training(BaseModel):
    """What all methods share, and any of them can set for itself."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    epochs: Count = 10
    batch_size: Count = 32
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: Annotated[Amount, Field(gt=0)] = 0.01
    momentum: Annotated[Amount, Field(lt=1)] = 0.9
    weight_decay: Amount = 0
    loss: Literal["cross-entropy", "rectified-error"] = "cross-entropy"
    label_smoothing: Annotated[Amount, Field(lt=1)] = 0
    augment: SeveralNamed = []
    scheduler: Named | None = None
    plugins: SeveralNamed = []
    precision: Precision = "float32"

    @model_serializer(mode="wrap")
    def _without_unused_extras(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """A run that uses none of them has the fingerprint that it would have without these keys."""
        unused = [key for key in EXTRAS if getattr(self, key) == Training.model_fields[key].default]
        return {key: value for key, value in dump(self).items() if key not in unused}


class Range(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    low: int | float
    high: int | float
    log: bool = False


class Config(Training):
    name: str | None = None
    data: DataSettings
    stream: Annotated[Scenario, BeforeValidator(as_section)] = Scenario()
    model: Annotated[ModelRecipe, BeforeValidator(as_section)] = ModelRecipe()
    methods: Annotated[list[str], *_several] = ["nice", "er", "naive"]
    seeds: Annotated[list[Seed], *_several] = [0]
    budgets: Annotated[list[Annotated[Amount, Field(gt=0)]], *_several] = [1]
    memory_per_class: Count = 50
    settings: dict[str, dict[str, Any]] = {}
    search: dict[str, dict[str, Annotated[list[Any], Field(min_length=1)] | Range]] = {}
    paper: Literal["mnist", "fashion", "emnist", "cifar10", "cifar100", "tiny-imagenet"] | None = None


def validated(kind: type[Model], values: Any, where: str) -> Model:
    """`kind` built from `values`, or a one-line error that names the first bad key."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"])
        if first["type"] == "extra_forbidden":
            sections: dict[str, type[BaseModel]] = {"data": DataSettings, "stream": Scenario}
            known = sections.get(key.rpartition(".")[0], kind).model_fields
            problem = f"unknown key {key!r}; {suggestion(str(first['loc'][-1]), list(known))}"
        elif first["type"] == "missing":
            problem = f"{key} is missing" + ("; set it, or give --dataset" if key.startswith("data") else "")
        else:
            problem = f"{key}={first['input']!r:.80}: {first['msg'].removeprefix('Value error, ')}"
        raise ValueError(f"{where}: {problem.rstrip('?')}{'?' if problem.endswith('?') else '.'}") from error


def suggestion(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"
