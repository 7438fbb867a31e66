"""Minibatches cut from cached tensors, in the order that Avalanche's own loaders would give."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from avalanche_nice.training.randomness import preserved_randomness
from avalanche_nice.training.reading import bulk_reader, collate_of, read_items
from avalanche_nice.training.samples import DEFAULT_CACHE_BYTES, Samples

EVAL_CACHE_BYTES = 512 * 2**20

# Keyed by the id of an experience's dataset; an entry dies with that dataset.
_eval_cache: dict[int, Samples] = {}


class Batches:
    """A loader over `Samples`: sized, and iterable once for each epoch."""

    def __init__(
        self,
        samples: Samples,
        batch_size: int,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        num_workers: int = 0,
    ) -> None:
        self.samples = samples
        self.batch_size = batch_size
        self.shuffle = shuffle
        # An episode smaller than one batch must still be learned.
        self.drop_last = drop_last and len(samples) >= batch_size
        self.num_workers = num_workers

    def __len__(self) -> int:
        whole, rest = divmod(len(self.samples), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[list[Tensor]]:
        return self.load(self.index_batches())

    def load(self, batches: tuple[Tensor, ...]) -> Iterator[list[Tensor]]:
        samples = self.samples
        if samples.columns is not None or samples.is_bulk or not self.num_workers:
            return map(samples.batch, batches)
        loader = DataLoader(
            samples.dataset,
            batch_sampler=[rows.tolist() for rows in batches],
            collate_fn=collate_of(samples.dataset),
            num_workers=self.num_workers,
        )
        return map(samples.prepare, loader)

    def index_batches(self) -> tuple[Tensor, ...]:
        """The rows of each batch of one epoch."""
        # A DataLoader draws a seed for its workers, then its sampler draws one for the order. Doing the
        # same gives a seeded run the very batches of Avalanche's loader.
        _draw_seed()
        if self.shuffle:
            order = torch.randperm(len(self.samples), generator=torch.Generator().manual_seed(_draw_seed()))
        else:
            order = torch.arange(len(self.samples))
        if self.samples.columns is not None:
            order = order.to(self.samples.device)
        return order.split(self.batch_size)[: len(self)]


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
        # Batch norm cannot train on a last batch of one.
        if len(samples) % self.train_mb_size == 1:
            drop_last |= any(
                isinstance(each, nn.modules.batchnorm._BatchNorm) for each in self.model.modules()
            )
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
        if replaced_by_plugin or bulk_reader(dataset):
            samples = Samples(dataset, dtype=dtype, cache_bytes=0)
        else:
            samples = _remembered(self.experience.dataset, dataset, dtype)
        self.dataloader = Batches(samples, self.eval_mb_size, shuffle=shuffle, num_workers=num_workers)

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        self.model.to(self.device)
        # Evaluating more often must not change what is learned.
        with preserved_randomness():
            return super().eval(exp_list, **kwargs)  # type: ignore[misc]


def samples_of(strategy: Any, dataset: Any, *, cached: bool = True) -> Samples:
    """The dataset as this strategy's model reads it. The strategy may be a stock one."""
    limit = cache_limit(strategy) if cached else 0
    return Samples(dataset, strategy.device, dtype=dtype_of(strategy.model), cache_bytes=limit)


def cache_limit(strategy: Any) -> int:
    return getattr(strategy, "cache_bytes", DEFAULT_CACHE_BYTES)


def dtype_of(model: nn.Module) -> torch.dtype | None:
    return next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), None)


def _draw_seed() -> int:
    return int(torch.empty((), dtype=torch.int64).random_())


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
