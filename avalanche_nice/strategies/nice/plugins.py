"""NICE's learner at Avalanche's hooks: one plugin for learning, and one for answering."""

from operator import length_hint
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_utils import stream_type
from avalanche.training.plugins import CWRStarPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_nice.nice.context import Context
from avalanche_nice.nice.detectors import DEFAULT_DETECTOR, DecisionRule
from avalanche_nice.nice.growth import has_incremental_head
from avalanche_nice.nice.learner import LEAST_SAMPLES, Learner
from avalanche_nice.nice.predictor import LOG_FLOOR, Predictor
from avalanche_nice.strategies.datasets import cache_limit, samples_of, unaugmented
from avalanche_nice.strategies.guards import check_labels_do_not_restart
from avalanche_nice.strategies.internals import criterion_of, is_stopping
from avalanche_nice.strategies.metrics import publish
from avalanche_nice.training.checks import check_model
from avalanche_nice.training.inputs import logits_in, logits_of
from avalanche_nice.training.randomness import random_state, set_random_state
from avalanche_nice.training.samples import Samples


class AgingPlugin(SupervisedPlugin):
    """Gives each episode neurons of its own and freezes them afterwards, so that old logits never change.

    :param phase_epochs: epochs between selections (the paper's p); by default a fifth of `train_epochs`.
    :param activation_fraction: the share of a layer's activation that a selection keeps (tau).
    :param last_episode: the number of episodes, if known. That episode keeps every neuron left.
    :param max_growth: how many times its built width a layer may reach. Above 1, layers widen when spare
        neurons run short and the head gains outputs for new labels. The default is 1, or 2 after `adopt`.
    :param least_samples: with fewer samples of new classes, an experience only updates the class records.
    :param columns: cuts each layer into this many equal parts. An episode trains one part as a network of its
        own, which reads no other episode's neurons and is not narrowed.
    :param turns: trains on quarter turns of each image as further classes, for which the head gains outputs.
    """

    def __init__(
        self,
        *,
        phase_epochs: int | None = None,
        activation_fraction: float = 0.95,
        last_episode: int | None = None,
        max_growth: float | None = None,
        least_samples: int = LEAST_SAMPLES,
        columns: int | None = None,
        turns: bool = False,
    ) -> None:
        super().__init__()
        # `learner_of` gives it the strategy's model and detector.
        self.learner = Learner(
            nn.Module(),
            phase_epochs=phase_epochs,
            activation_fraction=activation_fraction,
            last_episode=last_episode,
            max_growth=max_growth,
            least_samples=least_samples,
            columns=columns,
            turns=turns,
        )

    def after_train_dataset_adaptation(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        self.learner.epochs_per_phase(strategy.train_epochs)
        check_model(strategy.model)
        for plugin in strategy.plugins:
            if isinstance(plugin, CWRStarPlugin) or getattr(plugin, "changes_frozen_weights", False):
                raise ValueError(
                    f"{type(plugin).__name__} would change the weights that NICE has frozen; remove it."
                )
        check_labels_do_not_restart(strategy.experience)
        # Their autograd graph remembers the shapes from before any growth.
        strategy.loss, strategy.mb_output = strategy.loss.detach(), None
        # Growth comes before the labels are checked and the optimizer gets the parameters.
        samples = samples_of(strategy, strategy.adapted_dataset)
        learner_of(strategy).prepare(samples, _at_test_time(samples))

    def before_training_exp(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        samples = samples_of(strategy, strategy.adapted_dataset)
        learner_of(strategy).begin_episode(
            samples,
            strategy.optimizer,
            criterion_of(strategy),
            unaugmented=_at_test_time(samples),
            cache_bytes=cache_limit(strategy),
            is_augmented=getattr(strategy, "augment", None) is not None,
        )

    def before_training_epoch(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        if self.learner.phases is None:  # The experience is for the records alone.
            strategy.stop_training()
            return
        self.learner.phases.optimizer = strategy.optimizer
        if not is_stopping(strategy):
            steps = length_hint(strategy.dataloader)
            self.learner.begin_epoch(strategy.clock.train_exp_epochs, strategy.train_epochs, steps)

    def before_forward(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        self.learner.begin_masked_step().hold_front()
        if self.learner.turns:
            strategy.mbatch[0] = self.learner.require_phases().shown(strategy.mb_x)

    def after_forward(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        phases = self.learner.require_phases()
        phases.release_front()
        strategy.mb_output = phases.logits_for_loss(phases.own_logits(logits_in(strategy.mb_output)))

    def after_backward(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        self.learner.require_phases().masked_step().mask_gradients()

    def before_update(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        self.learner.require_phases().masked_step().before_update()

    def after_update(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        self.learner.require_phases().masked_step().restore_weights()

    def after_training_exp(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        if self.learner.is_in_episode:
            self.learner.end_episode(strategy.mb_output)
        publish_summary(strategy, self.learner)

    def after_training(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        # In train mode, a plain `model(x)` would move the batch norms' statistics.
        strategy.model.eval()

    def state_dict(self) -> dict[str, Any]:
        return self.learner.state_dict()

    def reshape_model(self, strategy: SupervisedTemplate, state: dict[str, Any]) -> None:
        learner_of(strategy).reshape_model(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)


class ContextPlugin(SupervisedPlugin):
    """Keeps a little about each episode's data, and in eval answers from that and the network.

    It needs an `AgingPlugin` on the same strategy.

    :param detector: a detector's name, a scikit-learn classifier for the published chain, or a `Detector`.
    :param detector_options: keyword arguments for a detector that is given by name.
    :param memory_per_class: the paper's m. A class may take m x neurons / 8 bytes.
    """

    def __init__(
        self,
        *,
        detector: Any = DEFAULT_DETECTOR,
        detector_options: dict[str, Any] | None = None,
        memory_per_class: int = 50,
    ) -> None:
        super().__init__()
        self.context = Context(detector, detector_options, memory_per_class)

    @property
    def detector(self) -> DecisionRule:
        return self.context.detector

    @property
    def memory_bytes(self) -> int:
        return self.detector.memory_bytes

    def answer(self, strategy: SupervisedTemplate) -> Tensor:
        """Log-probabilities for the eval batch, which is counted for this plugin's metrics."""
        learner, labels = learner_of(strategy), strategy.mb_y
        if learner.can_answer:
            predictor, scores, _ = learner.observe(strategy.mb_x)
            output = predictor.log_probabilities(scores)
            self._hits += _count_hits(predictor, scores, labels)
        else:
            # Periodic evaluation starts before the first episode.
            output = torch.zeros_like(logits_of(strategy.model, strategy.mb_x)).log_softmax(1)
        self._has_answered = True
        # A head that grows may not have reached these labels yet.
        can_grow = learner.growth.is_automatic or has_incremental_head(strategy.model)
        missing = max(int(labels.max()) + 1 - output.shape[1], 0) if can_grow else 0
        return nn.functional.pad(output, (0, missing), value=LOG_FLOOR)

    def before_training(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        learner_of(strategy)

    def before_eval(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        self._random_state = random_state()
        self._hits = torch.zeros(3, dtype=torch.long, device=strategy.device)

    def before_eval_exp(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        self._stream = stream_type(strategy.experience)

    def before_eval_forward(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        self._has_answered = False

    def after_eval_forward(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        # `NICE` asks in its forward pass; a stock strategy has run the bare model.
        if not self._has_answered:
            strategy.mb_output = self.answer(strategy)

    def after_eval(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        set_random_state(self._random_state)
        total, *hits = self._hits.tolist()
        for name, count in zip(("context_accuracy", "accuracy_given_episode"), hits, strict=True):
            if total:
                step = len(learner_of(strategy).classes.episodes)
                publish(strategy, f"NICE/{name}/{self._stream}_stream", count / total, step)

    def state_dict(self) -> dict[str, Any]:
        return self.context.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.context.load_state_dict(state)


def learner_of(strategy: SupervisedTemplate) -> Learner:
    """The one learner that a strategy's plugins share, on the strategy's model."""
    learner = next((each.learner for each in strategy.plugins if isinstance(each, AgingPlugin)), None)
    if learner is None:
        raise ValueError("ContextPlugin needs an AgingPlugin on the same strategy.")
    learner.model = strategy.model
    learner.context = next(
        (each.context for each in strategy.plugins if isinstance(each, ContextPlugin)), None
    )
    return learner


def publish_summary(strategy: SupervisedTemplate, learner: Learner) -> None:
    for name, value in learner.summary().as_metrics().items():
        publish(strategy, name, value, len(learner.classes.finished))


def _at_test_time(samples: Samples) -> Samples | None:
    """None if the samples are not augmented, or have no usable eval transform."""
    try:
        plain = unaugmented(samples) if samples.is_random else None
    except ValueError:
        return None
    return plain if plain is not None and plain.example.shape == samples.example.shape else None


def _count_hits(predictor: Predictor, scores: Tensor, labels: Tensor) -> Tensor:
    """Counts of samples of learned classes, of right episodes, and of right classes within the true one."""
    is_learned, columns = (
        (labels.unsqueeze(1) == predictor.labels).any(1),
        predictor.best_columns(scores, labels),
    )
    episodes = predictor.episodes[columns]
    is_right_episode = predictor.episodes[predictor.best_columns(scores)] == episodes
    is_right_within = predictor.within(scores, episodes).argmax(1) == columns
    return (torch.stack([is_learned, is_right_episode, is_right_within]) & is_learned).sum(1)
