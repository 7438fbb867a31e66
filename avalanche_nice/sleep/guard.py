"""How much of a phase's change to keep, so that the accuracy over all classes seen does not fall."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avalanche_nice.sleep.dreams import ClassStatistics
from avalanche_nice.sleep.layer import Layer, logits_of
from avalanche_nice.sleep.observation import Observation

SHARES = (1.0, 0.75, 0.5, 0.25)
# The estimate errs by a few points, so a smaller gain is not worth the risk.
LEAST_GAIN = 0.03
# For the earlier classes, and again for the present ones, unless there are more classes.
DREAMS = 384


def share_to_keep(
    awake: Sequence[Layer], slept: Sequence[Layer], estimate: "Estimate", kept_activity: Sequence[float] = ()
) -> float:
    """The share of the way from `awake` to `slept` with the best mean accuracy of a class, or 0.

    The accuracy over all samples, in which a large class weighs more, must not fall either. Each layer
    must keep its share `kept_activity` of its positive activations on the episode.
    """
    before, kept, best = estimate.by_class(awake, is_awake=True), 0.0, -torch.inf
    least = torch.tensor(kept_activity) * estimate.activity(awake) if any(kept_activity) else None
    for share in SHARES:
        layers = [a.towards(b, share) for a, b in zip(awake, slept, strict=True)] if share < 1 else slept
        if least is not None and (estimate.activity(layers) < least).any():
            continue
        gains = estimate.by_class(layers) - before
        if gains.mean() >= LEAST_GAIN and (gains * estimate.statistics.counts).sum() >= 0:
            if gains.mean() <= best:
                break
            kept, best = share, float(gains.mean())
        elif kept:
            break
    return kept


class Estimate:
    """Each class's accuracy: on real inputs for the present episode, and on dreams for the earlier ones.

    A network that has slept is better at dreams than at real inputs. The present classes, of which there are
    both, show by how much, and the earlier classes' scores are corrected by that factor.
    """

    def __init__(self, statistics: ClassStatistics, episode: Observation, generator: torch.Generator) -> None:
        self.statistics, probe, probe_labels = statistics, episode.probe, episode.probe_labels
        present_counts = torch.zeros_like(statistics.counts)
        present_counts[statistics.rows_of(episode.labels)] = episode.counts
        self.present_share = present_counts / statistics.counts
        self.is_present, is_earlier = present_counts > 0, present_counts < statistics.counts
        groups = [each.nonzero()[:, 0] for each in (self.is_present, is_earlier)] if is_earlier.any() else []
        dreamt = torch.cat([probe_labels[:0], *(rows.repeat(-(-DREAMS // len(rows))) for rows in groups)])
        self.x = torch.cat([probe, statistics.dream(dreamt, generator)])
        self.rows = torch.cat([statistics.rows_of(probe_labels), dreamt])
        self.is_real = torch.arange(len(self.x)) < len(probe)
        self.has_drifted = episode.probe_before is not None
        self.is_doubtful = torch.zeros_like(self.is_real)

    def by_class(self, layers: Sequence[Layer], is_awake: bool = False) -> Tensor:
        """Call this for the awake network first."""
        logits, labels = logits_of(layers, self.x), self.statistics.labels
        if is_awake:
            # Its other outputs may stand for classes that it learned elsewhere. Silencing them is no gain.
            answers = logits[:, labels].argmax(1)
            is_right = answers == self.rows
            if self.has_drifted:
                # The earlier means are then estimates, so taking one for another may be the dream's fault.
                self.is_doubtful = ~is_right & ~self.is_present[answers] & ~self.is_present[self.rows]
        else:
            is_right = (logits.argmax(1) == labels[self.rows]) & ~self.is_doubtful
        real, dreamt = (self._class_means(is_right, chosen) for chosen in (self.is_real, ~self.is_real))
        trust = (real[self.is_present].mean() + 0.01) / (dreamt[self.is_present].mean() + 0.01)
        return self.present_share * real + (1 - self.present_share) * (trust * dreamt).clamp(max=1)

    def activity(self, layers: Sequence[Layer]) -> Tensor:
        """Each layer's number of positive activations on the real inputs."""
        x = self.x[self.is_real]
        return torch.stack([(x := layer.output(x)).count_nonzero() for layer in layers])

    def _class_means(self, values: Tensor, chosen: Tensor) -> Tensor:
        rows, n_classes = self.rows[chosen], len(self.is_present)
        return rows[values[chosen]].bincount(minlength=n_classes) / rows.bincount(minlength=n_classes).clamp(
            min=1
        )
