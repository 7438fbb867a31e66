"""Neuron aging: lines 1-8, 12 and 13 of NICE's Algorithm 1, as a plugin."""

from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import CWRStarPlugin
from torch import Tensor

from avalanche_nice.nice import ages as rule
from avalanche_nice.nice import health
from avalanche_nice.nice.episode import EpisodeData
from avalanche_nice.nice.growth import Growth
from avalanche_nice.nice.masked import MaskedStep
from avalanche_nice.nice.network import AgedNetwork
from avalanche_nice.nice.selection import activation_scores
from avalanche_nice.nice.summary import Summary, summarise
from avalanche_nice.strategies.datasets import cache_limit, samples_of
from avalanche_nice.strategies.guards import check_labels_do_not_restart
from avalanche_nice.strategies.internals import is_stopping
from avalanche_nice.strategies.metrics import publish
from avalanche_nice.training import checks
from avalanche_nice.training.samples import Samples

PHASES = 5
# As in the authors' code, the other classes stay in the softmax with this logit.
OTHER_LOGIT = 0.0


class AgingPlugin(SupervisedPlugin):
    """Gives each episode neurons of its own and freezes them afterwards, so that old logits never change.

    :param phase_epochs: epochs between selections (the paper's p); by default a fifth of `train_epochs`.
    :param activation_fraction: the share of a layer's activation that a selection keeps (tau).
    :param last_episode: the number of episodes, if known. That episode keeps every neuron left.
    :param max_growth: how many times its built width a layer may reach. Above 1, layers widen when spare
        neurons run short and the head gains outputs for new labels. The default is 1, or 2 after `adopt`.
    """

    # These describe the episode being learned, and are empty between episodes.
    classes: list[int]
    data: EpisodeData | None
    _phases: list[Tensor]  # The ages in each phase so far.
    _masked_step: MaskedStep | None
    _checked_versions: list[int]

    def __init__(
        self,
        *,
        phase_epochs: int | None = None,
        activation_fraction: float = 0.95,
        last_episode: int | None = None,
        max_growth: float | None = None,
    ) -> None:
        super().__init__()
        counts = {"phase_epochs": phase_epochs, "last_episode": last_episode}
        checks.require_at_least(1, **{name: value for name, value in counts.items() if value is not None})
        if not isinstance(activation_fraction, int | float) or not 0 < activation_fraction <= 1:
            raise ValueError(
                f"activation_fraction={activation_fraction!r} is out of range; use a value in (0, 1]."
            )
        self.phase_epochs = phase_epochs
        self.activation_fraction = activation_fraction
        self.last_episode = last_episode
        self.growth = Growth(max_growth)
        self.network: AgedNetwork | None = None
        self.finished: list[list[int]] = []
        self._end_episode()

    @property
    def episode_classes(self) -> list[list[int]]:
        return [*self.finished, self.classes] if self.classes else self.finished

    def epochs_per_phase(self, train_epochs: int) -> int:
        length = self.phase_epochs or max(train_epochs // PHASES, 1)
        if train_epochs < 2 * length:
            raise ValueError(
                f"train_epochs={train_epochs} is too few for phases of {length} epoch(s): NICE trains before "
                f"and after it selects neurons. Use at least {2 * length} epochs, or a smaller phase_epochs."
            )
        return length

    def summary(self) -> Summary:
        return summarise(self.require_network(), len(self.finished))

    def require_network(self) -> AgedNetwork:
        if self.network is None:
            raise ValueError("NICE has not seen an input yet; train on an experience, or adopt one, first.")
        self.network.follow_model()
        return self.network

    def after_train_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        # Growth comes before Avalanche hands the parameters to the optimizer.
        self.epochs_per_phase(strategy.train_epochs)
        checks.check_model(strategy.model)
        for plugin in strategy.plugins:
            if isinstance(plugin, CWRStarPlugin) or getattr(plugin, "changes_frozen_weights", False):
                raise ValueError(
                    f"{type(plugin).__name__} would change the weights that NICE has frozen; remove it."
                )
        check_labels_do_not_restart(strategy.experience)
        samples = samples_of(strategy, strategy.adapted_dataset, cached=False)
        network = self.attach(strategy.model, samples.example)
        if self.growth.is_automatic:
            classes = samples.labels.unique().tolist()
            checks.check_classes_are_new(classes, self.finished)
            # Their autograd graph remembers the old shapes.
            strategy.loss, strategy.mb_output = strategy.loss.detach(), None
            if not self.finished:
                self.growth.check_possible(network)
            self.growth.make_room(EpisodeData(network, samples, 0), max(classes) + 1)

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        network = self.open_episode(strategy, strategy.adapted_dataset, getattr(strategy, "samples", None))
        self._begin_phase(strategy, rule.recruit(network.graph, network.ages, self.classes))
        health.warn_of_used_up_layers(network, len(self.finished) + 1)

    def before_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.follow_changes(strategy)
        epoch, length = strategy.clock.train_exp_epochs, self.epochs_per_phase(strategy.train_epochs)
        starts_phase = epoch > 0 and epoch % length == 0 and epoch + length <= strategy.train_epochs
        if starts_phase and not is_stopping(strategy):
            self._select(strategy)

    def before_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        assert self.network is not None
        for module in self.network.graph.front_modules:
            module.eval()
        self._masked_step = self._masked_step or MaskedStep(self.network)

    def after_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        logits = strategy.mb_output
        strategy.mb_output = self.spread(logits.index_select(1, self._outputs), logits.shape[1])

    def after_backward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        assert self._masked_step is not None
        self._masked_step.mask_gradients()

    def after_update(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        assert self._masked_step is not None
        self._masked_step.restore_weights()

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if not self.classes:
            return
        self.follow_changes(strategy)
        # An episode that ended in phase 1 would take the whole network.
        if len(self._phases) == 1:
            self._select(strategy)
        assert self.data is not None
        health.warn_if_nothing_was_learned(
            self.data, self.classes, len(self.finished) + 1, strategy.mb_output
        )
        self._close_episode(strategy)

    def adopt(self, strategy: Any, dataset: Any) -> None:
        """Make all hidden neurons, and the outputs of the dataset's classes, episode 1."""
        if self.finished:
            raise ValueError("Only a strategy that has learned nothing yet can adopt its model.")
        try:
            network = self.open_episode(strategy, dataset, None)
            if self.growth.max_growth != 1:
                self.growth.check_possible(network)
            network.set_ages(rule.recruit(network.graph, network.ages, self.classes))
            self._close_episode(strategy)
        except BaseException:
            self._end_episode()
            self.network = None
            raise
        self.growth.has_adopted = True

    def spread(self, logits: Tensor, n_outputs: int) -> Tensor:
        """The episode's logits in their classes' columns."""
        return logits.new_full((len(logits), n_outputs), OTHER_LOGIT).index_copy_(1, self._outputs, logits)

    def attach(self, model: torch.nn.Module, example: Tensor) -> AgedNetwork:
        if self.network is None:
            self.network = AgedNetwork(model, example)
        elif self.network.model is not model:
            raise ValueError("The strategy's model was replaced; NICE's ages belong to the earlier one.")
        self.network.follow_freezing()
        return self.require_network()

    def open_episode(self, strategy: Any, dataset: Any, samples: Samples | None) -> AgedNetwork:
        if samples is None:
            samples = samples_of(strategy, dataset)
        network = self.attach(strategy.model, samples.example)
        classes = samples.labels.unique().tolist()
        checks.check_labels(classes, network.graph.output.shape[0])
        checks.check_classes_are_new(classes, self.finished)
        self.classes, self.data = classes, EpisodeData(network, samples, cache_limit(strategy))
        self._outputs = torch.tensor(classes, device=strategy.device)
        return network

    def follow_changes(self, strategy: Any) -> None:
        """Catch up with a head that grew, or with weights that a plugin took back to an earlier phase."""
        assert self.network is not None
        if self.network.follow_model():
            self._phases = []
            self._begin_phase(strategy, self.network.ages)
        elif self._checked_versions != _versions(self.network) and len(self._phases) > 1:
            while not rule.is_cut(self.network.graph, self._phases[-1]) and len(self._phases) > 1:
                self._phases.pop()
            if self._phases[-1] is not self.network.ages:
                self._begin_phase(strategy, self._phases.pop())

    def trust_weights(self) -> None:
        """The weights as they are now obey the age rule."""
        assert self.network is not None
        self._checked_versions = _versions(self.network)

    def _close_episode(self, strategy: Any) -> None:
        assert self.network is not None
        # A ContextPlugin, wherever it stands in the list, needs the final neurons and the episode's data.
        for plugin in strategy.plugins:
            if hasattr(plugin, "learn_context"):
                plugin.learn_context(strategy)
        self.network.set_ages(rule.grow_older(self.network.ages))
        self.finished = [*self.finished, self.classes]
        self._end_episode()
        for name, value in self.summary().as_metrics().items():
            publish(strategy, name, value, len(self.finished))

    def state_dict(self) -> dict[str, Any]:
        if self.classes:
            raise ValueError("NICE is in the middle of an episode; save it between episodes.")
        network = self.network and self.require_network()
        return {
            "finished": self.finished,
            "growth": self.growth.state_dict(),
            "input": network and (network.input_shape, network.input_dtype),
            "ages": network and network.ages_by_layer(),
        }

    def reshape_model(self, strategy: Any, state: dict[str, Any]) -> None:
        self._model = strategy.model
        if state["input"] is not None:
            shape, dtype = state["input"]
            self.growth.replay(state["growth"], strategy.model, torch.zeros(1, *shape, dtype=dtype))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._end_episode()
        self.finished = [list(classes) for classes in state["finished"]]
        self.growth.load_state_dict(state["growth"])
        self.network = None
        if state["input"] is not None:
            shape, dtype = state["input"]
            self.network = AgedNetwork(self._model, torch.zeros(1, *shape, dtype=dtype), state["ages"])
            if not rule.is_cut(self.network.graph, self.network.ages):
                raise ValueError("it was saved from a model with other layers frozen")
            self.network.set_ages(self.network.ages)

    def _end_episode(self) -> None:
        self.classes, self._phases, self._checked_versions = [], [], []
        self.data = self._masked_step = None

    def _begin_phase(self, strategy: Any, ages: Tensor) -> None:
        assert self.network is not None
        self._phases.append(ages)
        self.network.set_ages(ages)
        self._masked_step = None
        strategy.optimizer.state.clear()

    def _select(self, strategy: Any) -> None:
        assert self.data is not None
        network = self.data.network
        if len(self.finished) + 1 == self.last_episode:
            self._begin_phase(strategy, network.ages.clone())
        else:
            scores = activation_scores(self.data)
            self._begin_phase(
                strategy, rule.select(network.graph, network.ages, scores, self.activation_fraction)
            )


def _versions(network: AgedNetwork) -> list[int]:
    return [layer.module.weight._version for layer in network.graph.weighted]
