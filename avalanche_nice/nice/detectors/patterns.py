"""The published memory: for a few samples of each class, one bit for each neuron."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.nice.detectors.base import Detector, Episode
from avalanche_nice.nice.detectors.packing import pack, tensor_bytes, unpack
from avalanche_nice.nice.network import MeanActivation, Tap


class PatternDetector(Detector):
    """Stores activation patterns; its subclasses are the ways of reading them.

    The bits of neurons that are still spare are left out: those neurons will change, so nothing reads them.
    """

    def __init__(self) -> None:
        self.thresholds: dict[str, Tensor] = {}
        self.memories: list[dict[str, Any]] = []

    def fit(self, episode: Episode) -> None:
        rows = torch.cat(episode.rows_by_class(episode.memory_per_class))
        taps = [Tap(layer.name, torch.arange(layer.shape[0]), MeanActivation()) for layer in episode.layers]
        in_use, bits = [], []
        for layer, means in zip(episode.layers, episode.read(taps, rows), strict=True):
            means = means.float().cpu()
            threshold = self.thresholds.setdefault(layer.name, means.mean() + means.std(correction=0))
            in_use.append(layer.episodes <= episode.number)
            bits.append(means[:, in_use[-1]] > threshold)
        self.memories.append(
            {
                "widths": {layer.name: layer.shape[0] for layer in episode.layers},
                "count": len(rows),
                "in_use": pack(torch.cat(in_use), 1),
                "bits": pack(torch.cat(bits, 1), 1),
            }
        )

    def taps(self) -> list[Tap]:
        masks = _masks(self.memories[-1])
        return [
            Tap(name, mask.nonzero()[:, 0], MeanActivation()) for name, mask in masks.items() if mask.any()
        ]

    def patterns(self) -> tuple[list[Tensor], Tensor]:
        """Each episode's patterns over the taps' neurons, and for each episode which of those it knew."""
        taps, patterns, known = self.taps(), [], []
        for memory in self.memories:
            masks = _masks(memory)
            channels = {name: mask.nonzero()[:, 0] for name, mask in masks.items()}
            nothing = torch.zeros(0, dtype=torch.long)
            known.append(
                torch.cat([torch.isin(tap.channels, channels.get(tap.layer, nothing)) for tap in taps])
            )
            shape = (memory["count"], int(known[-1].sum()))
            patterns.append(torch.zeros(memory["count"], len(known[-1])))
            patterns[-1][:, known[-1]] = unpack(memory["bits"], 1, math.prod(shape)).view(shape).float()
        return patterns, torch.stack(known)

    def binarizer(self) -> nn.Module:
        return _Binarizer(
            torch.cat([self.thresholds[tap.layer].expand(len(tap.channels)) for tap in self.taps()])
        )

    @property
    def memory_bytes(self) -> int:
        return tensor_bytes(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {"thresholds": dict(self.thresholds), "memories": list(self.memories)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.thresholds, self.memories = dict(state["thresholds"]), list(state["memories"])


class _Binarizer(nn.Module):
    thresholds: Tensor

    def __init__(self, thresholds: Tensor) -> None:
        super().__init__()
        self.register_buffer("thresholds", thresholds)

    def forward(self, means: list[Tensor]) -> Tensor:
        joined = torch.cat(means, 1)
        return (joined > self.thresholds).to(joined.dtype)


def _masks(memory: dict[str, Any]) -> dict[str, Tensor]:
    widths = memory["widths"]
    in_use = unpack(memory["in_use"], 1, sum(widths.values())).bool()
    return dict(zip(widths, in_use.split(list(widths.values())), strict=True))
