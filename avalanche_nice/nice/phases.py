"""The episode being learned: the learners of each phase, the step that trains them, and its loss."""

import torch
from torch import Tensor

from avalanche_nice.nice import ages as rule
from avalanche_nice.nice.classes import ClassTable
from avalanche_nice.nice.episode import EpisodeData
from avalanche_nice.nice.steps import turns
from avalanche_nice.nice.steps.compact import CompactStep, Criterion, MatureActivations
from avalanche_nice.nice.steps.damping import Damping
from avalanche_nice.nice.steps.masked import MaskedStep
from avalanche_nice.nice.steps.statistics import fix_statistics
from avalanche_nice.training.inputs import logits_of
from avalanche_nice.training.mirror import restart_adagrad
from avalanche_nice.training.precision import Precision, computing_in

# As in the authors' code, the other classes stay in the softmax with this logit.
OTHER_LOGIT = 0.0


class Phases:
    """Lives for one episode. Each phase gets a new step and fresh optimizer state."""

    def __init__(
        self,
        data: EpisodeData,
        table: ClassTable,
        optimizer: torch.optim.Optimizer,
        *,
        balanced: bool,
        precision: Precision,
    ) -> None:
        self.data = data
        self.network = data.network
        self.optimizer = optimizer
        self.precision = precision
        self.ages: list[Tensor] = []  # One vector for each phase so far.
        self.n_steps = 0
        self.selects_after: int | None = None  # A number of steps, where a phase ends in mid-epoch.
        self.first_logits: Tensor | None = None
        # A forgotten label may have come back to its frozen output.
        ages = data.network.ages[data.graph.output.labels]
        outputs = [output for output in table.current if ages[output] < rule.MATURE]
        classes = [table.label_of(output) for output in outputs]
        self._table = table
        self._outputs = torch.tensor(outputs + table.turned, device=data.samples.device)
        self._labels = torch.tensor(classes, device=data.samples.device)
        # With its class's log-share added in the loss, a logit need not learn how common the class is.
        counts = data.samples.labels.bincount()[classes]
        self._handicaps = (balanced * (counts / counts.max()).log()).to(data.samples.device)
        self._has_turns = bool(table.turned)
        self._front_learns = self.network.front_learns
        self._mature = MatureActivations(data)
        self._damping = Damping(data)
        self._damping.shrink_spare_weights(self.network.graph, self.network.ages)
        self._compact: CompactStep | None = None
        self._masked: MaskedStep | None = None
        self._compact_is_ahead = False  # Of the model.
        self._trusted_versions: list[int] = []

    def begin(self, ages: Tensor) -> None:
        """Start a phase in which the neurons of age 1 learn."""
        self.ages.append(ages)
        self._n_columns = self._table.count_columns(self.network.graph.output.shape[0])
        self.network.set_ages(ages)
        fix_statistics(self.network.graph, ages, self.network.held_modules())
        self.drop_steps()
        self.optimizer.state.clear()
        restart_adagrad(self.optimizer)

    def logits_for_loss(self, own: Tensor) -> Tensor:
        """What the criterion gets on either step, from the logits of the episode's classes."""
        if self.first_logits is None:
            self.first_logits = own.detach().clone()
        if not self._has_turns:
            return self._by_label(own + self._handicaps)
        # The other turns join the softmax as further classes.
        own, n_classes = turns.own_turn_first(own) + self._handicaps.repeat(turns.TURNS), len(self._labels)
        return torch.cat([self._by_label(own[:, :n_classes]), own[:, n_classes:]], 1)

    def shown(self, x: Tensor) -> Tensor:
        """What the network gets for a training batch."""
        return turns.turned(x) if self._has_turns else x

    def own_logits(self, logits: Tensor) -> Tensor:
        return logits.index_select(1, self._outputs)

    def step(self, rows: Tensor, criterion: Criterion, batch: list[Tensor] | None) -> tuple[Tensor, Tensor]:
        """The compact step, or while the front learns a masked step on the whole model."""
        if self._has_turns:
            x, y, *_ = batch or self.data.samples.batch(rows)
            batch = [self.shown(x), y]
        if not self._front_learns:
            return self.compact_step()(rows, criterion, batch)
        masked, (x, y, *_) = self.masked_step(), batch or self.data.samples.batch(rows)
        self.optimizer.zero_grad()
        masked.hold_front()
        with computing_in(self.precision, self.data.samples.device):
            logits = logits_of(self.network.model, x)
        output = self.logits_for_loss(self.own_logits(logits))
        loss = criterion(output, y)
        loss.backward()
        masked.mask_gradients()
        masked.before_update()
        self.optimizer.step()
        masked.restore_weights()
        return output.detach(), loss.detach()

    def release_front(self) -> None:
        if self._masked is not None:
            self._masked.release_front()

    def drop_steps(self) -> None:
        """The compact step points back here, and would keep the episode's data alive."""
        self.release_front()
        self._compact = self._masked = None

    def masked_step(self) -> MaskedStep:
        self._masked = self._masked or MaskedStep(self.network, self._damping)
        return self._masked

    def compact_step(self) -> CompactStep:
        """It holds the newest weights from now until `write_back`."""
        if self._compact is None or self._compact.optimizer.original is not self.optimizer:
            self.write_back()
            self._compact = None  # Frees the old CUDA graph first.
            self._compact = CompactStep(
                self._mature, self.optimizer, self.logits_for_loss, self._damping, self.precision
            )
        elif self._compact_is_ahead:
            return self._compact
        else:
            self._compact.learners.read()
        self._compact.learners.follow_modes()
        self._compact_is_ahead = True
        return self._compact

    def write_back(self) -> None:
        """Bring the model up to date with the compact step."""
        if self._compact is not None and self._compact_is_ahead:
            self._compact.learners.write_back()
            self._trusted_versions = self._versions()
        self._compact_is_ahead = False

    def follow_changes(self) -> None:
        """Catch up with a head that grew, or with weights that somebody took back to an earlier phase."""
        self.write_back()
        if self.network.follow_model():
            self.ages = []
            self.begin(self.network.ages)
        elif self._trusted_versions != self._versions() and len(self.ages) > 1:
            while not rule.is_cut(self.network.graph, self.ages[-1]) and len(self.ages) > 1:
                self.ages.pop()
            if self.ages[-1] is not self.network.ages:
                self.begin(self.ages.pop())

    def _by_label(self, own: Tensor) -> Tensor:
        return own.new_full((len(own), self._n_columns), OTHER_LOGIT).index_copy_(1, self._labels, own)

    def _versions(self) -> list[int]:
        return [layer.module.weight._version for layer in self.network.graph.weighted]
