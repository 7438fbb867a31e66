"""The covariance that all classes share: what their own directions leave over."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.nice.detectors import packing

_REST_BITS = 6
_LEAST_VARIANCE = 0.02  # As a share of the average.
_VARIANCE_PRIOR = 8


@dataclass(frozen=True, eq=False)
class Shared:
    """The covariance `rows' @ rows + diag(rest)` of classes scaled to one spread, from `count` deviations."""

    count: float
    rows: Tensor
    rest: Tensor

    @classmethod
    def restore(cls, stored: dict[str, Any] | None, width: int) -> "Shared":
        if stored is None:
            return cls(0.0, torch.zeros(0, width), torch.zeros(width))
        rows = packing.restored_rows(stored["rows"], stored["width"])
        return cls(
            float(stored["count"]), rows, packing.restored(stored["rest"], stored["width"])[0].square()
        )

    def store(self, room: int, generator: torch.Generator, n_added: float = 0) -> dict[str, Any] | None:
        """As many principal directions as fit into `room` bytes; the others' variance joins `rest`."""
        width, bits = len(self.rest), packing.row_bits(self.count, n_added)
        room -= 4 + packing.quantised_bytes(width, _REST_BITS)
        if room < 0 or not self.count:
            return None
        rank = min(packing.most_rows(width, room, bits), int(self.count))
        principal = principal_rows(self.rows, rank, generator)
        groups = packing.quantised_rows(principal, room, bits)
        kept = principal[: sum(len(group["levels"]) for group in groups)]
        dropped = (self.rows.square().sum(0) - kept.square().sum(0)).clamp(min=0)
        return {
            "width": width,
            "count": torch.tensor(self.count).float(),
            "rows": groups,
            "rest": packing.quantised((self.rest + dropped).sqrt()[None], _REST_BITS),
        }

    def updated(self, deviations: Tensor, count: float) -> "Shared":
        """With `count` more deviations, whose scatter is that of these rows. They may have more features."""
        if not count:
            return self
        old, total = self._widened(deviations / count**0.5), self.count + count
        rows = torch.cat([old.rows * (old.count / total) ** 0.5, deviations / total**0.5])
        return Shared(total, rows, old.rest * old.count / total)

    def joined(self, own_rows: list[Tensor], width: int) -> "Shared":
        """With the rows that classes keep themselves, on the first `width` features."""
        rows = torch.cat([fitted(each, width) for each in (self.rows, *own_rows)])
        if len(rows) > width:
            rows = torch.linalg.qr(rows, mode="r").R
        return Shared(self.count, rows, fitted(self.rest, width))

    @property
    def trust(self) -> float:
        """An estimate counts as much as its prior once it has one sample for each feature."""
        return self.count / (self.count + len(self.rest))

    def regularised(self, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
        """The rows and the diagonal to use, and the diagonal's prior part."""
        variances = self.rows.square().sum(0) + self.rest
        average = float(variances.mean()) or 1.0
        # Variances need far fewer samples than correlations, so the prior goes up to halfway to them.
        shape = (variances + _LEAST_VARIANCE * average) ** (self.count / (self.count + _VARIANCE_PRIOR) / 2)
        prior = ((1 - self.trust) * shape / shape.mean() + ridge) * average
        return self.rows * self.trust**0.5, self.trust * self.rest + prior, prior

    def _widened(self, rows: Tensor) -> "Shared":
        """Past samples never met the new features, which are taken to relate to the old ones as in `rows`."""
        known, width = len(self.rest), rows.shape[1]
        if known == width or not len(self.rows):
            return Shared(self.count, fitted(self.rows, width), fitted(self.rest, width))
        axes = nn.functional.normalize(self.rows)
        old, new = rows[:, :known] @ axes.T, rows[:, known:]
        ridge = (known / len(rows) + _LEAST_VARIANCE) * rows[:, :known].square().sum() / known + 1e-12
        slopes = torch.linalg.solve(old.T @ old + ridge * torch.eye(len(axes)), old.T @ new)
        explained = torch.cat([self.rows, self.rows @ axes.T @ slopes], 1)
        unexplained = nn.functional.pad(new - old @ slopes, (known, 0))
        return Shared(self.count, torch.cat([explained, unexplained]), fitted(self.rest, width))


def principal_rows(rows: Tensor, rank: int, generator: torch.Generator) -> Tensor:
    """`rank` orthogonal rows, largest first, with as much of the scatter of `rows` as so few can have."""
    if not rank or not len(rows):
        return rows[:0]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=generator)))
        # On rows of low rank, the SVD in float32 now and then returns NaN without a word.
        for dtype in (rows.dtype, torch.float64):
            _, sizes, axes = torch.svd_lowrank(rows.to(dtype), min(rank + 8, *rows.shape), niter=2)
            if axes.isfinite().all():
                break
    return (axes * sizes).T[:rank].to(rows.dtype)


def fitted(values: Tensor, width: int) -> Tensor:
    """Cut, or padded with zeros, to this many features."""
    return nn.functional.pad(values, (0, width - values.shape[-1]))
