"""Avalanche's experience replay, with a full draw from the memory in every step."""

from collections.abc import Iterator
from typing import Any

import torch
from avalanche.training import Replay
from avalanche.training.plugins import ReplayPlugin
from avalanche.training.storage_policy import ReservoirSamplingBuffer
from torch import Tensor

from avalanche_nice.baselines.stock.baseline import ReplayBaseline, loss_function
from avalanche_nice.strategies.internals import Criterion
from avalanche_nice.training.batches import Batches
from avalanche_nice.training.samples import Samples
from avalanche_nice.training.settings import Count, checks_settings


class ER(ReplayBaseline, Replay):
    """Each batch is joined by as many stored samples. The memory is balanced by episode.

    With `reservoir` it is a uniform draw from all samples so far, as online batches need.
    """

    @checks_settings
    def __init__(
        self,
        *,
        mem_size: Count,
        sample_bytes: Count | None = None,
        reservoir: bool = False,
        criterion: Criterion | None = None,
        **kwargs: Any,
    ) -> None:
        self.mem_size, self.sample_bytes = mem_size, sample_bytes
        super().__init__(mem_size=mem_size, criterion=loss_function(criterion), **kwargs)
        self._replay = _CachedReplayPlugin(
            mem_size, storage_policy=ReservoirSamplingBuffer(mem_size) if reservoir else None
        )
        self._replace_plugin(ReplayPlugin, self._replay)

    @property
    def buffer(self) -> Any:
        return self._replay.storage_policy.buffer

    def _joins_inputs(self, samples: Samples) -> bool:
        return True


class _CachedReplayPlugin(ReplayPlugin):
    def before_training_exp(self, strategy: ER, *args: Any, **kwargs: Any) -> None:
        # Avalanche's loader reads item by item, and passes on the memory's short last batch.
        if len(self.storage_policy.buffer):
            strategy.dataloader = _WithReplay(
                strategy.dataloader, strategy.replay_batches(strategy.train_mb_size)
            )

    def after_training_exp(self, strategy: ER, **kwargs: Any) -> None:
        # The same as Avalanche's, without its call to a deprecated method.
        self.storage_policy.post_adapt(strategy, strategy.experience)


class _WithReplay:
    def __init__(self, stream: Batches, replay: Iterator[list[Tensor]]) -> None:
        self.stream = stream
        self.replay = replay

    def __len__(self) -> int:
        return len(self.stream)

    def __iter__(self) -> Iterator[list[Tensor]]:
        for batch in self.stream:
            yield [torch.cat(pair) for pair in zip(batch, next(self.replay), strict=True)]
