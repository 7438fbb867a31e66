"""Feeding an Avalanche strategy from `Samples`, in place of its data loaders."""

from typing import TYPE_CHECKING, Any

from avalanche_nice.strategies.datasets import bulk_reader, samples_of
from avalanche_nice.training.batches import Batches, drops_last_sample, dtype_of
from avalanche_nice.training.samples import DEFAULT_CACHE_BYTES, Samples

# The mixin relies on the template's names, and leaves the choice of template to the strategy.
if TYPE_CHECKING:
    from avalanche.training.templates import SupervisedTemplate as _Template
else:
    _Template = object


class CachedBatches(_Template):
    """Mix into a `SupervisedTemplate`, ahead of it, to feed it from `Samples`."""

    cache_bytes = DEFAULT_CACHE_BYTES
    dataloader: Any

    def make_train_dataloader(
        self, num_workers: int = 0, shuffle: bool = True, drop_last: bool = False, **kwargs: Any
    ) -> None:
        samples = samples_of(self, self.adapted_dataset)
        drop_last |= drops_last_sample(self.model, len(samples), self.train_mb_size)
        self.dataloader = Batches(
            samples, self.train_mb_size, shuffle=shuffle, drop_last=drop_last, num_workers=num_workers
        )

    def make_eval_dataloader(self, num_workers: int = 0, shuffle: bool = False, **kwargs: Any) -> None:
        dataset = self.adapted_dataset
        if len(dataset) == 0:
            self.dataloader = []
            return
        # Never cached: only reading a dataset again can show that it has not changed.
        samples = Samples(
            dataset, dtype=dtype_of(self.model), cache_bytes=0, bulk=bulk_reader(dataset), probe_size=2
        )
        self.dataloader = Batches(samples, self.eval_mb_size, shuffle=shuffle, num_workers=num_workers)
