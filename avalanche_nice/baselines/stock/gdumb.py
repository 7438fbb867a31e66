"""Avalanche's GDumb (Prabhu et al., 2020), with the method's learning rate schedule and CutMix."""

import copy
import math
from typing import Any

import avalanche.training as stock
import torch
from avalanche.training.plugins import GDumbPlugin
from torch import Tensor
from torchvision.transforms.v2 import CutMix

from avalanche_nice.baselines.shared.network import Passes
from avalanche_nice.baselines.stock.baseline import ReplayBaseline, loss_function
from avalanche_nice.strategies.datasets import samples_of, with_targets
from avalanche_nice.strategies.internals import Criterion, criterion_of
from avalanche_nice.strategies.state import Snapshot
from avalanche_nice.training.checks import count_outputs
from avalanche_nice.training.settings import Count, NonNegative, Positive, checks_settings

CUTMIX_RATE = 0.5


class GDumb(ReplayBaseline, stock.GDumb):
    """After each episode the model starts again from its first weights and learns from the memory alone.

    `train_epochs` counts passes over the memory. The rate moves between the optimizer's and `min_lr`
    (a tenth of it by default), unless a `scheduler` is given. `cutmix_alpha` turns CutMix on; the paper uses
    1.0 for colour images.
    """

    @checks_settings
    def __init__(
        self,
        *,
        mem_size: Count,
        sample_bytes: Count | None = None,
        train_epochs: int = 500,
        min_lr: NonNegative | None = None,
        cutmix_alpha: Positive | None = None,
        criterion: Criterion | None = None,
        **kwargs: Any,
    ) -> None:
        self.mem_size, self.sample_bytes = mem_size, sample_bytes
        super().__init__(
            mem_size=mem_size, train_epochs=train_epochs, criterion=loss_function(criterion), **kwargs
        )
        self.min_lr = min_lr
        self.cutmix_alpha = cutmix_alpha
        self._max_lrs = [group["lr"] for group in self.optimizer.param_groups]
        self._gdumb = _InPlaceGDumbPlugin(mem_size)
        self._replace_plugin(GDumbPlugin, self._gdumb)
        self._mix: tuple[Tensor, float] | None = None

    @property
    def buffer(self) -> Any:
        return self._gdumb.storage_policy.buffer

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        super().check_model_and_optimizer(**kwargs | {"reset_optimizer_state": True})
        example = self.dataloader.samples.example
        if self.cutmix_alpha is not None and example.ndim < 3:
            raise ValueError(
                f"CutMix needs images, not inputs of shape {tuple(example.shape[1:])}; use cutmix_alpha=None."
            )
        self._passes = Passes(self.model)

    def forward(self) -> Tensor:
        if not self.is_training:
            return super().forward()
        with self.in_training_precision():
            return self._passes(self.mb_x)

    def criterion(self) -> Tensor:
        loss = super().criterion()
        if not self.is_training or self._mix is None:
            return loss
        donor_labels, own_share = self._mix
        return own_share * loss + (1 - own_share) * criterion_of(self)(self.mb_output, donor_labels)

    def _before_training_exp(self, **kwargs: Any) -> None:
        # GDumb alone fills its memory before it trains. The copy shares the datasets, which never change.
        policy = self._gdumb.storage_policy
        shared = {id(dataset): dataset for dataset in policy.buffer_datasets}
        self._policy_at_start = copy.deepcopy(policy, shared)
        super()._before_training_exp(**kwargs)

    def _undo_episode(self, start: Snapshot) -> None:
        super()._undo_episode(start)
        self._gdumb.storage_policy = self._policy_at_start

    def _before_training_epoch(self, **kwargs: Any) -> None:
        if self.scheduler is None:
            for group, high in zip(self.optimizer.param_groups, self._max_lrs, strict=True):
                low = high / 10 if self.min_lr is None else min(self.min_lr, high)
                group["lr"] = restarting_rate(self.clock.train_exp_epochs, high, low)
        super()._before_training_epoch(**kwargs)

    def _before_forward(self, **kwargs: Any) -> None:
        self._mix = None
        if self.cutmix_alpha is not None and torch.rand(()) < CUTMIX_RATE:
            self.mbatch[0], own_share = cutmix(self.mb_x, self.cutmix_alpha)
            self._mix = self.mb_y.roll(1), own_share
        super()._before_forward(**kwargs)


def restarting_rate(epoch: int, high: float, low: float) -> float:
    """One warm-up epoch, then cosines from `high` towards `low` that restart at each power of two."""
    # torch's CosineAnnealingWarmRestarts has one `low` for all groups, which would thaw a group at rate 0.
    if epoch == 0:
        return high / 10
    period = 2 ** (epoch.bit_length() - 1)
    return low + (high - low) * (1 + math.cos(math.pi * (epoch - period) / period)) / 2


def cutmix(x: Tensor, alpha: float) -> tuple[Tensor, float]:
    """Paste one box into each image from the image before it; also return the share left unchanged."""
    # With each image as a class of its own, the mixed labels give the share, and stay on the CPU.
    mixed, shares = CutMix(alpha=alpha)(x.reshape(len(x), -1, *x.shape[-2:]), torch.eye(len(x)))
    return mixed.view(x.shape), float(shares[0, 0])


class _InPlaceGDumbPlugin(GDumbPlugin):
    """Avalanche swaps the model for a copy, which leaves the user holding an outdated one."""

    def before_train_dataset_adaptation(self, strategy: GDumb, **kwargs: Any) -> None:
        samples = samples_of(strategy, strategy.experience.dataset.train())
        if self.init_model is None:
            # A lazy layer gets its first weights from a first pass.
            count_outputs(strategy.model, samples.example)
            self.init_model: Any = copy.deepcopy(strategy.model)
        for model in (strategy.model, self.init_model):
            strategy.model_adaptation(model)
        # Before the model is wiped and the memory takes the samples in.
        strategy.check_episode(samples)
        strategy.model.load_state_dict(self.init_model.state_dict())

    def after_train_dataset_adaptation(self, strategy: GDumb, **kwargs: Any) -> None:
        self.storage_policy.update_from_dataset(with_targets(strategy, strategy.experience.dataset), strategy)
        strategy.adapted_dataset = self.storage_policy.buffer.train()
