"""Minibatches cut from cached tensors, in the order that Avalanche's own loaders would give."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from avalanche_nice.training.reading import collate_of
from avalanche_nice.training.samples import Samples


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


def drops_last_sample(model: nn.Module, n_samples: int, batch_size: int) -> bool:
    """Batch norm cannot train on a last batch of one."""
    has_norm = any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.modules())
    return has_norm and n_samples % batch_size == 1


def dtype_of(model: nn.Module) -> torch.dtype | None:
    return next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), None)


def _draw_seed() -> int:
    return int(torch.empty((), dtype=torch.int64).random_())
