"""The fast path: training only the learners' rows, on cached activations of the mature neurons."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from avalanche_nice.neurons.parts import INPUT, Operation
from avalanche_nice.neurons.slicing import Readout, frozen_slice, learner_slice
from avalanche_nice.nice.ages import LEARNING
from avalanche_nice.nice.episode import EpisodeData, RowCache
from avalanche_nice.nice.steps.damping import DampedWeights, Damping
from avalanche_nice.nice.steps.statistics import is_ours
from avalanche_nice.training.graphs import GraphedStep, constants_of
from avalanche_nice.training.inputs import logits_in
from avalanche_nice.training.mirror import MirroredOptimizer
from avalanche_nice.training.precision import Precision, computing_in
from avalanche_nice.training.samples import Samples

Criterion = Callable[[Tensor, Tensor], Tensor]

_ELEMENTWISE = "SGD Adam AdamW RMSprop Adagrad Adadelta Adamax NAdam RAdam Rprop ASGD"
_ELEMENTWISE_OPTIMIZERS = tuple(getattr(torch.optim, name) for name in _ELEMENTWISE.split())


class MatureActivations:
    """What learners read from inputs and mature neurons during one episode.

    As much as fits is computed once and kept, the deepest layers first; the rest is computed at each step.
    Nothing can be kept of inputs that are augmented.
    """

    def __init__(self, data: EpisodeData) -> None:
        self.data = data
        self._mature = data.network.readable
        self._caches: dict[Operation, RowCache] = {}
        self._sliced: tuple[list[Operation], Callable[..., tuple[Tensor, ...]]] | None = None

    def provider(self, wanted: list[Operation]) -> Callable[[Tensor, Tensor | None], list[Tensor]]:
        """A function from rows, and their inputs if those are at hand, to the `wanted` activations."""
        data = self.data
        if not data.is_augmented:
            self._fill_caches(wanted)
        caches = [self._caches.get(operation) for operation in wanted]
        uncached = [operation for operation in wanted if operation not in self._caches]
        compute = self._slice(uncached) if uncached else None

        def provide(rows: Tensor, x: Tensor | None) -> list[Tensor]:
            fresh: Iterator[Tensor] = iter(())
            if compute is not None:
                with torch.no_grad():
                    fresh = iter(compute(*data.inlets(rows, x)))
            return [next(fresh) if cache is None else cache.take(rows) for cache in caches]

        return provide

    def is_cached(self, wanted: list[Operation]) -> bool:
        return all(operation in self._caches for operation in wanted)

    def _fill_caches(self, wanted: list[Operation]) -> None:
        data = self.data
        for operation in self._caches.keys() - set(wanted):
            data.room += self._caches.pop(operation).nbytes
        chosen, room = [], data.room
        for operation in reversed(data.graph.operations):
            if operation in wanted and operation not in self._caches:
                size = data.bytes_for(len(self._channels(operation)), operation.shape)
                # An input that is on the device already needs no second copy.
                is_free = data.is_on_device and bool((operation.labels == INPUT).all())
                if size <= room and not is_free:
                    chosen.append(operation)
                    room -= size
        if chosen:
            compute = self._slice(chosen)
            self._caches.update(
                zip(chosen, data.cache(lambda rows: compute(*data.inlets(rows))), strict=True)
            )

    def _channels(self, operation: Operation) -> Tensor:
        return self._mature[operation.labels].nonzero()[:, 0]

    def _slice(self, operations: list[Operation]) -> Callable[..., tuple[Tensor, ...]]:
        # Mature weights are constant, so the next phase can usually take the same slice.
        if self._sliced is None or self._sliced[0] != operations:
            readouts = [Readout(operation, self._channels(operation)) for operation in operations]
            self._sliced = operations, frozen_slice(self.data.graph, self._mature, readouts).module.forward
        return self._sliced[1]


class CompactStep:
    """One phase's training step on a network that holds only the learners."""

    def __init__(
        self,
        mature: MatureActivations,
        optimizer: torch.optim.Optimizer,
        logits_for_loss: Callable[[Tensor], Tensor],
        damping: Damping,
        precision: Precision,
    ) -> None:
        data = mature.data
        ages, self._samples = data.network.ages, data.samples
        self.learners = learner_slice(data.graph, ages == LEARNING, data.network.readable)
        self.optimizer = MirroredOptimizer(
            optimizer, [(piece.full, piece.small) for piece in self.learners.pieces]
        )
        self._damped = DampedWeights.of_pieces(damping.factors(data.graph), self.learners.pieces)
        provide = mature.provider(self.learners.inputs)
        self.needs_inputs = data.is_augmented or not (
            data.is_on_device or mature.is_cached(self.learners.inputs)
        )
        labels = data.samples.labels.to(data.samples.device)
        forward = self.learners.module.forward
        # Through `self` it would make a cycle, which keeps the caches until the garbage collector comes.
        current: list[Criterion] = []
        self._criterion = current

        def gradients(rows: Tensor, *batch: Tensor) -> tuple[Tensor, Tensor]:
            x, y = batch or (None, labels.index_select(0, rows))
            with computing_in(precision, data.samples.device):
                (own,) = forward(*provide(rows, x))
            output = logits_for_loss(logits_in(own))
            loss = current[0](output, y)
            loss.backward()
            return output.detach(), loss.detach()

        self._gradients = GraphedStep(gradients, self.optimizer.parameters, data.network.model)

    def __call__(
        self, rows: Tensor, criterion: Criterion, batch: list[Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        """Learn from these rows; return the logits and the loss."""
        self._criterion[:] = [criterion]
        extra = (batch or self._samples.batch(rows))[:2] if self.needs_inputs else []
        constants = constants_of(criterion), [small.training for small, _ in self.learners.followers]
        results = self._gradients(rows.to(self._samples.device), *extra, constants=constants)
        self._damped.enter()
        self.optimizer.step()
        self._damped.leave()
        return results[0], results[1]


def reason_against_compact_step(
    model: nn.Module, samples: Samples, optimizer: torch.optim.Optimizer, criterion: Criterion
) -> str | None:
    """Why the compact step could give another result than a step on the whole model, or None."""
    if samples.has_own_collate:
        return "the dataset has its own collate function"
    if type(optimizer) not in _ELEMENTWISE_OPTIMIZERS:
        return f"{type(optimizer).__name__} is not known to treat each weight on its own"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "the optimizer has step hooks"
    if isinstance(criterion, nn.Module) and any(True for _ in criterion.parameters()):
        return "the criterion has parameters"
    return "the model has hooks" if _has_hooks(model) else None


def _has_hooks(model: torch.nn.Module) -> bool:
    for module in model.modules():
        forward = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        users = [hook for hook in forward if not is_ours(hook)]
        is_trained = any(weight.requires_grad for weight in module.parameters())
        has_frozen_weights = not is_trained and any(True for _ in module.parameters())
        if (users and not has_frozen_weights) or module._backward_hooks or module._backward_pre_hooks:
            return True
    return any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in model.parameters())
