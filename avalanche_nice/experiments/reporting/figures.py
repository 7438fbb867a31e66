"""The report's pictures, each from the finished runs of one data set."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from avalanche_nice.experiments.reporting.classes import shortened
from avalanche_nice.experiments.running.folder import Record, results_table
from avalanche_nice.experiments.terminal import printable

STYLE: dict[Any, Any] = {
    # A name with dollar signs is text, not a formula.
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "legend.frameon": False,
    "savefig.dpi": 150,
}
_COLOURS = {
    **{
        "nice": "#d62728",
        "nice-logistic": "#ff8c1a",
        "sleep": "#17becf",
        "xder": "#1f77b4",
        "fdr": "#2ca02c",
    },
    **{"tamil": "#9467bd", "er": "#8c564b", "der": "#e377c2", "gdumb": "#bcbd22", "agem": "#0b5d4e"},
    **{"icarl": "#1b1b8f", "naive": "#8f8f8f", "joint": "#000000"},
    **{"ncm": "#c49a00", "slda": "#3fa7e0", "fecam": "#1a9e77", "ranpac": "#5b2a86"},
}
_MARKERS = "osD^v<>pXhP*d"
_MOST_CLASS_LABELS = 100


@contextmanager
def drawing(width: float = 6.4, height: float = 3.6) -> Iterator[Figure]:
    with matplotlib.rc_context(STYLE):
        yield Figure((width, height), layout="constrained")


def as_png(figure: Figure) -> bytes:
    with matplotlib.rc_context(STYLE), io.BytesIO() as picture, warnings.catch_warnings():
        # A letter that the font lacks is drawn as a box, and the page's tables have the name in full.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(picture, format="png")
        return picture.getvalue()


def line_style(method: str, methods: Sequence[str]) -> dict[str, Any]:
    """A built-in method looks the same in every picture."""
    place = [*_COLOURS, *sorted(set(methods) - set(_COLOURS))].index(method)
    colour = _COLOURS.get(method) or matplotlib.colormaps["Dark2"]((place - len(_COLOURS)) % 8)
    return {"color": colour, "marker": _MARKERS[place % len(_MARKERS)], "markersize": 4.5, "linewidth": 1.4}


def add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    # Matplotlib hides a label that starts with an underscore.
    labels = [printable(name)[:40].replace("_", " _", name.startswith("_")) for name in handles]
    figure.legend(list(handles.values()), labels, loc="outside right upper", ncols=1 + len(labels) // 19)


def accuracy_over_episodes(records: list[Record]) -> Figure:
    """One panel a budget. Methods without a memory appear in all."""
    rows = [
        (record["method"], record["budget"], len(scores["accuracy_by_episode"]), scores["accuracy"])
        for record in records
        for scores in record["history"]
    ]
    points = pd.DataFrame(rows, columns=["method", "budget", "episode", "accuracy"])
    budgets, methods = sorted(set(points["budget"]) - {0}) or [0], _ranked(records)
    with drawing(3.6 + 2.8 * len(budgets)) as figure:
        handles = {}
        for axes, budget in zip(
            figure.subplots(1, len(budgets), sharey=True, squeeze=False)[0], budgets, strict=True
        ):
            for method, own in points[points["budget"].isin([0, budget])].groupby("method"):
                curve, style = (
                    own.groupby("episode")["accuracy"].agg(["mean", "std"]),
                    line_style(method, methods),
                )
                (handles[method],) = axes.plot(curve["mean"], clip_on=False, **style)
                low, high = curve["mean"] - curve["std"], curve["mean"] + curve["std"]
                axes.fill_between(curve.index, low, high, color=style["color"], alpha=0.15, linewidth=0)
            axes.set(xlabel="Episodes learned", ylim=_limits(points["accuracy"]))
            axes.set_title(f"Budget x{budget:g}" if len(budgets) > 1 else "")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.axes[0].set_ylabel("Accuracy on the classes seen (%)")
        add_legend(figure, {method: handles[method] for method in methods})
    return figure


def accuracy_against(records: list[Record], cost: str) -> Figure:
    """Final accuracy against `memory_bytes` or `train_seconds`; a line joins a method's budgets."""
    methods, results = _ranked(records), results_table(records).astype({cost: float})
    with drawing() as figure:
        axes, handles = figure.subplots(), {}
        for method in methods:
            by_budget = results[results["method"] == method].groupby("budget")
            costs, accuracy, style = (
                by_budget[cost].mean(),
                by_budget["accuracy"],
                line_style(method, methods),
            )
            if (costs > 0).all():
                bars = axes.errorbar(costs, accuracy.mean(), accuracy.std().fillna(0), **style)
                handles[method] = bars.lines[0]
            elif (costs == 0).all():
                line = axes.axhline(accuracy.mean().mean(), color=style["color"], linestyle="--", linewidth=1)
                handles[f"{method} (no memory)"] = line
        label = "Memory kept (bytes)" if cost == "memory_bytes" else "Training time (s)"
        axes.set(xlabel=label, ylabel="Final accuracy (%)", ylim=_limits(results["accuracy"]))
        _use_log_axis(
            axes,
            results[cost][results[cost] > 0],
            EngFormatter(sep="") if cost == "memory_bytes" else "{x:g}",
        )
        add_legend(figure, handles)
    return figure


