"""The data of the episode being learned, as the trainable part of the network sees it."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from avalanche_nice.neurons.graph import NeuronGraph
from avalanche_nice.nice.network import AgedNetwork, Front, Tap, positions_of
from avalanche_nice.training.devices import spare_bytes
from avalanche_nice.training.samples import Samples

_PASS_BYTES = 24 * 2**20


class RowCache:
    """One tensor for each sample, stored channels-last so that a batch needs one gather and no reordering."""

    def __init__(self, count: int, like: Tensor) -> None:
        self._rows = like.new_empty((count, *like.movedim(1, -1).shape[1:]))
        self.nbytes = self._rows.nbytes

    def put(self, start: int, batch: Tensor) -> None:
        self._rows[start : start + len(batch)] = batch.movedim(1, -1)

    def take(self, rows: Tensor) -> Tensor:
        batch = self._rows.index_select(0, rows)
        return batch if batch.ndim == 2 else batch.movedim(-1, 1)


class EpisodeData:
    """Gives the results of the model's front; one that is not learning runs once for each sample.

    With `is_augmented`, each training step brings inputs of its own. All else reads the samples as they are.
    """

    def __init__(
        self,
        network: AgedNetwork,
        samples: Samples,
        cache_bytes: int,
        unaugmented: Samples | None = None,
        is_augmented: bool = False,
    ) -> None:
        self.network = network
        self.samples = samples
        self.is_augmented = is_augmented
        self._unaugmented = unaugmented
        self.graph = network.graph_for(samples.example.shape[1:])
        self.front = Front(self.graph)
        wanted = 0 if samples.is_random else cache_bytes - samples.cached_bytes
        self.room = spare_bytes(samples.example, wanted)
        self._inlets: list[RowCache] = []
        if not network.front_learns:
            self.keep_inlets()

    def keep_inlets(self) -> None:
        """Call this once the front will not change again."""
        has_backbone = any(True for _ in self.front.parameters())
        size = sum(self.bytes_for(inlet.shape[0], inlet.shape) for inlet in self.graph.inlets)
        if has_backbone and size <= self.room and not self._inlets:
            self._inlets = self.cache(self.inlets)

    @property
    def is_on_device(self) -> bool:
        return bool(self._inlets) or self.samples.columns is not None

    def inlets(self, rows: Tensor, x: Tensor | None = None) -> list[Tensor]:
        """`x` holds the rows' inputs, if they have been read already."""
        if self._inlets and (x is None or not self.is_augmented):
            return [cache.take(rows.to(self.samples.device)) for cache in self._inlets]
        return self.front(self.samples.take(rows) if x is None else x)

    def bytes_for(self, channels: int, shape: tuple[int, ...]) -> int:
        """The size of a cache of this many channels of a tensor of this shape."""
        item_size = self.graph.weighted[0].module.weight.element_size()
        return len(self.samples) * channels * positions_of(shape) * item_size

    @torch.no_grad()
    def cache(self, compute: Callable[[Tensor], Sequence[Tensor]]) -> list[RowCache]:
        """Keep the results of `compute` for all rows."""
        caches: list[RowCache] = []
        for rows in self.passes(torch.arange(len(self.samples))):
            results = compute(rows)
            caches = caches or [RowCache(len(self.samples), result) for result in results]
            for cache, result in zip(caches, results, strict=True):
                cache.put(int(rows[0]), result)
        self.room -= sum(cache.nbytes for cache in caches)
        return caches

    def reader(self) -> Callable[[Sequence[Tap], Tensor], list[Tensor]]:
        """A function from taps and rows to each tap's result. It is valid until a weight changes."""
        graph = self.network.graph_for(self.samples.example.shape[1:])
        module_for = lru_cache(1)(partial(self.network.reader, graph=graph))

        @torch.no_grad()
        def read(taps: Sequence[Tap], rows: Tensor) -> list[Tensor]:
            module = module_for(tuple(taps))
            results = [module(*self.inlets(chunk)) for chunk in self.passes(rows)]
            return [torch.cat(parts) for parts in zip(*results, strict=True)]

        return read

    def as_at_test_time(self) -> "EpisodeData":
        return self if self._unaugmented is None else EpisodeData(self.network, self._unaugmented, 0)

    def passes(self, rows: Tensor) -> Iterable[Tensor]:
        return rows.split(_pass_size(self.graph, self.samples))


def _pass_size(graph: NeuronGraph, samples: Samples) -> int:
    """As many samples as keep the largest activation near the size of a CPU's cache."""
    sizes = [each.shape[0] * positions_of(each.shape) for each in graph.operations]
    # A front's inner tensors are not analysed; a backbone's are about eight times its input, or a
    # thousand numbers for each token.
    has_tokens = graph.has_opaque_front and not samples.example.is_floating_point()
    largest = 4 * max(*sizes, (1024 if has_tokens else 8) * samples.example[0].numel())
    allowance = _PASS_BYTES * (8 if samples.device.type == "cuda" else 1)
    return min(max(allowance // largest, 8), 2048)
