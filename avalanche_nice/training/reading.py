"""Reading rows of a dataset as one batch, in bulk where its items need no work of their own."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from avalanche_nice.training.inputs import Fields, as_inputs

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
    if not isinstance(columns, Mapping | Tensor):
        x, *rest = columns
        x = as_inputs(x) if isinstance(x, Mapping) else x
        if isinstance(x, Tensor | Fields) and all(isinstance(column, Tensor) for column in rest):
            return [x, *rest]  # type: ignore[list-item]
    raise ValueError(
        "Each sample must be (input, label): one tensor or a dict of tensors, and an integer. "
        "Map text labels to 0, 1, 2, ..."
    )


def bulk_reader(dataset: Any) -> Reader | None:
    """A reader that gives what `read_items` gives by indexing tensors, or None if transforms are in the way.

    It knows a `TensorDataset`, a dataset with `read_batch(indices) -> (x, y)`, and a `Subset` of either.
    """
    if type(dataset) is TensorDataset:
        return lambda rows: [tensor.index_select(0, rows.to(tensor.device)) for tensor in dataset.tensors]
    if hasattr(type(dataset), "read_batch"):
        return lambda rows: list(dataset.read_batch(rows))
    if type(dataset) is Subset and (inner := bulk_reader(dataset.dataset)):
        table = torch.as_tensor(dataset.indices).long()
        return lambda rows: inner(table[rows])
    return None
