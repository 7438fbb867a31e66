"""A trained model with its class names and the form of its inputs: what the commands work on."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from avalanche_nice.data.examples import Examples, check_no_lookalikes, listed
from avalanche_nice.data.formats import InputFormat
from avalanche_nice.data.scaling import Scaling
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.splits import Split
from avalanche_nice.data.summary import DataSummary
from avalanche_nice.data.tables.categories import recoded

# These cannot misread a file that is written otherwise, so they hold for the next file too.
KEPT_DATA_KEYS = {"source", "layout", "separator", "encoding", "memory_limit_mb"}
_BATCH_SIZE = 256


@dataclass
class Description:
    """Label k is `names[k]`, which is None once that class is forgotten.

    `history` describes the data of each `train` and `learn`.
    """

    names: list[str | None]
    input_format: InputFormat
    scaling: Scaling
    data: DataSettings
    history: list[DataSummary] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return {
            "class_names": self.names,
            "input_format": dataclasses.asdict(self.input_format),
            "scaling": dict(self.scaling.state_dict()),
            "data": self.data.without_paths().model_dump(include=KEPT_DATA_KEYS),
            "later_data": [summary.model_dump(mode="json") for summary in self.history],
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Description":
        """It also reads the `extra` values of a run's checkpoint."""
        scaling, input_format = Scaling(**stored["scaling"]), stored["input_format"]
        data = DataSettings(**stored.get("data") or stored["run"]["data"])
        if "conventions" not in input_format:
            input_format = input_format | _what_format_1_lacks(input_format, data, scaling)
        return cls(
            list(stored["class_names"]),
            InputFormat.from_dict(input_format),
            scaling,
            DataSettings(**data.model_dump(include=KEPT_DATA_KEYS)),
            [DataSummary(**each) for each in stored.get("later_data", ())],
        )


class Model(ABC):
    """`method` names the method of `compare` that began it, if one did."""

    def __init__(self, about: Description, method: str | None) -> None:
        self.about, self.method = about, method

    @property
    def class_names(self) -> list[str]:
        return [name for name in self.about.names if name is not None]

    @property
    def labels(self) -> list[int]:
        """Those of `class_names`."""
        return [label for label, name in enumerate(self.about.names) if name is not None]

    @property
    def known_threshold(self) -> float | None:
        """About 95% of the learned classes' inputs are this familiar. None if there is no telling."""
        return None

    def answer(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """For each raw input, the probabilities of `class_names`, and its familiarity."""
        about, labels = self.about, self.labels
        if columns := about.input_format.columns:
            examples = recoded(examples, columns, about.data.memory_limit)
        about.scaling.check(examples, examples.name or "the inputs")
        parts = []
        for start in range(0, len(examples.inputs), _BATCH_SIZE):
            x = about.scaling.read(examples.inputs, slice(start, start + _BATCH_SIZE))
            scores, familiarity = self._observe(x)
            parts.append((scores.cpu()[:, labels].softmax(1).numpy(), familiarity.cpu().numpy()))
        probabilities, familiarities = map(np.concatenate, zip(*parts, strict=True))
        if not (is_finite := np.isfinite(probabilities).all(1)).all():
            raise ValueError(
                f"Sample {1 + is_finite.argmin()} is too far from the training values for the model to "
                "answer. Correct or remove it."
            )
        return probabilities, familiarities

    def learn(self, split: Split) -> None:
        """Take in the training rows, episode by episode. Their classes may be new, known or both."""
        about, examples = self.about, split.train.examples
        about.scaling.check(examples, examples.name)
        known = set(about.names)
        names = [*about.names, *(name for name in split.class_names if name not in known)]
        self._learn(split, names)
        # New categories have taken spare inputs.
        conventions = about.input_format.conventions
        conventions = replace(conventions, fills=examples.conventions.fills or conventions.fills)
        columns = examples.columns or about.input_format.columns
        about.names, about.input_format = (
            names,
            replace(about.input_format, columns=columns, conventions=conventions),
        )

    def use_backbone(self, name: str) -> None:
        """A model keeps to its own, so this can only show where a local one is."""
        if backbone := self.about.input_format.conventions.backbone:
            backbone.confirm(name)
        elif name not in ("auto", "none"):
            raise ValueError(f"The model was trained without a backbone; {name} needs a new model.")

    def forget(self, names: Sequence[str]) -> None:
        labels = {self._label_of(name) for name in names}
        if len(labels) == len(self.labels):
            raise ValueError("A model cannot forget all of its classes; train a new one instead.")
        self._forget(sorted(labels))
        for label in labels:
            self._name(label, None)

    def rename(self, old: str, new: str) -> None:
        label = self._label_of(old)
        if not new or new in self.class_names:
            raise ValueError(f"The new name {new!r} is {'in use' if new else 'empty'}; choose another.")
        check_no_lookalikes([new], [name for name in self.class_names if name != old])
        self._name(label, new)

    @abstractmethod
    def save(self, path: Path) -> None: ...

    @abstractmethod
    def as_module(self) -> nn.Module:
        """What `_observe` does, in a form that torch.export can record."""

    @abstractmethod
    def _observe(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For a scaled batch, a score for each label, and each input's familiarity."""

    @abstractmethod
    def _learn(self, split: Split, names: list[str | None]) -> None:
        """`names` lists the classes by label, the new ones included."""

    def _forget(self, labels: list[int]) -> None:
        raise ValueError(f"{self.method} cannot forget a class; nice can.")

    def _label_of(self, name: str) -> int:
        if name not in self.class_names:
            raise ValueError(
                f"The model has no class {name!r}; its classes are {listed(self.class_names, 30)}."
            )
        return self.about.names.index(name)

    def _name(self, label: int, new: str | None) -> None:
        old, self.about.names[label] = self.about.names[label], new
        for summary in self.about.history:
            if (counts := summary.classes.pop(str(old), None)) and new:
                summary.classes[new] = counts


def check_trusted(name: str, is_built_in: bool, trusted: Sequence[str], path: object) -> None:
    """A file cannot make Python import anything that the user has not named."""
    if not is_built_in and name not in trusted:
        raise ValueError(f"{path} needs the code {name!r}. If you trust that code, name it after --trust.")


def _what_format_1_lacks(
    input_format: dict[str, Any], data: DataSettings, scaling: Scaling
) -> dict[str, Any]:
    """The training data's conventions and range, as far as the settings and the scaling tell them."""
    pixel_range = None
    if input_format["dtype"] == "uint8":
        pixel_range = (0.0, 255.0)
    elif len(input_format["shape"]) > 1 and data.normalize != "none":
        below, above = (2, 2) if data.normalize == "standard" else (0, 1)
        low, high = scaling.offset - below * scaling.scale, scaling.offset + above * scaling.scale
        pixel_range = (low.min().item(), high.max().item())
    conventions = data.model_dump(include={"separator", "decimal", "label_column"})
    return {"conventions": conventions, "pixel_range": pixel_range}
