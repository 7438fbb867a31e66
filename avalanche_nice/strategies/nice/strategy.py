"""The NICE strategy: the two plugins, the compact step in Avalanche's loop, and what a user asks of it."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from operator import length_hint
from typing import Any

import torch
from avalanche.training.plugins import LRSchedulerPlugin
from avalanche.training.plugins.evaluation import default_evaluator
from torch import Tensor, nn

from avalanche_nice.nice.detectors import DEFAULT_DETECTOR
from avalanche_nice.nice.learner import EPOCHS, LEAST_SAMPLES, LEAST_STEPS, Learner, enough_epochs
from avalanche_nice.nice.network import Front, MeanActivation, Tap
from avalanche_nice.nice.summary import Summary
from avalanche_nice.serving.export import export
from avalanche_nice.strategies.base import Strategy
from avalanche_nice.strategies.curves import Curves
from avalanche_nice.strategies.datasets import samples_of
from avalanche_nice.strategies.internals import criterion_of, is_stopping
from avalanche_nice.strategies.nice.eligibility import (
    is_watched,
    reads_model_each_step,
    reason_for_masked_step,
)
from avalanche_nice.strategies.nice.plugins import AgingPlugin, ContextPlugin, learner_of, publish_summary
from avalanche_nice.training.checks import require_at_least
from avalanche_nice.training.inputs import as_inputs
from avalanche_nice.training.precision import Precision
from avalanche_nice.training.samples import DEFAULT_CACHE_BYTES


class NICE(Strategy):
    """Class-incremental learning without replay, by neuron aging and context detection.

    Beside Avalanche's arguments it takes those of `AgingPlugin`, `ContextPlugin` and `Recipe`, and:

    :param least_steps: a small episode gets more epochs, until it has this many steps. The default is 200
        unless `train_epochs` or an `LRSchedulerPlugin` is given, and then 0.
    :param cache_bytes: the most memory that one episode's inputs and mature activations may take.
    :param fast: False always takes the masked step on the whole model. Otherwise that happens only when
        something needs it, and `masked_step_reason` says what.
    """

    takes_dicts = True
    train_epochs: int
    _extra_epochs = 0

    def __init__(
        self,
        *,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        criterion: Callable[[Tensor, Tensor], Tensor] | None = None,
        phase_epochs: int | None = None,
        activation_fraction: float = 0.95,
        last_episode: int | None = None,
        max_growth: float | None = None,
        least_samples: int = LEAST_SAMPLES,
        columns: int | None = None,
        turns: bool = False,
        memory_per_class: int = 50,
        detector: Any = DEFAULT_DETECTOR,
        detector_options: dict[str, Any] | None = None,
        least_steps: int | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        fast: bool = True,
        train_mb_size: int = 32,
        train_epochs: int | None = None,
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
        if least_steps is None:
            has_schedule = any(isinstance(plugin, LRSchedulerPlugin) for plugin in plugins or ())
            least_steps = LEAST_STEPS if train_epochs is None and not has_schedule else 0
        train_epochs = EPOCHS if train_epochs is None else train_epochs
        require_at_least(0, cache_bytes=cache_bytes, least_steps=least_steps)
        self.aging = AgingPlugin(
            phase_epochs=phase_epochs,
            activation_fraction=activation_fraction,
            last_episode=last_episode,
            max_growth=max_growth,
            least_samples=least_samples,
            columns=columns,
            turns=turns,
        )
        self.context = ContextPlugin(
            detector=detector, detector_options=detector_options, memory_per_class=memory_per_class
        )
        super().__init__(
            model=model,
            optimizer=optimizer,
            criterion=criterion,
            train_mb_size=train_mb_size,
            train_epochs=train_epochs,
            eval_mb_size=eval_mb_size,
            device=device,
            plugins=[*(plugins or ()), self.aging, self.context],
            evaluator=evaluator,
            eval_every=eval_every,
            peval_mode=peval_mode,
            augment=augment,
            scheduler=scheduler,
            precision=precision,
        )
        self.learner.precision = precision
        self.learner.epochs_per_phase(train_epochs)
        self.least_steps = least_steps
        self.cache_bytes = cache_bytes
        self.fast = fast
        self.masked_step_reason: str | None = None

    @property
    def learner(self) -> Learner:
        return learner_of(self)

    @property
    def episode_classes(self) -> list[list[int]]:
        return self.learner.classes.labels

    @property
    def allows_returning_classes(self) -> bool:  # type: ignore[override]
        return not self.context.detector.is_papers_kind

    def scores(self, x: Tensor) -> Tensor:
        return self.learner.scores(x)

    def predict(self, x: Any, episode: Any = None) -> Tensor:
        """Labels. `episode`, an index of `episode_classes` or one for each input, limits the answers."""
        return super().predict(x) if episode is None else self.predict_proba(x, episode).argmax(1)

    def predict_proba(self, x: Any, episode: Any = None) -> Tensor:
        """One probability for each label; the largest is that of `predict`'s answer."""
        if episode is None:
            return self._infer(self.scores, x).exp()
        x = as_inputs(x)
        episodes, known = torch.as_tensor(episode).long(), len(self.episode_classes)
        if episodes.shape not in ((), (len(x),)) or not ((episodes >= 0) & (episodes < known)).all():
            raise ValueError(f"episode must be an index below {known}, or one such index for each input.")
        if not all(self.episode_classes[index] for index in episodes.unique()):
            raise ValueError("All classes of that episode have been forgotten.")
        parts = iter(episodes.expand(len(x)).to(self.device).split(self.eval_mb_size))
        return self._infer(lambda batch: self.learner.scores(batch, next(parts)), x).exp()

    def predict_episode(self, x: Any) -> Tensor:
        """The index in `episode_classes` of the episode that learned each input's answer."""
        return self._infer(self.learner.detect_episodes, x)

    def score_samples(self, x: Any) -> Tensor:
        """One number for each input; higher is more like a learned class."""
        return self._infer(self.learner.familiarity, x)

    def activations(self, x: Any) -> dict[str, Tensor]:
        """For each layer, every neuron's mean activation on each input."""
        network = self.learner.require_network()
        graph = network.graph_for(as_inputs(x).shape[1:])
        widths = {name: recording.operation.shape[0] for name, recording in graph.recordings.items()}
        reader = network.reader(
            [Tap(name, torch.arange(n), MeanActivation()) for name, n in widths.items()], graph
        )
        joined = self._infer(lambda batch: torch.cat(reader(*Front(graph)(batch)), 1), x)
        return dict(zip(widths, joined.split(list(widths.values()), 1), strict=True))

    def summary(self) -> Summary:
        learner = self.learner
        summary, shape = learner.summary(), learner.require_network().input_shape
        # In mid-episode the predictor would cost a pass over the episode.
        held = learner.predictor(shape).nbytes if learner.can_answer and learner.phases is None else 0
        return dataclasses.replace(summary, memory_bytes=self.memory_bytes, prediction_bytes=held)

    def export(self) -> nn.Module:
        """Network and detector as one plain CPU module, from a batch to log-probabilities."""
        network = self.learner.require_network()
        return export(self.learner.predictor(network.input_shape), network.example())

    def adopt(self, experience: Any) -> None:
        """Take the model, already trained on this experience's classes, as episode 1. No weight changes."""
        self.model.to(self.device)
        self.learner.adopt(samples_of(self, experience.dataset.eval()))
        publish_summary(self, self.learner)

    def forget(self, labels: Iterable[int]) -> None:
        """Delete these classes' records. They are never answered again, unless they are learned anew."""
        with self._turn:
            self.learner.forget(labels)

    def widen(self, extra: dict[str, int]) -> None:
        """Add this many spare neurons to each named layer, and to the layers tied to it."""
        self.learner.growth.widen(self.learner.require_network(), extra)

    def deepen(self, units: int) -> None:
        """Add a hidden layer of spare units before the output."""
        self.learner.growth.deepen(self.learner.require_network(), units)

    def grow_outputs(self, n_outputs: int) -> None:
        """Give the head outputs for at least `n_outputs` labels."""
        self.learner.grow_outputs(n_outputs)

    def model_adaptation(self, model: nn.Module | None = None) -> nn.Module:
        # Avalanche would grow a dynamic head for test classes, even in mid-episode.
        return super().model_adaptation(model) if self.is_training else self.model

    def forward(self) -> Tensor:
        return super().forward() if self.is_training else self.context.answer(self)

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        self.learner.write_back()
        return super().eval(exp_list, **kwargs)

    def training_epoch(self, **kwargs: Any) -> None:
        self.masked_step_reason = reason_for_masked_step(self, NICE) if self.fast else "fast=False"
        if self.masked_step_reason is None:
            self._compact_epoch(self.learner, **kwargs)
            self.learner.write_back()
        else:
            super().training_epoch(**kwargs)

    def _compact_epoch(self, learner: Learner, **kwargs: Any) -> None:
        phases, criterion = learner.require_phases(), criterion_of(self)
        phases.optimizer = self.optimizer
        needs_batches = phases.compact_step().needs_inputs or is_watched(self)
        row_batches = self.dataloader.index_batches()
        if not needs_batches:
            curves = [plugin for plugin in self.plugins if type(plugin) is Curves]
            labels = phases.data.samples.labels.to(row_batches[0].device)
            for rows in row_batches:
                self.mb_output, self.loss = learner.step(rows, criterion)
                for each in curves:
                    each.add(self, labels.index_select(0, rows))
                self.clock.after_training_iteration(self)
            return
        shares_weights = reads_model_each_step(self)
        for rows, batch in zip(row_batches, self.dataloader.load(row_batches), strict=True):
            if is_stopping(self):
                break
            self.mbatch = batch
            self._before_training_iteration(**kwargs)
            self.mb_output, self.loss = learner.step(rows, criterion_of(self), batch)
            if shares_weights:
                learner.write_back()
            self._after_training_iteration(**kwargs)

    def _before_training_exp(self, **kwargs: Any) -> None:
        super()._before_training_exp(**kwargs)
        # A plugin's loader need not know its length.
        steps = length_hint(self.dataloader) or self.least_steps
        epochs = enough_epochs(self.train_epochs, steps, self.least_steps)
        self._extra_epochs, self.train_epochs = epochs - self.train_epochs, epochs

    def _drop_extra_epochs(self) -> None:
        self.train_epochs, self._extra_epochs = self.train_epochs - self._extra_epochs, 0

    def _open_episode(self, classes: list[int]) -> None:
        """The learner has done so already."""

    def _count_finished_episodes(self) -> int:
        return len(self.learner.classes.finished)

    def _after_training_exp(self, **kwargs: Any) -> None:
        self._drop_extra_epochs()
        # First, so that every plugin meets a finished episode.
        self.learner.end_episode(self.mb_output)
        self._episode_start = None
        super()._after_training_exp(**kwargs)

    def _undone_by_others(self) -> tuple[object, ...]:
        return self.model, self.aging, self.context

    def _undo_episode(self) -> None:
        self._drop_extra_epochs()
        self.learner.undo_episode()
        super()._undo_episode()
