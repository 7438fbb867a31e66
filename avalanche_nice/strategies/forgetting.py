"""Keeping Avalanche's forgetting, backward transfer and forward transfer metrics true.

They pair the evaluated experience k with the trained experience k, whatever the two hold, and keep one record
for all streams.
"""

from dataclasses import dataclass, field
from typing import Any

from avalanche.evaluation.metrics import Forgetting
from avalanche.training.plugins import EvaluationPlugin

Scores = dict[int, float]


@dataclass
class Pairing:
    """What the metrics would need to know. It holds plain values only, for checkpoints."""

    latest_experience: int | None = None
    latest_classes: list[int] = field(default_factory=list)
    learned_classes: list[int] = field(default_factory=list)
    stream: str | None = None
    # For each stream but the one in use, and each metric: the experiences' scores just after learning.
    shelved: dict[str | None, dict[str, Scores]] = field(default_factory=dict)

    def note_training(self, experience: int, classes: list[int]) -> None:
        self.latest_experience, self.latest_classes = experience, classes
        self.learned_classes = sorted({*self.learned_classes, *classes})

    def check(self, classes: list[int]) -> None:
        """Refuse the twin of the latest experience unless its classes are learned, some of them just now."""
        if set(classes) - set(self.learned_classes) or not set(classes) & set(self.latest_classes):
            raise ValueError(
                f"Forgetting and transfer are undefined here: experience {self.latest_experience} of the "
                f"{self.stream} stream holds the classes {classes}, and its twin in training holds "
                f"{self.latest_classes}. Cut and order both streams alike, or remove those metrics."
            )

    def turn_to(self, evaluator: EvaluationPlugin, stream: str) -> None:
        """Give the metrics this stream's own record."""
        for metric in pairing_metrics(evaluator):
            # A strategy that was loaded has not seen the episode begin.
            metric.train_exp_id = self.latest_experience
        records = forgetting_records(evaluator)
        self.shelved[self.stream] = {name: record.initial for name, record in records.items()}
        # Scores of no named stream come from a checkpoint that had one record for all.
        own = self.shelved.get(stream, self.shelved[None])
        for name, record in records.items():
            record.initial = dict(own.get(name, {}))
        self.stream = stream


def forgetting_records(evaluator: EvaluationPlugin) -> dict[str, Forgetting]:
    """The accuracies that the forgetting and backward transfer metrics compare later ones with."""
    records = {type(metric).__name__: getattr(metric, "forgetting", None) for metric in evaluator.metrics}
    return {name: record for name, record in records.items() if isinstance(record, Forgetting)}


def pairing_metrics(evaluator: EvaluationPlugin) -> list[Any]:
    return [metric for metric in evaluator.metrics if hasattr(metric, "train_exp_id")]
