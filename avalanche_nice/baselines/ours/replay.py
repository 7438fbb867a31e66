"""What x-DER, FDR and TAMiL share: a memory, its draws, and the form in which it keeps inputs."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

from avalanche.models import DynamicModule
from torch import Tensor

from avalanche_nice.baselines.ours.augmentation import RawInputs
from avalanche_nice.baselines.shared.memory import Memory, draws, host_rng
from avalanche_nice.baselines.shared.network import Passes
from avalanche_nice.strategies.base import Strategy
from avalanche_nice.strategies.datasets import unaugmented
from avalanche_nice.training.batches import Batches
from avalanche_nice.training.samples import Samples
from avalanche_nice.training.settings import Count, checks_settings


class ReplayStrategy(Strategy):
    """A strategy with a memory of `mem_size` inputs, replayed `batch_size_mem` at a time.

    `sample_bytes` is the size of one input as its data set stores it, such as 784 for MNIST. It changes only
    `memory_bytes`, which otherwise counts the tensors that are really held.
    """

    # During an episode: its samples before any transform, if the memory keeps those, and as eval sees them.
    _raw: RawInputs | None
    _unaugmented: Samples

    @checks_settings
    def __init__(
        self,
        *,
        mem_size: Count,
        batch_size_mem: Count | None = None,
        sample_bytes: Count | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.batch_size_mem = batch_size_mem or self.train_mb_size
        if any(isinstance(module, DynamicModule) for module in self.model.modules()):
            raise ValueError(
                f"{type(self).__name__} needs one output for every class from the start; replace the "
                "model's growing or multi-head classifier with a torch.nn.Linear."
            )
        self.mem_size = mem_size
        self.sample_bytes = sample_bytes
        self.memory = Memory(mem_size, self.device)
        # Set when the memory keeps raw inputs: it tells whether later episodes transform them alike.
        self._fingerprint: float | None = None
        self._end_episode()

    @property
    def memory_bytes(self) -> int:
        return super().memory_bytes + self.memory.nbytes(self.sample_bytes)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"memory": self.memory.state_dict(), "fingerprint": self._fingerprint}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.memory.load_state_dict(state["memory"])
        self._fingerprint = state["fingerprint"]
        self._end_episode()

    def make_train_dataloader(self, *args: Any, **kwargs: Any) -> None:
        super().make_train_dataloader(*args, **kwargs)
        self.dataloader = _TrackedBatches(**vars(self.dataloader))

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        super().check_model_and_optimizer(**kwargs)
        assert self.samples is not None
        self._rng = host_rng(self.generator)
        self._passes = Passes(self.model)
        self._raw = self._raw_inputs(self.samples)
        self._unaugmented = self.samples
        if self.samples.is_random:
            self._unaugmented = unaugmented(self.samples)
        self._start_episode()

    def _start_episode(self) -> None:
        """Prepare for the episode in `self.samples`."""

    def _update_memory(self) -> None:
        """Run after the episode's last epoch."""

    def _after_training_exp(self, **kwargs: Any) -> None:
        self._update_memory()
        super()._after_training_exp(**kwargs)
        self._end_episode()

    def _end_episode(self) -> None:
        self._raw = None
        vars(self).pop("_unaugmented", None)
        self._draws: dict[int, tuple[int, Iterator[Tensor]]] = {}

    def _draw(self, size: int | None = None) -> Tensor:
        """The slots of one draw."""
        size, held = size or self.batch_size_mem, len(self.memory)
        if size not in self._draws or self._draws[size][0] != held:
            self._draws[size] = held, draws(held, size, self._rng, self.device)
        return next(self._draws[size][1])

    def _replayed(self, slots: Tensor, *, augment: bool = True) -> Tensor:
        """The model inputs for these slots."""
        stored = self.memory.take("x", slots)
        return self._raw.transform(stored, "train" if augment else "eval") if self._raw else stored

    def _storable(self, rows: Tensor) -> Tensor:
        """These rows of the episode, in the form that the memory keeps."""
        return (self._raw or self._unaugmented).take(rows)

    def _batch_rows(self) -> Tensor:
        """The rows of the episode that make up the current batch."""
        if not isinstance(self.dataloader, _TrackedBatches):
            raise ValueError(
                f"{type(self).__name__} cannot find the samples behind augmented batches, since a plugin "
                "replaced its dataloader. Remove that plugin or the augmentation."
            )
        return self.dataloader.rows

    def _raw_inputs(self, samples: Samples) -> RawInputs | None:
        """Choose the memory's form in the first episode, and hold later episodes to it."""
        if len(self.memory) and self._fingerprint is not None:
            raw = RawInputs(samples)
            if raw.is_storable and math.isclose(raw.fingerprint(), self._fingerprint, rel_tol=1e-5):
                return raw
            raise ValueError(
                f"Experience {len(self.episode_classes) - 1} has other raw inputs or eval transforms than "
                "the earlier ones, so their stored samples cannot be augmented through it. Give all "
                "experiences the same transforms, or turn augmentation off."
            )
        if not samples.is_random:
            return None
        if not len(self.memory) and (raw := RawInputs(samples)).is_storable:
            self._fingerprint = raw.fingerprint()
            return raw
        warnings.warn(
            "Replayed samples will not be augmented afresh. That needs raw inputs of one shape and, from the "
            "first experience on, an augmentation in Avalanche's or the dataset's `transform`.",
            stacklevel=2,
        )
        return None


class _TrackedBatches(Batches):
    """Batches that tell which rows the latest one holds."""

    rows: Tensor

    def __iter__(self) -> Iterator[list[Tensor]]:
        batches = super().__iter__()
        for self.rows, batch in zip(self._epoch, batches, strict=True):  # noqa: B020
            yield batch

    def index_batches(self) -> tuple[Tensor, ...]:
        self._epoch = super().index_batches()
        return self._epoch
