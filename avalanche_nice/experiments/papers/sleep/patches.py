"""The overlap sweep (Fig. 1E and 1F) and the spread of the weights (Fig. 1D)."""

import pandas as pd

from avalanche_nice.data.standard.patches import make_patches
from avalanche_nice.experiments.config.files import load_config
from avalanche_nice.experiments.papers.sleep.panels import mean_by
from avalanche_nice.experiments.papers.sleep.study import Finding, Study, predictions_of
from avalanche_nice.experiments.reporting.figures import drawing

SCHEDULES = {"each": "Sleep after each task", "end": "One sleep at the end"}


def overlap_sweep(study: Study) -> Finding:
    """With one sleep at the end, phase T2 is the network that never slept."""
    data = load_config(study.config, study.overrides).data
    if data.source != "patches":
        raise ValueError("The overlap sweep needs a config whose data.source is patches.")
    rows, pixels_on = [], int(make_patches(**data.options)[0][0].sum())
    for when in SCHEDULES:
        for overlap in range(1, pixels_on, 2):
            for replicate in study.replicates(
                f"data.options.overlap={overlap}", f"settings.sleep.when={when}"
            ):
                for phase, model in replicate.models.items():
                    rows.append(
                        (
                            replicate.seed,
                            when,
                            overlap,
                            phase,
                            replicate.accuracy(predictions_of(model, replicate.x)),
                        )
                    )
    accuracy = pd.DataFrame(rows, columns=["seed", "when", "overlap", "phase", "accuracy"])
    with drawing(8, 3.2) as figure:
        for axes, (when, title) in zip(figure.subplots(1, 2, sharey=True), SCHEDULES.items(), strict=True):
            curves = mean_by(accuracy[accuracy["when"] == when], "overlap", "phase", "accuracy")
            for phase, curve in curves.items():
                style = "--" if str(phase).startswith("T") else "-"
                axes.plot(curve, style, color=f"C{int(str(phase)[1:]) - 1}", label=f"after {phase}")
            axes.set(title=title, xlabel="Shared pixels", ylabel="Accuracy on all images (%)", ylim=(0, 103))
            axes.set_xticks(curves.index)
            axes.legend()
    return Finding(
        mean_by(accuracy, ["when", "phase"], "overlap", "accuracy"), {"accuracy": accuracy}, figure
    )


def weight_spread(study: Study) -> Finding:
    """For each output, the mean weight from its image's on-pixels less the mean from its off-pixels."""
    rows = []
    for replicate in study.replicates():
        is_on = replicate.x.flatten(1) > 0
        for phase, model in replicate.models.items():
            weights, *later = (matrix.detach() for matrix in model.parameters() if matrix.ndim > 1)
            if later or weights.shape != is_on.shape:
                raise ValueError(
                    "The weight spread needs one image a class and no hidden layer: sleep/patches."
                )
            on, off = (float(weights[replicate.y][pixels].mean()) for pixels in (is_on, ~is_on))
            rows.append((replicate.seed, phase, on, off, on - off))
    spread = pd.DataFrame(rows, columns=["seed", "phase", "on_pixels", "off_pixels", "spread"])
    by_phase = spread.drop(columns="seed").groupby("phase", sort=False)
    summary = by_phase.mean()
    with drawing(4.8) as figure:
        axes = figure.subplots()
        axes.bar(summary.index, summary["spread"], yerr=by_phase["spread"].std().fillna(0))
        axes.set(xlabel="After training (T) or sleep (S)", ylabel="On-pixel less off-pixel weight")
    return Finding(summary, {"spread": spread}, figure)
