"""The checks and repairs that every strategy gets, ours and Avalanche's alike."""

import copy
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch
from avalanche.benchmarks import CLExperience
from avalanche.evaluation.metric_utils import stream_type
from avalanche.models import DynamicModule
from avalanche.training.plugins import EarlyStoppingPlugin
from torch import Tensor, nn

from avalanche_nice.strategies.datasets import classes_of, original_labels
from avalanche_nice.strategies.forgetting import Pairing, pairing_metrics
from avalanche_nice.strategies.internals import cancel_stop
from avalanche_nice.strategies.loaders import CachedBatches
from avalanche_nice.strategies.recipe import Recipe
from avalanche_nice.training import checks
from avalanche_nice.training.devices import check_device
from avalanche_nice.training.frozen import FrozenModes
from avalanche_nice.training.inputs import Fields, tensors_in
from avalanche_nice.training.mirror import restart_adagrad
from avalanche_nice.training.randomness import preserved_randomness
from avalanche_nice.training.samples import Samples

_cleared: WeakSet[Any] = WeakSet()  # Benchmarks whose labels have been checked.


class Guarded(Recipe, CachedBatches):
    """Mix into a `SupervisedTemplate`, ahead of it, to stop what would train to a wrong result."""

    experience: Any
    takes_dicts = False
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
        sizes: dict[str, Any] = {"train_mb_size": train_mb_size, "train_epochs": train_epochs}
        sizes["eval_mb_size"] = train_mb_size if eval_mb_size is None else eval_mb_size
        checks.require_at_least(1, **sizes)
        check_device(kwargs.get("device") or "cpu")
        # Several of Avalanche's strategies append to the list that they are given.
        super().__init__(plugins=list(plugins or ()), **sizes, **kwargs)
        checks.check_model(self.model)
        self.pairing = Pairing()
        self._frozen_modes = FrozenModes()
        self._episode_samples: Samples | None = None
        self._learned_shapes: set[tuple[int, ...]] = set()

    @property
    def memory_bytes(self) -> int:
        """The size of all that is kept about past data."""
        return sum(getattr(plugin, "memory_bytes", 0) for plugin in self.plugins)

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        self.model.to(self.device)
        # Evaluating more often must not change what is learned.
        with preserved_randomness(), checks.without_autocast():
            return super().eval(exp_list, **kwargs)

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        super().check_model_and_optimizer(**kwargs)
        self._episode_samples = self.dataloader.samples
        self.check_episode(self.dataloader.samples)
        self._frozen_modes.follow(self.model)

    def check_episode(self, samples: Samples) -> None:
        """Refuse training data that the model cannot learn from."""
        self._episode_index = self._count_finished_episodes()
        check_labels_do_not_restart(self.experience)
        if isinstance(samples.example, Fields) and not self.takes_dicts:
            raise ValueError(f"{type(self).__name__} needs each input as one tensor; only NICE takes a dict.")
        checks.check_labels(samples.labels.unique().tolist(), self._count_outputs(samples.example))
        if samples.columns is not None and not checks.all_finite(samples.columns[:1]):
            rows = [(~x.isfinite()).nonzero()[:1, 0] for x in tensors_in(samples.columns[0])]
            row = int(torch.cat(rows)[0])
            raise self._non_finite(f"Sample {row} holds a NaN or an infinity")
        shapes = sorted(samples.input_shapes | self._learned_shapes) if self._joins_inputs(samples) else []
        if len(shapes) > 1:
            raise ValueError(
                f"{type(self).__name__} joins stored inputs with new ones, and these differ in shape: "
                f"{shapes[0]} and {shapes[-1]}. Pad or resize all inputs to one shape."
            )

    def model_adaptation(self, model: nn.Module | None = None) -> nn.Module:
        # Avalanche's growing heads ask for this list, which some of its own benchmarks lack.
        is_dynamic = any(isinstance(module, DynamicModule) for module in self.model.modules())
        if is_dynamic and not hasattr(self.experience, "classes_in_this_experience"):
            self.experience = experience = copy.copy(self.experience)
            experience.classes_in_this_experience = classes_of(self, experience.dataset)
        return super().model_adaptation(model)

    def criterion(self) -> Tensor:
        if not self.is_training:
            checks.check_labels(self.mb_y.unique().tolist(), self.mb_output.shape[1])
        return super().criterion()

    def _joins_inputs(self, samples: Samples) -> bool:
        """Whether inputs of different batches, and of different episodes, meet in one tensor."""
        return False

    def _count_finished_episodes(self) -> int:
        return self.clock.train_exp_counter

    def _count_outputs(self, example: Tensor) -> int:
        return checks.count_outputs(self.model, example, must_be_tensor=True)

    def _before_training_exp(self, **kwargs: Any) -> None:
        super()._before_training_exp(**kwargs)
        assert self._episode_samples is not None
        classes = self._episode_samples.labels.unique().tolist()
        self.pairing.note_training(self.experience.logging().current_experience, classes)
        # A stop asked for in an episode's last epoch would otherwise skip the next episode.
        cancel_stop(self)
        # Early stopping would take a score from before this episode as its best, and return to it.
        keys = tuple(plugin.metric_key for plugin in self.plugins if isinstance(plugin, EarlyStoppingPlugin))
        for name in [name for name in self.evaluator.last_metric_results if name.startswith(keys)]:
            del self.evaluator.last_metric_results[name]

    def _before_training_epoch(self, **kwargs: Any) -> None:
        super()._before_training_epoch(**kwargs)
        restart_adagrad(self.optimizer)
        self._frozen_modes.follow(self.model)
        if self._episode_samples is not None and self._episode_samples.has_changed():
            raise ValueError(
                "The dataset or its transform changed during the episode, which trains on a copy made at its "
                "start. Set strategy.cache_bytes = 0 to read every batch afresh."
            )

    def _before_forward(self, **kwargs: Any) -> None:
        super()._before_forward(**kwargs)
        self._frozen_modes.enforce()

    def _after_training_epoch(self, **kwargs: Any) -> None:
        weights = (weight for weight in self.model.parameters() if weight.requires_grad)
        if not checks.all_finite([self.loss, *weights]):
            raise self._non_finite("Training diverged: the loss or a weight is NaN or infinite")
        super()._after_training_epoch(**kwargs)

    def _after_training_exp(self, **kwargs: Any) -> None:
        if self._episode_samples is not None and self._joins_inputs(self._episode_samples):
            self._learned_shapes = self._episode_samples.input_shapes
        self._episode_samples = None
        super()._after_training_exp(**kwargs)

    def _before_eval_exp(self, **kwargs: Any) -> None:
        super()._before_eval_exp(**kwargs)
        if not pairing_metrics(self.evaluator):
            return
        self.pairing.turn_to(self.evaluator, stream_type(self.experience))
        if self.experience.current_experience == self.pairing.latest_experience and len(self.adapted_dataset):
            self.pairing.check(classes_of(self, self.adapted_dataset))

    def _after_eval_forward(self, **kwargs: Any) -> None:
        if not checks.all_finite([self.mb_x]):
            raise checks.NonFiniteError("An input of the evaluated stream holds a NaN or an infinity.")
        super()._after_eval_forward(**kwargs)

    def _non_finite(self, cause: str) -> checks.NonFiniteError:
        index = self._episode_index
        return checks.NonFiniteError(
            f"{cause} in episode {index + 1} (experience {index}). {self._after_non_finite}"
        )


def check_labels_do_not_restart(experience: CLExperience) -> None:
    """Avalanche sets this flag for split data sets, and for the same classes under permutations too."""
    benchmark: Any = getattr(getattr(experience, "origin_experience", experience), "benchmark", None)
    if getattr(benchmark, "class_ids_from_zero_in_each_exp", False) and benchmark not in _cleared:
        pairs = {pair for each in benchmark.train_stream for pair in original_labels(each.dataset).items()}
        if len(dict(pairs)) < len(pairs):
            raise ValueError(
                f"This benchmark gives different classes the same label. {checks.RESTARTING_LABELS}"
            )
        _cleared.add(benchmark)
