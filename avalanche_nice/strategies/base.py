"""The base of NICE, Sleep, x-DER, FDR and TAMiL."""

import threading
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from avalanche.training.plugins.evaluation import default_evaluator
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_nice.strategies.guards import Guarded
from avalanche_nice.strategies.internals import leave_training
from avalanche_nice.strategies.state import Snapshot
from avalanche_nice.training import checks
from avalanche_nice.training.batches import dtype_of
from avalanche_nice.training.inputs import as_inputs, logits_of
from avalanche_nice.training.precision import Precision
from avalanche_nice.training.randomness import derived_generator
from avalanche_nice.training.samples import Samples

# Kept outside the strategies, which must stay possible to copy and to pickle.
_locks: "WeakKeyDictionary[Strategy, threading.RLock]" = WeakKeyDictionary()


class Strategy(Guarded, SupervisedTemplate):
    """Avalanche's template with cached batches, checks before each episode, `predict` and a state dict.

    An episode that fails or is interrupted is undone, so the strategy is always at an episode's end.
    Threads take turns in `train`, `eval` and `predict`. `Recipe` describes the last three arguments.
    """

    allows_returning_classes = True
    _after_non_finite = f"{Guarded._after_non_finite} What earlier episodes learned is intact."

    def __init__(
        self,
        *,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        criterion: Callable[[Tensor, Tensor], Tensor] | None = None,
        train_mb_size: int = 32,
        train_epochs: int = 1,
        eval_mb_size: int | None = 256,
        device: str | torch.device = "cpu",
        plugins: Sequence[Any] | None = None,
        evaluator: Any = default_evaluator,
        eval_every: int = -1,
        peval_mode: str = "epoch",
        augment: Any = None,
        scheduler: Any = None,
        precision: Precision = "float32",
    ) -> None:
        super().__init__(
            model=model,
            optimizer=optimizer,
            criterion=nn.CrossEntropyLoss() if criterion is None else criterion,
            train_mb_size=train_mb_size,
            train_epochs=train_epochs,
            eval_mb_size=eval_mb_size,
            device=device,
            plugins=plugins,
            evaluator=evaluator,
            eval_every=eval_every,
            peval_mode=peval_mode,
            augment=augment,
            scheduler=scheduler,
            precision=precision,
        )
        self.generator = derived_generator()
        self._episode_classes: list[list[int]] = []
        # The current episode's training data; None between episodes.
        self.samples: Samples | None = None
        self._episode_start: Snapshot | None = None

    @property
    def episode_classes(self) -> list[list[int]]:
        """The classes of each episode so far; from `before_training_exp` on, the current one is included."""
        return self._episode_classes

    def scores(self, x: Tensor) -> Tensor:
        """One score for each class, for a batch on the device; the largest is the prediction."""
        return logits_of(self.model, x)

    def predict(self, x: Any) -> Tensor:
        """The class label of each input in a tensor or array, on the input's device."""
        return self._infer(lambda batch: self.scores(batch).argmax(1), x)

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.generator.get_state(), "episode_classes": self.episode_classes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.generator.set_state(state["generator"])
        self._episode_classes = [list(classes) for classes in state["episode_classes"]]

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> dict[str, Any]:
        checks.check_model(self.model)
        with self._turn:
            try:
                return super().train(experiences, eval_streams, **kwargs)
            except BaseException:
                self._undo_episode()
                raise

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        with self._turn:
            return super().eval(exp_list, **kwargs)

    def forward(self) -> Tensor:
        if not self.is_training:
            return self.scores(self.mb_x)
        with self.in_training_precision():
            return logits_of(self.model, self.mb_x)

    def make_train_dataloader(self, *args: Any, **kwargs: Any) -> None:
        super().make_train_dataloader(*args, **kwargs)
        self.samples = self.dataloader.samples

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        super().check_model_and_optimizer(**kwargs)
        assert self.samples is not None
        self._episode_start = Snapshot(self, without=self._undone_by_others())
        self._open_episode(self.samples.labels.unique().tolist())

    def _count_outputs(self, example: Tensor) -> int:
        return checks.count_outputs(self.model, example)

    def _open_episode(self, classes: list[int]) -> None:
        if not self.allows_returning_classes:
            checks.check_classes_are_new(classes, self.episode_classes)
        self._episode_classes.append(classes)

    def _undone_by_others(self) -> tuple[object, ...]:
        """The model and the plugins that `_undo_episode` can leave alone."""
        return ()

    @property
    def _turn(self) -> threading.RLock:
        return _locks.setdefault(self, threading.RLock())

    def _infer(self, function: Callable[[Tensor], Tensor], x: Any) -> Tensor:
        """Apply `function` to `x` in eval mode, a batch at a time."""
        x = as_inputs(x)
        if len(x.shape) < 2:
            raise ValueError(
                f"Expected a batch, and got shape {tuple(x.shape)}; for one input, pass x[None]."
            )
        if not checks.all_finite([x]):
            raise checks.NonFiniteError("The input holds a NaN or an infinity.")
        with self._turn, checks.without_autocast(), checks.evaluating(self.model):
            if not any(self.episode_classes):
                raise ValueError(
                    f"{type(self).__name__} has not learned anything yet; train on an experience first."
                )
            self.model.to(self.device)
            dtype = dtype_of(self.model) if x.is_floating_point() else None
            # Copies, since a model's first layer may work in place.
            batches = (batch.to(self.device, dtype, copy=True) for batch in x.split(self.eval_mb_size))
            try:
                parts = [function(batch) for batch in batches]
            except checks.INPUT_ERRORS:
                # Names the cause if it is the input's shape or type.
                checks.count_outputs(self.model, x[:2].to(self.device, dtype))
                raise
        return torch.cat(parts).to(x.device)

    def _count_finished_episodes(self) -> int:
        return len(self.episode_classes)

    def _before_training_epoch(self, **kwargs: Any) -> None:
        super()._before_training_epoch(**kwargs)
        if self._episode_start is not None:
            # A plugin may have unfrozen a layer.
            self._episode_start.copy_changeable_weights(self)

    def _after_training_exp(self, **kwargs: Any) -> None:
        super()._after_training_exp(**kwargs)
        self.samples = self._episode_start = None

    def _undo_episode(self) -> None:
        leave_training(self)
        if self._episode_start is not None:
            self._episode_start.restore(self)
        self.samples = self._episode_start = None
