"""Warnings about an episode that cannot learn, or has not."""

import warnings

import torch
from torch import Tensor, nn

from avalanche_nice.neurons.graph import OUTPUT
from avalanche_nice.nice.classes import ClassTable
from avalanche_nice.nice.network import NEVER, AgedNetwork, Layer, Tap, logits_tap
from avalanche_nice.nice.phases import Phases
from avalanche_nice.training.randomness import preserved_randomness

_SAMPLES_OF_A_CLASS = 8
_MOST_CLASSES = 4


def warn_of_used_up_layers(network: AgedNetwork, episode: int) -> None:
    used_up = [
        layer.name
        for layer in network.layers(episode - 1)
        if layer.role == "hidden" and layer.episodes.max() == episode - 1
    ]
    if used_up:
        warnings.warn(
            f"NICE has no spare neurons left in {', '.join(used_up)}, so from episode {episode} on it "
            "learns no new features there. Raise max_growth, use a wider model, or lower "
            "activation_fraction.",
            stacklevel=2,
        )


def warn_of_untrained_front(network: AgedNetwork, n_samples: int, least_samples: int) -> None:
    if network.front_learns:
        warnings.warn(
            f"The first experience has {n_samples} samples, fewer than least_samples={least_samples}, so the "
            "model's front is not trained. Class records now rest on its features, so it never will be. "
            "Start with a larger experience, or freeze the front if it is pretrained.",
            stacklevel=2,
        )


def warn_if_nothing_was_learned(phases: Phases, table: ClassTable, last_logits: Tensor | None) -> None:
    """Frozen neurons never recover, so outputs with one answer for everything stay at chance."""
    classes, labels = table.labels[-1], phases.data.samples.labels
    # The last batch clears most episodes for free.
    if len(classes) < 2 or (last_logits is not None and len(last_logits[:, classes].argmax(1).unique()) > 1):
        return
    asked = classes[:_MOST_CLASSES]
    rows = torch.cat([(labels == label).nonzero()[:_SAMPLES_OF_A_CLASS, 0] for label in asked])
    with preserved_randomness():
        (logits,) = phases.data.reader()([logits_tap(table.current)], rows)
        answers = logits.argmax(1).unique()
        if len(answers) == 1:
            warnings.warn(
                f"The outputs of episode {table.number} put class {classes[int(answers)]} first for all "
                f"{len(rows)} training samples that were tried, of classes {asked}, and are now frozen. "
                + _cause(phases, table.number, rows, logits),
                stacklevel=2,
            )


def _cause(phases: Phases, episode: int, rows: Tensor, logits: Tensor) -> str:
    if _varies(logits):
        return "They follow the input but do not tell the classes apart: train longer, or check the labels."
    if not any(map(_varies, phases.data.inlets(rows))):
        return "These samples' inputs are all alike: check the data, its transforms and any frozen backbone."
    hidden = [layer for layer in phases.network.layers(episode - 1) if layer.role == "hidden"]
    taps = [Tap(layer.name, _channels_to_ask(layer), nn.Flatten()) for layer in hidden]
    results = phases.data.reader()(taps, rows) if taps else []
    silent = next(
        (tap.layer for tap, result in zip(taps, results, strict=True) if not _varies(result)), OUTPUT
    )
    first = phases.first_logits
    if first is None:
        return "The episode took no training step."
    if len(first) > 1 and not _varies(first):
        return (
            f"No neuron of layer '{silent}' responded to these inputs even at the first step, so the "
            "learning rate is not the cause: scale the inputs, or add fresh neurons with max_growth."
        )
    return f"The neurons of layer '{silent}' died in training: use a lower learning rate."


def _channels_to_ask(layer: Layer) -> Tensor:
    """Those in use. A layer that only feeds a dead one has none, and must not take the blame."""
    in_use = (layer.episodes != NEVER).nonzero()[:, 0]
    return in_use if len(in_use) else torch.arange(layer.shape[0])


def _varies(batch: Tensor) -> bool:
    return not torch.allclose(batch, batch[:1])
