"""A run's checkpoint, used by itself through the run's strategy."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.data.splits import Split
from avalanche_nice.experiments.config.files import merged
from avalanche_nice.experiments.config.methods import STRATEGIES, checked_keywords
from avalanche_nice.experiments.config.plan import Run
from avalanche_nice.experiments.config.schema import Training, validated
from avalanche_nice.experiments.stream import Stream
from avalanche_nice.serving.model import Description, Model, check_trusted
from avalanche_nice.strategies.base import Strategy
from avalanche_nice.strategies.checkpoint import load_checkpoint, read_extra, save_checkpoint
from avalanche_nice.training.checks import count_outputs, evaluating


class SavedRun(Model):
    """Its file carries the model's recipe, the scaling and the class names."""

    def __init__(self, about: Description, run: Run, strategy: Strategy) -> None:
        super().__init__(about, run.method)
        self.run, self.strategy = run, strategy

    @classmethod
    def open(cls, path: Path, device: str, trusted: Sequence[str], changes: dict[str, Any]) -> "SavedRun":
        """`changes` are to the training keys and the method's own."""
        extra = read_extra(path)
        run, about = validated(Run, extra["run"], str(path)), Description.from_dict(extra)
        check_trusted(run.model.name, run.model.is_built_in, trusted, path)
        check_trusted(run.strategy, run.strategy in STRATEGIES, trusted, path)
        values = merged(run.training.model_dump() | run.keywords, changes)
        training = validated(
            Training, {key: values.pop(key) for key in Training.model_fields if key in values}, "--set"
        )
        run = run.model_copy(
            update={"training": training, "keywords": checked_keywords(run.strategy, values, "--set")}
        )
        strategy = run.build(run.model.build(about.input_format.shape), about, device)
        load_checkpoint(strategy, path)
        # Loading has brought back the optimizer's saved settings.
        for group in strategy.optimizer.param_groups:
            group.update(run.training.model_dump(include={"lr", "momentum", "weight_decay"} & group.keys()))
        # The file of an unfinished run names classes that are still to come.
        del about.names[1 + max(map(max, strategy.episode_classes)) :]
        return cls(about, run, strategy)

    def save(self, path: Path, **extra: Any) -> None:
        run = self.run.model_copy(update={"data": self.run.data.without_paths()})
        save_checkpoint(
            self.strategy, path, self.about.as_dict() | {"run": run.model_dump(mode="json")} | extra
        )

    def as_module(self) -> nn.Module:
        # A peer solves for its weights at its first answer, which an exporter cannot follow.
        self.strategy.predict(torch.zeros(1, *self.about.input_format.shape))
        return _Scores(self.strategy)

    def _observe(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with evaluating(self.strategy.model):
            return self.strategy.scores(x.to(self.strategy.device)), torch.full((len(x),), torch.nan)

    def _learn(self, split: Split, names: list[Any]) -> None:
        strategy = self.strategy
        if (known := [name for name in split.class_names if name in self.class_names]) and (
            not strategy.allows_returning_classes
        ):
            raise ValueError(
                f"{self.method} has already learned class {known[0]!r} and cannot learn it twice. "
                "Remove it from the data, or list the new classes in data.episodes."
            )
        stream = Stream.of(replace(split, test=None), names, self.about.input_format, self.about.scaling)
        if hasattr(strategy, "grow_outputs"):
            strategy.grow_outputs(len(names))
        n_outputs = count_outputs(strategy.model, stream.train[0][0].unsqueeze(0).to(strategy.device))
        if n_outputs < len(names):
            raise ValueError(
                f"The model has {n_outputs} outputs for {len(names)} classes, and {self.method} cannot add "
                "any. Use nice, or keep spare outputs from the start with model.outputs."
            )
        for experience in stream.benchmark().train_stream:
            strategy.train(experience)


class _Scores(nn.Module):
    def __init__(self, strategy: Strategy) -> None:
        super().__init__()
        self.scores: Any = strategy.export() if hasattr(strategy, "export") else strategy.scores
        if not isinstance(self.scores, nn.Module):
            # The exporter must know the modules that `scores` calls.
            self.parts = nn.ModuleList(
                part for part in vars(strategy).values() if isinstance(part, nn.Module)
            )

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return self.scores(x), None
