"""What Avalanche's own strategies get here: like constructors, cached batches, checks and a byte count."""

from collections.abc import Iterator
from typing import Any

import avalanche.training as stock
from torch import Tensor, nn

from avalanche_nice.baselines.shared.memory import draws, host_rng
from avalanche_nice.strategies.datasets import samples_of
from avalanche_nice.strategies.guards import Guarded
from avalanche_nice.strategies.internals import Criterion, leave_training
from avalanche_nice.strategies.state import Snapshot
from avalanche_nice.training.samples import Samples

LABEL_BYTES = 8


class Baseline(Guarded):
    """Mix into one of Avalanche's strategies, ahead of it. An episode whose training fails is undone."""

    _episode_start: Snapshot | None = None

    def train(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        try:
            return super().train(*args, **kwargs)
        except BaseException:
            leave_training(self)
            if self._episode_start is not None:
                self._undo_episode(self._episode_start)
            self._episode_start = None
            raise

    def _undo_episode(self, start: Snapshot) -> None:
        start.restore(self)

    def _before_training_exp(self, **kwargs: Any) -> None:
        # Lazy weights cannot be copied, and have learned nothing yet.
        if not any(map(nn.parameter.is_lazy, self.model.state_dict().values())):
            self._episode_start = Snapshot(self)
        super()._before_training_exp(**kwargs)

    def _before_training_epoch(self, **kwargs: Any) -> None:
        super()._before_training_epoch(**kwargs)
        if self._episode_start is not None:
            self._episode_start.copy_changeable_weights(self)

    def _after_training_exp(self, **kwargs: Any) -> None:
        # From here on the memories take in the episode, so the weights keep it too.
        self._episode_start = None
        super()._after_training_exp(**kwargs)

    def _replace_plugin(self, kind: type, plugin: Any) -> None:
        """Put `plugin` in the place of the one that Avalanche's constructor added after the user's."""
        index = max(index for index, each in enumerate(self.plugins) if isinstance(each, kind))
        self.plugins[index] = plugin


class Naive(Baseline, stock.Naive):
    """Avalanche's plain fine-tuning, on cached batches."""


class ReplayBaseline(Baseline):
    """A baseline whose memory is an Avalanche dataset, `buffer`; see `ReplayStrategy` for `sample_bytes`."""

    buffer: Any
    mem_size: int
    sample_bytes: int | None

    @property
    def memory_bytes(self) -> int:
        buffer = self.buffer
        entry_bytes = (self.sample_bytes or buffer.eval()[0][0].nbytes) + LABEL_BYTES if len(buffer) else 0
        return super().memory_bytes + len(buffer) * entry_bytes

    def replay_batches(self, size: int, *extra_columns: Tensor) -> Iterator[list[Tensor]]:
        """Endless draws from the buffer, of this size or else the whole buffer."""
        samples = samples_of(self, self.buffer.train())
        return (
            samples.batch(slots) + [column.index_select(0, slots) for column in extra_columns]
            for slots in draws(len(samples), size, host_rng(), self.device)
        )

    def _joins_inputs(self, samples: Samples) -> bool:
        # The buffer is read through the dataset's own collate function, which may pad.
        return not samples.has_own_collate


def loss_function(criterion: Criterion | None) -> Criterion:
    return nn.CrossEntropyLoss() if criterion is None else criterion
