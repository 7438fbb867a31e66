"""Reading Avalanche's datasets as `Samples`, in bulk where their items need no work of their own."""

from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.classification_dataset import lookup
from avalanche.benchmarks.utils.transforms import TupleTransform
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor
from torch.utils.data import default_collate

from avalanche_nice.strategies.internals import Origin, as_column, extra_columns, origins
from avalanche_nice.training import reading
from avalanche_nice.training.batches import dtype_of
from avalanche_nice.training.randomness import preserved_randomness
from avalanche_nice.training.reading import Reader, collate_of
from avalanche_nice.training.samples import DEFAULT_CACHE_BYTES, Samples

# A strategy and its plugins share one reading of a dataset, for as long as any of them holds it.
_in_use: WeakValueDictionary[tuple[int, int, bool], Samples] = WeakValueDictionary()


def samples_of(strategy: SupervisedTemplate, dataset: Any, *, cached: bool = True) -> Samples:
    """The dataset as this strategy's model reads it. The strategy may be a stock one."""
    key = id(strategy), id(dataset), cached
    if (samples := _in_use.get(key)) is None:
        dtype, limit = dtype_of(strategy.model), cache_limit(strategy) if cached else 0
        samples = Samples(dataset, strategy.device, dtype=dtype, cache_bytes=limit, bulk=bulk_reader(dataset))
        _in_use[key] = samples
    return samples


def unaugmented(samples: Samples, cache_bytes: int = 0) -> Samples:
    """The same rows under the dataset's eval transforms."""
    dataset = samples.dataset.eval()
    return Samples(
        dataset, samples.device, dtype=samples.dtype, cache_bytes=cache_bytes, bulk=bulk_reader(dataset)
    )


def classes_of(strategy: SupervisedTemplate, dataset: Any) -> list[int]:
    return samples_of(strategy, dataset, cached=False).labels.unique().tolist() if len(dataset) else []


def original_labels(dataset: Any) -> dict[int, int]:
    """For each label of a dataset with `targets`, the one that the underlying data gives that class."""
    rows = {int(label): row for row, label in enumerate(dataset.targets)}
    parts = origins(dataset)
    owners, inner = locate(parts)
    with preserved_randomness():
        return {label: int(parts[owners[row]].holder[int(inner[row])][1]) for label, row in rows.items()}


def with_targets(strategy: SupervisedTemplate, dataset: AvalancheDataset) -> AvalancheDataset:
    """Avalanche's class-balanced buffers read the labels from `targets`, which a dataset need not have."""
    if hasattr(dataset, "targets"):
        return dataset
    return dataset.update_data_attribute(
        "targets", samples_of(strategy, dataset, cached=False).labels.tolist()
    )


def cache_limit(strategy: SupervisedTemplate) -> int:
    return getattr(strategy, "cache_bytes", DEFAULT_CACHE_BYTES)


def bulk_reader(dataset: Any) -> Reader | None:
    """As `reading.bulk_reader`, seeing through Avalanche's subsets, concatenations and label maps too."""
    if not isinstance(dataset, AvalancheDataset):
        return reading.bulk_reader(dataset)
    if collate_of(dataset) is not default_collate:
        return None
    parts = origins(dataset)
    readers = [reader for part in parts if (reader := _origin_reader(part))]
    if not parts or len(readers) < len(parts):
        return None
    part_of_row, row_in_holder = locate(parts)
    extras = extra_columns(dataset)

    def read(rows: Tensor) -> list[Tensor]:
        owners, inner = part_of_row[rows], row_in_holder[rows]
        if len(readers) == 1:
            columns = readers[0](inner)
        else:
            pieces = [readers[owner](inner[owners == owner]) for owner in owners.unique().tolist()]
            back = owners.argsort(stable=True).argsort()
            columns = [torch.cat(column)[back] for column in zip(*pieces, strict=False)]
        return [*columns, *(extra[rows] for extra in extras)]

    return read


def locate(parts: list[Origin]) -> tuple[Tensor, Tensor]:
    """For each row of the traced dataset: the index of its origin, and its row in that origin's holder."""
    order = torch.cat([part.rows for part in parts]).argsort()
    owners = torch.cat([torch.full_like(part.rows, index) for index, part in enumerate(parts)])
    return owners[order], torch.cat([part.rows_in_holder for part in parts])[order]


def _origin_reader(origin: Origin) -> Reader | None:
    reader, label_maps = reading.bulk_reader(origin.holder), _label_maps(origin)
    if reader is None or label_maps is None:
        return None

    def read(rows: Tensor) -> list[Tensor]:
        columns = reader(rows)
        for label_map in label_maps:
            columns[1] = label_map[columns[1].cpu().long()]
        return columns

    return read


def _label_maps(origin: Origin) -> list[Tensor] | None:
    """The label tables that lie on these rows, or None if anything else does."""
    tables = []
    for groups, name in origin.transforms:
        transform = groups[name]
        if transform is not None and type(transform) is not TupleTransform:
            return None
        for column, step in enumerate(transform.transforms if transform is not None else ()):
            if column == 1 and isinstance(step, partial) and step.func is lookup:
                tables.append(as_column(step.args[0]))
            elif step is not None:
                return None
    return tables
