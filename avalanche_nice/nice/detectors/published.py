"""The published detector: a chain of logistic regressions on stored activation bits."""

from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from avalanche_nice.nice.detectors.base import Detector, Episode
from avalanche_nice.nice.network import MeanActivation, Tap


class ChainDetector(Detector):
    def __init__(self, *, C: float = 0.4, max_iter: int = 50) -> None:
        self.options = {"C": C, "max_iter": max_iter}
        self.thresholds: dict[str, float] = {}
        self.memories: list[dict[str, Any]] = []
        self.episodes: dict[str, Tensor] = {}

    def fit(self, episode: Episode) -> None:
        order = torch.randperm(len(episode.labels), generator=episode.generator)
        rows = torch.cat(
            [order[episode.labels[order] == c][: episode.memory_per_class] for c in episode.classes]
        )
        self.episodes = {layer.name: layer.episodes for layer in episode.layers}
        taps = [Tap(layer.name, torch.arange(layer.shape[0]), MeanActivation()) for layer in episode.layers]
        bits = []
        for tap, features in zip(taps, episode.read(taps, rows), strict=True):
            threshold = self.thresholds.setdefault(tap.layer, float(features.mean() + features.std()))
            bits.append((features > threshold).cpu())
        widths = {tap.layer: len(tap.channels) for tap in taps}
        self.memories.append(
            {"widths": widths, "bits": torch.from_numpy(np.packbits(torch.cat(bits, 1).numpy()))}
        )

    def taps(self) -> list[Tap]:
        used = {
            name: (episodes < len(self.memories)).nonzero()[:, 0] for name, episodes in self.episodes.items()
        }
        return [Tap(name, channels, MeanActivation()) for name, channels in used.items() if len(channels)]

    def scorer(self) -> nn.Module:
        taps = self.taps()
        patterns = [self._patterns(memory, taps) for memory in self.memories]
        since = torch.cat([self.episodes[tap.layer][tap.channels] for tap in taps])
        links = nn.Linear(len(since), len(patterns) - 1).requires_grad_(False)
        links.weight.zero_()
        for index, own in enumerate(patterns[:-1]):
            x, columns = torch.cat(patterns[index:]), since <= index + 1
            fitted = LogisticRegression(**self.options).fit(
                x[:, columns].numpy(), np.arange(len(x)) < len(own)
            )
            links.weight[index, columns] = torch.from_numpy(fitted.coef_[0]).float()
            links.bias[index] = float(fitted.intercept_[0])
        return _Chain(
            torch.cat([torch.full((len(tap.channels),), self.thresholds[tap.layer]) for tap in taps]), links
        )

    def _patterns(self, memory: dict[str, Any], taps: list[Tap]) -> Tensor:
        width = sum(memory["widths"].values())
        flat = torch.from_numpy(np.unpackbits(memory["bits"].numpy()))
        bits = flat[: len(flat) // width * width].view(-1, width).float()
        layers = dict(zip(memory["widths"], bits.split(list(memory["widths"].values()), 1), strict=True))
        parts = []
        for tap in taps:
            stored = layers.get(tap.layer, bits[:, :0])
            parts.append(
                nn.functional.pad(stored, (0, len(self.episodes[tap.layer]) - stored.shape[1]))[
                    :, tap.channels
                ]
            )
        return torch.cat(parts, 1)

    @property
    def memory_bytes(self) -> int:
        return sum(memory["bits"].nbytes for memory in self.memories)

    def state_dict(self) -> dict[str, Any]:
        return {"thresholds": self.thresholds, "memories": self.memories, "episodes": self.episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.thresholds, self.memories, self.episodes = (
            state["thresholds"],
            state["memories"],
            state["episodes"],
        )


class _Chain(nn.Module):
    def __init__(self, thresholds: Tensor, links: nn.Module) -> None:
        super().__init__()
        self.register_buffer("thresholds", thresholds)
        self.links = links

    def forward(self, features: list[Tensor]) -> Tensor:
        joined = torch.cat(features, 1)
        odds = self.links((joined > self.thresholds).to(joined.dtype))
        pad, logsigmoid = nn.functional.pad, nn.functional.logsigmoid
        return pad(logsigmoid(odds), (0, 1)) + pad(logsigmoid(-odds).cumsum(1), (1, 0))
