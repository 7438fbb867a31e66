"""The report's part on single classes: their accuracy, and what each method takes them for."""

import html
from collections import Counter

import pandas as pd

from avalanche_nice.experiments.running.folder import Record, row_name
from avalanche_nice.experiments.terminal import printable
from avalanche_nice.serving.confusions import Confusions

MOST_MISTAKES = 10
# More classes are drawn as a picture.
MOST_CLASSES_IN_A_TABLE = 20
_LONGEST_NAME = 24


def confusions_by_row(records: list[Record]) -> dict[str, Confusions]:
    """For each method and budget, the sum over its seeds; the most accurate comes first."""
    counts: dict[str, Counter[tuple[str, str]]] = {}
    for record in records:
        for name, answers in record["history"][-1].get("answers", {}).items():
            own = counts.setdefault(row_name(record), Counter())
            own.update({(name, answer): count for answer, count in answers.items()})

    def share_right(row: str) -> float:
        return sum(n for (name, answer), n in counts[row].items() if name == answer) / counts[row].total()

    return {row: Confusions(counts[row]) for row in sorted(counts, key=share_right, reverse=True)}


def accuracy_by_class(rows: dict[str, Confusions]) -> pd.DataFrame:
    """A column for each row of the overview, and the classes from the hardest to the easiest."""
    table = pd.concat({row: each.by_class()["accuracy"] for row, each in rows.items()}, axis=1)
    table = table.loc[table.mean(axis=1).sort_values(kind="stable").index]
    return table.rename_axis("class").reset_index(allow_duplicates=True)


def worst_mistakes(confusions: Confusions) -> pd.DataFrame:
    wrong = confusions.mistakes()[:MOST_MISTAKES]
    shares = 100 * wrong["samples"] / wrong["class"].map(confusions.by_class()["samples"])
    return wrong.assign(**{"samples": wrong["samples"].astype(str), "% of the class": shares})


def matrix_as_html(counts: pd.DataFrame) -> str:
    """The counts, each on a blue as deep as its share of the row."""

    def heading(name: str) -> str:
        return f'<th title="{html.escape(printable(name))}"><span>{html.escape(shortened(name))}</span></th>'

    def cell(count: int, share: float) -> str:
        ink = ";color:#fff" if share > 0.45 else ""
        return (
            f'<td style="background:rgb(8 69 148/{share**0.6:.2f}){ink}">{count}</td>'
            if count
            else "<td></td>"
        )

    rows = [
        f"<tr>{heading(name)}{''.join(cell(count, count / row.sum()) for count in row)}</tr>"
        for name, row in counts.iterrows()
    ]
    head = f"<thead><tr><td></td>{''.join(map(heading, counts.columns))}</tr></thead>"
    return f"<div class=table><table class=matrix>{head}<tbody>{''.join(rows)}</tbody></table></div>"


def shortened(name: str) -> str:
    """Names often differ only at one end, so the middle goes."""
    name, half = printable(name), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"
