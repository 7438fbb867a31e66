"""Batched random access to a dataset, from cached tensors wherever that gives the same data."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from avalanche_nice.training.devices import spare_bytes
from avalanche_nice.training.inputs import tensors_in
from avalanche_nice.training.randomness import has_drawn_since, preserved_randomness, random_state
from avalanche_nice.training.reading import Reader, bulk_reader, collate_of, read_items

DEFAULT_CACHE_BYTES = 2 * 2**30
_RECHECKED_ROWS = 16
_READ_BYTES = 32 * 2**20


class Samples:
    """One dataset's rows on a device.

    The rows are read once and kept if they fit in `cache_bytes` and are not augmented. An augmentation
    shows itself by drawing random numbers or by giving another value on a second read; such data, and
    data with a collate function of its own, is read afresh each time. Float inputs are cast to `dtype`.
    `bulk` reads many rows at once, for a kind of dataset that `bulk_reader` does not know.
    """

    def __init__(
        self,
        dataset: Any,
        device: torch.device | str = "cpu",
        *,
        dtype: torch.dtype | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        bulk: Reader | None = None,
        probe_size: int = 128,
    ) -> None:
        if len(dataset) == 0:
            raise ValueError("The experience has no samples.")
        self.dataset = dataset
        self.device = torch.device(device)
        self.dtype = dtype
        bulk = bulk or bulk_reader(dataset)
        self.is_bulk = bulk is not None
        self.has_own_collate = collate_of(dataset) is not default_collate
        self._read = bulk or partial(read_items, dataset)
        self.columns: list[Tensor] | None = None
        with preserved_randomness():
            self.is_random = self._probe(probe_size)
            room = spare_bytes(self.example, cache_bytes)
            if not self.is_random and len(self) * self.example[0].nbytes <= room:
                # Another job on the GPU may have taken the room since.
                with suppress(torch.OutOfMemoryError):
                    self._cache()

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def cached_bytes(self) -> int:
        return 0 if self.columns is None else self.columns[0].nbytes

    @cached_property
    def labels(self) -> Tensor:
        """Every row's label, on the CPU."""
        if self.columns is not None:
            return self.columns[1].cpu()
        if hasattr(self.dataset, "targets"):
            targets = torch.tensor([int(target) for target in self.dataset.targets])
            if torch.equal(targets[self._probe_rows], self._probe_labels):
                return targets
        with preserved_randomness():
            return torch.cat([self._read(rows)[1].cpu().long() for rows in self._all_rows()])

    @cached_property
    def input_shapes(self) -> set[tuple[int, ...]]:
        """The shapes that one input takes. A collate function that pads gives several."""
        if not self.has_own_collate:
            return {tuple(self.example.shape[1:])}
        with preserved_randomness():
            return {tuple(self._read(row)[0].shape[1:]) for row in torch.arange(len(self)).split(1)}

    def batch(self, indices: Tensor) -> list[Tensor]:
        """Inputs, labels and any further columns of these rows."""
        if self.columns is None:
            return self.prepare(self._read(indices.cpu()))
        indices = indices.to(self.device)
        return [column.index_select(0, indices) for column in self.columns]

    def take(self, indices: Tensor) -> Tensor:
        """The inputs of these rows."""
        if self.columns is None:
            return self.batch(indices)[0]
        return self.columns[0].index_select(0, indices.to(self.device))

    def chunks(self, size: int = 256, indices: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs and labels of `indices` (all rows by default), in order."""
        for rows in (torch.arange(len(self)) if indices is None else indices).split(size):
            x, y, *_ = self.batch(rows)
            yield x, y

    def prepare(self, columns: list[Tensor]) -> list[Tensor]:
        _check_label_column(columns)
        x, y, *rest = (column.to(self.device) for column in columns)
        return [x.to(self.dtype) if x.is_floating_point() and self.dtype else x, y.long(), *rest]

    def has_changed(self) -> bool:
        """Whether a few rows, read again, differ from the cached ones."""
        if self.columns is None:
            return False
        rows = self._spread_rows(_RECHECKED_ROWS)
        with preserved_randomness():
            return not _are_same(self.prepare(self._read(rows)), self.batch(rows))

    def _spread_rows(self, count: int) -> Tensor:
        return torch.linspace(0, len(self) - 1, min(count, len(self)), dtype=torch.float64).long()

    def _all_rows(self) -> tuple[Tensor, ...]:
        return torch.arange(len(self)).split(max(1, _READ_BYTES // self.example[0].nbytes))

    def _probe(self, size: int) -> bool:
        self._probe_rows = self._spread_rows(size)
        before = random_state()
        first = self._read(self._probe_rows)
        self.example = self.prepare([column[:2].clone() for column in first])[0]
        self._probe_labels = first[1].cpu().long()
        if has_drawn_since(before) or self.has_own_collate:
            return True
        return not _are_same(first, self._read(self._probe_rows))

    def _cache(self) -> None:
        before = random_state()
        columns: list[Tensor] = []
        for rows in self._all_rows():
            parts = self.prepare(self._read(rows))
            columns = columns or [part.new_empty((len(self), *part.shape[1:])) for part in parts]
            for column, part in zip(columns, parts, strict=True):
                column[int(rows[0]) : int(rows[-1]) + 1] = part
        # Only some rows may be augmented, so the whole read is watched too.
        self.is_random = has_drawn_since(before)
        self.columns = None if self.is_random else columns


def _are_same(first: list[Tensor], second: list[Tensor]) -> bool:
    pairs = zip(*(chain.from_iterable(map(tensors_in, each)) for each in (first, second)), strict=True)
    return all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs)


def _check_label_column(columns: list[Tensor]) -> None:
    if len(columns) < 2 or columns[1].ndim != 1:
        raise ValueError("Each sample must be (input, label), with one integer class label.")
    labels = columns[1]
    if labels.is_floating_point() and not torch.equal(labels, labels.round()):
        raise ValueError(f"Label {labels[labels != labels.round()][0]} is not an integer class label.")
