"""The NICE strategy: the two plugins, the fast path, and what a user asks of a trained model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from avalanche.training.plugins.evaluation import default_evaluator
from torch import Tensor, nn

from avalanche_nice.nice.compact import CompactStep, MatureActivations
from avalanche_nice.nice.detectors import DEFAULT_DETECTOR
from avalanche_nice.nice.network import Front, MeanActivation, Tap
from avalanche_nice.nice.summary import Summary
from avalanche_nice.serving.export import export
from avalanche_nice.strategies.base import Strategy
from avalanche_nice.strategies.internals import criterion_of, is_stopping
from avalanche_nice.strategies.nice import eligibility
from avalanche_nice.strategies.nice.aging import AgingPlugin
from avalanche_nice.strategies.nice.context import ContextPlugin
from avalanche_nice.training.checks import require_at_least
from avalanche_nice.training.samples import DEFAULT_CACHE_BYTES


class NICE(Strategy):
    """Class-incremental learning without replay, by neuron aging and context detection.

    Beside Avalanche's arguments it takes those of `AgingPlugin` and `ContextPlugin`, and:

    :param cache_bytes: the most memory that one episode's inputs and mature activations may take.
    :param fast: False always takes the masked step on the whole model. Otherwise that happens only when
        something needs it, and `masked_step_reason` says what.
    """

    allows_returning_classes = False
    _mature: MatureActivations | None
    _step: CompactStep | None
    _running: CompactStep | None  # Set while the compact network is ahead of the model.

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
        memory_per_class: int = 50,
        detector: Any = DEFAULT_DETECTOR,
        detector_options: dict[str, Any] | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        fast: bool = True,
        train_mb_size: int = 32,
        train_epochs: int = 10,
        eval_mb_size: int | None = 256,
        device: str | torch.device = "cpu",
        plugins: Sequence[Any] | None = None,
        evaluator: Any = default_evaluator,
        eval_every: int = -1,
        peval_mode: str = "epoch",
    ) -> None:
        require_at_least(0, cache_bytes=cache_bytes)
        self.aging = AgingPlugin(
            phase_epochs=phase_epochs,
            activation_fraction=activation_fraction,
            last_episode=last_episode,
            max_growth=max_growth,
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
        )
        self.aging.epochs_per_phase(train_epochs)
        self.cache_bytes = cache_bytes
        self.fast = fast
        self.masked_step_reason: str | None = None
        self._drop_compact_network()

    def scores(self, x: Tensor) -> Tensor:
        return self.context.log_probabilities(self, x)

    def predict(self, x: Any, episode: Any = None) -> Tensor:
        """Class labels. `episode` (an experience index, or one for each input) replaces the detector."""
        return super().predict(x) if episode is None else self.predict_proba(x, episode).argmax(1)

    def predict_proba(self, x: Any, episode: Any = None) -> Tensor:
        """One probability for each output; the largest is that of `predict`'s answer."""
        if episode is None:
            return self._infer(self.scores, x).exp()
        episodes, known = torch.as_tensor(episode).long(), len(self.episode_classes)
        if episodes.shape not in ((), (len(x),)) or not ((episodes >= 0) & (episodes < known)).all():
            raise ValueError(f"episode must be an index below {known}, or one such index for each input.")
        parts = iter(episodes.expand(len(x)).to(self.device).split(self.eval_mb_size))

        def within_episode(batch: Tensor) -> Tensor:
            predictor = self.context.predictor(self, batch.shape[1:])
            within, context = predictor.observe(batch)
            return predictor.join(within, predictor.certain(next(parts), context))

        return self._infer(within_episode, x).exp()

    def predict_episode(self, x: Any) -> Tensor:
        """The index of the experience that the detector assigns to each input."""
        return self._infer(
            lambda batch: self.context.predictor(self, batch.shape[1:]).observe(batch)[1], x
        ).argmax(1)

    def activations(self, x: Any) -> dict[str, Tensor]:
        """For each layer, every neuron's mean activation on each input."""
        network = self.aging.require_network()
        graph = network.graph_for(x.shape[1:])
        widths = {name: recording.operation.shape[0] for name, recording in graph.recordings.items()}
        reader = network.reader(
            [Tap(name, torch.arange(n), MeanActivation()) for name, n in widths.items()], graph
        )
        joined = self._infer(lambda batch: torch.cat(reader(*Front(graph)(batch)), 1), x)
        return dict(zip(widths, joined.split(list(widths.values()), 1), strict=True))

    def summary(self) -> Summary:
        return dataclasses.replace(self.aging.summary(), memory_bytes=self.memory_bytes)

    def export(self) -> nn.Module:
        """Network and detector as one plain CPU module, from a batch to log-probabilities."""
        network = self.aging.require_network()
        return export(self.context.predictor(self, network.input_shape), network.example())

    def adopt(self, experience: Any) -> None:
        """Take the model, already trained on this experience's classes, as episode 1. No weight changes."""
        self.model.to(self.device)
        self.aging.adopt(self, experience.dataset.eval())
        self.episode_classes.append(self.aging.finished[0])

    def widen(self, extra: dict[str, int]) -> None:
        """Add this many spare neurons to each named layer, and to the layers tied to it."""
        self.aging.growth.widen(self.aging.require_network(), extra)

    def deepen(self, units: int) -> None:
        """Add a hidden layer of spare units before the output."""
        self.aging.growth.deepen(self.aging.require_network(), units)

    def grow_outputs(self, n_outputs: int) -> None:
        """Give the head at least `n_outputs` outputs."""
        self.aging.growth.grow_outputs(self.aging.require_network(), n_outputs)

    def model_adaptation(self, model: nn.Module | None = None) -> nn.Module:
        # Avalanche would grow a dynamic head for test classes, even in mid-episode.
        return super().model_adaptation(model) if self.is_training else self.model

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        if self._running is not None:
            self._running.learners.write_back()
        return super().eval(exp_list, **kwargs)

    def training_epoch(self, **kwargs: Any) -> None:
        self.masked_step_reason = (
            eligibility.reason_for_masked_step(self, NICE) if self.fast else "fast=False"
        )
        if self.masked_step_reason is not None:
            super().training_epoch(**kwargs)
            return
        assert self.aging.data is not None
        self._mature = self._mature or MatureActivations(self.aging.data)
        ages = self.aging.data.network.ages
        if (
            self._step is None
            or self._step.ages is not ages
            or self._step.optimizer.original is not self.optimizer
        ):
            self._step = None  # Frees the last phase's CUDA graph first.
            self._step = CompactStep(self, self.aging.spread, self._mature)
        else:
            self._step.learners.read()
        self._running = step = self._step
        step.start_epoch(criterion_of(self))
        self._compact_epoch(step, **kwargs)
        step.learners.write_back()
        self._running = None
        self.aging.trust_weights()

    def _compact_epoch(self, step: CompactStep, **kwargs: Any) -> None:
        is_watched, shares_weights = eligibility.is_watched(self), eligibility.reads_model_each_step(self)
        row_batches = self.dataloader.index_batches()
        if not is_watched and not step.needs_inputs:
            for rows in row_batches:
                self.mb_output, self.loss = step(rows, None)
                self.clock.after_training_iteration(self)
            return
        for rows, batch in zip(row_batches, self.dataloader.load(row_batches), strict=True):
            if is_stopping(self):
                break
            self.mbatch = batch
            self._before_training_iteration(**kwargs)
            self.mb_output, self.loss = (result.clone() for result in step(rows, batch))
            if shares_weights:
                step.learners.write_back()
            self._after_training_iteration(**kwargs)
            if shares_weights:
                step.learners.read()

    def _after_training_exp(self, **kwargs: Any) -> None:
        # First, so that every plugin meets a finished episode.
        self._drop_compact_network()
        self.aging.after_training_exp(self)
        self._episode_start = None
        super()._after_training_exp(**kwargs)

    def _undo_episode(self) -> None:
        self._drop_compact_network()
        super()._undo_episode()

    def _drop_compact_network(self) -> None:
        self._mature = self._step = self._running = None
