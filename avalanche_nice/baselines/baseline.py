"""What Avalanche's own strategies get here: like constructors, cached batches, checks and a byte count."""

from collections.abc import Iterator, Sequence
from typing import Any

import avalanche.training as stock
from torch import Tensor, nn

from avalanche_nice.baselines.memory import draws, host_rng
from avalanche_nice.baselines.settings import check_memory_settings
from avalanche_nice.training import checks
from avalanche_nice.training.batches import CachedBatches, dtype_of
from avalanche_nice.training.samples import Samples

LABEL_BYTES = 8


class Baseline(CachedBatches):
    """Mix into one of Avalanche's strategies, ahead of it."""

    plugins: list[Any]
    clock: Any

    def __init__(
        self,
        *,
        train_mb_size: int = 32,
        train_epochs: int = 1,
        eval_mb_size: int | None = 256,
        plugins: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        sizes = {"train_mb_size": train_mb_size, "train_epochs": train_epochs}
        sizes["eval_mb_size"] = train_mb_size if eval_mb_size is None else eval_mb_size
        checks.require_at_least(1, **sizes)
        # Several of Avalanche's strategies append to the list that they are given.
        super().__init__(plugins=list(plugins or ()), **sizes, **kwargs)  # type: ignore[call-arg]
        checks.check_model(self.model)

    @property
    def memory_bytes(self) -> int:
        """The size of all that is kept about past data."""
        return 0

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        super().check_model_and_optimizer(**kwargs)  # type: ignore[misc]
        checks.check_labels_do_not_restart(self.experience)
        samples = self.dataloader.samples
        checks.check_labels(samples.labels.unique().tolist(), self._count_outputs(samples.example))

    def _count_outputs(self, example: Tensor) -> int:
        return checks.count_outputs(self.model, example)

    def _after_training_epoch(self, **kwargs: Any) -> None:
        if not checks.all_finite(self.model.parameters()):
            earlier = self.clock.train_exp_counter
            raise checks.NonFiniteError(
                f"A weight became NaN or infinite in episode {earlier + 1} (experience {earlier}). "
                "Lower the learning rate, and check the inputs for NaNs."
            )
        super()._after_training_epoch(**kwargs)  # type: ignore[misc]

    def _replace_plugin(self, kind: type, plugin: Any) -> None:
        """Put `plugin` in the place of the one that Avalanche's constructor added after the user's."""
        index = max(index for index, each in enumerate(self.plugins) if isinstance(each, kind))
        self.plugins[index] = plugin


class Naive(Baseline, stock.Naive):
    """Avalanche's plain fine-tuning, on cached batches."""


class ReplayBaseline(Baseline):
    """A baseline whose memory is an Avalanche dataset, `buffer`; see `ReplayStrategy` for `sample_bytes`."""

    buffer: Any

    def _set_budget(self, mem_size: int, sample_bytes: int | None) -> None:
        check_memory_settings(mem_size, sample_bytes)
        self.mem_size = mem_size
        self.sample_bytes = sample_bytes

    @property
    def memory_bytes(self) -> int:
        buffer = self.buffer
        if len(buffer) == 0:
            return 0
        return len(buffer) * ((self.sample_bytes or buffer.eval()[0][0].nbytes) + LABEL_BYTES)

    def _samples_of(self, dataset: Any) -> Samples:
        return Samples(dataset, self.device, dtype=dtype_of(self.model), cache_bytes=self.cache_bytes)

    def _replay_batches(self, *extra_columns: Tensor) -> Iterator[list[Tensor]]:
        """Endless draws from the buffer, as large as a stream batch or else the whole buffer."""
        samples = self._samples_of(self.buffer.train())
        return (
            samples.batch(slots) + [column.index_select(0, slots) for column in extra_columns]
            for slots in draws(len(samples), self.train_mb_size, host_rng(), self.device)
        )


def loss_function(criterion: Any) -> Any:
    return nn.CrossEntropyLoss() if criterion is None else criterion
