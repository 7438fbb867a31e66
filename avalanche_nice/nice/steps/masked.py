"""Holding everything but the learners still while an optimizer steps on the whole model."""

import torch
from torch import Tensor

from avalanche_nice.nice.ages import training_masks
from avalanche_nice.nice.network import AgedNetwork
from avalanche_nice.nice.steps.damping import DampedWeights, Damping


class MaskedStep:
    """Valid for one phase."""

    def __init__(self, network: AgedNetwork, damping: Damping) -> None:
        self.damped = DampedWeights(damping.factors(network.graph))
        self._front = network.graph.front_modules
        masks = training_masks(network.graph, network.ages)
        self._held: list[tuple[Tensor, Tensor, Tensor]] = [
            (weight, mask, weight.detach().clone())
            for weight, mask in masks.items()
            if weight.requires_grad and not mask.all()
        ]

    def hold_front(self) -> None:
        for module in self._front:
            module.eval()

    def mask_gradients(self) -> None:
        for weight, mask, _ in self._held:
            if weight.grad is not None:
                weight.grad.masked_fill_(~mask, 0)

    @torch.no_grad()
    def restore_weights(self) -> None:
        self.damped.leave()
        # Momentum and weight decay move a weight even when its gradient is zero.
        for weight, mask, kept in self._held:
            torch.where(mask, weight, kept, out=weight.data)
