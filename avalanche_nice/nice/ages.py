"""The age rule of NICE's Algorithm 1, as functions of a vector with one age for each neuron."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from avalanche_nice.neurons.graph import NeuronGraph
from avalanche_nice.neurons.operations import Parametric, Weighted

SPARE, LEARNING, MATURE = 0, 1, 2
INPUT_AGE = 2**30
FIRST_SHARE = 0.75


def recruit(graph: NeuronGraph, ages: Tensor, classes: Sequence[int]) -> Tensor:
    """Phase 1: the spare hidden neurons and the outputs of `classes` become learners."""
    called = graph.hidden | graph.mask_of([graph.output.labels[list(classes)]])
    return _release_idle(graph, torch.where(called & (ages == SPARE), LEARNING, ages))


def enrol(graph: NeuronGraph, ages: Tensor, outputs: Sequence[int]) -> Tensor:
    """These outputs alone become learners, unless they are mature."""
    return torch.where(graph.mask_of([graph.output.labels[list(outputs)]]) & (ages == SPARE), LEARNING, ages)


def select(graph: NeuronGraph, ages: Tensor, scores: Tensor, fraction: float) -> Tensor:
    """Equation 2: in each family of tied layers, only the top scorers stay learners."""
    ages = ages.clone()
    for members in _families(graph, ages == LEARNING):
        ages[members[~top_scorers(scores[members], fraction)]] = SPARE
    return _release_idle(graph, ages)


def ration(graph: NeuronGraph, ages: Tensor, scores: Tensor, share: float, reserve: int = 0) -> Tensor:
    """Of each family's neurons that are not mature, `share` may stay learners, and `reserve` stay spare.

    One may always stay.
    """
    ages = ages.clone()
    for free in _families(graph, ages <= LEARNING):
        members = free[ages[free] == LEARNING]
        best_first = members[scores[members].argsort(descending=True, stable=True)]
        most = min(math.ceil(round(share * len(free), 6)), len(free) - reserve)
        ages[best_first[max(most, 1) :]] = SPARE
    return _release_idle(graph, ages)


def share_for(n_earlier: int, n_to_come: int | None) -> float:
    """An episode's ration. Earlier ones get more, since all later classes are seen through their neurons."""
    if not n_earlier:
        return FIRST_SHARE
    if n_to_come is not None and n_to_come >= 0:
        return 2 / (n_to_come + 2)
    # What is left then falls like 1 / episodes, and not geometrically.
    return 1 / (n_earlier + 3)


def top_scorers(scores: Tensor, fraction: float) -> Tensor:
    """A mask of the fewest scores that add up to `fraction` of the total. A zero is never among them."""
    ordered, order = scores.double().sort(descending=True, stable=True)
    before = ordered.cumsum(0) - ordered
    kept = torch.zeros_like(scores, dtype=torch.bool)
    kept[order] = (before < fraction * ordered.sum()) & (ordered > 0)
    return kept


@torch.no_grad()
def cut(graph: NeuronGraph, ages: Tensor, shared: Tensor | None = None) -> None:
    """Zero every weight that a learner may not read; older neurons were cut in their time."""
    for weight, rows, forbidden in _cuts(graph, ages, ages == LEARNING, shared):
        weight.index_copy_(0, rows, weight.index_select(0, rows).masked_fill_(forbidden, 0))


@torch.no_grad()
def make_up_for_cuts(graph: NeuronGraph, ages: Tensor, shared: Tensor | None) -> None:
    """Give the learners' first weights the size that suits the few inputs left to them."""
    for weight, rows, forbidden in _cuts(graph, ages, ages == LEARNING, shared):
        weight[rows] *= (forbidden.numel() / (~forbidden).sum().clamp(min=1)).sqrt()


def is_cut(graph: NeuronGraph, ages: Tensor, shared: Tensor | None = None) -> bool:
    return not any(
        weight.index_select(0, rows).masked_fill_(~forbidden, 0).any()
        for weight, rows, forbidden in _cuts(graph, ages, ages > SPARE, shared)
    )


def training_masks(graph: NeuronGraph, ages: Tensor, shared: Tensor | None = None) -> dict[Tensor, Tensor]:
    """For each parameter, which entries may change: the learners' biases and uncut incoming weights."""
    masks = {}
    for operation, rows in learning_rows(graph, ages).items():
        for name, weight in operation.module.named_parameters():
            mask = rows
            if isinstance(operation, Weighted) and name == "weight":
                patterns, pattern_of_row = operation.allowed(ages, shared)
                mask = patterns[pattern_of_row] & rows[:, None]
            masks[weight] = _spread(mask, weight)
    return masks


def learning_rows(graph: NeuronGraph, ages: Tensor) -> dict[Parametric, Tensor]:
    """For each module with parameters, the channels that take part in learning."""
    learners = ages == LEARNING
    active = set(graph.needed(learners, [graph.output]))
    return {each: learners[each.labels] & (each in active) for each in graph.parametric}


def _families(graph: NeuronGraph, neurons: Tensor) -> list[Tensor]:
    """Those of `neurons` that selection may release, by family of tied layers."""
    candidates = (neurons & graph.hidden & ~graph.pinned).nonzero()[:, 0]
    families = graph.families[candidates]
    return [candidates[families == family] for family in families.unique()]


def _cuts(
    graph: NeuronGraph, ages: Tensor, neurons: Tensor, shared: Tensor | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """A weight, some of the rows of `neurons` in it, and the columns that those rows may not read."""
    for layer in graph.weighted:
        weight, (patterns, pattern_of_row) = layer.module.weight.detach(), layer.allowed(ages, shared)
        is_asked = neurons[layer.labels]
        for index in pattern_of_row[is_asked].unique():
            if not patterns[index].all():
                rows = (is_asked & (pattern_of_row == index)).nonzero()[:, 0]
                yield weight, rows.to(weight.device), _spread(~patterns[index][None], weight)


def _release_idle(graph: NeuronGraph, ages: Tensor) -> Tensor:
    """Learners with no path to an output, as below a layer that is used up, stay spare."""
    learners = ages == LEARNING
    reached = graph.mask_of(each.labels for each in graph.needed(learners, [graph.output]))
    return torch.where(learners & ~reached, SPARE, ages)


def _spread(mask: Tensor, weight: Tensor) -> Tensor:
    return mask.reshape(mask.shape + (1,) * (weight.ndim - mask.ndim)).to(weight.device)
