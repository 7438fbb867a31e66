"""Holding everything but the learners still while an optimizer steps on the whole model."""

import torch
from torch import Tensor

from avalanche_nice.nice.ages import training_masks
from avalanche_nice.nice.network import AgedNetwork
from avalanche_nice.nice.steps.damping import DampedWeights, Damping


class MaskedStep:
    """Valid for one phase."""

    def __init__(self, network: AgedNetwork, damping: Damping) -> None:
        self._damped = DampedWeights(damping.factors(network.graph))
        self._front = network.held_modules()
        self._front_weights = network.held_weights()
        self._switched_off: list[Tensor] = []
        masks = training_masks(network.graph, network.ages, network.shared)
        self._held: list[tuple[Tensor, Tensor, Tensor]] = [
            (weight, mask, weight.detach().clone())
            for weight, mask in masks.items()
            if weight.requires_grad and not mask.all()
        ]
        if not network.front_learns:
            # A module that also holds neurons trains, so its own code may update the front's statistics.
            read = set(network.graph.front.buffers(recurse=False))
            self._held += [
                (each, torch.zeros_like(each, dtype=torch.bool), each.clone())
                for each in network.model.buffers()
                if each in read
            ]

    def hold_front(self) -> None:
        """Before the forward pass, so that no gradient is formed in a front that is fixed."""
        for module in self._front:
            module.training = False
        self._switched_off += [
            each.requires_grad_(False) for each in self._front_weights if each.requires_grad
        ]

    def release_front(self) -> None:
        """After the forward pass: `requires_grad` is the user's again."""
        while self._switched_off:
            self._switched_off.pop().requires_grad_(True)

    def mask_gradients(self) -> None:
        for weight, mask, _ in self._held:
            if weight.grad is not None:
                weight.grad.masked_fill_(~mask, 0)

    def before_update(self) -> None:
        # A plugin's penalty may have reached the front. Optimizers pass over weights without a gradient.
        for weight in self._front_weights:
            weight.grad = None
        self._damped.enter()

    @torch.no_grad()
    def restore_weights(self) -> None:
        self._damped.leave()
        # Momentum and weight decay move a weight even when its gradient is zero.
        for weight, mask, kept in self._held:
            torch.where(mask, weight, kept, out=weight.data)
