"""What follows from how often each class got each answer, for `evaluate` and for the report."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Confusions:
    """`counts` maps a true class and its answer to a number of samples. Shares are in percent."""

    counts: Mapping[tuple[Any, Any], int]

    @classmethod
    def of(cls, truth: Iterable[Any], answers: Iterable[Any]) -> "Confusions":
        return cls(Counter(zip(truth, answers, strict=True)))

    def by_class(self) -> pd.DataFrame:
        """Samples, accuracy and precision. A class that was never the answer has no precision."""
        pairs = self._pairs()
        right = pairs["samples"].where(pairs["class"] == pairs["taken for"], 0)
        asked, answered = (pairs["samples"].groupby(pairs[side], sort=False).sum() for side in _SIDES)
        hits = 100 * right.groupby(pairs["class"], sort=False).sum()
        columns = {
            "samples": asked,
            "accuracy": hits / asked,
            "precision": hits / answered.reindex(hits.index),
        }
        return pd.DataFrame(columns)

    def mistakes(self) -> pd.DataFrame:
        """The wrong answers, commonest first."""
        pairs = self._pairs()
        wrong = pairs[pairs["class"] != pairs["taken for"]].sort_values(
            _SIDES, key=lambda side: side.map(str)
        )
        return wrong.sort_values("samples", ascending=False, kind="stable", ignore_index=True)

    def matrix(self) -> pd.DataFrame:
        """Counts, with a row for each class. The columns are those classes, and then any other answers."""
        pairs = self._pairs()
        classes = pairs["class"].unique().tolist()
        answers = list(dict.fromkeys([*classes, *pairs["taken for"]]))
        table = pairs.pivot(index="class", columns="taken for", values="samples")
        return table.reindex(index=classes, columns=answers).fillna(0).astype(int)

    def _pairs(self) -> pd.DataFrame:
        return pd.DataFrame([(*pair, n) for pair, n in self.counts.items()], columns=[*_SIDES, "samples"])


_SIDES = ["class", "taken for"]
