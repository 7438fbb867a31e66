"""A replay memory held in tensors on one device, and the ways of choosing its slots."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

Column = Tensor | list[Tensor]

_MAX_DRAWS_AHEAD = 256


class Memory:
    """Up to `capacity` entries as named columns: "x" for the inputs, and whatever a method adds.

    Inputs that are written as a list may differ in size. They stay on the CPU, in `raw_inputs`.
    """

    def __init__(self, capacity: int, device: torch.device | str = "cpu") -> None:
        self.capacity = capacity
        self.device = torch.device(device)
        self.raw_inputs: list[Tensor] = []
        self._columns: dict[str, Tensor] = {}
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, name: str) -> Tensor:
        """A view of one column; writing to it edits the memory."""
        return self._columns[name][: self._size]

    def take(self, name: str, slots: Tensor) -> Tensor:
        return self._columns[name].index_select(0, slots)

    def take_raw(self, slots: Tensor) -> list[Tensor]:
        return [self.raw_inputs[slot] for slot in slots.tolist()]

    def nbytes(self, sample_bytes: int | None = None) -> int:
        """The size of the entries, with each input counted as `sample_bytes` if that is given."""
        sizes = {name: self[name].nbytes for name in self._columns}
        if self.raw_inputs:
            sizes["x"] = sum(one.nbytes for one in self.raw_inputs)
        if sample_bytes is not None:
            sizes["x"] = len(self) * sample_bytes
        return sum(sizes.values())

    def append(self, **entries: Column) -> None:
        start = len(self)
        self.write(torch.arange(start, start + len(entries["x"])), **entries)

    def write(self, slots: Tensor, **entries: Column) -> None:
        """Put entries into distinct slots, given on the CPU: held ones, or the next free ones."""
        if len(slots) == 0:
            return
        size = max(len(self), int(slots.max()) + 1)
        if size > self.capacity:
            raise IndexError(f"A memory of {self.capacity} entries cannot hold {size}.")
        on_device = slots.to(self.device, non_blocking=True)
        for name, values in entries.items():
            if isinstance(values, Tensor):
                column = self._column_with_room(name, values, size)
                column.index_copy_(0, on_device, values.detach().to(self.device))
            else:
                self.raw_inputs += [torch.empty(0)] * (size - len(self))
                for slot, one in zip(slots.tolist(), values, strict=True):
                    self.raw_inputs[slot] = one
        self._size = size

    def keep(self, slots: Tensor) -> None:
        """Forget every other entry."""
        self._columns = {name: self.take(name, slots.to(self.device)) for name in self._columns}
        self.raw_inputs = self.take_raw(slots) if self.raw_inputs else []
        self._size = len(slots)

    def state_dict(self) -> dict[str, Column]:
        state: dict[str, Column] = {name: self[name].clone() for name in self._columns}
        return state | {"x": list(self.raw_inputs)} if self.raw_inputs else state

    def load_state_dict(self, state: Mapping[str, Column]) -> None:
        size = len(state["x"]) if state else 0
        if size > self.capacity:
            raise ValueError(f"its memory holds {size} entries, more than mem_size={self.capacity}")
        self._columns, self.raw_inputs = {}, []
        for name, column in state.items():
            if isinstance(column, Tensor):
                self._columns[name] = column.to(self.device, copy=True)
            else:
                self.raw_inputs = list(column)
        self._size = size

    def _column_with_room(self, name: str, like: Tensor, size: int) -> Tensor:
        column = self._columns.get(name)
        if column is None or len(column) < size:
            # Doubling keeps a slow fill linear without reserving a capacity that the data never reaches.
            room = max(size, min(self.capacity, 2 * len(self)))
            grown = like.new_empty((room, *like.shape[1:]), device=self.device)
            if column is not None:
                grown[: len(column)] = column
            self._columns[name] = grown
        return self._columns[name]


def draws(held: int, size: int, rng: np.random.Generator, device: torch.device) -> Iterator[Tensor]:
    """Endless independent draws of min(size, held) slots, each uniform and without replacement."""
    if held <= size:
        yield from itertools.repeat(torch.arange(held, device=device))
    # Draws reach the device in blocks. These start small, since a memory that is filling changes `held`.
    count = 1
    while True:
        block = np.stack([rng.choice(held, size, replace=False, shuffle=False) for _ in range(count)])
        yield from torch.from_numpy(block).to(device, non_blocking=True)
        count = min(2 * count, _MAX_DRAWS_AHEAD)


def reservoir_slots(
    offered: int, count: int, capacity: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Which of `count` new offers a reservoir keeps after `offered` earlier ones, and in which slots."""
    positions = np.arange(offered, offered + count)
    slots = np.where(positions < capacity, positions, (rng.random(count) * (positions + 1)).astype(np.int64))
    # Of several offers that hit one slot the last stays, as if they had come one at a time.
    rows = np.flatnonzero(slots < capacity)[::-1]
    if len(rows) > 1:
        rows = rows[np.unique(slots[rows], return_index=True)[1]]
    return rows.copy(), slots[rows]


def rank_in_group(groups: Tensor) -> Tensor:
    """For each element, how many earlier ones have its value."""
    ordered, order = groups.sort(stable=True)
    ranks = torch.arange(len(groups), device=groups.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).index_copy_(0, order, ranks)


def at_most(count: int, slots: Tensor, generator: torch.Generator) -> Tensor:
    """A random `count` of the slots, in order: with more groups than room, some lose their only entry."""
    return slots.cpu()[torch.randperm(len(slots), generator=generator)[:count].sort().values]


def host_rng(generator: torch.Generator | None = None) -> np.random.Generator:
    """A NumPy generator seeded from torch's: NumPy draws a few slots of many without shuffling them all."""
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
