"""Reading rows of a dataset as one batch, in bulk where its items need no work of their own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.classification_dataset import lookup
from avalanche.benchmarks.utils.flat_data import ConstantSequence, FlatData
from avalanche.benchmarks.utils.transforms import TupleTransform
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

Reader = Callable[[Tensor], list[Tensor]]


def collate_of(dataset: Any) -> Callable[[list[Any]], Any]:
    return getattr(dataset, "collate_fn", None) or default_collate


def read_items(dataset: Any, indices: Tensor) -> list[Tensor]:
    """The columns (inputs, labels, and any others) of these rows, read one item at a time."""
    items = [dataset[index] for index in indices.tolist()]
    try:
        columns = collate_of(dataset)(items)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"The samples cannot be stacked into a batch ({error}). "
            "Give the dataset a transform that makes them tensors of one shape."
        ) from error
    if isinstance(columns, dict | Tensor) or not all(isinstance(column, Tensor) for column in columns):
        raise ValueError(
            "Each sample must be (input, label): one tensor and an integer. Map text labels to 0, 1, 2, ..."
        )
    return list(columns)


def bulk_reader(dataset: Any) -> Reader | None:
    """A reader that gives what `read_items` gives by indexing tensors, or None if transforms are in the way.

    It sees through Avalanche's subsets, concatenations and label maps, down to a `TensorDataset` or a
    dataset with `read_batch(indices) -> (x, y)`.
    """
    if type(dataset) is TensorDataset:
        return lambda rows: [tensor.index_select(0, rows.to(tensor.device)) for tensor in dataset.tensors]
    if hasattr(type(dataset), "read_batch"):
        return lambda rows: list(dataset.read_batch(rows))
    if type(dataset) is Subset:
        return _reindexed(bulk_reader(dataset.dataset), dataset.indices)
    if isinstance(dataset, AvalancheDataset) and collate_of(dataset) is default_collate:
        flat = dataset._flat_data
        inner = _flat_reader(flat, flat._transform_groups.current_group)
        if inner is None:
            return None
        extras = [_values(each.data) for each in dataset._data_attributes.values() if each.use_in_getitem]
        return lambda rows: [*inner(rows), *(extra[rows] for extra in extras)]
    return None


def _flat_reader(data: Any, group: str) -> Reader | None:
    if not isinstance(data, FlatData):
        return bulk_reader(data)
    label_maps = _label_maps(data, group)
    parts = [reader for part in data._datasets if (reader := _flat_reader(part, group))]
    if label_maps is None or not parts or len(parts) < len(data._datasets):
        return None
    joined = parts[0] if len(parts) == 1 else partial(_read_joined, parts, data._cumulative_sizes)

    def read(rows: Tensor) -> list[Tensor]:
        columns = joined(rows)
        for label_map in label_maps:
            columns[1] = label_map[columns[1].cpu().long()]
        return columns

    return read if data._indices is None else _reindexed(read, data._indices)


def _label_maps(data: Any, group: str) -> list[Tensor] | None:
    """The label tables that this level applies, or None if it applies anything else."""
    tables = []
    for name in ("_frozen_transform_groups", "_transform_groups"):
        transform = getattr(data, name)[group] if hasattr(data, name) else None
        if transform is not None and type(transform) is not TupleTransform:
            return None
        for column, step in enumerate(transform.transforms if transform is not None else ()):
            if column == 1 and isinstance(step, partial) and step.func is lookup:
                tables.append(_values(step.args[0]))
            elif step is not None:
                return None
    return tables


def _read_joined(parts: list[Reader], ends: list[int], rows: Tensor) -> list[Tensor]:
    owners = torch.bucketize(rows, torch.tensor(ends), right=True)
    starts = [0, *ends]
    pieces = [parts[owner](rows[owners == owner] - starts[owner]) for owner in owners.unique().tolist()]
    back = owners.argsort(stable=True).argsort()
    return [torch.cat(column)[back] for column in zip(*pieces, strict=False)]


def _reindexed(reader: Reader | None, indices: Any) -> Reader | None:
    if reader is None:
        return None
    table = _values(indices).long()
    return lambda rows: reader(table[rows])


def _values(sequence: Any) -> Tensor:
    if isinstance(sequence, ConstantSequence) and len(sequence):
        return default_collate([sequence[0]]).expand(len(sequence), *torch.as_tensor(sequence[0]).shape)
    return default_collate([sequence[index] for index in range(len(sequence))])
