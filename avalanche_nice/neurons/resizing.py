"""Changing the number of channels of a single module."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

NEW = -1
_INPUT_WIDTHS = ("in_features", "in_channels")
_OUTPUT_WIDTHS = ("out_features", "out_channels", "num_features", "num_parameters")
WIDTHS = (*_INPUT_WIDTHS, *_OUTPUT_WIDTHS, "groups")


def blank_copy(module: nn.Module) -> nn.Module:
    """A module with the same settings, and no parameters, buffers or hooks."""
    twin = copy.copy(module)
    nn.Module.__init__(twin)
    for name, child in module.named_children():
        twin.add_module(name, blank_copy(child))
    return twin


def set_widths(module: nn.Module, inputs: int, outputs: int, *, groups: int) -> None:
    widths = (
        dict.fromkeys(_INPUT_WIDTHS, inputs) | dict.fromkeys(_OUTPUT_WIDTHS, outputs) | {"groups": groups}
    )
    vars(module).update({name: width for name, width in widths.items() if name in vars(module)})


@torch.no_grad()
def resize(module: Any, rows: Tensor, columns: Tensor | None, silent_rows: Tensor | None = None) -> None:
    """Grow `module` in place. `rows` and `columns` hold each channel's old index, or NEW.

    New entries get the module's own initialisation, except that `silent_rows` read nothing from new
    columns. `columns` is None where each row reads one channel. Parameters keep their identity, so the
    optimizer keeps them.
    """
    tensors = {name: tensor for name, tensor in module.state_dict(keep_vars=True).items() if tensor.ndim}
    old = {name: value.clone() for name, value in module.state_dict().items()}
    copies = module.out_channels // module.in_channels if columns is None and hasattr(module, "groups") else 1
    inputs = len(rows) // copies if columns is None else len(columns)
    set_widths(module, inputs, len(rows), groups=inputs if columns is None else 1)
    for tensor in tensors.values():
        width = () if tensor.ndim == 1 else (tensor.shape[1] if columns is None else inputs,)
        tensor.data, tensor.grad = tensor.new_empty((len(rows), *width, *tensor.shape[2:])), None
    module.reset_parameters()

    old_rows = (rows != NEW).nonzero()[:, 0]
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 0:
            tensor.copy_(old[name])
        elif tensor.ndim == 1 or columns is None:
            tensor[old_rows] = old[name]
        else:
            if silent_rows is not None:
                tensor[silent_rows] = 0
            tensor[old_rows[:, None], (columns != NEW).nonzero()[:, 0]] = old[name]
