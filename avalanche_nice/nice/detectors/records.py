"""What the Gaussians keep about past data: a record of each class, and one covariance that all share.

Both are held in few bits, take in new samples, and never keep the samples themselves.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from avalanche_nice.nice.detectors import packing
from avalanche_nice.nice.detectors.packing import tensor_bytes
from avalanche_nice.nice.detectors.shared import Shared, fitted, principal_rows

# Far fewer directions than samples, so that they do not span the samples.
SAMPLES_PER_DIRECTION = 4
# Of a class's bytes beside its mean; the rest goes to the shared covariance.
DIRECTIONS_SHARE = 0.8
# A class's spread is drawn to the typical one as if that had this many samples.
SPREAD_PRIOR = 4.0
# The noise on the mean of a class that has a single input, as a share of a class's variance.
BLUR = 0.5
# No sample counts as further from its class than this many times the usual distance.
REACH = 6.0


@dataclass(frozen=True, eq=False)
class Record:
    """One class. `directions' @ directions` is the main part of its covariance."""

    count: float
    spread: float  # Its variance, averaged over the features.
    mean: Tensor
    directions: Tensor

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> "Record":
        width, (count, spread) = stored["width"], stored["moments"].tolist()
        mean = packing.restored(stored["mean"], width)[0]
        return cls(count, spread, mean, packing.restored_rows(stored["directions"], width))

    def store(self, room: int, n_added: float = 0) -> dict[str, Any]:
        """Directions come largest first, and those that do not fit into `room` bytes are dropped."""
        width, bits = len(self.mean), packing.row_bits(self.count, n_added)
        mean_bits, directions_room = _layout(width, room, packing.extra_mean_bits(self.count, n_added))
        return {
            "width": width,
            "moments": torch.tensor([self.count, self.spread]).float(),
            "mean": packing.quantised(self.mean[None], mean_bits),
            "directions": packing.quantised_rows(self.directions, directions_room, bits),
        }

    @property
    def scatter(self) -> Tensor:
        """Rows that stand in for the samples' deviations along its directions."""
        return self.directions * (self.count - 1) ** 0.5


class Records:
    """The stored records, by class, and the stored shared covariance. Neither is ever changed in place.

    Features may be added at the end. A record keeps to those that there were when its class came.
    """

    def __init__(
        self, classes: Mapping[int, dict[str, Any]] | None = None, shared: dict[str, Any] | None = None
    ) -> None:
        self.classes, self.shared = dict(classes or {}), shared

    def state_dict(self) -> dict[str, Any]:
        return {"classes": dict(self.classes), "shared": self.shared}

    def update(self, samples: Mapping[int, Tensor], share: float, generator: torch.Generator) -> None:
        """Take in the features of new or known classes, and keep to `share` bytes a record on average."""
        width = next(iter(samples.values())).shape[1]
        budget = int(share * len(self.classes.keys() | samples.keys()))
        others = [label for label in self.classes if label not in samples]

        def room_left() -> float:
            return (budget - tensor_bytes([self.classes[label] for label in others])) / len(samples)

        leftovers = {}
        # The share falls when a class gets a second record.
        for label in others if room_left() < DIRECTIONS_SHARE * share else ():
            record = Record.restore(self.classes[label])
            leftovers[label] = self._put(label, record, fitted(record.scatter, width), int(share))
        room, count = int(min(share, room_left())), 0.0
        for label, features in samples.items():
            old = Record.restore(self.classes[label]) if label in self.classes else None
            record, scatter = _merged(old, _tamed(features, old), room, generator)
            leftover = self._put(label, record, scatter, room, len(features))
            # The deviation of a pair would give back both samples.
            if record.count > 2 and record.spread > 0:
                leftovers[label], count = leftover, count + len(features) - (old is None)
        spreads = dict(zip(self.classes, usable_spreads(self.moments), strict=True))
        deviations = [
            torch.zeros(0, width),
            *(rows / spreads[each].sqrt() for each, rows in leftovers.items()),
        ]
        shared = Shared.restore(self.shared, width).updated(torch.cat(deviations), count)
        self.shared = shared.store(budget - tensor_bytes(self.classes), generator, count)
        if copies := [label for label in samples if not self.classes[label]["moments"][1]]:
            self._blur(copies, room, generator)

    def remove(self, labels: Iterable[int], budget: int) -> None:
        """What the classes added to the shared covariance, which holds no mean, stays."""
        for label in labels:
            del self.classes[label]
        if self.classes and tensor_bytes(self.classes) > budget:
            room = budget // len(self.classes)
            self.classes = {label: Record.restore(each).store(room) for label, each in self.classes.items()}
        if tensor_bytes(self.state_dict()) > budget:
            shared = Shared.restore(self.shared, 0)
            self.shared = shared.store(budget - tensor_bytes(self.classes), torch.Generator().manual_seed(0))

    @property
    def moments(self) -> Tensor:
        """Each record's count and spread."""
        return torch.stack([stored["moments"] for stored in self.classes.values()])

    def count(self, label: int | None = None) -> float:
        """The samples behind one record, or behind all."""
        labels = self.classes if label is None else {label} & self.classes.keys()
        return sum(float(self.classes[each]["moments"][0]) for each in labels)

    def columns(self, labels: Iterable[int]) -> Tensor:
        """Where these classes stand among the restored records."""
        place = {label: index for index, label in enumerate(self.classes)}
        return torch.tensor([place[label] for label in labels])

    def restore(self) -> tuple[list[Record], Shared]:
        records = [Record.restore(stored) for stored in self.classes.values()]
        return records, Shared.restore(self.shared, len(records[-1].mean))

    def _put(self, label: int, record: Record, scatter: Tensor, room: int, n_added: int = 0) -> Tensor:
        """Store the record, and return the part of `scatter` that its stored directions miss."""
        self.classes[label] = stored = record.store(room, n_added)
        directions = packing.restored_rows(stored["directions"], stored["width"])
        axes = torch.linalg.qr(fitted(directions, scatter.shape[1]).T).Q
        return scatter - scatter @ axes @ axes.T

    def _blur(self, copies: list[int], room: int, generator: torch.Generator) -> None:
        """The mean of a class without spread is an input, so it is moved as another sample might be."""
        records, shared = self.restore()
        spreads, width = spreads_of(records), len(records[-1].mean)
        rows, diagonal, _ = pooled(records, shared, width).regularised(0)
        means = torch.stack([record.mean[: len(records[0].mean)] for record in records])
        for label, column in zip(copies, self.columns(copies), strict=True):
            noise = torch.randn(len(rows), generator=generator) @ rows
            noise += torch.randn(width, generator=generator) * diagonal.sqrt()
            # With few features that could carry it into another class, so it stays well short of the nearest.
            distances = (means - means[column]).norm(dim=1).sort().values
            nearest = distances[1] if len(distances) > 1 else means.norm()
            record, size = records[column], min((BLUR * spreads[column]) ** 0.5, nearest / 8)
            mean = record.mean + size * noise[: len(record.mean)]
            self.classes[label] = replace(record, mean=mean).store(room)


