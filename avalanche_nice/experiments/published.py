"""The figures of the NICE supplement's Tables 4 and 5, to set beside ours."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import pandas as pd

# The shape of an input, the number of episodes, and the classes in each (supplement A.1).
_FORMS = {
    "mnist": ((1, 28, 28), 5, 2),
    "fashion": ((1, 28, 28), 5, 2),
    "emnist": ((1, 28, 28), 13, 2),
    "cifar10": ((3, 32, 32), 5, 2),
    "cifar100": ((3, 32, 32), 10, 10),
    "tiny-imagenet": ((3, 64, 64), 5, 40),
}


def has_papers_form(dataset: str | None, shape: Sequence[int], episodes: Sequence[Sequence[int]]) -> bool:
    """False when `--dataset` or a setting has made the benchmark another one."""
    return _FORMS.get(dataset or "") == (tuple(shape), len(episodes), len(episodes[0]))


def papers_figure(measure: str, dataset: str, method: str, budget: float) -> tuple[float, float] | None:
    """The mean and standard deviation of accuracy or forgetting. Both NICE variants meet the paper's NICE."""
    key = (measure, method.removesuffix("-logistic"), budget)
    if dataset not in _FORMS or key not in _tables().index:
        return None
    mean, deviation = _tables().loc[key, dataset].split("/")
    return float(mean), float(deviation)


@cache
def _tables() -> pd.DataFrame:
    return pd.read_csv(Path(__file__).with_name("paper_figures.csv"), index_col=[0, 1, 2]).sort_index()
