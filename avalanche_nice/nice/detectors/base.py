"""What a decision rule is given and must provide, and the paper's kind of rule: a context detector."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.nice.network import Layer, Tap, logits_tap

# A score that loses to any other, and is finite so that differences stay numbers.
IMPOSSIBLE = -1e30


@dataclass(frozen=True, eq=False)
class Episode:
    """One episode's training data, seen through the network that has just learned it.

    A class is named by its output, which is its label unless it is being learned a second time.
    `read(taps, rows)` runs those samples and gives one tensor for each tap, on the model's device.
    """

    number: int  # From 1.
    classes: list[int]
    labels: Tensor
    layers: list[Layer]
    memory_per_class: int
    generator: torch.Generator
    read: Callable[[Sequence[Tap], Tensor], list[Tensor]]
    n_labels: int = 0  # All that have been learned, these included. The budget is for so many classes.
    is_trained: bool = True  # False if no neuron learned from these samples.

    @property
    def bytes_per_class(self) -> int:
        return bytes_per_class(self.memory_per_class, self.layers)

    def logits(self, classes: Sequence[int], rows: Tensor) -> Tensor:
        return self.read([logits_tap(classes)], rows)[0]

    def rows_by_class(self, limit: int) -> list[Tensor]:
        """For each class, up to `limit` of its samples, drawn at random."""
        order = torch.randperm(len(self.labels), generator=self.generator)
        labels = self.labels.cpu()[order]
        return [order[labels == label][:limit] for label in self.classes]


def bytes_per_class(memory_per_class: int, layers: Sequence[Layer]) -> int:
    """The published memory: one bit for each neuron, for `memory_per_class` samples."""
    return memory_per_class * sum(layer.shape[0] for layer in layers) // 8


class DecisionRule(ABC):
    """Keeps something about each episode's data, and from that and the network scores every class.

    Between episodes a layer may gain channels at its end, and a new layer may appear.
    """

    least_episodes = 1  # With fewer, the logits alone answer.
    is_papers_kind = False  # Whether NICE trains for it as the paper does.

    @abstractmethod
    def fit(self, episode: Episode) -> None:
        """Add one episode. Its data is never seen again."""

    @abstractmethod
    def taps(self) -> list[Tap]:
        """What the answer reads. Only channels that are in use stay constant."""

    @abstractmethod
    def answerer(self, episodes: Sequence[Sequence[int]]) -> nn.Module:
        """A module from the logits and the list of the taps' results to class scores and a familiarity.

        Logits and scores have a column for each class of `episodes`, in that order. The scores are
        log-probabilities up to a constant. The module is moved to the model's device and dtype.
        """

    def match(self, episode: Episode, homes: Mapping[int, list[int]]) -> tuple[dict[int, int], bool]:
        """For returning labels, which of their earlier outputs to fit again; and whether to learn anew."""
        raise ValueError(f"A {type(self).__name__} cannot learn a class twice; the gaussian detector can.")

    def forget(self, classes: Sequence[int], budget: int) -> None:
        """Delete what is kept about these classes, and keep the rest within `budget` bytes."""
        raise ValueError(f"A {type(self).__name__} cannot forget a class; the gaussian detector can.")

    def snapshot(self) -> dict[str, Any]:
        """A state dict that later fits leave alone."""
        return copy.deepcopy(self.state_dict())

    @property
    def settings(self) -> dict[str, Any]:
        """Plain values that the answers depend on, beside the state."""
        return {}

    @property
    @abstractmethod
    def memory_bytes(self) -> int:
        """The size of all that is kept about past data."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Detector(DecisionRule):
    """Guesses which episode an input belongs to. The answer is that episode's largest logit."""

    least_episodes = 2
    is_papers_kind = True

    @abstractmethod
    def scorer(self) -> nn.Module:
        """A module from the list of the taps' results to log-probabilities of shape (batch, episodes)."""

    def answerer(self, episodes: Sequence[Sequence[int]]) -> nn.Module:
        return LargestLogit(episodes, self.scorer())


class ByEpisode(nn.Module):
    """Lays out one value a class as a table with a row for each episode, padded to the longest."""

    slots: Tensor
    is_padding: Tensor
    places: Tensor

    def __init__(self, episodes: Sequence[Sequence[int]]) -> None:
        super().__init__()
        sizes = torch.tensor([len(classes) for classes in episodes])
        is_filled = torch.arange(int(sizes.max())) < sizes[:, None]
        self.register_buffer("slots", (is_filled.flatten().cumsum(0) - 1).clamp(min=0))
        self.register_buffer("is_padding", ~is_filled)
        self.register_buffer("places", is_filled.flatten().nonzero()[:, 0])

    def forward(self, values: Tensor) -> Tensor:
        table = values.index_select(1, self.slots).unflatten(1, self.is_padding.shape)
        return table.masked_fill(self.is_padding, IMPOSSIBLE)

    def undo(self, table: Tensor) -> Tensor:
        return table.flatten(1).index_select(1, self.places)


class LargestLogit(nn.Module):
    """An episode's best class gets the episode's score, and the others fall behind as their logits do."""

    def __init__(self, episodes: Sequence[Sequence[int]], scorer: nn.Module | None) -> None:
        super().__init__()
        self.by_episode, self.scorer = ByEpisode(episodes), scorer

    def forward(self, logits: Tensor, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        table = self.by_episode(logits)
        best = table.amax(2)
        context = torch.zeros_like(best) if self.scorer is None else self.scorer(features)
        # A user's scorer may rule an episode out, and its classes must still be ranked among themselves.
        scores = table - best.unsqueeze(2) + context.clamp(min=-100).unsqueeze(2)
        return self.by_episode.undo(scores), best.gather(1, context.argmax(1, keepdim=True))[:, 0]