def pooled(records: Sequence[Record], shared: Shared, width: int) -> Shared:
    """The whole covariance that these classes have in common. Their own directions serve twice."""
    total = max(sum(record.count - 1 for record in records), 1)
    units = (total * spreads_of(records)).sqrt()
    return shared.joined([record.scatter / unit for record, unit in zip(records, units, strict=True)], width)


def shift_from(record: Record, features: Tensor) -> float:
    """The squared distance between two means, beyond what chance explains, as a share of the variance."""
    features = features[:, : len(record.mean)]
    distance = float((features.mean(0) - record.mean).square().mean())
    squares = record.spread * (record.count - 1) + float((features - features.mean(0)).square().mean(1).sum())
    spread = squares / max(record.count + len(features) - 2, 1)
    return distance / max(spread, 1e-12) - 1 / len(features) - 1 / record.count - BLUR * (not record.spread)


def usable_spreads(moments: Tensor, fallback: float = 1.0) -> Tensor:
    """From each class's count and spread, a spread that a few samples cannot make extreme."""
    counts, spreads = moments.T
    varies = spreads > 0
    logs, weights = torch.where(varies, spreads, 1).log(), (counts - 1) * varies
    typical = logs[varies].mean() if varies.any() else math.log(fallback)
    return ((weights * logs + SPREAD_PRIOR * typical) / (weights + SPREAD_PRIOR)).exp()


def spreads_of(records: Sequence[Record]) -> Tensor:
    """If no class varies, the means stand in for the samples."""
    means = torch.stack([record.mean[: len(records[0].mean)] for record in records])
    size = float(means.square().mean())
    fallback = float(means.var(0, correction=0).mean()) + 1e-6 * size if len(means) > 1 else size
    return usable_spreads(
        torch.tensor([[record.count, record.spread] for record in records]), fallback or 1.0
    )


def _tamed(features: Tensor, old: Record | None) -> Tensor:
    """Outliers are drawn in, since a record could never be rid of them."""
    if old is not None and old.spread and old.count >= len(features):
        width = len(old.mean)
        centre = torch.cat([old.mean, features[:, width:].median(0).values])
        usual = (width * old.spread) ** 0.5
    else:
        width, centre = features.shape[1], features.median(0).values
        usual = float((features - centre).norm(dim=1).median())
    # Features deviate by about 1. Where most of a class share a category, the others are no outliers.
    reach = REACH * max(usual, 1) if usual else math.inf
    excess = (features - centre)[:, :width].norm(dim=1, keepdim=True) / reach
    return torch.where(excess > 1, centre + (features - centre) / excess, features)


def _merged(
    old: Record | None, features: Tensor, room: int, generator: torch.Generator
) -> tuple[Record, Tensor]:
    """The record of the old and the new samples together, and rows for the scatter that is known of them."""
    # Measured from the first sample, equal samples deviate by exactly zero.
    mean = features[0] + (features - features[0]).mean(0)
    count, added = float(len(features)), features - mean
    scatter, squares = added, 0.0
    if old is not None:
        shift, total = mean[: len(old.mean)] - old.mean, old.count + count
        between = shift[None] * (old.count * count / total) ** 0.5
        added = torch.cat([added, fitted(between, len(mean))])
        scatter = torch.cat([fitted(old.scatter, len(mean)), added])
        mean, squares, count = old.mean + shift * count / total, old.spread * (old.count - 1), total
    width, deviations = len(mean), max(count - 1, 1)
    spread = (squares + float(added[:, :width].square().sum()) / width) / deviations
    rank = min(int(count) // SAMPLES_PER_DIRECTION, packing.most_rows(width, _layout(width, room)[1]))
    directions = principal_rows(scatter[:, :width] / deviations**0.5, rank, generator)
    return Record(count, spread, mean, directions), scatter


def _layout(width: int, room: int, extra_bits: int = 0) -> tuple[int, float]:
    """The bits of the mean and the bytes of the directions, for a record in `room` bytes."""
    room -= 8  # Its count and spread.
    bits = max(packing.finest_bits(width, room / 8), min(packing.finest_bits(width, room), 8 + extra_bits))
    return bits, DIRECTIONS_SHARE * (room - packing.quantised_bytes(width, bits))
