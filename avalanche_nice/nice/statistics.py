"""Keeping the batch-norm statistics of neurons that are not learning, in train mode too."""

from typing import Any

import torch
from torch import Tensor, nn


class FixedStatistics:
    """Hooks that make a batch norm's `fixed` channels use their running statistics and leave them alone.

    They stay on the module, since one train-mode call at any later time would otherwise move old logits.
    """

    def __init__(self, fixed: Tensor) -> None:
        self.fixed = fixed
        self._before: tuple[Tensor, Tensor] | None = None

    def remember(self, module: Any, inputs: tuple[Tensor, ...]) -> None:
        self._before = None
        if module.training and self.fixed.any():
            self._before = (module.running_mean.clone(), module.running_var.clone())

    def __call__(self, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        if self._before is None:
            return None
        fixed = self.fixed.to(output.device)
        for statistic, before in zip((module.running_mean, module.running_var), self._before, strict=True):
            # Through .data, because autograd saved these buffers although train mode does not read them.
            statistic.data.copy_(torch.where(fixed, before, statistic))
        module.training = False
        try:
            stored = module.forward(*inputs)
        finally:
            module.training = True
        return torch.where(fixed.view(-1, *[1] * (output.ndim - 2)), stored, output)


def fix_statistics(module: nn.Module, fixed: Tensor) -> None:
    for hook in module._forward_hooks.values():
        if isinstance(hook, FixedStatistics):
            hook.fixed = fixed
            return
    keeper = FixedStatistics(fixed)
    module.register_forward_pre_hook(keeper.remember)
    module.register_forward_hook(keeper)
