"""Avalanche's dark experience replay, set to the logits-only method and replaying from any memory."""

from typing import Any

import avalanche.training as stock
import torch
from avalanche.benchmarks.utils import DataAttribute
from avalanche.benchmarks.utils.flat_data import FlatData
from avalanche.training.storage_policy import ClassBalancedBuffer
from torch import Tensor
from torch.nn.functional import cross_entropy

from avalanche_nice.baselines.stock.baseline import ReplayBaseline
from avalanche_nice.strategies.datasets import samples_of, with_targets
from avalanche_nice.strategies.internals import criterion_of
from avalanche_nice.training.checks import evaluating
from avalanche_nice.training.samples import Samples
from avalanche_nice.training.settings import Count, NonNegative, checks_settings


class DER(ReplayBaseline, stock.DER):
    """`alpha` weighs the replay of logits. `beta` weighs that of labels; above 0 the method is DER++."""

    @checks_settings
    def __init__(
        self,
        *,
        mem_size: Count,
        batch_size_mem: Count | None = None,
        sample_bytes: Count | None = None,
        alpha: NonNegative = 0.2,
        beta: NonNegative = 0.0,
        **kwargs: Any,
    ) -> None:
        self.mem_size, self.sample_bytes = mem_size, sample_bytes
        super().__init__(mem_size=mem_size, alpha=alpha, beta=beta, **kwargs)
        self._full_draw = batch_size_mem or self.train_mb_size
        self._has_own_criterion = "criterion" in kwargs
        self.storage_policy = _BufferWithLogits(mem_size)

    @property
    def buffer(self) -> Any:
        return self.storage_policy.buffer

    @property
    def memory_bytes(self) -> int:
        return super().memory_bytes + (self._stored_logits().nbytes if len(self.buffer) else 0)

    def _joins_inputs(self, samples: Samples) -> bool:
        return True

    def _stored_logits(self) -> Tensor:
        logits = self.buffer.logits
        return torch.stack([logits[slot] for slot in range(len(logits))])

    def _count_outputs(self, example: Tensor) -> int:
        n_outputs = super()._count_outputs(example)
        if len(self.buffer) and n_outputs != (stored := len(self.buffer.logits[0])):
            raise ValueError(
                f"DER needs one output for every class from the start, and the model grew from {stored} to "
                f"{n_outputs}; replace its growing classifier with a torch.nn.Linear."
            )
        return n_outputs

    def _before_training_exp(self, **kwargs: Any) -> None:
        super()._before_training_exp(**kwargs)
        # Avalanche replays nothing while the memory holds less than a batch.
        if held := len(self.buffer):
            self.batch_size_mem = min(self._full_draw, held)
            batches = self.replay_batches(self._full_draw, self._stored_logits().to(self.device))
            self.replay_loader = (
                [*_with_tasks([self.augmented(x), *rest]), logits] for x, *rest, logits in batches
            )

    def _before_forward(self, **kwargs: Any) -> None:
        self.mbatch: list[Tensor] = _with_tasks(self.mbatch)
        super()._before_forward(**kwargs)

    def _before_backward(self, **kwargs: Any) -> None:
        # Once it replays, Avalanche's loop uses cross-entropy whatever the criterion.
        if self._has_own_criterion and self.replay_loader is not None:
            stream = self.mb_output[self.batch_size_mem :], self.mb_y[self.batch_size_mem :]
            self.loss += criterion_of(self)(*stream) - cross_entropy(*stream)
        super()._before_backward(**kwargs)


class _BufferWithLogits(ClassBalancedBuffer):
    """Avalanche's choice of samples, with their logits computed from cached batches."""

    def update(self, strategy: DER, **kwargs: Any) -> None:
        dataset = with_targets(strategy, strategy.experience.dataset)
        chunks = samples_of(strategy, dataset.eval()).chunks(strategy.eval_mb_size)
        with evaluating(strategy.model):
            logits = torch.cat([strategy.model(x) for x, _ in chunks]).cpu()
        # Copies, so that the rows of samples that are not kept can be freed.
        rows = FlatData([[row.clone() for row in logits]], discard_elements_not_in_indices=True)
        attribute = DataAttribute(rows, "logits")
        self.update_from_dataset(type(dataset)([dataset], data_attributes=[attribute]), strategy)


def _with_tasks(batch: list[Tensor]) -> list[Tensor]:
    """Avalanche's DER expects inputs, labels and task labels, which not every benchmark gives."""
    return [*batch[:2], batch[-1] if len(batch) > 2 else torch.zeros_like(batch[1])]
