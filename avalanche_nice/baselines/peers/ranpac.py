"""RanPAC's head (McDonnell et al., 2023): ridge regression on rectified random projections."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from avalanche_nice.baselines.peers.head import Head, Scorer
from avalanche_nice.baselines.peers.strategy import Peer
from avalanche_nice.training.randomness import derived_generator
from avalanche_nice.training.settings import Count, Positive, checks_settings

# Of the Gram matrix, bands of this many rows are kept up to the diagonal: half of its bytes and of its work.
_BAND = 250
_CHUNK = 2048
# The search for a ridge starts at this power of ten.
_FIRST_POWER, _POWERS = -1, range(-6, 4)
# A smaller episode, by itself or against the earlier ones, leaves the ridge as it is.
_LEAST_SAMPLES, _LEAST_SHARE = 50, 0.1


class RanPAC(Peer):
    """
    :param width: the number of random projections, the paper's M.
    :param ridge: as a multiple of a projected sample's mean squared length. By default, as in the paper, it
        is the power of ten with the least squared error on a fifth of the latest episode.
    """

    @checks_settings
    def __init__(self, *, width: Count = 10_000, ridge: Positive | None = None, **kwargs: Any) -> None:
        super().__init__(head=RanPACHead(width, ridge), **kwargs)


class RanPACHead(Head):
    def __init__(self, width: int, ridge: float | None) -> None:
        super().__init__()
        self.width, self.ridge = width, ridge
        self.power = _FIRST_POWER
        # Drawn before any data is seen, so like a network's weights it is no part of the memory.
        self.projection = torch.empty(0)
        self._generator = derived_generator()

    def state_dict(self) -> dict[str, Any]:
        own = {"projection": self.projection, "power": self.power, "generator": self._generator.get_state()}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        if state["labels"] and (width := state["projection"].shape[1]) != self.width:
            raise ValueError(f"it has width={width}, and this strategy has width={self.width}")
        super().load_state_dict(state, device)
        self.projection, self.power = state["projection"].to(device), state["power"]
        self._generator.set_state(state["generator"])

    def _update(self, features: Tensor, rows: Tensor) -> None:
        if not self.statistics:
            self.projection = torch.randn(features.shape[1], self.width, generator=self._generator).to(
                features
            )
            self.statistics = {
                name: features.new_zeros(end - start, end) for name, start, end in self._bands()
            }
        earlier = int(self._by_class("counts", rows[0]).sum())
        if self.ridge is None and len(rows) >= max(_LEAST_SAMPLES, _LEAST_SHARE * earlier):
            order = torch.randperm(len(rows), generator=self._generator).to(rows.device)
            held, others = order.tensor_split([len(rows) // 5])
            self._add(features[others], rows[others])
            features, rows = features[held], rows[held]
            self.power = self._best_power(features, rows)
        self._add(features, rows)

    def _make_scorer(self) -> Scorer:
        weights = self._solved(self.ridge or 10.0**self.power).contiguous()
        return lambda features: self._projected(features) @ weights

    def _projected(self, features: Tensor) -> Tensor:
        return (features @ self.projection).relu()

    def _bands(self) -> Iterator[tuple[str, int, int]]:
        for start in range(0, self.width, _BAND):
            yield f"gram {start}", start, min(start + _BAND, self.width)

    def _add(self, features: Tensor, rows: Tensor) -> None:
        self.statistics["counts"].index_add_(0, rows, torch.ones_like(rows))
        for some, their_rows in zip(features.split(_CHUNK), rows.split(_CHUNK), strict=True):
            projected = self._projected(some)
            self._by_class("sums", projected[0]).index_add_(0, their_rows, projected)
            for name, start, end in self._bands():
                self.statistics[name].addmm_(projected[:, start:end].T, projected[:, :end])

    def _solved(self, ridge: float) -> Tensor:
        """The weights from projections to one-hot labels."""
        gram = self.projection.new_zeros(self.width, self.width)
        for name, start, end in self._bands():
            gram[start:end, :end] = self.statistics[name]
        penalty = ridge * (float(gram.trace() / self.statistics["counts"].sum()) or 1.0)
        while gram.diagonal().add_(penalty).isfinite().all():
            # It reads the lower triangle alone, and fails if rounding errors outweigh the penalty.
            factor, failure = torch.linalg.cholesky_ex(gram)
            if not failure:
                halfway = torch.linalg.solve_triangular(factor, self.statistics["sums"].T, upper=False)
                return torch.linalg.solve_triangular(factor.T, halfway, upper=True)
            penalty *= 10
        raise ValueError("The features are too large for RanPAC to compute with; scale the inputs.")

    def _best_power(self, features: Tensor, rows: Tensor) -> int:
        """Downhill from the last one. The paper's code solves for all of 17 powers."""
        targets = torch.eye(len(self.labels), device=rows.device)[rows]

        @cache
        def error(power: int) -> float:
            weights = self._solved(10.0**power)
            outputs = torch.cat([self._projected(some) @ weights for some in features.split(_CHUNK)])
            return float((outputs - targets).square().sum())

        power = self.power
        for step in (-1, 1):
            while power + step in _POWERS and error(power + step) < error(power):
                power += step
        return power