def confusion_matrix(counts: pd.DataFrame) -> Figure:
    """Each row's shares. Of very many classes, only some are named."""
    step = math.ceil(len(counts.columns) / _MOST_CLASS_LABELS)
    side = 2.5 + 0.085 * len(counts.columns) / step
    with drawing(side + 0.8, side) as figure:
        axes, shares = figure.subplots(), 100 * counts.div(counts.sum(axis=1), axis=0)
        # On a linear scale, the mistakes would be too pale to see.
        image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 100), interpolation="nearest")
        for axis, names, turn in ((axes.xaxis, counts.columns, 90), (axes.yaxis, counts.index, 0)):
            labels = list(map(shortened, names[::step]))
            axis.set_ticks(range(0, len(names), step), labels, fontsize=6, rotation=turn)
        axes.set(xlabel="Taken for", ylabel="Class")
        axes.tick_params(length=1.5, pad=1)
        axes.grid(False)
        figure.colorbar(image, label="Share of the class (%)", shrink=0.4, ticks=[0, 5, 20, 50, 100])
    return figure


def neuron_allocation(record: Record) -> Figure:
    """For each layer, the share of its neurons that each episode took."""
    layers = record["neurons"]
    counts = np.array([[*layer["by_episode"], layer["spare"]] for layer in layers])
    shares, n_episodes = 100 * counts / counts.sum(1, keepdims=True), counts.shape[1] - 1
    colours = [*matplotlib.colormaps["viridis"](np.linspace(0, 1, n_episodes)), "0.85"]
    names = [*(f"episode {index + 1}" for index in range(n_episodes)), "spare"]
    with drawing(height=max(3.6, 0.8 + 0.25 * len(layers))) as figure:
        axes, handles = figure.subplots(), {}
        for index, name in enumerate(names):
            left = shares[:, :index].sum(1)
            handles[name] = axes.barh(range(len(layers)), shares[:, index], left=left, color=colours[index])
        labels = [
            f"{printable(layer['layer'])[-40:]} ({total})"
            for layer, total in zip(layers, counts.sum(1), strict=True)
        ]
        axes.set_yticks(range(len(layers)), labels)
        axes.set(xlabel="Share of the layer's neurons (%)", xlim=(0, 100), ylim=(len(layers) - 0.5, -0.5))
        axes.grid(False)
        shown = names[:: 1 + n_episodes // 18]
        add_legend(figure, {name: handles[name] for name in [*shown, "spare"]})
    return figure


def _ranked(records: list[Record]) -> list[str]:
    return (
        results_table(records)
        .groupby("method")["accuracy"]
        .mean()
        .sort_values(ascending=False)
        .index.tolist()
    )


def _limits(accuracies: pd.Series) -> tuple[float, float]:
    """The tens around them, so that methods that lie close together can be told apart."""
    low, high = 10 * math.floor(accuracies.min() / 10 - 0.1), 10 * math.ceil(accuracies.max() / 10 + 0.1)
    return max(low, 0), min(high, 101)


def _use_log_axis(axes: Axes, values: pd.Series, formatter: Any) -> None:
    low, high = (values.min() / 1.7, values.max() * 1.7) if len(values) else (1, 10)
    axes.set(xscale="log", xlim=(low, high))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 1000 else (1,)))
    axes.xaxis.set_major_formatter(formatter)
    axes.xaxis.set_minor_formatter(NullFormatter())
