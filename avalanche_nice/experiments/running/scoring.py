"""Plugins that watch a run: its test accuracy, its first episode during training, and its progress."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from avalanche.benchmarks import CLExperience
from avalanche.core import SupervisedPlugin
from avalanche.training.templates import SupervisedTemplate
from tqdm import tqdm

from avalanche_nice.experiments.config.plan import Trace
from avalanche_nice.training.checks import NonFiniteError
from avalanche_nice.training.randomness import preserved_randomness


class Scoreboard(SupervisedPlugin):
    """Counts the right answers of an evaluation, by class."""

    def evaluate(
        self, strategy: SupervisedTemplate, experiences: CLExperience | Iterable[CLExperience]
    ) -> float:
        self.right: Counter[int] = Counter()
        self.asked: Counter[int] = Counter()
        with preserved_randomness():
            strategy.eval(experiences)
        return self.accuracy()

    def after_eval_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        # An outside strategy may diverge without a word, and NaN scores would pass for chance.
        if strategy.mb_output.isnan().any():
            raise NonFiniteError("Training diverged: the model's outputs are NaN. Lower the learning rate.")
        self.asked.update(strategy.mb_y.tolist())
        self.right.update(strategy.mb_y[strategy.mb_output.argmax(1) == strategy.mb_y].tolist())

    def accuracy(self, classes: Sequence[int] | None = None) -> float:
        classes = list(self.asked) if classes is None else classes
        return 100 * sum(self.right[label] for label in classes) / sum(self.asked[label] for label in classes)


class Tracer(SupervisedPlugin):
    """Calls `measure` between the updates of an episode's first epochs, and after every epoch."""

    def __init__(self, trace: Trace, measure: Callable[[SupervisedTemplate], float]) -> None:
        super().__init__()
        self.trace, self.measure = trace, measure

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        # The current episode's (epoch, update, accuracy), counted from 1.
        self.points: list[tuple[int, int, float]] = []
        self.updates = 0

    def after_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self.updates += 1
        if strategy.clock.train_exp_epochs < self.trace.epochs and self.updates % self.trace.every == 0:
            self._score(strategy)

    def after_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if not self.points or self.points[-1][1] != self.updates:
            self._score(strategy)

    def _score(self, strategy: SupervisedTemplate) -> None:
        self.points.append((strategy.clock.train_exp_epochs + 1, self.updates, self.measure(strategy)))


class DomainScores(SupervisedPlugin):
    """The accuracy on each experience of an evaluation, for streams whose episodes share their classes."""

    def before_eval(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._hits: list[list[bool]] = []

    def before_eval_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._hits.append([])

    def after_eval_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._hits[-1] += (strategy.mb_output.argmax(1) == strategy.mb_y).tolist()

    def row(self) -> list[float]:
        return [100 * sum(hits) / len(hits) for hits in self._hits]


class EpochBar(SupervisedPlugin):
    def __init__(self, bar: tqdm) -> None:
        super().__init__()
        self.bar = bar

    def after_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self.bar.update()
