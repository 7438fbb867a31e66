"""Accuracy by task and phase (Fig. 1B, 1C and 2), and forward transfer (Fig. 1E and 2B)."""

import numpy as np
import pandas as pd

from avalanche_nice.experiments.papers.sleep.panels import (
    confusion,
    draw_bars,
    draw_confusions,
    draw_matrix,
    mean_by,
)
from avalanche_nice.experiments.papers.sleep.study import Finding, Study, predictions_of
from avalanche_nice.experiments.reporting.figures import drawing


def accuracy_by_phase(study: Study) -> Finding:
    rows, confusions = [], []
    for replicate in study.replicates():
        phases = [*replicate.models]
        tasks = {f"task {number}": classes for number, classes in enumerate(replicate.episodes, 1)}
        for phase, model in replicate.models.items():
            predictions = predictions_of(model, replicate.x)
            for task, classes in (tasks | {"all": None}).items():
                rows.append((replicate.seed, phase, task, replicate.accuracy(predictions, classes)))
            if phase in phases[:2] + phases[-2:]:
                confusions.append(confusion(replicate, predictions, f"after {phase}"))
    accuracy, confused = (
        pd.DataFrame(rows, columns=["seed", "phase", "task", "accuracy"]),
        pd.concat(confusions),
    )
    summary = mean_by(accuracy, "task", "phase", "accuracy")

    with drawing(9, 5.2) as figure:
        n_panels = confused["case"].nunique()
        top, *below = figure.subplot_mosaic([["top"] * n_panels, [*map(str, range(n_panels))]]).values()
        draw_matrix(top, summary, "Accuracy (%) after each training (T) and sleep (S)", 0, 100)
        for (row, column), value in np.ndenumerate(summary.to_numpy()):
            top.text(column, row, f"{value:.0f}", ha="center", va="center", color="k" if value > 55 else "w")
        draw_confusions(below, confused)
    return Finding(summary, {"accuracy": accuracy, "confusion": confused}, figure)


def forward_transfer(study: Study) -> Finding:
    """Accuracy on classes that were never trained, around the first sleep."""
    rows = []
    for replicate in study.replicates(n_episodes=1):
        if len(replicate.episodes) < 2:
            raise ValueError("Forward transfer needs at least two episodes; raise data.episodes.")
        learned, *later = replicate.episodes
        groups = {"learned": learned, "unseen": [label for classes in later for label in classes]}
        for moment, model in replicate.around_last_sleep.items():
            predictions = predictions_of(model, replicate.x)
            for group, classes in groups.items():
                rows.append((replicate.seed, moment, group, replicate.accuracy(predictions, classes)))
            # Naming the right unseen class is transfer only if it beats a guess among the unseen ones.
            unseen = np.isin(replicate.y, groups["unseen"])
            guessed = np.isin(predictions, groups["unseen"])[unseen].mean() / len(groups["unseen"])
            rows.append((replicate.seed, moment, "unseen, by guessing", 100 * guessed))
    accuracy = pd.DataFrame(rows, columns=["seed", "moment", "classes", "accuracy"])
    summary = mean_by(accuracy, "classes", "moment", "accuracy")
    with drawing(4.8) as figure:
        draw_bars(figure.subplots(), summary, "Accuracy after the first episode (%)")
    return Finding(summary, {"accuracy": accuracy}, figure)
