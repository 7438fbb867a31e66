"""The familiarity that about 95% of the learned classes' inputs reach.

Familiarity drifts as classes come and go, and no old sample is left to follow it. So draws from the class
records follow it, and held-out samples of each lesson show how far real inputs stray from such draws.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from avalanche_nice.nice.detectors.calibration import trials
from avalanche_nice.nice.detectors.gaussian import GaussianDetector
from avalanche_nice.nice.detectors.likelihood import Chain
from avalanche_nice.nice.detectors.records import Records, pooled, spreads_of

KEPT_SHARE = 0.95
MOST_CLASSES = 64
MOST_SAMPLES = 200
_FEWEST_HELD_OUT = 4
_DRAWS = 32
_MOST_STRAYS = 512
_FEWEST_STRAYS = 20
# Differences between classes up to this are taken for chance, which the strays hold already.
_CHANCE = 0.3
# Until samples say otherwise.
_USUAL_STRAYS = torch.special.ndtri(torch.linspace(0.01, 0.99, 50)) * 0.45


def threshold(detector: GaussianDetector, strays: Tensor) -> float:
    outputs = spaced(list(detector.records.classes))
    typical = _chain_and_typical(detector, detector.records, outputs)[1]
    strays = strays if len(strays) >= _FEWEST_STRAYS else _USUAL_STRAYS
    return float((typical[:, None] + strays).quantile(1 - KEPT_SHARE))


def with_strays_of(
    samples: Mapping[int, Tensor], before: Records, detector: GaussianDetector, share: float, strays: Tensor
) -> Tensor:
    """Add how much more familiar than the draws each sample is, had the records `before` not taken it in."""
    most = max(_MOST_STRAYS // 2 // len(detector.records.classes), _FEWEST_HELD_OUT)
    rivals, generator, found = spaced(list(before.classes)), torch.Generator().manual_seed(0), [strays]
    for trial, asked, columns, _ in trials(before, samples, rivals, most, share, generator):
        chain, typical = _chain_and_typical(detector, trial, list(trial.classes))
        found.append(chain(asked)[1] - typical[columns])
    return torch.cat(found)[-_MOST_STRAYS:].clone()


def spaced(items: Sequence[int]) -> Sequence[int]:
    """Few enough classes to be quick, from early and late ones alike."""
    return items[:: len(items) // (MOST_CLASSES + 1) + 1]


def _chain_and_typical(
    detector: GaussianDetector, records: Records, outputs: Sequence[int]
) -> tuple[Chain, Tensor]:
    """These classes' densities on the features that all have, and the mean familiarity of draws from each."""
    own, shared = Records({output: records.classes[output] for output in outputs}, records.shared).restore()
    width = len(own[0].mean)
    own = [replace(record, mean=record.mean[:width]) for record in own]
    chain = Chain(own, shared, detector.belief.ridge, 1.0, detector.sharing)
    rows, diagonal, _ = pooled(own, shared, width).regularised(0)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(_DRAWS, width, generator=generator) * diagonal.sqrt()
    noise += torch.randn(_DRAWS, len(rows), generator=generator) @ rows
    # A new sample also misses the record's mean by the error of that mean.
    sizes = (spreads_of(own) * torch.tensor([1 + 1 / record.count for record in own])).sqrt()
    noise = sizes[:, None, None] * noise / noise.square().mean().sqrt()
    draws = torch.stack([record.mean for record in own])[:, None] + noise
    typical = chain(draws.flatten(0, 1))[1].view(len(own), _DRAWS).mean(1)
    return chain, typical - (typical - typical.median()).clamp(-_CHANCE, _CHANCE)
