"""What the default rule keeps of the head's inputs, and the noise that it draws from that."""

from typing import Any

import torch
from torch import Tensor

from avalanche_nice.sleep.observation import Observation

# The penalty of the regression that follows a changing backbone, as a share of the inputs' scatter.
DRIFT_RIDGE = 1e-3


class ClassStatistics:
    """A mean for each class, and the noise around it, which all classes share.

    The noise has the `modes`, along which features vary together, and each feature's remaining `variance`.
    """

    def __init__(self, n_modes: int) -> None:
        self.n_modes = n_modes
        self.labels, self.counts = torch.zeros((2, 0), dtype=torch.int64)
        self.means = self.modes = torch.zeros((0, 0), dtype=torch.float32)
        self.variance = torch.zeros(0, dtype=torch.float32)

    @property
    def width(self) -> int:
        return len(self.variance)

    @property
    def memory_bytes(self) -> int:
        return sum(kept.nbytes for kept in self.state_dict().values())

    def rows_of(self, labels: Tensor) -> Tensor:
        return torch.searchsorted(self.labels, labels)

    def update(self, episode: Observation) -> None:
        probe = episode.probe
        episode.check_width(self.width)
        if episode.probe_before is not None:
            self._follow(episode.probe_before, probe)
        if not self.width:
            self.variance = probe.new_zeros(probe.shape[1])
            self.means = self.modes = probe.new_zeros((0, probe.shape[1]))
        earlier_counts, earlier_means = self.counts, self.means
        self.labels, rows = torch.cat([self.labels, episode.labels]).unique(return_inverse=True)
        self.counts = torch.zeros_like(self.labels).index_add_(
            0, rows, torch.cat([earlier_counts, episode.counts])
        )
        parts = torch.cat([earlier_counts[:, None] * earlier_means.double(), episode.sums])
        totals = parts.new_zeros((len(self.labels), self.width)).index_add_(0, rows, parts)
        self.means = (totals / self.counts[:, None]).float()

        total = int(self.counts.sum())
        earlier_share = int(earlier_counts.sum()) / total
        # The earlier samples of a class that returns now lie around a mean that has moved.
        moved = (earlier_means - self.means[rows[: len(earlier_counts)]]) * (earlier_counts / total).sqrt()[
            :, None
        ]
        residuals = (probe - self.means[self.rows_of(episode.probe_labels)]) * (
            (1 - earlier_share) / len(probe)
        ) ** 0.5
        scatter = torch.cat([self.modes * earlier_share**0.5, moved[moved.any(1)].float(), residuals])
        self.modes = _strongest_directions(scatter, self.n_modes)
        left_out = (scatter.square().sum(0) - self.modes.square().sum(0)).clamp(min=0)
        self.variance = earlier_share * self.variance + left_out

    def _follow(self, before: Tensor, after: Tensor) -> None:
        """Move with a backbone whose features of the same inputs went from `before` to `after`."""
        centre, change = before.double().mean(0), after.double() - before
        centred, common = before - centre, change.mean(0)
        gram = centred @ centred.T
        gram.diagonal().add_(DRIFT_RIDGE * float(gram.trace()) or 1.0)
        # Ridge regression of the change on the features, in the dual form, which suits few rows.
        effects = torch.linalg.solve(gram, change - common)
        self.means = (self.means + common + (self.means - centre) @ centred.T @ effects).float()
        self.modes = (self.modes + self.modes.double() @ centred.T @ effects).float()

    def dream(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        """One noisy input for each of these rows of `means`."""
        shared, own = (
            torch.randn((len(rows), size), generator=generator, dtype=torch.float32)
            for size in (len(self.modes), self.width)
        )
        return own.mul_(self.variance.sqrt()).add_(self.means[rows]).addmm_(shared, self.modes)

    def state_dict(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ("labels", "counts", "means", "modes", "variance")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.state_dict():
            setattr(self, name, state[name])


def _strongest_directions(rows: Tensor, count: int) -> Tensor:
    """At most `count` rows whose scatter matrix is closest to that of `rows`."""
    count, exact = min(count, *rows.shape), rows.double()
    vectors = torch.linalg.eigh(exact @ exact.T).eigenvectors[:, len(rows) - count :]
    return (vectors.T @ exact).float()
