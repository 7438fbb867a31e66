"""The fast path: training only the learners' rows, on cached activations of the mature neurons."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from avalanche_nice.neurons.parts import INPUT, Operation
from avalanche_nice.neurons.slicing import Readout, frozen_slice, learner_slice
from avalanche_nice.nice.ages import LEARNING, MATURE
from avalanche_nice.nice.episode import EpisodeData, RowCache
from avalanche_nice.training.graphs import GraphedStep
from avalanche_nice.training.mirror import MirroredOptimizer


class MatureActivations:
    """What learners read from inputs and mature neurons during one episode.

    As much as fits is computed once and kept, the deepest layers first; the rest is computed at each step.
    """

    def __init__(self, data: EpisodeData) -> None:
        self.data = data
        self._mature = data.network.ages >= MATURE
        self._caches: dict[Operation, RowCache] = {}

    def provider(self, wanted: list[Operation]) -> Callable[[Tensor, Tensor | None], list[Tensor]]:
        """A function from rows, and their inputs if those are at hand, to the `wanted` activations."""
        data = self.data
        self._fill_caches(wanted)
        caches = [self._caches.get(operation) for operation in wanted]
        compute = self._slice([operation for operation in wanted if operation not in self._caches])

        def provide(rows: Tensor, x: Tensor | None) -> list[Tensor]:
            fresh: Iterator[Tensor] = iter(())
            if None in caches:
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
        readouts = [Readout(operation, self._channels(operation)) for operation in operations]
        return frozen_slice(self.data.graph, self._mature, readouts).module.forward


class CompactStep:
    """One phase's training step on a network that holds only the learners."""

    def __init__(
        self, strategy: Any, spread: Callable[[Tensor, int], Tensor], mature: MatureActivations
    ) -> None:
        data = mature.data
        self.ages = data.network.ages
        self.learners = learner_slice(data.graph, self.ages == LEARNING, self.ages >= MATURE)
        self.optimizer = MirroredOptimizer(
            strategy.optimizer, [(piece.full, piece.small) for piece in self.learners.pieces]
        )
        provide = mature.provider(self.learners.inputs)
        self.needs_inputs = not (data.is_on_device or mature.is_cached(self.learners.inputs))
        labels = data.samples.labels.to(strategy.device)
        forward, n_outputs = self.learners.module.forward, data.graph.output.shape[0]

        def gradients(rows: Tensor, *batch: Tensor) -> tuple[Tensor, Tensor]:
            x, y = batch or (None, labels.index_select(0, rows))
            output = spread(forward(*provide(rows, x))[0], n_outputs)
            loss = strategy._criterion(output, y)
            loss.backward()
            return output.detach(), loss.detach()

        self._gradients = GraphedStep(gradients, self.optimizer.parameters)
        self._device = strategy.device
        self._captured: object = None

    def start_epoch(self, criterion: Any) -> None:
        """A CUDA graph fixes what Python decided, which a plugin may have changed since the last epoch."""
        self.learners.follow_modes()
        is_stock = type(criterion) is torch.nn.CrossEntropyLoss
        loss = (
            (id(criterion.weight), criterion.label_smoothing, criterion.reduction) if is_stock else object()
        )
        decided = (loss, [small.training for small, _ in self.learners.followers])
        if decided != self._captured:
            self._captured = decided
            self._gradients.forget_graph()

    def __call__(self, rows: Tensor, batch: list[Tensor] | None) -> tuple[Tensor, Tensor]:
        """Learn from these rows; return the logits and the loss, which the next step may overwrite."""
        extra = batch[:2] if batch is not None and self.needs_inputs else []
        results = self._gradients(rows.to(self._device), *extra)
        self.optimizer.step()
        return results[0], results[1]
