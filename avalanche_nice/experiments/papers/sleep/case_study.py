"""The 10-30-2 network of section 3.2, which learns one binary vector and then another.

A hidden neuron is of type A if only the first vector activates it, B if only the second does, C if both
do, and D if neither does. The paper gives no initial weights and no sleep settings for this network.
"""

from typing import Any

import pandas as pd
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.logging import BaseLogger
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor
from torch.utils.data import TensorDataset

from avalanche_nice.experiments.papers.sleep.panels import SLEEP_COLOURS, draw_bars, mean_by
from avalanche_nice.experiments.papers.sleep.study import Finding, Study, train_with_snapshots
from avalanche_nice.experiments.reporting.figures import drawing
from avalanche_nice.models.sleep_mlp import SleepMLP, rectified_error
from avalanche_nice.strategies.sleep import Sleep

# Five bits are shared; the other five are divided between the two.
VECTORS = torch.tensor([[1.0, 1, 1, 1, 1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 0, 0, 0, 1, 1]])
N_SEEDS = 100
# The authors' rule, at the one of six settings that emptied C most often on seeds 100 to 139.
SETTINGS: dict[str, Any] = {"thresholds": 1, "increase": 0.01, "decrease": 0.01}
_OUTCOMES = ("first forgotten", "both right", "C is empty")


def case_study(study: Study) -> Finding:
    dataset: Any = TensorDataset(VECTORS, torch.arange(2))
    dataset.targets = [0, 1]
    benchmark = nc_benchmark(dataset, dataset, 2, task_labels=False, shuffle=False)
    rows = []
    for seed in range(study.n_seeds or N_SEEDS):
        torch.manual_seed(seed)
        model = SleepMLP((10,), 2, hidden=[30], dropout=0, init_range=0.3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        strategy = Sleep(
            model=model,
            optimizer=optimizer,
            criterion=rectified_error,
            train_epochs=4,
            evaluator=EvaluationPlugin(loggers=[BaseLogger()]),
            when="end",
            **SETTINGS,
        )
        models = train_with_snapshots(strategy, benchmark.train_stream)
        for moment, phase in zip(SLEEP_COLOURS, ("T2", "S2"), strict=True):
            measures = analyse(*(weights.detach() for weights in models[phase].parameters()))
            rows += [(seed, moment, name, value) for name, value in measures.items()]
    table = pd.DataFrame(rows, columns=["seed", "moment", "measure", "value"])
    summary = mean_by(table, "measure", "moment", "value")
    with drawing(8, 3.2) as figure:
        left, right = figure.subplots(1, 2)
        draw_bars(left, summary.loc[[*"ABCD"]], "Hidden neurons")
        draw_bars(right, summary.loc[[*_OUTCOMES]], "Trials (%)")
    return Finding(summary, {"trials": table}, figure)


def analyse(hidden_weights: Tensor, output_weights: Tensor) -> dict[str, float]:
    """The neurons of each type and the paper's a, b, p and q.

    The first vector is classified rightly if a < p, and the second if q < b.
    """
    first, second = (VECTORS @ hidden_weights.T).relu()
    types = {
        "A": (first > 0) & (second == 0),
        "B": (first == 0) & (second > 0),
        "C": (first > 0) & (second > 0),
        "D": (first == 0) & (second == 0),
    }
    lead = output_weights[0] - output_weights[1]
    a, b = -(lead * first)[types["A"]].sum(), -(lead * second)[types["B"]].sum()
    p, q = (lead * first)[types["C"]].sum(), (lead * second)[types["C"]].sum()
    outcomes = (a >= p, a < p and q < b, not types["C"].any())
    return (
        {name: float(members.sum()) for name, members in types.items()}
        | {"a": float(a), "b": float(b), "p": float(p), "q": float(q)}
        | {name: 100.0 * bool(holds) for name, holds in zip(_OUTCOMES, outcomes, strict=True)}
    )
