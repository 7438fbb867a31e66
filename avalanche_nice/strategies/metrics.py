"""Figures that all strategies report."""

from collections.abc import Sequence

from avalanche.evaluation.metric_results import MetricValue
from avalanche.training.templates import SupervisedTemplate


def publish(strategy: SupervisedTemplate, name: str, value: float, step: int) -> None:
    """Hand a number to the strategy's evaluator; its loggers get it at the next hook."""
    # TensorboardLogger drops NumPy scalars and draws tensors as histograms.
    strategy.evaluator.publish_metric_value(MetricValue(None, name, float(value), step))


def average_forgetting(accuracy_matrix: Sequence[Sequence[float]]) -> float:
    """Equation 4 of the NICE supplement; row l holds each episode's accuracy after learning episode l.

    An episode's best accuracy is taken from the rows in which it had been learned.
    """
    *earlier, last = accuracy_matrix
    drops = [max(row[j] for row in earlier[j:]) - last[j] for j in range(len(earlier))]
    return float(sum(drops) / len(drops)) if drops else 0.0
