"""Means and standard deviations over seeds, as the NICE supplement's Tables 4 and 5, in four formats."""

import html
import re
from collections import Counter

import pandas as pd

from avalanche_nice.experiments.published import papers_figure
from avalanche_nice.experiments.running.folder import Record, budget_name, results_table
from avalanche_nice.experiments.terminal import printable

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
        figure = papers_figure("accuracy", records[0]["paper"], method, budget)
        memory = runs["memory_bytes"].mean()
        row = {
            "method": method,
            "budget": budget_name(budget),
            "seeds": str(len(runs)),
            "accuracy %": mean_and_spread(runs["accuracy"]),
            "paper": "{:.1f} ± {:.1f}".format(*figure) if figure else None,
            "forgetting %": mean_and_spread(runs["forgetting"]),
            "memory bytes": "unknown" if pd.isna(memory) else f"{memory:,.0f}",
            "train s": f"{runs['train_seconds'].mean():.1f}",
        }
        rows.append((runs["accuracy"].mean(), row))
    ranked = [row for _, row in sorted(rows, key=lambda pair: -pair[0])]
    return pd.DataFrame(ranked).dropna(axis=1, how="all").fillna("")


def mean_and_spread(values: pd.Series) -> str:
    return f"{values.mean():.1f}" + (f" ± {values.std():.1f}" if len(values) > 1 else "")


def rounded(table: pd.DataFrame) -> pd.DataFrame:
    return table.map(lambda cell: cell if isinstance(cell, str) else "-" if pd.isna(cell) else f"{cell:.1f}")


def as_text(table: pd.DataFrame) -> str:
    return "\n".join("  ".join(row) for row in _padded(_cells(table)))


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", html.escape(text, False))


def as_markdown(table: pd.DataFrame) -> str:
    header, *body = _padded([list(map(markdown_text, row)) for row in _cells(table)])
    rule = ["-" * (len(cell) - 1) + (":" if column else "-") for column, cell in enumerate(header)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))


def as_latex(table: pd.DataFrame) -> str:
    cells = [[cell.translate(str.maketrans(_LATEX)) for cell in row] for row in _cells(table)]
    header, *body = (" & ".join(row) + r" \\" for row in _padded(cells))
    columns = "l" + "r" * (len(table.columns) - 1)
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    )


def as_html(table: pd.DataFrame) -> str:
    header, *body = (
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
        for index, row in enumerate(_cells(table))
        for tag in ["td" if index else "th"]
    )
    return f"<div class=table><table><tr>{'</tr><tr>'.join([header, *body])}</tr></table></div>"


def _cells(table: pd.DataFrame) -> list[list[str]]:
    return [[printable(cell) for cell in row] for row in (table.columns, *table.to_numpy())]


def _padded(cells: list[list[str]]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells]
