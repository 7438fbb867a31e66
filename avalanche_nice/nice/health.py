"""Warnings about an episode that cannot learn, or has not."""

import warnings

import torch
from torch import Tensor

from avalanche_nice.nice.episode import EpisodeData
from avalanche_nice.nice.network import AgedNetwork, logits_tap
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


def warn_if_nothing_was_learned(
    data: EpisodeData, classes: list[int], episode: int, last_outputs: Tensor | None
) -> None:
    """Frozen neurons never recover, so an episode with one answer for everything stays at chance."""
    # The last batch clears most episodes for free.
    if len(classes) < 2 or (
        last_outputs is not None and len(last_outputs[:, classes].argmax(1).unique()) > 1
    ):
        return
    asked = classes[:_MOST_CLASSES]
    rows = torch.cat([(data.samples.labels == label).nonzero()[:_SAMPLES_OF_A_CLASS, 0] for label in asked])
    with preserved_randomness():
        answers = data.reader()([logits_tap(classes)], rows)[0].argmax(1).unique()
    if len(answers) == 1:
        warnings.warn(
            f"Episode {episode} answers class {classes[int(answers)]} for all {len(rows)} training samples "
            f"that were tried, of classes {asked}, and its neurons are now frozen. They may have died, or "
            "had too few steps: train again with a lower learning rate or more epochs.",
            stacklevel=2,
        )
