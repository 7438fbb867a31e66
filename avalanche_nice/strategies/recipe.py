"""`augment`, `scheduler` and `precision` at Avalanche's hooks, for any strategy."""

from contextlib import AbstractContextManager
from operator import length_hint
from typing import TYPE_CHECKING, Any

from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import LRSchedulerPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from avalanche_nice.strategies.datasets import samples_of
from avalanche_nice.training.augmentation.pipeline import Augmentation, as_augmentation
from avalanche_nice.training.inputs import logits_in
from avalanche_nice.training.precision import Precision, checked_precision, computing_in
from avalanche_nice.training.schedule import Factory, Schedule, as_factory

if TYPE_CHECKING:
    from avalanche.training.templates import SupervisedTemplate as _Template
else:
    _Template = object


class Recipe(_Template):
    """Mix into a `SupervisedTemplate`, ahead of it.

    :param augment: an `Augmentation` or its steps, for every training batch.
    :param scheduler: a name, a dict of `name` and arguments, or a function of an optimizer and a number of
        steps that returns a torch scheduler. It spans the steps of one episode.
    :param precision: that of the training passes alone.
    """

    def __init__(
        self, *, augment: Any = None, scheduler: Any = None, precision: Precision = "float32", **kwargs: Any
    ) -> None:
        self.precision = checked_precision(precision)
        self.augment, self.scheduler = as_augmentation(augment), as_factory(scheduler)
        super().__init__(**kwargs)
        if self.scheduler is not None and any(isinstance(each, LRSchedulerPlugin) for each in self.plugins):
            raise ValueError("scheduler and an LRSchedulerPlugin would both set the rate; remove one.")
        if self.augment is not None or self.scheduler is not None:
            # First, so that the other plugins see the batch and the rate of the step.
            self.plugins.insert(0, RecipePlugin(self.augment, self.scheduler))

    def augmented(self, x: Tensor) -> Tensor:
        """For samples that are replayed beside the training batch."""
        return x if self.augment is None else self.augment(x)

    def forward(self) -> Tensor:
        if not self.is_training or self.precision == "float32":
            return super().forward()
        with self.in_training_precision():
            return logits_in(super().forward())

    def in_training_precision(self) -> AbstractContextManager[Any]:
        return computing_in(self.precision, self.device)


class RecipePlugin(SupervisedPlugin):
    def __init__(self, augment: Augmentation | None, scheduler: Factory | None) -> None:
        super().__init__()
        self._augment, self._scheduler = augment, scheduler
        self._schedule: Schedule | None = None

    def before_training(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        self._close()  # An episode that failed has left its schedule open.

    def before_training_exp(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        if self._augment is not None:
            self._augment.check(samples_of(strategy, strategy.adapted_dataset, cached=False).example)

    def before_training_iteration(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        if self._augment is not None:
            strategy.mbatch[0] = self._augment(strategy.mb_x)
        if self._scheduler is not None:
            # By now the other plugins have settled the loader and the epochs.
            self._schedule = self._schedule or Schedule(self._scheduler, strategy.optimizer, _steps(strategy))
            self._schedule.before_step()

    def after_training_exp(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        self._close()

    def _close(self) -> None:
        if self._schedule is not None:
            self._schedule.close()
        self._schedule = None


def _steps(strategy: SupervisedTemplate) -> int:
    if not (steps_per_epoch := length_hint(strategy.dataloader)):
        raise ValueError("scheduler needs the number of steps, and a plugin's data loader has no length.")
    return strategy.train_epochs * steps_per_epoch
