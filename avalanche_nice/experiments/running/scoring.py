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
    """Counts how often each class gets each answer in an evaluation."""

    def evaluate(
        self, strategy: SupervisedTemplate, experiences: CLExperience | Iterable[CLExperience]
    ) -> float:
        self.counts: Counter[tuple[int, int]] = Counter()
        with preserved_randomness():
            strategy.eval(experiences)
        return self.accuracy()

    def after_eval_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        # An outside strategy may diverge without a word, and NaN scores would pass for chance.
        if strategy.mb_output.isnan().any():
            raise NonFiniteError("Training diverged: the model's outputs are NaN. Lower the learning rate.")
        self.counts.update(zip(strategy.mb_y.tolist(), strategy.mb_output.argmax(1).tolist(), strict=True))

    def accuracy(self, classes: Sequence[int] | None = None) -> float:
        own = {pair: n for pair, n in self.counts.items() if classes is None or pair[0] in classes}
        return 100 * sum(n for (label, answer), n in own.items() if label == answer) / sum(own.values())

    def answers(self, names: Sequence[str]) -> dict[str, dict[str, int]]:
        """By name, each class's answers with their counts. A model may have more outputs than classes."""
        table: dict[str, dict[str, int]] = {}
        for (label, answer), count in sorted(self.counts.items()):
            name = names[answer] if answer < len(names) else f"(unused output {answer})"
            table.setdefault(names[label], {})[name] = count
        return table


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
