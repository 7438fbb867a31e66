"""The network and the loss of the sleep paper's authors."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class SleepMLP(nn.Module):
    """Bias-free linear layers with ReLUs, and weights uniform in +-`init_range`.

    Dropout has its original form: a mask in training, and a factor of 1 - `dropout` in eval mode.
    """

    def __init__(
        self,
        input_shape: Sequence[int] = (1, 28, 28),
        num_classes: int = 10,
        hidden: Sequence[int] = (1200, 1200),
        dropout: float = 0.25,
        init_range: float = 0.01,
    ) -> None:
        super().__init__()
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout={dropout} is out of range; use a value in [0, 1).")
        if init_range <= 0:
            raise ValueError(f"init_range={init_range} is out of range; use a positive number.")
        if min(hidden, default=1) < 1:
            raise ValueError(f"hidden={hidden} is out of range; give each layer at least one neuron.")
        self.dropout = dropout
        sizes = [math.prod(input_shape), *hidden, num_classes]
        self.layers = nn.ModuleList(nn.Linear(n_in, n_out, bias=False) for n_in, n_out in pairwise(sizes))
        for weights in self.parameters():
            nn.init.uniform_(weights, -init_range, init_range)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        *hidden, output = self.layers
        for layer in hidden:
            x = layer(x).relu()
            if self.dropout:
                x = x * (torch.rand_like(x) >= self.dropout if self.training else 1 - self.dropout)
        return output(x)


def rectified_error(logits: Tensor, labels: Tensor) -> Tensor:
    """The loss whose gradient is (relu(logits) - one-hot) / batch, even where the ReLU is off."""
    # Half the squared error where the true class's logit is positive, continued as a line below zero.
    true_logits = logits.gather(1, labels[:, None])[:, 0]
    return (logits.relu().square().sum(1) / 2 - true_logits + 0.5).mean()
