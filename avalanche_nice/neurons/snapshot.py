"""Taking a model back to an earlier state, its shapes included."""

import copy

import torch
from torch import nn

from avalanche_nice.neurons.resizing import WIDTHS

_MEMBERS = ("_parameters", "_buffers", "_modules")


class Snapshot:
    """What training and growth can change. Frozen weights are not copied, since neither writes into them."""

    def __init__(self, model: nn.Module) -> None:
        self._structure = [
            (
                module,
                {name: copy.copy(vars(module)[name]) for name in vars(module).keys() & {*_MEMBERS, *WIDTHS}},
            )
            for module in model.modules()
        ]
        weights = [
            (each, each.data.clone() if each.requires_grad else each.data) for each in model.parameters()
        ]
        self._values = [*weights, *((each, each.clone()) for each in model.buffers())]

    @torch.no_grad()
    def restore(self) -> None:
        """Tensors keep their identity, so an optimizer keeps them."""
        for module, attributes in self._structure:
            vars(module).update(attributes)
        for tensor, value in self._values:
            tensor.grad = None
            if tensor.shape == value.shape:
                tensor.copy_(value)
            else:
                tensor.data = value
