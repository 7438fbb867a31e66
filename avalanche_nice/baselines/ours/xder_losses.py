"""x-DER's division of the outputs into past, present and future, and its equations."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

Classes = Sequence[Sequence[int]]


class Blocks:
    """The output columns of one episode's past, present and future, as index tensors."""

    def __init__(self, seen: Classes, future: Classes, device: torch.device | str = "cpu") -> None:
        def columns(blocks: Classes) -> list[int]:
            return [column for block in blocks for column in block]

        def indices(values: Sequence[int] | Classes) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        past, present, unseen = columns(seen[:-1]), list(seen[-1]), columns(future)
        n_outputs = len(past) + len(present) + len(unseen)
        owner = {column: index for index, block in enumerate([*seen, *future]) for column in block}
        width = max(map(len, future), default=0)

        self.past, self.present, self.future = indices(past), indices(present), indices(unseen)
        self.seen, self.editable = indices(past + present), indices(present + unseen)
        # For each label, its block.
        self.owner = indices([owner[column] for column in range(n_outputs)])
        # One row for each future block, filled up with the index just past the last output.
        self.future_blocks = indices([[*block, *[n_outputs] * (width - len(block))] for block in future])


def cut_into_blocks(columns: Sequence[int], size: int) -> list[list[int]]:
    """Groups of `size`; a last group of one, which has no direction to contrast, joins its neighbour."""
    blocks = [list(columns[start : start + size]) for start in range(0, len(columns), size)]
    if len(blocks) > 1 and len(blocks[-1]) == 1:
        blocks[-2:] = [blocks[-2] + blocks[-1]]
    return blocks


def shrink(logits: Tensor, ceilings: Tensor, gamma: float) -> Tensor:
    """Scale each row whose maximum exceeds its ceiling, to a maximum of gamma times the ceiling."""
    peaks, ceilings = logits.amax(1, keepdim=True), ceilings.view(-1, 1)
    return torch.where((peaks > ceilings) & (peaks != 0), logits * (gamma * ceilings / peaks), logits)


def edited(stored: Tensor, outputs: Tensor, labels: Tensor, blocks: Blocks, gamma: float) -> Tensor:
    """Stored logits with the present and future replaced by outputs that stay below the label's logit."""
    ceilings = stored.gather(1, labels.view(-1, 1))
    return stored.index_copy(1, blocks.editable, shrink(outputs[:, blocks.editable], ceilings, gamma))


def future_preparation(outputs: Tensor, labels: Tensor, blocks: Blocks, temperature: float) -> Tensor:
    """The supervised contrastive loss of views within each future block, averaged over views and blocks."""
    columns = pad(outputs, (0, 1)).index_select(1, blocks.future_blocks.flatten())
    units = normalize(columns.view(len(outputs), *blocks.future_blocks.shape), dim=2).transpose(0, 1)
    scaled = units / temperature
    own = torch.diag(outputs.new_full((len(outputs),), -math.inf))
    spread = torch.baddbmm(own, scaled, units.mT).logsumexp(2)
    alike = (labels.view(-1, 1) == labels).to(outputs.dtype).fill_diagonal_(0)
    centres = (alike / alike.sum(1, keepdim=True)) @ units
    return (spread - (scaled * centres).sum(2)).mean()


def future_margin(outputs: Tensor, labels: Tensor, counted: Tensor, blocks: Blocks, margin: float) -> Tensor:
    """How far the future comes within `margin` of the label's own block, over the rows in `counted`."""
    foreign = blocks.owner[labels].view(-1, 1) != blocks.owner
    own_peaks = outputs.masked_fill(foreign, -math.inf).max(1).values
    future_peaks = outputs.index_select(1, blocks.future).max(1).values
    return _mean_violation((future_peaks + margin - own_peaks) * counted)


def past_margin(outputs: Tensor, blocks: Blocks, margin: float) -> Tensor:
    """How far the past's largest probability comes within `margin` of the present's."""
    shares = outputs.index_select(1, blocks.seen).softmax(1)
    past, present = shares.split([len(blocks.past), len(blocks.present)], 1)
    return _mean_violation(past.detach().amax(1) + margin - present.max(1).values)


def _mean_violation(gaps: Tensor) -> Tensor:
    return gaps.relu().sum() / (gaps > 0).sum().clamp(min=1)
