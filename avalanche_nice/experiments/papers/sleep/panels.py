"""Tables and panels that several experiments share."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from torch import Tensor

from avalanche_nice.data.examples import in_natural_order
from avalanche_nice.experiments.papers.sleep.study import Replicate
from avalanche_nice.experiments.terminal import printable

SLEEP_COLOURS = {"before sleep": "0.35", "after sleep": "#d62728"}
_MOST_LABELS = 12


def mean_by(table: pd.DataFrame, rows: Any, columns: Any, values: str) -> pd.DataFrame:
    """The mean over seeds, with rows and columns in the order of their first appearance."""
    return table.pivot_table(values, rows, columns, sort=False)


def confusion(replicate: Replicate, predictions: Tensor, case: str) -> pd.DataFrame:
    """How often each class was taken for each, as a percentage of the true class."""
    names, n_classes = replicate.class_names, len(replicate.class_names)
    # A model may have more outputs than there are classes; what they win is missing from a row's sum.
    known = predictions < n_classes
    counts = (
        (replicate.y * n_classes + predictions)[known].bincount(minlength=n_classes**2).reshape(n_classes, -1)
    )
    shares = 100 * counts / replicate.y.bincount(minlength=n_classes).clamp(min=1)[:, None]
    table = pd.DataFrame(shares.numpy(), pd.Index(names, name="true"), pd.Index(names, name="predicted"))
    return table.stack().reset_index(name="percent").assign(seed=replicate.seed, case=case)


def draw_confusions(panels: list[Axes], confusions: pd.DataFrame) -> None:
    for axes, (case, own) in zip(panels, confusions.groupby("case", sort=False), strict=False):
        draw_matrix(axes, by_class(mean_by(own, "true", "predicted", "percent")), str(case), 0, 100)


def by_class(matrix: pd.DataFrame) -> pd.DataFrame:
    order = in_natural_order(set(matrix.index))
    return matrix.loc[order, order]


def draw_matrix(axes: Axes, matrix: pd.DataFrame, title: str, low: float, high: float) -> Any:
    image = axes.imshow(matrix, vmin=low, vmax=high, cmap="viridis", aspect="auto")
    for axis, labels in ((axes.xaxis, matrix.columns), (axes.yaxis, matrix.index)):
        step = -(-len(labels) // _MOST_LABELS)
        axis.set_ticks(range(0, len(labels), step), [printable(str(label))[:12] for label in labels[::step]])
    axes.set(title=title, xlabel=matrix.columns.name, ylabel=matrix.index.name)
    axes.grid(False)
    return image


def draw_bars(axes: Axes, means: pd.DataFrame, label: str) -> None:
    """One group for each row; the columns are "before sleep" and "after sleep"."""
    for shift, (moment, colour) in zip((-0.2, 0.2), SLEEP_COLOURS.items(), strict=True):
        axes.bar(
            [place + shift for place in range(len(means))], means[moment], 0.4, color=colour, label=moment
        )
    axes.set_xticks(range(len(means)), means.index)
    axes.set_ylabel(label)
    axes.legend()
