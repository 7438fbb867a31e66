"""A run's checkpoint, used by itself: it carries the model's recipe, the scaling and the class names."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from avalanche_nice.data.formats import InputFormat
from avalanche_nice.data.scaling import Scaling
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.sources import read_unlabelled
from avalanche_nice.data.summary import DataSummary
from avalanche_nice.experiments.config.files import merged, parse_override
from avalanche_nice.experiments.config.methods import EVAL_BATCH_SIZE, STRATEGIES, checked_keywords
from avalanche_nice.experiments.config.plan import Run
from avalanche_nice.experiments.config.schema import Training, validated
from avalanche_nice.experiments.terminal import printable
from avalanche_nice.strategies.base import Strategy
from avalanche_nice.strategies.checkpoint import load_checkpoint, read_extra, save_checkpoint
from avalanche_nice.training.checks import evaluating

# These cannot misread a file that is written otherwise, so they hold for the next file too.
_KEPT_KEYS = {"source", "layout", "separator", "encoding", "memory_limit_mb"}
# The training file's decimal mark and label column only settle what a later file leaves open.
_SETTABLE_KEYS = {*_KEPT_KEYS, "root", "label_column", "decimal", "check_range", "episodes", "class_order"}


@dataclass
class SavedRun:
    """`later_data` describes the data of each `learn` since the run."""

    run: Run
    strategy: Strategy
    class_names: list[str]
    input_format: InputFormat
    scaling: Scaling
    later_data: list[DataSummary] = field(default_factory=list)

    def save(self, path: Path, **extra: Any) -> None:
        run = self.run.model_copy(update={"data": self.run.data.without_paths()})
        description = {
            "run": run.model_dump(mode="json"),
            "later_data": [summary.model_dump(mode="json") for summary in self.later_data],
            "class_names": self.class_names,
            "input_format": dataclasses.asdict(self.input_format),
            "scaling": dict(self.scaling.state_dict()),
        }
        save_checkpoint(self.strategy, path, description | extra)

    def probabilities(self, x: Tensor) -> Tensor:
        """For a scaled batch, one probability for each class that has been learned."""
        with evaluating(self.strategy.model):
            return (
                self.strategy.scores(x.to(self.strategy.device))[:, : len(self.class_names)].softmax(1).cpu()
            )

    def classify(self, inputs: np.ndarray) -> pd.DataFrame:
        """The label of each raw input, and its probability."""
        batches = (slice(start, start + EVAL_BATCH_SIZE) for start in range(0, len(inputs), EVAL_BATCH_SIZE))
        best = [self.probabilities(self.scaling.read(inputs, rows)).max(1) for rows in batches]
        probabilities, labels = (torch.cat(parts).numpy() for parts in zip(*best, strict=True))
        if not (is_finite := np.isfinite(probabilities)).all():
            raise ValueError(
                f"Sample {1 + is_finite.argmin()} is too far from the training values for the model to "
                "answer. Correct or remove it."
            )
        names = np.array(self.class_names, dtype=object)
        return pd.DataFrame({"label": names[labels], "probability": probabilities.astype(float)})

    def classify_files(self, paths: Sequence[Path]) -> Iterator[pd.DataFrame]:
        """One row for each image, or for each sample of a table or array, counted from 1."""
        for path, examples in read_unlabelled(paths, self.run.data, self.input_format):
            self.scaling.check(examples, str(path))
            for note in examples.notes:
                print(printable(f"note: {note}"), file=sys.stderr)
            answers = self.classify(examples.inputs)
            answers.insert(0, "file", str(path) if path else examples.labels)
            answers.insert(1, "sample", answers.index + 1 if path else 1)
            yield answers


def open_saved(
    path: Path, device: str = "cpu", trusted: Sequence[str] = (), overrides: Sequence[str] = ()
) -> SavedRun:
    """Rebuild a run from its checkpoint.

    The file cannot make Python import anything: a user's own model or strategy must also be in `trusted`.
    """
    extra = read_extra(path)
    if "run" not in extra:
        raise ValueError(f"{path} has no model recipe, since compare did not write it; use load_checkpoint.")
    run = validated(Run, extra["run"], str(path))
    for name, is_built_in in (
        (run.model.name, run.model.is_built_in),
        (run.strategy, run.strategy in STRATEGIES),
    ):
        if not is_built_in and name not in trusted:
            raise ValueError(
                f"{path} needs the code {name!r}. If you trust that code, name it after --trust."
            )
    scaling = Scaling(**extra["scaling"])
    input_format = InputFormat.from_dict(
        _what_format_1_lacks(extra, run.data, scaling) | extra["input_format"]
    )
    run = _with_overrides(run, overrides)
    strategy = run.build(run.model.build(input_format.shape), device)
    load_checkpoint(strategy, path)
    # Loading has brought back the optimizer's saved settings.
    for group in strategy.optimizer.param_groups:
        group.update(run.training.model_dump(include={"lr", "momentum", "weight_decay"} & group.keys()))
    # The file of an unfinished run names classes that are still to come.
    n_learned = 1 + max(map(max, strategy.episode_classes))
    later_data = [validated(DataSummary, each, str(path)) for each in extra.get("later_data", ())]
    return SavedRun(run, strategy, extra["class_names"][:n_learned], input_format, scaling, later_data)


def _what_format_1_lacks(extra: dict[str, Any], data: DataSettings, scaling: Scaling) -> dict[str, Any]:
    """The training data's conventions and range, as far as the settings and the scaling tell them."""
    pixel_range = None
    if extra["input_format"]["dtype"] == "uint8":
        pixel_range = (0.0, 255.0)
    elif len(extra["input_format"]["shape"]) > 1 and data.normalize != "none":
        below, above = (2, 2) if data.normalize == "standard" else (0, 1)
        low, high = scaling.offset - below * scaling.scale, scaling.offset + above * scaling.scale
        pixel_range = (low.min().item(), high.max().item())
    conventions = data.model_dump(include={"separator", "decimal", "label_column"})
    return {"conventions": conventions, "pixel_range": pixel_range}


def _with_overrides(run: Run, overrides: Sequence[str]) -> Run:
    values = run.training.model_dump() | run.keywords
    values |= {"data": run.data.model_dump(include=_KEPT_KEYS)}
    for override in overrides:
        values = merged(values, parse_override(override))
    data = validated(DataSettings, values.pop("data"), "--set data")
    if unused := data.model_fields_set - _SETTABLE_KEYS:
        raise ValueError(f"data.{min(unused)} does not apply to a saved run, whose inputs have a fixed form.")
    training = validated(Training, {key: values.pop(key) for key in Training.model_fields}, "--set")
    keywords = checked_keywords(run.strategy, values, "--set")
    return run.model_copy(update={"data": data, "training": training, "keywords": keywords})
