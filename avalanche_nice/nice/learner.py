"""NICE's Algorithm 1 (Gurbuz, Moorman and Dovrolis, CVPR 2024). `Learner.learn` shows it whole."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.neurons.snapshot import ModelSnapshot
from avalanche_nice.nice import ages as rule
from avalanche_nice.nice import health
from avalanche_nice.nice.classes import ClassTable
from avalanche_nice.nice.context import Context
from avalanche_nice.nice.episode import EpisodeData
from avalanche_nice.nice.growth import Growth, has_incremental_head
from avalanche_nice.nice.network import NEVER, AgedNetwork
from avalanche_nice.nice.phases import Phases
from avalanche_nice.nice.predictor import Predictor
from avalanche_nice.nice.routing import Plan, plan_experience, with_turns
from avalanche_nice.nice.selection import PROBE_SAMPLES, activation_scores
from avalanche_nice.nice.steps.compact import Criterion, reason_against_compact_step
from avalanche_nice.nice.steps.masked import MaskedStep
from avalanche_nice.nice.steps.statistics import release_statistics
from avalanche_nice.nice.steps.turns import check_can_turn
from avalanche_nice.nice.summary import Summary, summarise
from avalanche_nice.training import checks
from avalanche_nice.training.augmentation.pipeline import as_augmentation
from avalanche_nice.training.batches import Batches, drops_last_sample
from avalanche_nice.training.inputs import as_inputs, made_up
from avalanche_nice.training.precision import Precision, checked_precision
from avalanche_nice.training.samples import DEFAULT_CACHE_BYTES, Samples
from avalanche_nice.training.schedule import Schedule, as_factory

PHASES = 5
EPOCHS = 10
# Where nobody chose the epochs, a small episode is repeated until it has had this many steps.
LEAST_STEPS = 200
# With fewer samples of new classes than this, no neuron is spent on them.
LEAST_SAMPLES = 20
# Building a predictor may trace the model, and torch.fx patches all modules of the process meanwhile.
_building = threading.RLock()


class Learner:
    """Teaches `model` one episode after another, so that old logits never change.

    :param context: the detector. Without one the neurons age, and there is no answer.
    :param precision: of the training passes; "bfloat16" runs them under autocast.

    The other arguments are those of `AgingPlugin`.
    """

    def __init__(
        self,
        model: nn.Module,
        context: Context | None = None,
        *,
        phase_epochs: int | None = None,
        activation_fraction: float = 0.95,
        last_episode: int | None = None,
        max_growth: float | None = None,
        least_samples: int = LEAST_SAMPLES,
        columns: int | None = None,
        turns: bool = False,
        precision: Precision = "float32",
    ) -> None:
        counts = {"phase_epochs": phase_epochs, "last_episode": last_episode, "least_samples": least_samples}
        counts["columns"] = columns
        checks.require_at_least(1, **{name: value for name, value in counts.items() if value is not None})
        if not isinstance(activation_fraction, int | float) or not 0 < activation_fraction <= 1:
            raise ValueError(
                f"activation_fraction={activation_fraction!r} is out of range; use a value in (0, 1]."
            )
        self.model = model
        self.context = context
        self.phase_epochs = phase_epochs
        self.activation_fraction = activation_fraction
        self.last_episode = last_episode
        self.least_samples = least_samples
        self.columns = columns
        self.turns = turns
        self.precision = checked_precision(precision)
        self.growth = Growth(max_growth)
        self.classes = ClassTable()
        self.network: AgedNetwork | None = None  # None until an input has been seen.
        self.phases: Phases | None = None  # None between episodes.
        self._start: _EpisodeStart | None = None
        self._plan: Plan | None = None
        self._untrained: tuple[EpisodeData, Plan] | None = None  # An open experience that trains nothing.

    # Learning

    def learn(
        self,
        samples: Samples,
        optimizer: torch.optim.Optimizer,
        *,
        epochs: int | None = None,
        batch_size: int = 32,
        criterion: Criterion | None = None,
        augment: Any = None,
        scheduler: Any = None,
    ) -> None:
        """One episode with no strategy. An error undoes it. `augment` and `scheduler` are as for `NICE`."""
        criterion = criterion or nn.CrossEntropyLoss()
        augment, scheduler = as_augmentation(augment), as_factory(scheduler)
        if augment is not None:
            augment.check(samples.example)
        checks.require_at_least(1, batch_size=batch_size)
        if epochs is None:
            epochs = enough_epochs(EPOCHS, math.ceil(len(samples) / batch_size), LEAST_STEPS)
        checks.require_at_least(1, epochs=epochs)
        checks.check_model(self.model)
        self.epochs_per_phase(epochs)
        if reason := reason_against_compact_step(self.model, samples, optimizer, criterion):
            raise ValueError(f"Cannot train without a strategy, because {reason}; use avalanche_nice.NICE.")
        drop_last = drops_last_sample(self.model, len(samples), batch_size)
        batches = Batches(samples, batch_size, shuffle=True, drop_last=drop_last)
        self.model.to(samples.device).train()
        with self._undone_on_error(), ExitStack() as at_end:
            self.begin_episode(samples, optimizer, criterion, is_augmented=augment is not None)
            if self.phases is None:
                self.end_episode()
                return
            _add_new_weights(optimizer, self.model)
            if schedule := scheduler and Schedule(scheduler, optimizer, epochs * len(batches)):
                at_end.callback(schedule.close)
            for epoch in range(epochs):
                self.begin_epoch(epoch, epochs, len(batches))
                for rows in batches.index_batches():
                    if schedule:
                        schedule.before_step()
                    logits, loss = self.step(rows, criterion, augment and augment.batch(samples.batch(rows)))
                self.write_back()
                if not checks.all_finite(
                    [loss, *(each for each in self.model.parameters() if each.requires_grad)]
                ):
                    raise checks.NonFiniteError(
                        f"The loss or a weight is NaN or infinite in episode {self.classes.number}. "
                        "Check the inputs for NaNs, or lower the learning rate."
                    )
            self.end_episode(logits)

    def prepare(self, samples: Samples, unaugmented: Samples | None = None) -> None:
        """Open an experience and grow for it. Call this first only if the grown model is needed early."""
        network = self._open(samples)
        if self.growth.is_automatic and not self.classes.finished:
            self.growth.check_possible(network)
        # Avalanche's growing head gets the new labels' outputs only after this.
        if not has_incremental_head(self.model):
            self._plan = self._plan_for(EpisodeData(network, samples, 0, unaugmented))
        if self.growth.is_automatic and (self._plan is None or self._plan.trains):
            self.growth.make_room(EpisodeData(network, samples, 0))

    def begin_episode(
        self,
        samples: Samples,
        optimizer: torch.optim.Optimizer,
        criterion: Criterion | None = None,
        *,
        unaugmented: Samples | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        is_augmented: bool = False,
    ) -> None:
        """Phase 1: a ration of the spare neurons and the outputs of the new classes become learners.

        If there is too little to train them on, `phases` stays None, and only `end_episode` is left to call.

        :param unaugmented: the same rows as they will come at test time, for the detector.
        :param is_augmented: each `step` will be given a `batch` that differs from the samples.
        """
        if self._start is None or self.is_in_episode:
            self.prepare(samples, unaugmented)
        # Model and samples may have changed since `prepare`.
        network, plan = self._attach(samples), self._plan
        if plan is None or plan.routes.keys() != set(samples.labels.unique().tolist()):
            plan = self._plan_for(EpisodeData(network, samples, 0, unaugmented))
        if self.turns:
            check_can_turn(samples.example, criterion)
        data = EpisodeData(network, samples, cache_bytes, unaugmented, is_augmented or bool(plan.turned))
        self._copy_unfrozen_weights()
        if not plan.trains:
            health.warn_of_untrained_front(network, len(samples), self.least_samples)
            self._untrained = data, plan
            return
        self.classes.open(plan.routes, plan.turned)
        learners = self._first_learners(data)
        # A criterion with class weights does its own balancing.
        balanced = not self._follows_paper and getattr(criterion, "weight", None) is None
        self.phases = Phases(data, self.classes, optimizer, balanced=balanced, precision=self.precision)
        self.phases.begin(learners)
        health.warn_of_used_up_layers(network, self.classes.number)

    def begin_epoch(self, epoch: int, epochs: int, steps_per_epoch: int) -> None:
        """Start the next phase if it is due. Epochs left over go to the last phase; a lone one is halved."""
        phases, length = self.require_phases(), self.epochs_per_phase(epochs)
        phases.follow_changes()
        self._copy_unfrozen_weights()
        if epochs == 1:
            phases.selects_after = steps_per_epoch // 2 or None
        elif epoch > 0 and epoch % length == 0 and epoch + length <= epochs:
            self.select()

    def select(self) -> None:
        """A later phase: only the most active learners go on, and the others become spare again."""
        if self.columns:
            return  # A column keeps all its neurons.
        phases = self.require_phases()
        phases.write_back()
        graph, ages = phases.network.graph, phases.network.ages
        if self.classes.number == self.last_episode:
            phases.begin(ages.clone())
        else:
            scores = activation_scores(phases.data)
            ages = rule.select(graph, ages, scores, self.activation_fraction)
            phases.begin(self._rationed(ages, scores) if self._is_rationed() else ages)

    def step(
        self, rows: Tensor, criterion: Criterion, batch: list[Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Train on these rows, which `batch` holds if they have been read; return the logits and the loss.

        The model lags behind until `write_back`.
        """
        return self._count_step().step(rows, criterion, batch)

    def begin_masked_step(self) -> MaskedStep:
        """In place of `step`, for a caller that runs the whole model and the optimizer itself."""
        return self._count_step().masked_step()

    def write_back(self) -> None:
        if self.phases is not None:
            self.phases.write_back()

    def end_episode(self, last_logits: Tensor | None = None) -> None:
        """The detector takes in the episode, and the learners mature."""
        if self._untrained is not None:
            data, plan = self._untrained
            self.classes.open(plan.routes)
            data.network.set_ages(rule.enrol(data.graph, data.network.ages, self.classes.current))
            self._mature(data, is_trained=False)
            return
        phases = self.require_phases()
        phases.follow_changes()
        # An episode that ended in phase 1 would take the whole network.
        if len(phases.ages) == 1:
            self.select()
        health.warn_if_nothing_was_learned(phases, self.classes, last_logits)
        phases.network.has_trained_front |= phases.network.front_learns
        self._mature(phases.data)

    def undo_episode(self) -> None:
        """Go back to where the open episode began, if there is one."""
        if self._start is not None:
            start = self._start
            start.model.restore()
            start.network.go_back(start.analysis)
            self.network = start.network if start.had_network else None
            self.growth.load_state_dict(start.growth)
            self.classes = start.classes
            self._leave_episode()

    def adopt(self, samples: Samples) -> None:
        """Make all hidden neurons, and the outputs of the samples' classes, episode 1. No weight changes."""
        if self.classes.finished:
            raise ValueError("Only a strategy that has learned nothing yet can adopt its model.")
        with self._undone_on_error():
            network, labels = self._open(samples), samples.labels.unique().tolist()
            checks.check_labels(labels, network.graph.output.shape[0])
            self.classes.open({label: label for label in labels})
            if self.growth.max_growth != 1:
                self.growth.check_possible(network)
            network.set_ages(rule.recruit(network.graph, network.ages, labels))
            self._mature(EpisodeData(network, samples, 0))
        self.growth.has_adopted = True

    def forget(self, labels: Iterable[int]) -> None:
        """Delete these classes' records. They are never answered again, unless they are learned anew."""
        if self.is_in_episode:
            raise ValueError("NICE is in the middle of an episode; forget between episodes.")
        self.undo_episode()
        known, labels = self.classes.outputs_by_label(), {int(label) for label in labels}
        if unknown := labels - known.keys():
            raise ValueError(f"Class {min(unknown)} has not been learned, so it cannot be forgotten.")
        if labels:
            outputs = [output for label in labels for output in known[label]]
            self.require_context().forget(outputs, self.require_network(), len(known) - len(labels))
            self.classes.remove(outputs)

    def grow_outputs(self, n_labels: int) -> None:
        """Outputs that were added for other labels, or for turns, do not count."""
        self.growth.grow_outputs(self.require_network(), n_labels + len(self.classes.aliases))

    @property
    def is_in_episode(self) -> bool:
        return self.phases is not None or self._untrained is not None

    def epochs_per_phase(self, epochs: int) -> int:
        length = self.phase_epochs or max(epochs // PHASES, 1)
        if 1 < epochs < 2 * length:
            raise ValueError(
                f"train_epochs={epochs} is too few for phases of {length} epoch(s): NICE trains before "
                f"and after it selects neurons. Use at least {2 * length} epochs, or a smaller phase_epochs."
            )
        return length

    # Answering

    @property
    def can_answer(self) -> bool:
        return any(self.classes.finished) or self.phases is not None

    @checks.without_autocast()
    def scores(self, x: Tensor, episodes: Tensor | None = None) -> Tensor:
        """Log-probabilities of all outputs. `episodes`, one index for each input, replace the detector."""
        predictor, scores, _ = self.observe(x)
        return predictor.log_probabilities(scores if episodes is None else predictor.within(scores, episodes))

    def detect_episodes(self, x: Tensor) -> Tensor:
        """The index of the episode of each input's answer."""
        predictor, scores, _ = self.observe(x)
        return predictor.episodes[predictor.best_columns(scores)]

    def familiarity(self, x: Tensor) -> Tensor:
        """One number for each input; higher is more like a learned class."""
        return self.observe(x)[2]

    @torch.no_grad()
    @checks.without_autocast()
    def observe(self, x: Tensor) -> tuple[Predictor, Tensor, Tensor]:
        """The predictor for this batch, and the results of its `observe`."""
        x = as_inputs(x)
        predictor = self.predictor(x.shape[1:])
        return predictor, *predictor.observe(x)

    def predictor(self, shape: Sequence[int]) -> Predictor:
        context = self.require_context()
        if not self.can_answer:
            raise ValueError("NICE has not learned anything yet; train on an experience first.")
        with _building:
            return context.predictor(self.require_network(), self.classes, self.phases, shape)

    def summary(self) -> Summary:
        memory_bytes = self.context.detector.memory_bytes if self.context else 0
        return summarise(self.require_network(), len(self.classes.finished), memory_bytes)

    def require_network(self) -> AgedNetwork:
        """The network, up to date with whatever was done to the model."""
        if self.network is None:
            raise ValueError("NICE has not seen an input yet; train on an experience, or adopt one, first.")
        if self.phases is None:
            self.network.follow_model()
        else:
            self.phases.follow_changes()
        return self.network

    def require_context(self) -> Context:
        if self.context is None:
            raise ValueError("NICE cannot answer without a detector; give the learner a Context.")
        return self.context

    def require_phases(self) -> Phases:
        if self.phases is None:
            raise ValueError("No episode is being learned; call begin_episode first.")
        return self.phases

    # Saving. The model and the context have state dicts of their own.

    def state_dict(self) -> dict[str, Any]:
        if self.is_in_episode:
            raise ValueError("NICE is in the middle of an episode; save it between episodes.")
        network = self.network and self.require_network()
        return {
            "finished": self.classes.finished,
            "aliases": self.classes.aliases,
            "growth": self.growth.state_dict(),
            "input": network and (network.input_shape, network.input_dtype),
            "owners": network and network.owners_by_layer(),
            "front": network and network.front_state(),
        }

    def reshape_model(self, state: dict[str, Any]) -> None:
        """Repeat the saved growth. Then load the model's weights, and then call `load_state_dict`."""
        self.undo_episode()
        if state["input"] is not None:
            self.growth.replay(_upgraded(state)["growth"], self.model, made_up(*state["input"]))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = _upgraded(state)
        self._leave_episode()
        self.classes, self.network = ClassTable(state["finished"], state["aliases"]), None
        self.growth.load_state_dict(state["growth"])
        if state["input"] is not None:
            self.network = AgedNetwork(self.model, made_up(*state["input"]), state["owners"])
            self.network.has_columns = bool(self.columns)
            self.network.resume(state.get("front"))

    def _open(self, samples: Samples) -> AgedNetwork:
        # A caller that cannot catch errors, such as a plugin, leaves a failed episode open.
        self.undo_episode()
        had_network = self.network is not None
        network = self._attach(samples)
        self._start = _EpisodeStart(
            samples,
            ModelSnapshot(self.model),
            network,
            network.analysis(),
            had_network,
            self.growth.state_dict(),
            self.classes,
        )
        self.classes = ClassTable(self.classes.finished, self.classes.aliases)
        return network

    def _attach(self, samples: Samples) -> AgedNetwork:
        if self.network is None:
            self.network = AgedNetwork(self.model, samples.example)
            self.network.has_columns = bool(self.columns)
        elif self.network.model is not self.model:
            raise ValueError("The strategy's model was replaced; NICE's ages belong to the earlier one.")
        self.network.follow_freezing()
        return self.require_network()

    def _plan_for(self, data: EpisodeData) -> Plan:
        plan = plan_experience(data, self.classes, self.context, self.growth, self.least_samples)
        return with_turns(plan, data.network, self.growth) if self.turns and plan.trains else plan

    def _first_learners(self, data: EpisodeData) -> Tensor:
        network, n_earlier = data.network, data.network.count_trained_episodes()
        ages = rule.recruit(network.graph, network.ages, self.classes.current + self.classes.turned)
        if self.columns:
            ages = rule.ration(
                network.graph, ages, torch.zeros(len(ages)), 1 / max(self.columns - n_earlier, 1)
            )
            rule.make_up_for_cuts(network.graph, ages, network.shared)
        # The first to train tries all neurons, and is held to its ration when it selects.
        elif n_earlier and self._is_rationed():
            ages = self._rationed(ages, activation_scores(data, rule.SPARE, PROBE_SAMPLES))
        return ages

    @property
    def _follows_paper(self) -> bool:
        return self.context is not None and self.context.detector.is_papers_kind

    def _is_rationed(self) -> bool:
        """While layers can widen, no neuron is scarce."""
        return not (self._follows_paper or self.growth.can_add_neurons(self.require_network()))

    def _rationed(self, ages: Tensor, scores: Tensor) -> Tensor:
        network = self.require_network()
        n_to_come = None if self.last_episode is None else self.last_episode - self.classes.number
        share = rule.share_for(network.count_trained_episodes(), n_to_come)
        return rule.ration(network.graph, ages, scores, share, max(n_to_come or 0, 0))

    def _copy_unfrozen_weights(self) -> None:
        if self._start is not None:
            self._start.model.copy_trainable_weights()

    def _count_step(self) -> Phases:
        phases = self.require_phases()
        if phases.n_steps == phases.selects_after:
            self.select()
        phases.n_steps += 1
        return phases

    def _mature(self, data: EpisodeData, is_trained: bool = True) -> None:
        if self.context is not None:
            data.keep_inlets()
            self.context.learn(data, self.classes, is_trained)
        data.network.mature(self.classes.number)
        self.classes.close()
        self._leave_episode()

    def _leave_episode(self) -> None:
        if self.phases is not None:
            self.phases.drop_steps()
        self.phases = self._start = self._plan = self._untrained = None
        release_statistics(self.model)
        if self.context is not None:
            self.context.forget_predictor()

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.undo_episode()
            raise


@dataclass(frozen=True)
class _EpisodeStart:
    samples: Samples  # Held so that the dataset need not be read again for `begin_episode`.
    model: ModelSnapshot
    network: AgedNetwork
    analysis: dict[str, Any]
    had_network: bool
    growth: dict[str, Any]
    classes: ClassTable


def enough_epochs(epochs: int, steps_per_epoch: int, least_steps: int) -> int:
    """At least `epochs`, and more, in whole phases, if that is too few steps."""
    if epochs * steps_per_epoch >= least_steps:
        return epochs
    return PHASES * math.ceil(least_steps / steps_per_epoch / PHASES)


def _add_new_weights(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    """A layer that `deepen` added joins the first parameter group."""
    known = {weight for group in optimizer.param_groups for weight in group["params"]}
    optimizer.param_groups[0]["params"] += [
        weight for weight in model.parameters() if weight.requires_grad and weight not in known
    ]


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 holds each neuron's age in place of its owner."""
    if "owners" in state:
        return state

    def with_owners(part: dict[str, Any]) -> dict[str, Any]:
        # For a growth step this overstates the owners, of which it needs only the order.
        newest = len(state["finished"])
        owners = {
            name: torch.where(ages == rule.SPARE, NEVER, newest + rule.MATURE - ages)
            for name, ages in (part["ages"] or {}).items()
        }
        return {key: value for key, value in part.items() if key != "ages"} | {"owners": owners}

    steps = [with_owners(step) if "ages" in step else step for step in state["growth"]["steps"]]
    return with_owners(state) | {"aliases": {}, "growth": state["growth"] | {"steps": steps}}
