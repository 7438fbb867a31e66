"""Training loss, accuracy and learning rate, at a cost that NICE's compact step does not feel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

# A point is due after an epoch, unless that leaves it too few steps, and in the course of a long one.
LEAST_STEPS, MOST_STEPS = 10, 100


class Point(NamedTuple):
    """Means over the steps since the previous point, and the rate of the last one. Steps count from 1."""

    step: int
    loss: float
    accuracy: float | None
    learning_rate: float | None


class Curves(SupervisedPlugin):
    """A step only hands over its results. They are computed on, and waited for, once a point."""

    def __init__(self, on_point: Callable[[Point], None]) -> None:
        super().__init__()
        self._on_point = on_point
        self._losses: list[Tensor] = []
        self._answers: list[tuple[Tensor, Tensor]] = []

    def add(self, strategy: SupervisedTemplate, labels: Tensor) -> None:
        """Take in the step that has just been made, before the strategy's clock counts it."""
        self._losses.append(strategy.loss.detach())
        output = strategy.mb_output
        # A strategy of the user's may train on something other than one row of logits for each label.
        if isinstance(output, Tensor) and output.ndim == 2 and output.shape[:1] == labels.shape:
            self._answers.append((output.detach(), labels))
        self._step = strategy.clock.train_iterations + 1
        self._rate = strategy.optimizer.param_groups[0].get("lr") if strategy.optimizer else None
        if len(self._losses) == MOST_STEPS:
            self._finish_point()

    def after_training_iteration(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        self.add(strategy, strategy.mb_y)

    def after_training_epoch(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        if len(self._losses) >= LEAST_STEPS:
            self._finish_point()

    def after_training(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        if self._losses:
            self._finish_point()

    def _finish_point(self) -> None:
        loss, accuracy = float(torch.stack(self._losses).mean()), None
        if self._answers:
            outputs, labels = (torch.cat(column) for column in zip(*self._answers, strict=True))
            accuracy = 100 * int((outputs.argmax(1) == labels.to(outputs.device)).sum()) / len(labels)
        self._losses, self._answers = [], []
        self._on_point(Point(self._step, loss, accuracy, None if self._rate is None else float(self._rate)))
