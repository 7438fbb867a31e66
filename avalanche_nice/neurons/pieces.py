"""Copying part of a weight into a slice, and back."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

# Rows are gathered before columns. That is several times faster in strips that fit a CPU's cache.
_STRIP_BYTES = 2**20


@dataclass(frozen=True, eq=False)
class Piece:
    """`small` stands for some rows and columns of `full`; None means all of them."""

    full: Tensor
    small: Tensor
    rows: Tensor | None
    columns: Tensor | None

    def read(self) -> None:
        for full, rows, small in self._strips():
            block = full if rows is None else full.index_select(0, rows)
            small.copy_(block if self.columns is None else block.index_select(1, self.columns))

    def write_back(self) -> None:
        for full, rows, block in self._strips():
            if self.columns is not None:
                whole_rows = full if rows is None else full.index_select(0, rows)
                block = whole_rows.index_copy_(1, self.columns, block)
            if rows is not None:
                full.index_copy_(0, rows, block)
            elif self.columns is None:
                full.copy_(block)

    def _strips(self) -> Iterable[tuple[Tensor, Tensor | None, Tensor]]:
        """Parts of the copy, each as a tensor, some of its rows or all, and what stands for them."""
        if not self.full.is_cpu or self.full.nbytes <= _STRIP_BYTES:
            return [(self.full, self.rows, self.small)]
        height = max(1, _STRIP_BYTES // self.full[0].nbytes)
        full, smalls = self.full.detach(), self.small.detach().split(height)
        if self.rows is None:
            return ((part, None, small) for part, small in zip(full.split(height), smalls, strict=True))
        return ((full, rows, small) for rows, small in zip(self.rows.split(height), smalls, strict=True))


@dataclass(frozen=True, eq=False)
class SparsePiece:
    """`small[small_place]` stands for `full[place]`."""

    full: Tensor
    small: Tensor
    place: tuple[Tensor, ...]
    small_place: tuple[Tensor, ...]

    def read(self) -> None:
        self.small[self.small_place] = self.full[self.place]

    def write_back(self) -> None:
        self.full[self.place] = self.small[self.small_place]
