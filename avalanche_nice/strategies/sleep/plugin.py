"""Sleep as a plugin for any Avalanche strategy."""

import copy
import warnings
from typing import Any, Literal

import numpy as np
import torch
from avalanche.benchmarks.scenarios.generic_scenario import CLExperience, SizedCLStream
from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.core import SupervisedPlugin
from avalanche.training import JointTraining
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from avalanche_nice.sleep.conversion import LayerReport, new_statistics, sleep_head
from avalanche_nice.sleep.guessing import guessed_statistics
from avalanche_nice.sleep.head import Head, find_head
from avalanche_nice.sleep.observation import Values, changeable_values, observe
from avalanche_nice.sleep.settings import SleepSettings
from avalanche_nice.sleep.stimulus import InputStatistics
from avalanche_nice.strategies.datasets import samples_of
from avalanche_nice.strategies.metrics import publish
from avalanche_nice.training.checks import NonFiniteError, without_autocast
from avalanche_nice.training.frozen import FrozenModes
from avalanche_nice.training.randomness import derived_generator
from avalanche_nice.training.samples import Samples
from avalanche_nice.training.settings import validated_setting


class SleepPlugin(SupervisedPlugin):
    """Lets the model's fully connected head sleep after awake training.

    Args:
        when: "each" sleeps after every episode; "end" sleeps once as many episodes have been learned as
            their stream holds, or at the stream's end if only its last part is learned.
        settings: Those of `SleepSettings`.
    """

    changes_frozen_weights = True

    def __init__(self, *, when: str = "each", **settings: Any) -> None:
        super().__init__()
        self.when = validated_setting("when", when, Literal["each", "end"])
        self.settings = SleepSettings(**settings)
        self.statistics = new_statistics(self.settings)
        self.rewritten_layers = self.settings.layers or ()
        self._frozen_modes = FrozenModes()
        self.episodes = 0
        self.seed = derived_generator().initial_seed()
        # Of the latest sleep phase.
        self.reports: list[LayerReport] = []
        # The model as the class means know it; empty between episodes.
        self._earlier: Values = ()

    @property
    def memory_bytes(self) -> int:
        return self.statistics.memory_bytes

    def before_train_dataset_adaptation(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        # The earliest hook of an episode: GDumb resets the model in it.
        has_means = self.memory_bytes and not self.settings.is_published
        self._earlier = changeable_values(_model_of(strategy)) if has_means else ()

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        """Refuse now what would fail after the awake training."""
        if isinstance(strategy.experience, OnlineCLExperience):
            raise ValueError(
                "A sleep phase after every few samples of an online stream would undo what is learned; train "
                "on whole experiences, or call sleep_once when you choose."
            )
        if hasattr(strategy.model, "eval_classifier") and not self.settings.is_published:
            raise ValueError(
                f"{type(strategy).__name__} answers with class means of its own, so it gains nothing from a "
                "phase that teaches the output layer. Remove the SleepPlugin, or give it thresholds for the "
                "authors' rule."
            )
        samples, _ = self._episode(strategy)
        head = find_head(_model_of(strategy), samples.example, self.settings.layers)
        self.settings.per_layer(len(head.layers))
        if isinstance(self.statistics, InputStatistics) and not self.settings.is_published:
            self._guess_class_means(strategy, self.statistics, head, samples)

    def before_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        # One of Avalanche's own strategies would let a frozen backbone's statistics drift.
        self._frozen_modes.follow(strategy.model)

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        try:
            self._observe_and_sleep(strategy)
        except NonFiniteError as error:
            where = f"episode {self.episodes + 1} (experience {self.episodes})"
            raise NonFiniteError(f"{error}. It stopped in {where}.") from error
        self.episodes += 1
        if self.when == "end" and not self.reports and _ends_its_stream(strategy.experience):
            warnings.warn(
                "when='end' has not slept: the stream's last experience is learned, but only "
                f"{self.episodes} of its {len(_whole_stream(strategy.experience))}. If no more follow, "
                "call sleep_once.",
                stacklevel=2,
            )

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "episodes": self.episodes, "statistics": self.statistics.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The default rule can go on from one mean of all inputs: the next episode splits it into classes.
        is_pooled = "mean" in state["statistics"] and not self.settings.is_published
        statistics = InputStatistics() if is_pooled else new_statistics(self.settings)
        statistics.load_state_dict(state["statistics"])
        self.statistics = statistics
        self.seed, self.episodes, self.reports = state["seed"], state["episodes"], []
        self._earlier = ()

    def _guess_class_means(
        self, strategy: SupervisedTemplate, pooled: InputStatistics, head: Head, samples: Samples
    ) -> None:
        if not pooled.count:
            self.statistics = new_statistics(self.settings)
            return
        classes = [label for each in getattr(strategy, "episode_classes", [])[:-1] for label in each]
        episode = observe(head, samples, _batch_size(strategy), measures_peaks=False)
        generator = torch.Generator().manual_seed(self.seed)
        with without_autocast():
            self.statistics = guessed_statistics(
                pooled, classes, head.copied(), episode, self.settings.noise_modes, generator
            )

    def _observe_and_sleep(self, strategy: SupervisedTemplate) -> None:
        settings, (samples, is_due) = self.settings, self._episode(strategy)
        head = find_head(_model_of(strategy), samples.example, settings.layers)
        # A failure halfway must leave the statistics as they were.
        statistics = copy.deepcopy(self.statistics)
        earlier, self._earlier = self._earlier, ()
        observation = observe(head, samples, _batch_size(strategy), is_due and settings.is_published, earlier)
        statistics.update(observation)
        if is_due:
            steps = settings.steps_after(self.episodes)
            rng = np.random.default_rng([self.seed, self.episodes])
            self.reports = sleep_head(head, statistics, observation, settings, steps, rng)
            for report in self.reports:
                for figure in ("firing_rate", "active_share", "weight_change"):
                    publish(strategy, f"Sleep/{figure}/{report.name}", getattr(report, figure), self.episodes)
            publish(strategy, "Sleep/kept_share", self.reports[0].kept_share, self.episodes)
        self.statistics = statistics

    def _episode(self, strategy: SupervisedTemplate) -> tuple[Samples, bool]:
        """The episode's own data, and whether a sleep phase follows it."""
        if isinstance(strategy, JointTraining):
            # Its only episode holds the whole stream, of which `experience` is just the first.
            return samples_of(strategy, strategy.adapted_dataset, cached=False), True
        # This package's strategies have the data cached, unless a memory replaced it.
        samples, dataset = getattr(strategy, "samples", None), strategy.experience.dataset
        if not isinstance(samples, Samples) or len(samples) != len(dataset):
            samples = samples_of(strategy, dataset, cached=False)
        return samples, self.when == "each" or self._is_the_end(strategy.experience)

    def _is_the_end(self, experience: CLExperience) -> bool:
        try:
            learned = (self.episodes + 1) % len(_whole_stream(experience))
            return learned == 0 or (learned >= len(experience.origin_stream) and _ends_its_stream(experience))
        except (TypeError, AttributeError) as error:
            raise ValueError(
                "when='end' needs a stream of known length; use when='each', or sleep_once after training."
            ) from error


def _whole_stream(experience: CLExperience) -> SizedCLStream:
    # An experience taken from a slice of a stream names that slice as its origin.
    part = experience.origin_stream
    return part if part.benchmark is None else part.benchmark.streams[part.name]


def _ends_its_stream(experience: CLExperience) -> bool:
    return experience.logging().current_experience == len(_whole_stream(experience)) - 1


def _batch_size(strategy: SupervisedTemplate) -> int:
    return max(strategy.train_mb_size, strategy.eval_mb_size)


def _model_of(strategy: SupervisedTemplate) -> nn.Module:
    """This package's iCaRL wraps the user's model."""
    return getattr(strategy, "plain_model", strategy.model)
