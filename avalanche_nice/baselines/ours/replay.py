"""What x-DER, FDR and TAMiL share: a memory, its draws, and the form in which it keeps inputs."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from avalanche.models import DynamicModule
from torch import Tensor

from avalanche_nice.baselines.ours.augmentation import RawInputs
from avalanche_nice.baselines.shared.memory import Column, Memory, draws, host_rng
from avalanche_nice.baselines.shared.network import Passes
from avalanche_nice.strategies.base import Strategy
from avalanche_nice.strategies.datasets import unaugmented
from avalanche_nice.training.batches import Batches
from avalanche_nice.training.checks import INPUT_ERRORS
from avalanche_nice.training.randomness import has_drawn_since, preserved_randomness, random_state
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
        entries, self._fingerprint = state["memory"], state["fingerprint"]
        if not entries:
            self._fingerprint = None
        elif self._fingerprint is not None:
            # Format 1 stacks raw inputs.
            entries = entries | {"x": [one.to("cpu", copy=True) for one in entries["x"]]}
        self.memory.load_state_dict(entries)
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

    def _joins_inputs(self, samples: Samples) -> bool:
        # Raw inputs take the shape of the episode whose transforms they pass through.
        return self._fingerprint is None

    def _start_episode(self) -> None:
        """Prepare for the episode in `self.samples`."""

    def _update_memory(self) -> None:
        """Run after the episode's last epoch."""

    def _after_training_exp(self, **kwargs: Any) -> None:
        self._update_memory()
        if self._raw and len(self.memory):
            self._fingerprint = self._raw.fingerprint(self.memory.raw_inputs[0])
        super()._after_training_exp(**kwargs)
        self._end_episode()

    def _end_episode(self) -> None:
        self._raw = None
        self.__dict__.pop("_unaugmented", None)
        self._draws: dict[int, tuple[int, Iterator[Tensor]]] = {}

    def _draw(self, size: int | None = None) -> Tensor:
        """The slots of one draw."""
        size, held = size or self.batch_size_mem, len(self.memory)
        if size not in self._draws or self._draws[size][0] != held:
            self._draws[size] = held, draws(held, size, self._rng, self.device)
        return next(self._draws[size][1])

    def _replayed(self, slots: Tensor, *, augment: bool = True) -> Tensor:
        """The model inputs for these slots."""
        if self._raw:
            x = self._raw.transform(self.memory.take_raw(slots), "train" if augment else "eval")
        else:
            x = self.memory.take("x", slots)
        return self.augmented(x) if augment else x

    @property
    def _has_augmented_batches(self) -> bool:
        assert self.samples is not None
        return self.samples.is_random or self.augment is not None

    def _storable(self, rows: Tensor) -> Column:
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
        if self._fingerprint is not None:
            raw = RawInputs(samples)
            try:
                found = raw.fingerprint(self.memory.raw_inputs[0]) if raw.is_storable else math.nan
            except (*INPUT_ERRORS, TypeError, ValueError):
                found = math.nan
            if math.isclose(found, self._fingerprint, rel_tol=1e-5):
                return raw
            raise ValueError(
                f"Experience {len(self.episode_classes) - 1} has other raw inputs or eval transforms than "
                "the earlier ones, so their stored samples cannot be augmented through it. Give all "
                "experiences the same transforms, or turn augmentation off."
            )
        if not samples.is_random:
            return None
        raw = RawInputs(samples)
        keeps_raw = not len(self.memory) and raw.is_storable
        if not (keeps_raw and raw.is_fixed) and _draws_random_numbers(samples):
            warnings.warn(
                "Replay cannot repeat all of this dataset's augmentation. It repeats what Avalanche's or the "
                "dataset's `transform` does to images or arrays from the first experience on, without a "
                "collate_fn.",
                stacklevel=2,
            )
        return raw if keeps_raw else None


def _draws_random_numbers(samples: Samples) -> bool:
    with preserved_randomness():
        before = random_state()
        samples.take(torch.arange(len(samples.example)))
        return has_drawn_since(before)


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
