"""Means and standard deviations over seeds, as the NICE supplement's Tables 4 and 5, in four formats."""

import html
import re
from collections import Counter
from collections.abc import Callable

import pandas as pd

from avalanche_nice.experiments.published import papers_figure
from avalanche_nice.experiments.running.folder import Record, budget_name, results_table
from avalanche_nice.experiments.terminal import printable

# pandas leaves Markdown unescaped, and in LaTeX the signs from < to *.
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}


def measure_table(records: list[Record], measure: str) -> pd.DataFrame:
    """A row for each method and budget; a column for each data set, and the paper's beside it."""
    results = results_table(records)
    papers = {record["dataset"]: record["paper"] for record in records}
    asked = Counter((record["dataset"], record["method"], record["budget"]) for record in records)
    rows = []
    for (budget, method), runs in results.groupby(["budget", "method"]):
        row = {"method": method, "budget": budget_name(budget)}
        for dataset, own in runs.groupby("dataset"):
            row[f"{dataset} "] = mean_and_spread(own[measure])
            if len(own) < (seeds := asked[dataset, method, budget]):
                row[f"{dataset} "] += f" ({len(own)} of {seeds} seeds)"
            if figure := papers_figure(measure, papers[dataset], method, budget):
                row[f"{dataset} (paper)"] = "{:.1f} ± {:.1f}".format(*figure)
        rows.append(row)
    table = pd.DataFrame(rows).fillna("")
    # The space keeps a data set called "method" apart, and sorts ours ahead of the paper's.
    return table[["method", "budget", *sorted(table.columns[2:])]].rename(columns=str.strip)


def overview(records: list[Record]) -> pd.DataFrame:
    """All measures of one data set, best accuracy first."""
    rows = []
    for (budget, method), runs in results_table(records).groupby(["budget", "method"]):
        accuracy, forgetting = (
            papers_figure(measure, records[0]["paper"], method, budget)
            for measure in ("accuracy", "forgetting")
        )
        memory = runs["memory_bytes"].mean()
        row = {
            "method": method,
            "budget": budget_name(budget),
            "seeds": str(len(runs)),
            "accuracy %": mean_and_spread(runs["accuracy"]),
            "paper": accuracy and "{:.1f} ± {:.1f}".format(*accuracy),
            "average %": mean_and_spread(runs["average_accuracy"]),
            "forgetting %": mean_and_spread(runs["forgetting"]),
            "paper's": forgetting and "{:.1f} ± {:.1f}".format(*forgetting),
            "memory bytes": "unknown" if pd.isna(memory) else f"{memory:,.0f}",
            "train s": f"{runs['train_seconds'].mean():.1f}",
            "eval s": f"{runs['eval_seconds'].mean():.1f}",
        }
        rows.append((runs["accuracy"].mean(), row))
    ranked = [row for _, row in sorted(rows, key=lambda pair: -pair[0])]
    return pd.DataFrame(ranked).dropna(axis=1, how="all").fillna("")


def mean_and_spread(values: pd.Series) -> str:
    return f"{values.mean():.1f}" + (f" ± {values.std():.1f}" if len(values) > 1 else "")


def rounded(table: pd.DataFrame) -> pd.DataFrame:
    return table.map(lambda cell: cell if isinstance(cell, str) else "-" if pd.isna(cell) else f"{cell:.1f}")


def as_text(table: pd.DataFrame) -> str:
    return _laid_out(_escaped(table, str), "plain")


def as_markdown(table: pd.DataFrame) -> str:
    return _laid_out(_escaped(table, markdown_text), "pipe")


def as_latex(table: pd.DataFrame) -> str:
    return _laid_out(_escaped(table, lambda text: text.translate(str.maketrans(_LATEX))), "latex_raw")


def as_html(table: pd.DataFrame) -> str:
    return f"<div class=table>{_escaped(table, str).to_html(index=False, border=0, escape=True)}</div>"


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", html.escape(text, False))


def _escaped(table: pd.DataFrame, escape: Callable[[str], str]) -> pd.DataFrame:
    def as_cell(value: object) -> str:
        return escape(printable(value))

    return table.map(as_cell).rename(columns=as_cell)


def _laid_out(table: pd.DataFrame, layout: str) -> str:
    """pandas lays out any of tabulate's formats. Unless told, that would read the class "01" as 1."""
    alignment = ["left", *["right"] * (len(table.columns) - 1)]
    return table.to_markdown(index=False, tablefmt=layout, colalign=alignment, disable_numparse=True)
