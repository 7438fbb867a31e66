"""Feeding an Avalanche strategy from `Samples`, in place of its data loaders."""

import weakref
from typing import Any

import torch
from torch import nn

from avalanche_nice.strategies.datasets import bulk_reader, samples_of
from avalanche_nice.training.batches import Batches, drops_last_sample, dtype_of
from avalanche_nice.training.randomness import preserved_randomness
from avalanche_nice.training.reading import read_items
from avalanche_nice.training.samples import DEFAULT_CACHE_BYTES, Samples

EVAL_CACHE_BYTES = 512 * 2**20

# Keyed by the id of an experience's dataset; an entry dies with that dataset.
_eval_cache: dict[int, Samples] = {}


class CachedBatches:
    """Mix into a `SupervisedTemplate`, ahead of it, to feed it from `Samples`."""

    cache_bytes = DEFAULT_CACHE_BYTES
    model: nn.Module
    device: torch.device
    experience: Any
    adapted_dataset: Any
    dataloader: Any
    train_mb_size: int
    eval_mb_size: int

    def make_train_dataloader(
        self, num_workers: int = 0, shuffle: bool = True, drop_last: bool = False, **kwargs: Any
    ) -> None:
        samples = samples_of(self, self.adapted_dataset)
        drop_last |= drops_last_sample(self.model, len(samples), self.train_mb_size)
        self.dataloader = Batches(
            samples, self.train_mb_size, shuffle=shuffle, drop_last=drop_last, num_workers=num_workers
        )

    def eval_dataset_adaptation(self, **kwargs: Any) -> None:
        super().eval_dataset_adaptation(**kwargs)  # type: ignore[misc]
        self._plain_eval_dataset = weakref.ref(self.adapted_dataset)

    def make_eval_dataloader(self, num_workers: int = 0, shuffle: bool = False, **kwargs: Any) -> None:
        dataset, dtype = self.adapted_dataset, dtype_of(self.model)
        replaced_by_plugin = self.__dict__.pop("_plain_eval_dataset")() is not dataset
        if len(dataset) == 0:
            self.dataloader = []
            return
        bulk = bulk_reader(dataset)
        if replaced_by_plugin or bulk:
            samples = Samples(dataset, dtype=dtype, cache_bytes=0, bulk=bulk)
        else:
            samples = _remembered(self.experience.dataset, dataset, dtype)
        self.dataloader = Batches(samples, self.eval_mb_size, shuffle=shuffle, num_workers=num_workers)

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        self.model.to(self.device)
        # Evaluating more often must not change what is learned.
        with preserved_randomness():
            return super().eval(exp_list, **kwargs)  # type: ignore[misc]


def _remembered(owner: Any, dataset: Any, dtype: torch.dtype | None) -> Samples:
    """Test data is read again and again, so it is kept on the CPU for as long as `owner` lives."""
    known = _eval_cache.pop(id(owner), None)
    if known is None or known.dtype != dtype or not _is_current(known, dataset):
        room = EVAL_CACHE_BYTES - sum(samples.cached_bytes for samples in _eval_cache.values())
        known = Samples(dataset, dtype=dtype, cache_bytes=room)
        weakref.finalize(owner, _eval_cache.pop, id(owner), None)
    if known.columns is not None:
        _eval_cache[id(owner)] = known
    return known


def _is_current(samples: Samples, dataset: Any) -> bool:
    """A transform's settings can change between evaluations, so a few rows are read again."""
    rows = torch.linspace(0, len(dataset) - 1, 8).long()
    return torch.equal(samples.prepare(read_items(dataset, rows))[0], samples.take(rows))
