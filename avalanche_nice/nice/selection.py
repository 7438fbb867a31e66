"""Scoring the learners by their activation (equation 1 of the supplement)."""

import torch
from torch import Tensor

from avalanche_nice.nice.ages import LEARNING
from avalanche_nice.nice.episode import EpisodeData
from avalanche_nice.nice.network import MeanActivation, Tap, positions_of
from avalanche_nice.training.randomness import derived_generator

SELECTION_SAMPLES = 1024
# Enough to tell which spare neurons respond at all.
PROBE_SAMPLES = 128


def activation_scores(data: EpisodeData, age: int = LEARNING, samples: int = SELECTION_SAMPLES) -> Tensor:
    """The activation of each hidden neuron of this age, summed over positions, samples and tied layers."""
    ages, recordings = data.network.ages, data.graph.recordings
    taps = [
        Tap(name, channels, MeanActivation(by_size=True))
        for name, recording in recordings.items()
        if recording.role == "hidden"
        and len(channels := (ages[recording.operation.labels] == age).nonzero()[:, 0])
    ]
    rows = torch.randperm(len(data.samples), generator=derived_generator())[:samples]
    scores = torch.zeros(len(ages), dtype=torch.float32)
    for tap, means in zip(taps, data.reader()(taps, rows) if taps else [], strict=True):
        operation = recordings[tap.layer].operation
        totals = means.sum(0).float().cpu() * positions_of(operation.shape)
        scores.index_add_(0, operation.labels[tap.channels], totals)
    return scores
