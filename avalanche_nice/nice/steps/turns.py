"""Quarter turns of an image as classes of their own, which makes neurons learn shapes and not just colours.

Each quarter of a batch gets another turn. Batches are shuffled, so that needs no draw.
"""

import torch
from torch import Tensor

TURNS = 4


def check_can_turn(x: Tensor, criterion: object) -> None:
    if not isinstance(x, Tensor) or x.ndim != 4 or x.shape[2] != x.shape[3]:
        raise ValueError(
            "turns needs square images of shape (channels, height, width), and the inputs have shape "
            f"{tuple(x.shape[1:])}."
        )
    if getattr(criterion, "weight", None) is not None:
        raise ValueError("turns adds classes that the criterion has no weights for; leave its weights out.")


def turned(x: Tensor) -> Tensor:
    return torch.cat([part.rot90(turn, (2, 3)) for turn, part in enumerate(x.tensor_split(TURNS))])


def own_turn_first(logits: Tensor) -> Tensor:
    """From a block of logits for each turn, the same with each row's own turn as the first block."""
    n_classes = logits.shape[1] // TURNS
    return torch.cat(
        [part.roll(-turn * n_classes, 1) for turn, part in enumerate(logits.tensor_split(TURNS))]
    )
