"""The familiarity that about 95% of the learned classes' inputs reach.

Familiarity drifts as classes come and go, and no old sample is left to follow it. So draws from the class
records follow it, and held-out samples of each lesson show how far real inputs stray from such draws.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from avalanche_nice.nice.detectors.gaussian import GaussianDetector
from avalanche_nice.nice.detectors.likelihood import Chain
from avalanche_nice.nice.detectors.records import Records, pooled, spreads_of

KEPT_SHARE = 0.95
MOST_CLASSES = 64
MOST_SAMPLES = 200
_FOLDS = 4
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
    most = max(_MOST_STRAYS // 2 // len(detector.records.classes), _FOLDS)
    asked = {output: min(len(x), most) for output, x in samples.items() if len(x) + before.count(output) > 1}
    rivals = {*spaced(list(before.classes)), *samples}
    found = [strays]
    for fold in range(min(_FOLDS, max(asked.values(), default=0))):
        ranks = {output: torch.arange(len(x)) for output, x in samples.items()}
        held = {key: (own % _FOLDS == fold) & (own < asked.get(key, 0)) for key, own in ranks.items()}
        trial = Records({key: own for key, own in before.classes.items() if key in rivals}, before.shared)
        if kept := {key: samples[key][~mask] for key, mask in held.items() if not mask.all()}:
            trial.update(kept, share, torch.Generator().manual_seed(fold))
        chain, typical = _chain_and_typical(detector, trial, list(trial.classes))
        counts = torch.tensor([int(mask.sum()) for mask in held.values()])
        familiarity = chain(torch.cat([samples[key][mask] for key, mask in held.items()]))[1]
        found.append(familiarity - typical[trial.columns(held)].repeat_interleave(counts))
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
