"""What a context detector is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.nice.network import Layer, Tap


@dataclass(frozen=True, eq=False)
class Episode:
    """One episode's training data, seen through the network that has just learned it.

    `read(taps, rows)` runs those samples and gives one tensor for each tap, on the model's device.
    """

    number: int  # From 1.
    classes: list[int]
    labels: Tensor
    layers: list[Layer]
    memory_per_class: int
    generator: torch.Generator
    read: Callable[[Sequence[Tap], Tensor], list[Tensor]]

    @property
    def bytes_per_class(self) -> int:
        """The published memory: one bit for each neuron, for `memory_per_class` samples."""
        return self.memory_per_class * sum(layer.shape[0] for layer in self.layers) // 8

    def rows_by_class(self, limit: int) -> list[Tensor]:
        """For each class, up to `limit` of its samples, drawn at random."""
        order = torch.randperm(len(self.labels), generator=self.generator)
        labels = self.labels.cpu()[order]
        return [order[labels == label][:limit] for label in self.classes]


class Detector(ABC):
    """Guesses which episode an input belongs to.

    Between episodes a layer may gain channels at its end, and a new layer may appear.
    """

    @abstractmethod
    def fit(self, episode: Episode) -> None:
        """Add one episode. Its data is never seen again."""

    @abstractmethod
    def taps(self) -> list[Tap]:
        """What `scorer` reads. Only channels that are in use stay constant."""

    @abstractmethod
    def scorer(self) -> nn.Module:
        """A module from the list of the taps' results to log-probabilities of shape (batch, episodes).

        It is asked for once there are two episodes, and moved to the model's device and dtype.
        """

    @property
    @abstractmethod
    def memory_bytes(self) -> int:
        """The size of all that is kept about past data."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
