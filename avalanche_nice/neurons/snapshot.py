"""Taking a model back to an earlier state, its shapes included."""

import copy

import torch
from torch import Tensor, nn

from avalanche_nice.neurons.resizing import WIDTHS

_MEMBERS = ("_parameters", "_buffers", "_modules")


class ModelSnapshot:
    """What training and growth can change. Frozen weights are not copied, since neither writes into them."""

    def __init__(self, model: nn.Module) -> None:
        self._structures = {module: _structure_of(module) for module in model.modules()}
        self._uncopied = {weight: weight.data for weight in model.parameters()}
        self._copies: dict[Tensor, Tensor] = {buffer: buffer.clone() for buffer in model.buffers()}
        self.copy_trainable_weights()

    def copy_trainable_weights(self) -> None:
        """Call this again before training a weight that was frozen."""
        for weight in [weight for weight in self._uncopied if weight.requires_grad]:
            self._copies[weight] = self._uncopied.pop(weight).clone()

    @torch.no_grad()
    def restore(self) -> None:
        """Tensors keep their identity, so an optimizer keeps them."""
        for module, structure in self._structures.items():
            vars(module).update(structure)
        for weight, value in self._uncopied.items():
            weight.data = value
        for tensor, value in self._copies.items():
            tensor.grad = None
            if tensor.shape == value.shape:
                tensor.copy_(value)
            else:
                tensor.data = value


def _structure_of(module: nn.Module) -> dict[str, object]:
    return {name: copy.copy(value) for name, value in vars(module).items() if name in (*_MEMBERS, *WIDTHS)}
