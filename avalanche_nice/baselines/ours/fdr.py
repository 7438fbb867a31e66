"""Function distance regularisation (Benjamin et al., 2019), as Mammoth runs it."""

from typing import Any

import torch
from torch import Tensor

from avalanche_nice.baselines.ours.replay import ReplayStrategy
from avalanche_nice.baselines.shared.memory import at_most, rank_in_group
from avalanche_nice.training.checks import evaluating
from avalanche_nice.training.inputs import logits_of
from avalanche_nice.training.settings import NonNegative, checks_settings


class FDR(ReplayStrategy):
    """After each update on the stream, a second one pulls the outputs on the memory back to stored ones.

    `alpha` weighs the second update's loss. The distance has a far weaker gradient than the stream's
    cross-entropy, so at Mammoth's weight of 1 new classes overrun the old.
    """

    @checks_settings
    def __init__(self, *, alpha: NonNegative = 6.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = alpha

    def forward(self) -> Tensor:
        if not self.is_training:
            return super().forward()
        with self.in_training_precision():
            return self._passes(self.mb_x)

    def optimizer_step(self) -> None:
        super().optimizer_step()
        if len(self.memory):
            slots = self._draw()
            self.optimizer.zero_grad()
            replayed = self._replayed(slots)
            with self.in_training_precision():
                outputs = self._passes(replayed)
            (self.alpha * function_distance(outputs, self.memory.take("logits", slots))).backward()
            super().optimizer_step()

    def _update_memory(self) -> None:
        assert self.samples is not None
        episode = len(self.episode_classes) - 1
        quota = max(1, self.mem_size // (episode + 1))
        if len(self.memory):
            kept = (rank_in_group(self.memory["episode"]) < quota).nonzero().flatten()
            self.memory.keep(at_most(self.mem_size - quota, kept, self.generator))
        chosen = torch.randperm(len(self.samples), generator=self.generator)[:quota]
        with evaluating(self.model):
            for rows in chosen.split(self.eval_mb_size):
                logits = logits_of(self.model, self._unaugmented.take(rows))
                self.memory.append(
                    x=self._storable(rows), logits=logits, episode=torch.full_like(rows, episode)
                )


def function_distance(outputs: Tensor, stored: Tensor) -> Tensor:
    """The mean Euclidean distance, not squared, between the softmaxes of two batches of logits."""
    return torch.linalg.vector_norm(outputs.softmax(1) - stored.softmax(1), dim=1).mean()
