"""Keeping the batch-norm statistics of neurons that are not learning, in train mode too."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.neurons.catalogue import BATCH_NORMS
from avalanche_nice.neurons.graph import NeuronGraph
from avalanche_nice.nice.ages import learning_rows


def fix_statistics(graph: NeuronGraph, ages: Tensor, held: list[nn.Module]) -> None:
    """Until `release_statistics`, only the learners' channels follow the batch, and none of `held`."""
    for operation, rows in learning_rows(graph, ages).items():
        if isinstance(operation.module, BATCH_NORMS):
            _fix(operation.module, ~rows)
    for norm in _norms_among(held):
        _fix(norm, torch.ones(norm.num_features, dtype=torch.bool))


def release_statistics(model: nn.Module) -> None:
    """Leave the model without any hook of ours."""
    for norm in _norms_of(model):
        for hooks in (norm._forward_pre_hooks, norm._forward_hooks):
            for key in [key for key, hook in hooks.items() if is_ours(hook)]:
                del hooks[key]


def is_ours(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", hook), FixedStatistics)


class KeptStatistics:
    """A copy of the statistics between episodes, when no hook stops a call in train mode from moving them."""

    _calls: object

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._keep()

    @torch.no_grad()
    def put_back(self) -> None:
        """Weights that changed as well were loaded on purpose, so their statistics stand."""
        if any(weight._version != version for weight, version in self._weights):
            self._keep()
        elif self._calls != self._count_calls():
            for norm, kept in self._buffers.items():
                for name, value in kept.items():
                    norm.get_buffer(name).copy_(value)
            self._calls = self._count_calls()

    def _keep(self) -> None:
        self._buffers = {
            norm: {name: buffer.clone() for name, buffer in norm.named_buffers()}
            for norm in _norms_of(self._model)
        }
        self._weights = [(weight, weight._version) for weight in self._model.parameters()]
        self._calls = self._count_calls()

    def _count_calls(self) -> list[tuple[int, int]]:
        """The counters' versions, since reading their values would wait for a GPU."""
        return [(id(norm.num_batches_tracked), norm.num_batches_tracked._version) for norm in self._buffers]


class FixedStatistics:
    """Hooks that make a batch norm's `fixed` channels use their running statistics and leave them alone."""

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


def _fix(norm: nn.Module, fixed: Tensor) -> None:
    for hook in norm._forward_hooks.values():
        if isinstance(hook, FixedStatistics):
            hook.fixed = fixed
            return
    keeper = FixedStatistics(fixed)
    norm.register_forward_pre_hook(keeper.remember)
    norm.register_forward_hook(keeper)


def _norms_of(model: nn.Module) -> list[Any]:
    return _norms_among(model.modules())


def _norms_among(modules: Iterable[nn.Module]) -> list[Any]:
    return [each for each in modules if isinstance(each, BATCH_NORMS) and each.track_running_stats]
