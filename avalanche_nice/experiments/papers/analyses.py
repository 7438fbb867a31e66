"""The NICE supplement's analyses: forget and relearn (D.1), and activations by context (D.2)."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import RandomForestClassifier

from avalanche_nice.experiments.config.methods import EVAL_BATCH_SIZE
from avalanche_nice.experiments.config.plan import Run
from avalanche_nice.experiments.reporting import figures
from avalanche_nice.experiments.running import folder
from avalanche_nice.experiments.running.learning import start
from avalanche_nice.experiments.terminal import printable
from avalanche_nice.training.files import check_writable, write_keeping_earlier

# The supplement shows all 575 or 591 neurons of the small CNN, and the first 250 of larger networks.
MOST_NEURONS_SHOWN_WHOLE, TOP_NEURONS = 600, 250
MOST_FOREST_SAMPLES = 10_000


def write_relearning(records: list[folder.Record], out: Path) -> pd.DataFrame:
    """Write the traces of finished runs and their picture; return each method's dip and recovery."""
    rows = [
        (record["method"], record["budget"], record["seed"], episode, *point)
        for record in records
        for episode, scores in enumerate(record["history"], 1)
        for point in scores["trace"]
    ]
    points = pd.DataFrame(
        rows, columns=["method", "budget", "seed", "episode", "epoch", "update", "accuracy"]
    )
    mean = points.groupby(["method", "budget", "episode", "epoch", "update"])["accuracy"].mean().reset_index()
    curves, summary = list(mean.groupby(["method", "budget"])), []
    with figures.drawing(8, 0.6 + 1.35 * len(curves)) as figure:
        panels = figure.subplots(len(curves), squeeze=False)[:, 0]
        for axes, ((method, budget), curve) in zip(panels, curves, strict=True):
            name = printable(folder.row_name({"method": method, "budget": budget}))
            colour = figures.line_style(method, mean["method"].tolist())["color"]
            axes.plot(curve["accuracy"].to_numpy(), color=colour, linewidth=1)
            for boundary in np.flatnonzero(curve["episode"].diff() > 0):
                axes.axvline(boundary - 0.5, color="0.4", linestyle="--", linewidth=0.8)
            axes.set(ylim=(-3, 103), xlim=(0, max(1, len(curve) - 1)))
            axes.set_title(name, loc="left", fontsize=9)
            first, later = (curve["accuracy"][rows] for rows in (curve["episode"] == 1, curve["episode"] > 1))
            summary.append((name, first.iloc[-1], later.min(), curve["accuracy"].iloc[-1]))
        figure.supylabel("Accuracy on episode 1's classes (%)", fontsize=9)
        panels[-1].set_xlabel("Evaluation (a dashed line starts an episode)")
    write_keeping_earlier(
        out,
        {"forget_relearn.csv": folder.spreadsheet_csv(points), "forget_relearn.png": figures.as_png(figure)},
    )
    return pd.DataFrame(summary, columns=["method", "after episode 1", "lowest later", "final"])


def write_activations(run: Run, device: str, out: Path) -> float:
    """Learn episode 1, then rank neurons by how well they tell its test samples from the other classes'.

    Returns the random forest's out-of-bag accuracy in percent, with both groups weighed alike.
    """
    check_writable(out)
    stream = run.stream()
    strategy = start(run, stream, device)
    if not hasattr(strategy, "activations") or len(stream.episodes) < 2:
        raise ValueError(
            f"This analysis needs NICE and two episodes, not {run.method} and {len(stream.episodes)}."
        )
    strategy.train(stream.benchmark().train_stream[0])
    rows = torch.randperm(len(stream.test))[:MOST_FOREST_SAMPLES]
    batches = [strategy.activations(stream.test.read_batch(part)[0]) for part in rows.split(EVAL_BATCH_SIZE)]
    values = torch.cat([torch.cat(list(batch.values()), 1) for batch in batches]).numpy()
    is_first = np.isin(stream.test.labels[rows], stream.episodes[0])
    forest = RandomForestClassifier(
        100, oob_score=True, n_jobs=torch.get_num_threads(), random_state=run.seed
    )
    forest.fit(values, is_first)
    neurons = [(layer, index) for layer, part in batches[0].items() for index in range(part.shape[1])]
    ranking = pd.DataFrame(neurons, columns=["layer", "neuron"]).assign(
        importance=100 * forest.feature_importances_,
        episode_1=values[is_first].mean(0, float),
        other_classes=values[~is_first].mean(0, float),
    )
    ranking = ranking.sort_values("importance", ascending=False, kind="stable")
    shown = ranking if len(ranking) <= MOST_NEURONS_SHOWN_WHOLE else ranking.head(TOP_NEURONS)
    # A few output neurons would otherwise flatten all the rest.
    top = 1.2 * np.quantile(shown[["episode_1", "other_classes"]], 0.99)
    with figures.drawing(8, 3.8) as figure:
        groups = (
            ("episode_1", "Episode 1's classes", "tab:blue"),
            ("other_classes", "The other classes", "tab:red"),
        )
        for axes, (column, title, colour) in zip(
            figure.subplots(2, sharex=True, sharey=True), groups, strict=True
        ):
            axes.stairs(shown[column], np.arange(len(shown) + 1) + 0.5, fill=True, color=colour)
            axes.set(ylabel="Mean activation", xlim=(0, len(shown) + 1), ylim=(0, top or 1))
            axes.set_title(title, loc="left", fontsize=9)
        axes.set_xlabel("Neurons, from most to least important to a random forest (the tallest are cut)")
    write_keeping_earlier(
        out, {"activations.csv": folder.spreadsheet_csv(ranking), "activations.png": figures.as_png(figure)}
    )
    is_right = forest.oob_decision_function_.argmax(1) == is_first
    return 50 * float(is_right[is_first].mean() + is_right[~is_first].mean())
