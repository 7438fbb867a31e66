"""Noisy and blurred test images, for a network that learned all classes at once and then slept (Fig. 4)."""

import pandas as pd
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from avalanche_nice.experiments.papers.sleep.panels import SLEEP_COLOURS, confusion, draw_confusions, mean_by
from avalanche_nice.experiments.papers.sleep.study import Finding, Study, predictions_of
from avalanche_nice.experiments.reporting.figures import drawing

# The variance of the noise, and the blur's sigma in pixels.
LEVELS = {"noise": (0, 0.2, 0.4, 0.6, 0.8, 1.0), "blur": (0, 0.5, 1.0, 1.5, 2.0, 2.5)}
_CONFUSED = {("noise", 0.2), ("blur", 1.5)}


def noise_and_blur(study: Study) -> Finding:
    rows, confusions = [], []
    for replicate in study.replicates("data.episodes=1"):
        if replicate.x.ndim != 4 or replicate.x.min() < 0 or replicate.x.max() > 1:
            raise ValueError("Noise and blur need images in [0, 1]; use image data with data.normalize=unit.")
        generator = torch.Generator().manual_seed(replicate.seed)
        for kind, levels in LEVELS.items():
            for level in levels:
                x = add_noise(replicate.x, level, generator) if kind == "noise" else blur(replicate.x, level)
                for moment, model in replicate.around_last_sleep.items():
                    predictions = predictions_of(model, x)
                    rows.append((replicate.seed, kind, level, moment, replicate.accuracy(predictions)))
                    if (kind, level) in _CONFUSED:
                        confusions.append(confusion(replicate, predictions, f"{kind} {level}, {moment}"))
    accuracy = pd.DataFrame(rows, columns=["seed", "kind", "level", "moment", "accuracy"])
    summary = mean_by(accuracy, ["kind", "level"], "moment", "accuracy").sort_index()
    confused = pd.concat(confusions)

    with drawing(9, 5.2) as figure:
        panels = figure.subplot_mosaic([["noise", "noise", "blur", "blur"], [*"1234"]])
        for kind, label in (("noise", "Variance of the noise"), ("blur", "Sigma of the blur (pixels)")):
            for moment, colour in SLEEP_COLOURS.items():
                panels[kind].plot(summary.loc[kind][moment], marker="o", color=colour, label=moment)
            panels[kind].set(xlabel=label, ylabel="Accuracy (%)", ylim=(0, 103))
        panels["noise"].legend()
        draw_confusions([panels[name] for name in "1234"], confused)
    return Finding(summary, {"accuracy": accuracy, "confusion": confused}, figure)


def add_noise(images: Tensor, variance: float, generator: torch.Generator) -> Tensor:
    return (images + variance**0.5 * torch.randn(images.shape, generator=generator)).clamp(0, 1)


def blur(images: Tensor, sigma: float) -> Tensor:
    return torch.from_numpy(gaussian_filter(images.numpy(), (0, 0, sigma, sigma), mode="nearest"))
