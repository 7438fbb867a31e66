"""The checks and repairs that every strategy gets, ours and Avalanche's alike."""

from collections.abc import Sequence
from typing import Any

import torch
from avalanche.training.plugins import EarlyStoppingPlugin
from torch import Tensor

from avalanche_nice.strategies.internals import cancel_stop
from avalanche_nice.strategies.loaders import CachedBatches
from avalanche_nice.training import checks
from avalanche_nice.training.devices import check_device


class Guarded(CachedBatches):
    """Mix into a `SupervisedTemplate`, ahead of it, to stop what would train to a wrong result."""

    clock: Any
    evaluator: Any
    loss: Tensor
    mb_x: Any
    optimizer: torch.optim.Optimizer
    plugins: Any

    _row_name = "Sample"
    _after_non_finite = "Check the inputs for NaNs, or lower the learning rate."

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
        check_device(kwargs.get("device") or "cpu")
        # Several of Avalanche's strategies append to the list that they are given.
        super().__init__(plugins=list(plugins or ()), **sizes, **kwargs)  # type: ignore[call-arg]
        checks.check_model(self.model)

    @property
    def memory_bytes(self) -> int:
        """The size of all that is kept about past data."""
        return sum(getattr(plugin, "memory_bytes", 0) for plugin in self.plugins)

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        super().check_model_and_optimizer(**kwargs)  # type: ignore[misc]
        self._episode_index = self._count_finished_episodes()
        samples = self.dataloader.samples
        check_labels_do_not_restart(self.experience)
        checks.check_labels(samples.labels.unique().tolist(), self._count_outputs(samples.example))
        if samples.columns is not None and not checks.all_finite(samples.columns[:1]):
            row = int((~samples.columns[0].isfinite()).nonzero()[0, 0])
            raise self._non_finite(f"{self._row_name} {row} holds a NaN or an infinity")

    def _count_finished_episodes(self) -> int:
        return self.clock.train_exp_counter

    def _count_outputs(self, example: Tensor) -> int:
        return checks.count_outputs(self.model, example)

    def _before_training_exp(self, **kwargs: Any) -> None:
        super()._before_training_exp(**kwargs)  # type: ignore[misc]
        # A stop asked for in an episode's last epoch would otherwise skip the next episode.
        cancel_stop(self)
        # Early stopping would take a score from before this episode as its best, and return to it.
        keys = tuple(plugin.metric_key for plugin in self.plugins if isinstance(plugin, EarlyStoppingPlugin))
        for name in [name for name in self.evaluator.last_metric_results if name.startswith(keys)]:
            del self.evaluator.last_metric_results[name]

    def _before_training_epoch(self, **kwargs: Any) -> None:
        super()._before_training_epoch(**kwargs)  # type: ignore[misc]
        _restart_adagrad(self.optimizer)

    def _after_training_epoch(self, **kwargs: Any) -> None:
        weights = (weight for weight in self.model.parameters() if weight.requires_grad)
        if not checks.all_finite([self.loss, *weights]):
            raise self._non_finite("Training diverged: the loss or a weight is NaN or infinite")
        super()._after_training_epoch(**kwargs)  # type: ignore[misc]

    def _after_eval_forward(self, **kwargs: Any) -> None:
        if not checks.all_finite([self.mb_x]):
            raise checks.NonFiniteError("An input of the evaluated stream holds a NaN or an infinity.")
        super()._after_eval_forward(**kwargs)  # type: ignore[misc]

    def _non_finite(self, cause: str) -> checks.NonFiniteError:
        index = self._episode_index
        return checks.NonFiniteError(
            f"{cause} in episode {index + 1} (experience {index}). {self._after_non_finite}"
        )


def check_labels_do_not_restart(experience: Any) -> None:
    benchmark: Any = getattr(experience, "benchmark", None)
    if getattr(benchmark, "class_ids_from_zero_in_each_exp", False) and benchmark.n_experiences > 1:
        raise ValueError(f"This benchmark gives different classes the same label. {checks.RESTARTING_LABELS}")


def _restart_adagrad(optimizer: torch.optim.Optimizer) -> None:
    """In torch 2.11 only Adagrad's constructor makes its state, which Avalanche and NICE both clear."""
    if isinstance(optimizer, torch.optim.Adagrad):
        for group in optimizer.param_groups:
            if cleared := [weight for weight in group["params"] if not optimizer.state.get(weight)]:
                first = optimizer.defaults["initial_accumulator_value"]
                optimizer.state.update(torch.optim.Adagrad(cleared, initial_accumulator_value=first).state)
