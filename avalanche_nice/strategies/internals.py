"""Every private name of Avalanche that this package relies on: the one file to check at a new release."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.classification_dataset import _as_taskaware_supervised_classification_dataset
from avalanche.benchmarks.utils.flat_data import ConstantSequence, FlatData
from avalanche.benchmarks.utils.transform_groups import TransformGroups
from avalanche.training.supervised.icarl import _ICaRLPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor
from torch.utils.data import Subset, default_collate

Criterion = Callable[[Tensor, Tensor], Tensor]
ICaRLPlugin = _ICaRLPlugin
# What a training step calls on its strategy, hooks aside.
STEP_METHODS = ("forward", "criterion", "backward", "optimizer_step", "_unpack_minibatch")
# What every strategy holds: its given parts, and the state of the loop that is running.
TEMPLATE_ATTRIBUTES = frozenset(
    {"_criterion", "optimized_param_id", "experience", "adapted_dataset", "dataloader"}
    | {"mbatch", "mb_output", "loss", "current_eval_stream", "_eval_streams"}
)


def criterion_of(strategy: SupervisedTemplate) -> Criterion:
    """The loss function that the strategy was built with."""
    return strategy._criterion


def set_criterion(strategy: SupervisedTemplate, criterion: Criterion) -> None:
    strategy._criterion = criterion


def is_stopping(strategy: SupervisedTemplate) -> bool:
    """Whether a plugin has called `stop_training` and the loop has not yet obeyed."""
    return strategy._stop_training


def cancel_stop(strategy: SupervisedTemplate) -> None:
    strategy._stop_training = False


def leave_training(strategy: SupervisedTemplate) -> None:
    """What `train` does on its way out, and omits after an error."""
    strategy._train_cleanup()


@dataclass(frozen=True)
class Origin:
    """Some rows of a dataset, traced through subsets and concatenations to the dataset that holds them."""

    holder: Any
    rows: Tensor
    rows_in_holder: Tensor
    # What lies on the holder's items, innermost first, each with the name of its group in use.
    transforms: tuple[tuple[TransformGroups, str], ...] = ()


def origins(dataset: Any) -> list[Origin]:
    """Where every row of the dataset comes from."""
    rows = torch.arange(len(dataset))
    return list(_trace(Origin(dataset, rows, rows), "train"))


def extra_columns(dataset: AvalancheDataset) -> list[Tensor]:
    """What Avalanche appends to each item, such as task labels."""
    return [as_column(each.data) for each in dataset._data_attributes.values() if each.use_in_getitem]


def as_column(sequence: Any) -> Tensor:
    if isinstance(sequence, ConstantSequence) and len(sequence):
        return default_collate([sequence[0]]).expand(len(sequence), *torch.as_tensor(sequence[0]).shape)
    return default_collate([sequence[index] for index in range(len(sequence))])


def _trace(origin: Origin, group: str) -> Iterator[Origin]:
    data, inner = origin.holder, origin.rows_in_holder
    if not len(inner):
        return
    if isinstance(data, AvalancheDataset):
        data = data._flat_data
        group = data._transform_groups.current_group
    if isinstance(data, FlatData):
        parts, indices = data._datasets, data._indices
        own = [getattr(data, name, None) for name in ("_frozen_transform_groups", "_transform_groups")]
    elif type(data) is Subset:
        parts, indices, own = [data.dataset], data.indices, []
    else:
        yield origin
        return
    transforms = (*((groups, group) for groups in own if groups is not None), *origin.transforms)
    if indices is not None:
        inner = as_column(indices).long()[inner]
        inner = inner.remainder(sum(map(len, parts))) if inner.min() < 0 else inner
    start = 0
    for part in parts:
        held = (inner >= start) & (inner < start + len(part))
        yield from _trace(Origin(part, origin.rows[held], inner[held] - start, transforms), group)
        start += len(part)


def as_benchmark_dataset(dataset: Any, transform_group: str) -> Any:
    """A dataset with `targets`, wrapped as `nc_benchmark` does before it builds its scenario."""
    return _as_taskaware_supervised_classification_dataset(
        dataset,
        transform_groups={"train": (None, None), "eval": (None, None)},
        initial_transform_group=transform_group,
    )
