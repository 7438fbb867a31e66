"""Reading an episode as the head sees it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from avalanche_nice.sleep.head import Head
from avalanche_nice.sleep.layer import cpu_copy
from avalanche_nice.training.checks import NonFiniteError, all_finite, without_autocast
from avalanche_nice.training.randomness import preserved_randomness
from avalanche_nice.training.samples import Samples

PROBE_SIZE = 384

# Tensors of a model, each with a copy of its value at some moment.
Values = Sequence[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Observation:
    """What a sleep phase needs from the latest episode. It is dropped after the phase."""

    # Of each class: its label, its number of samples, and their sum in float64.
    labels: Tensor
    counts: Tensor
    sums: Tensor
    # Each feature's highest value.
    highest: Tensor
    # About as many rows of each class; and the same before the episode, if the backbone has changed since.
    probe: Tensor
    probe_labels: Tensor
    probe_before: Tensor | None
    # Each layer's largest activation, if it was asked for.
    peaks: list[float]

    def check_width(self, earlier: int) -> None:
        if earlier not in (0, len(self.highest)):
            raise ValueError(
                f"The head now reads {len(self.highest)} features, but sleep has seen {earlier} so far; "
                "keep the head's input size fixed."
            )


def changeable_values(model: nn.Module) -> Values:
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    return [(tensor, tensor.detach().clone()) for tensor in (*trainable, *model.buffers())]


def observe(
    head: Head, samples: Samples, batch_size: int, measures_peaks: bool, earlier: Values = ()
) -> Observation:
    """Pass `samples` through the model in eval mode. `earlier` holds the values before the episode."""
    labels, counts = samples.labels.unique(return_counts=True)
    most = -(-PROBE_SIZE // len(labels))
    members = samples.labels.argsort(stable=True).split(counts.tolist())
    rows = torch.cat([_spread_over(own, min(most, len(own))) for own in members])
    in_head = {id(weight) for layer in head.layers.values() for weight in layer.parameters()}
    changed = [(now, then) for now, then in earlier if id(now) not in in_head and _has_moved(now, then)]
    # An augmentation draws random numbers, which must not change how the next episode is learned.
    with preserved_randomness():
        probe, before = [], []
        for x, _ in samples.chunks(batch_size, rows):
            if changed:
                with _put_back(changed):
                    before.append(cpu_copy(features_of(head, x.clone())))
            probe.append(cpu_copy(features_of(head, x)))
        sums = torch.zeros((len(labels), probe[0].shape[1]), dtype=torch.float64)
        highest, peaks = probe[0].amax(0), torch.zeros(len(head.layers))
        for x, y in samples.chunks(batch_size):
            features = features_of(head, x)
            on_cpu = features.cpu()
            sums.index_add_(0, torch.searchsorted(labels, y.cpu()), on_cpu.double())
            highest = torch.maximum(highest, on_cpu.amax(0).float())
            if measures_peaks:
                latest = torch.stack([activations.max() for activations in head.activations(features)])
                peaks = torch.maximum(peaks, latest.cpu())
    probes = torch.cat(probe), samples.labels[rows], torch.cat(before) if before else None
    return Observation(labels, counts, sums, highest, *probes, peaks.tolist())


def _spread_over(rows: Tensor, count: int) -> Tensor:
    return rows[torch.arange(count) * len(rows) // count]


def _has_moved(now: Tensor, then: Tensor) -> bool:
    return now.shape == then.shape and not torch.equal(now, then)


@contextmanager
def _put_back(values: Values) -> Iterator[None]:
    latest = [now.detach().clone() for now, _ in values]
    try:
        for now, then in values:
            now.detach().copy_(then)
        yield
    finally:
        for (now, _), value in zip(values, latest, strict=True):
            now.detach().copy_(value)


def features_of(head: Head, x: Tensor) -> Tensor:
    with without_autocast():
        features = head.features(x)
    if not all_finite([features]):
        raise NonFiniteError("The head's input holds a NaN or an infinity; check the data")
    return features
