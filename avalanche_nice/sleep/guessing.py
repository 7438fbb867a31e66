"""Classes guessed from the network's own outputs, where the default rule has no labels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avalanche_nice.sleep.dreams import ClassStatistics
from avalanche_nice.sleep.layer import Layer, logits_of
from avalanche_nice.sleep.observation import Observation
from avalanche_nice.sleep.stimulus import InputStatistics

# Batches of noise, and rows in each, from which the class means are guessed.
BATCHES, ROWS = 16, 1024
# An answer that is this much rarer than the most frequent one may be a stray error.
RARE = 0.1
# The guesses err too, so they replace the answers only if they differ on this share of the inputs.
LEAST_CHANGE = 1 / 3


def guessed_labels(logits: Tensor) -> Tensor:
    """The network's answers, without the lead that its favoured outputs have on every input."""
    answers = logits.argmax(1)
    counts = answers.bincount()
    if len(usual := (counts >= RARE * counts.max()).nonzero()) < 2:
        raise ValueError(
            "The model gives nearly all inputs the same answer, so sleep cannot guess their classes. Call "
            "sleep_once(model, data, labels), or give thresholds for the authors' rule."
        )
    # Each answer counts once, or a class that is merely frequent would seem to be favoured.
    leads = torch.stack([logits[answers == answer].mean(0) for answer in usual]).mean(0)
    guesses = (logits - leads).argmax(1)
    return guesses if (guesses != answers).float().mean() >= LEAST_CHANGE else answers


def guessed_statistics(
    pooled: InputStatistics,
    classes: Sequence[int],
    layers: Sequence[Layer],
    episode: Observation,
    n_modes: int,
    generator: torch.Generator,
) -> ClassStatistics:
    """Split one mean of all earlier inputs into means of their `classes`, before `episode` is learned.

    A class lies in the direction of the noise that raises its output, as far out as the episode's classes
    do. Without `classes`, they are the answers that the network gives to that noise.
    """
    assert pooled.mean is not None
    episode.check_width(len(pooled.mean))
    guessed = ClassStatistics(n_modes)
    guessed.update(episode)
    spread = (episode.probe - pooled.mean).square().mean(0).sqrt()
    answered: set[int] = set()
    directions = pooled.mean.new_zeros((len(layers[-1].weights), len(spread)))
    for _ in range(BATCHES):
        noise = spread * torch.randn((ROWS, len(spread)), generator=generator, dtype=torch.float32)
        logits = logits_of(layers, pooled.mean + noise)
        directions.addmm_((logits - logits.mean(0)).T, noise)
        answered.update(logits.argmax(1).tolist())
    labels = torch.tensor(sorted(set(classes) or answered))
    directions = torch.nn.functional.normalize(directions[labels] - directions[labels].mean(0), eps=1e-30)
    distance = (guessed.means - pooled.mean).norm(dim=1).mean()
    guessed.labels, guessed.means = labels, pooled.mean + distance * (directions - directions.mean(0))
    guessed.counts = torch.full_like(labels, max(1, pooled.count // len(labels)))
    return guessed
