"""How to smooth the densities and how far to trust them and the logits, from held-out samples."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from avalanche_nice.nice.detectors.likelihood import Link, tempered
from avalanche_nice.nice.detectors.records import Records, pooled

FOLDS = 4
MOST_HELD_OUT = 512
MOST_RIVALS = 128
# A stream of small experiences is calibrated whenever it has grown by this factor.
GROWTH = 1.05
# The least variance in any direction, as a share of the average. Tables want little, and pixels much.
RIDGES = torch.tensor([0.01, 0.1, 1.0]).float()
_RIDGE_PRIOR = torch.tensor([0.0, 0.0, 1.0]).float()

_LOG_TEMPERATURES = torch.linspace(-3, 4, 36).float()
_LOGIT_WEIGHTS = torch.tensor([0, 0.125, 0.25, 0.5, 1, 2, 4])
# Logits count for more than the densities only from so many samples a class on.
_AMPLE = 1000


@dataclass(frozen=True, eq=False)
class HeldOut:
    classes: list[int]
    densities: Tensor  # For each ridge, sample and class.
    answers: Tensor  # The column of each sample's own class.
    positions: Tensor  # Among the samples that were offered.


@dataclass(frozen=True, eq=False)
class Belief:
    """For each ridge: how badly it has done, and the mean and variance of its temperature's logarithm."""

    table: Tensor

    @classmethod
    def first(cls, width: int) -> "Belief":
        """Features are never independent, so many of them need a high temperature."""
        means = math.log(max(width**0.5 / 3, 1)) - 2 * (1 + RIDGES).log()
        return cls(torch.stack([_RIDGE_PRIOR, means, torch.ones_like(means)]).half())

    @property
    def weights(self) -> Tensor:
        return (-self.table[0].float()).softmax(0)

    @property
    def ridge(self) -> float:
        return math.exp(self.weights @ RIDGES.log())

    @property
    def temperature(self) -> float:
        return math.exp(self.weights @ self.table[1].float())

    def updated(self, held_out: HeldOut, old_share: float) -> "Belief":
        """It was formed on `old_share` of the samples, and now counts that much."""
        losses, means, variances = self.table.float()[..., None]
        precisions = (old_share / variances).clamp(min=1)
        prior = (-precisions * (_LOG_TEMPERATURES - means).square() / 2).log_softmax(1)
        scores = tempered(held_out.densities[:, None], _LOG_TEMPERATURES.exp()[:, None, None])
        joint = prior - _brier(scores, held_out.answers)
        losses = _RIDGE_PRIOR.lerp(losses[:, 0], old_share) - joint.logsumexp(1)
        means = joint.softmax(1) @ _LOG_TEMPERATURES
        variances = (joint.softmax(1) * (_LOG_TEMPERATURES - means[:, None]).square()).sum(1)
        return Belief(torch.stack([losses - losses.min(), means, variances.clamp(min=1e-2)]).half())


def is_due(old_count: float, new_count: int) -> bool:
    return not old_count or int(math.log(old_count, GROWTH)) < int(math.log(old_count + new_count, GROWTH))


def trials(
    known: Records,
    samples: Mapping[int, Tensor],
    rivals: Iterable[int],
    most: int,
    share: float,
    generator: torch.Generator,
) -> Iterator[tuple[Records, Tensor, Tensor, Tensor]]:
    """Hold out up to `most` samples of each class, fold by fold.

    Each fold gives the records of the `rivals` and of the other samples; and the held-out samples, their
    classes' columns and their positions.
    """
    sizes = torch.tensor([len(features) for features in samples.values()])
    totals = sizes + torch.tensor([int(known.count(label)) for label in samples])
    ranks = torch.cat([torch.arange(size) for size in sizes.tolist()])
    owners = torch.arange(len(sizes)).repeat_interleave(sizes)
    is_asked = (ranks < most) & (totals[owners] > 1)
    # A large class gives all that is asked of it to the first fold.
    folds = torch.where(is_asked, ranks * FOLDS // totals[owners], -1)
    # A fold costs as much as learning, and a small addition has little say.
    n_folds = 1 if len(ranks) < (GROWTH - 1) * known.count() else FOLDS
    rivals = {*rivals, *samples}
    for fold in folds[is_asked].unique()[:n_folds]:
        masks = dict(zip(samples, (folds == fold).split(sizes.tolist()), strict=True))
        trial = Records({label: own for label, own in known.classes.items() if label in rivals}, known.shared)
        if kept := {label: samples[label][~mask] for label, mask in masks.items() if not mask.all()}:
            trial.update(kept, share, generator)
        asked = torch.cat([samples[label][mask] for label, mask in masks.items()])
        positions = (folds == fold).nonzero()[:, 0]
        yield trial, asked, trial.columns(samples)[owners[positions]], positions


def cross_validate(
    known: Records,
    samples: Mapping[int, Tensor],
    share: float,
    sharing: float | None,
    generator: torch.Generator,
) -> HeldOut | None:
    """The densities of enough held-out samples. None if no class can spare one."""
    rivals, most = list(known.classes)[-MOST_RIVALS:], max(MOST_HELD_OUT // len(samples), 1)
    densities, answers, positions = [], [], []
    for trial, asked, columns, places in trials(known, samples, rivals, most, share, generator):
        records, shared = trial.restore()
        shared = pooled(records, shared, len(records[0].mean))
        links = (Link(records, shared, ridge, sharing) for ridge in RIDGES.tolist())
        densities.append(torch.stack([link(asked)[0] for link in links]))
        answers.append(columns)
        positions.append(places)
    if not answers:
        return None
    return HeldOut(list(trial.classes), torch.cat(densities, 1), torch.cat(answers), torch.cat(positions))


def logit_weight(scores: Tensor, logits: Tensor, answers: Tensor, smallest_class: int, width: int) -> float:
    """The weight with which the logits most improve the scores of the episode's classes, cut for flattery.

    The network has seen these samples, which flatters it the more, the fewer a class has.
    """
    weights = _LOGIT_WEIGHTS[max(smallest_class / _AMPLE, 1) >= _LOGIT_WEIGHTS]
    best = weights[_brier(scores + weights[:, None, None] * logits, answers).argmin()]
    return float(best) * smallest_class / (smallest_class + width)


def _brier(scores: Tensor, answers: Tensor) -> Tensor:
    """With all classes counting alike. Unlike the cross-entropy, it is not ruled by a few wrong labels."""
    errors = (scores.float().softmax(-1) - nn.functional.one_hot(answers, scores.shape[-1])).square().sum(-1)
    weights = 1 / answers.bincount()[answers].float()
    return errors @ weights * weights.sum() / weights.square().sum()
