"""What the authors' rule keeps of the inputs, and the spike trains that it draws from that."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from avalanche_nice.sleep.kernel import Spikes, compiled
from avalanche_nice.sleep.observation import Observation
from avalanche_nice.sleep.settings import SleepSettings


class InputStatistics:
    """Running statistics of the head's input, one number a feature. No sample is kept."""

    def __init__(self, tracks_peak: bool = False) -> None:
        self.tracks_peak = tracks_peak
        self.count = 0
        self.mean: Tensor | None = None
        # Each feature's highest value, which tells the "active" stimulus whether it was ever positive.
        self.peak: Tensor | None = None

    @property
    def memory_bytes(self) -> int:
        return sum(kept.nbytes for kept in (self.mean, self.peak) if kept is not None)

    def update(self, episode: Observation) -> None:
        total = episode.sums.sum(0)
        if self.mean is not None:
            episode.check_width(len(self.mean))
            total += self.count * self.mean.double()
        self.count += int(episode.counts.sum())
        self.mean = (total / self.count).float()
        if self.tracks_peak:
            self.peak = episode.highest if self.peak is None else torch.maximum(self.peak, episode.highest)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean, "peak": self.peak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "mean" not in state:
            raise ValueError("it was saved without thresholds, whose rule needs statistics of its own")
        if self.tracks_peak and state["count"] and state["peak"] is None:
            raise ValueError("it was saved without stimulus='active', which needs statistics of its own")
        self.count, self.mean = state["count"], state["mean"]
        self.peak = state["peak"] if self.tracks_peak else None


class Stimulus:
    """Random input spikes. A spike of input i stands for `signs[i]`."""

    def __init__(
        self, statistics: InputStatistics, image_size: tuple[int, int] | None, settings: SleepSettings
    ) -> None:
        assert statistics.mean is not None
        self.mean = shown = statistics.mean.numpy()
        if statistics.peak is not None and settings.stimulus == "active":
            shown = (statistics.peak.numpy() > 0).astype(np.float32)
        self.signs, intensity = np.where(shown < 0, -1, 1).astype(np.float32), np.abs(shown)
        height, width = image_size or (1, len(intensity))
        self._probabilities = (0.002 * settings.input_rate * intensity).reshape(-1, height, width)
        share = settings.window if settings.stimulus == "window" else 1.0
        if image_size:
            self._window = max(1, round(share * height)), max(1, round(share * width))
            self._places = height - self._window[0] + 1, width - self._window[1] + 1
        else:
            # A feature vector has no centre to favour, so its window wraps around the end.
            self._window = 1, max(1, round(share**2 * width))
            self._places = 1, width if share < 1 else 1

    def draw(self, steps: int, rng: np.random.Generator) -> Spikes:
        corners = rng.integers(self._places, size=(steps, 2))
        return Spikes(*_draw(self._probabilities.astype(np.float64), corners, self._window, rng))


@compiled
def _draw(
    probabilities: np.ndarray, corners: np.ndarray, window: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    channels, height, width = probabilities.shape
    starts = np.zeros(len(corners) + 1, np.int64)
    neurons = np.empty(len(corners) * channels * window[0] * window[1], np.uint32)
    n_spikes = 0
    for step in range(len(corners)):
        top, left = corners[step, 0], corners[step, 1]
        for channel in range(channels):
            for row in range(top, top + window[0]):
                for place in range(left, left + window[1]):
                    column = place - width if place >= width else place
                    # Written always and kept only on a spike: a branch here could not be predicted.
                    neurons[n_spikes] = (channel * height + row) * width + column
                    n_spikes += rng.random() < probabilities[channel, row, column]
        starts[step + 1] = n_spikes
    return starts, neurons[:n_spikes].copy()
