"""Avalanche's averaged gradient episodic memory (Chaudhry et al., 2019), held to a total memory."""

from typing import Any

import avalanche.training as stock
import torch
from avalanche.benchmarks.utils.utils import concat_datasets
from avalanche.training.plugins import AGEMPlugin
from torch import Tensor

from avalanche_nice.baselines.shared.network import Passes
from avalanche_nice.baselines.stock.baseline import ReplayBaseline, loss_function
from avalanche_nice.strategies.internals import Criterion, criterion_of
from avalanche_nice.training.settings import Count, checks_settings


class AGEM(ReplayBaseline, stock.AGEM):
    """No step may raise the loss on a draw from the memory, which `n_experiences` share equally."""

    needs_whole_episodes = True

    @checks_settings
    def __init__(
        self,
        *,
        mem_size: Count,
        n_experiences: Count,
        sample_size: Count | None = None,
        sample_bytes: Count | None = None,
        criterion: Criterion | None = None,
        **kwargs: Any,
    ) -> None:
        self.mem_size, self.sample_bytes = mem_size, sample_bytes
        if mem_size < n_experiences:
            raise ValueError(
                f"mem_size={mem_size} leaves no room for each of {n_experiences} experiences; "
                f"use at least {n_experiences}."
            )
        share = mem_size // n_experiences
        super().__init__(patterns_per_exp=share, criterion=loss_function(criterion), **kwargs)
        self.n_experiences = n_experiences
        self._agem = _CachedAGEMPlugin(share, sample_size or self.train_mb_size)
        self._replace_plugin(AGEMPlugin, self._agem)

    @property
    def buffer(self) -> Any:
        return concat_datasets(self._agem.buffers)

    def _before_training_exp(self, **kwargs: Any) -> None:
        if len(self._agem.buffers) == self.n_experiences:
            raise ValueError(
                f"The memory is shared among n_experiences={self.n_experiences}, and all of them have been "
                "learned; one more would exceed mem_size. Build AGEM with the stream's length."
            )
        super()._before_training_exp(**kwargs)


def project(gradient: Tensor, reference: Tensor) -> Tensor:
    """Remove the part of `gradient` that opposes `reference`, without waiting for the device."""
    overlap = gradient.dot(reference).clamp(max=0)
    length = reference.dot(reference).clamp(min=torch.finfo(reference.dtype).tiny)
    return torch.addcmul(gradient, reference, overlap / length, value=-1)


class _CachedAGEMPlugin(AGEMPlugin):
    def before_training_exp(self, strategy: AGEM, **kwargs: Any) -> None:
        # Avalanche divides a draw among the episodes, rounding down, and fails when that gives zero.
        if self.buffers:
            self.buffer_dliter = strategy.replay_batches(self.sample_size)
            self._passes = Passes(strategy.model)

    def before_training_iteration(self, strategy: AGEM, **kwargs: Any) -> None:
        if self.buffers:
            x, y, *_ = self.sample_from_memory()
            strategy.optimizer.zero_grad()
            x = strategy.augmented(x)
            with strategy.in_training_precision():
                logits = self._passes(x)
            criterion_of(strategy)(logits, y).backward()
            self.reference_gradients = _flat(_gradients(strategy))

    @torch.no_grad()
    def after_backward(self, strategy: AGEM, **kwargs: Any) -> None:
        if self.buffers:
            gradients = _gradients(strategy)
            parts = project(_flat(gradients), self.reference_gradients).split([g.numel() for g in gradients])
            torch._foreach_copy_(
                gradients, [part.view(g.shape) for part, g in zip(parts, gradients, strict=True)]
            )

    def update_memory(self, dataset: Any, *args: Any, **kwargs: Any) -> None:
        self.buffers.append(
            dataset.subset(torch.randperm(len(dataset))[: self.patterns_per_experience].tolist())
        )
        self.buffer_dliter = iter(())


def _gradients(strategy: AGEM) -> list[Tensor]:
    weights = (weight for weight in strategy.model.parameters() if weight.requires_grad)
    return [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
