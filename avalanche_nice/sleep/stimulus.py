"""What sleep remembers of the inputs, and the spike trains that it draws from that."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from avalanche_nice.sleep.kernel import Spikes, compiled
from avalanche_nice.sleep.settings import SleepSettings

# The share of a feature's values that may lie below its floor. One outlier must not set it.
FLOOR_QUANTILE = 0.05


class InputStatistics:
    """Running statistics of the head's input, one number a feature. No sample is kept."""

    def __init__(self, tracks_peak: bool = False) -> None:
        self.tracks_peak = tracks_peak
        self.count = 0
        self.mean: Tensor | None = None
        # Each feature's low end; None as long as none is negative.
        self.floor: Tensor | None = None
        # Each feature's highest value, which tells the "active" stimulus whether it ever left its floor.
        self.peak: Tensor | None = None

    @property
    def memory_bytes(self) -> int:
        return sum(kept.nbytes for kept in (self.mean, self.floor, self.peak) if kept is not None)

    def update(self, features: Tensor) -> None:
        """Take in a batch of shape (samples, features)."""
        total = features.sum(0, dtype=torch.float64).cpu()
        if self.mean is not None:
            if len(self.mean) != len(total):
                raise ValueError(
                    f"The head now reads {len(total)} features, but sleep has seen {len(self.mean)} so far; "
                    "keep the head's input size fixed."
                )
            total += self.count * self.mean.double()
        self.count += len(features)
        self.mean = (total / self.count).float()
        if self.tracks_peak:
            high = features.amax(0).float().cpu()
            self.peak = high if self.peak is None else torch.maximum(self.peak, high)

    def lower_floor(self, probe: np.ndarray) -> None:
        """Take in a sample of one episode's features."""
        low = torch.from_numpy(np.quantile(probe, FLOOR_QUANTILE, axis=0, method="lower")).clamp(max=0)
        if low.any():
            self.floor = low if self.floor is None else torch.minimum(self.floor, low)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean, "floor": self.floor, "peak": self.peak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.tracks_peak and state["count"] and state["peak"] is None:
            raise ValueError("it was saved without stimulus='active', which needs statistics of its own")
        self.count, self.mean, self.floor = state["count"], state["mean"], state["floor"]
        self.peak = state["peak"] if self.tracks_peak else None


class Stimulus:
    """Random input spikes. A spike rate cannot be negative, so it stands for the height above the floor."""

    def __init__(
        self, statistics: InputStatistics, image_size: tuple[int, int] | None, settings: SleepSettings
    ) -> None:
        assert statistics.mean is not None
        self.mean = statistics.mean.numpy()
        self.floor = np.zeros_like(self.mean) if statistics.floor is None else statistics.floor.numpy()
        intensity = np.maximum(self.mean - self.floor, 0)
        if statistics.peak is not None and settings.stimulus == "active":
            intensity = (statistics.peak.numpy() > self.floor).astype(np.float32)
        elif settings.is_calibrated and intensity.any():
            intensity /= intensity.max()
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
