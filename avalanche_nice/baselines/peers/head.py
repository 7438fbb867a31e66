"""A classifier on fixed features, made from statistics that are updated as data arrives."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Scorer = Callable[[Tensor], Tensor]


class Head(ABC):
    """Row k of a statistic that goes by class, and column k of the scores, belong to `labels[k]`."""

    def __init__(self) -> None:
        self.labels: list[int] = []
        self.statistics: dict[str, Tensor] = {}
        self._scorer: Scorer | None = None

    def learn(self, features: Tensor, labels: Tensor) -> None:
        """Take in new classes, more samples of known ones, or both."""
        classes, places = labels.unique(return_inverse=True)
        self.labels += [label for label in classes.tolist() if label not in self.labels]
        rows = torch.tensor(list(map(self.labels.index, classes.tolist())), device=features.device)
        self._scorer = None
        self._update(features.float(), rows[places])

    def scores(self, features: Tensor) -> Tensor:
        # Matrices are inverted at the first answer, so a stream of small updates does not pay for it.
        self._scorer = self._scorer or self._make_scorer()
        return self._scorer(features.float())

    @property
    def memory_bytes(self) -> int:
        return sum(statistic.nbytes for statistic in self.statistics.values())

    def state_dict(self) -> dict[str, Any]:
        return {"labels": self.labels, "statistics": self.statistics}

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        self.labels, self._scorer = list(state["labels"]), None
        self.statistics = {name: each.to(device, copy=True) for name, each in state["statistics"].items()}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scorer": None}

    def _by_class(self, name: str, like: Tensor) -> Tensor:
        """The statistic, with a row of zeros of the shape and type of `like` for each new class."""
        known = self.statistics.get(name, like.new_zeros(0, *like.shape))
        if missing := len(self.labels) - len(known):
            self.statistics[name] = torch.cat([known, like.new_zeros(missing, *like.shape)])
        return self.statistics[name]

    @abstractmethod
    def _update(self, features: Tensor, rows: Tensor) -> None:
        """`rows` holds each sample's place in `labels`."""

    @abstractmethod
    def _make_scorer(self) -> Scorer: ...
