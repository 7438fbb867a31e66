"""An optimizer for stand-in parameters that behaves as the user's optimizer would on the real ones."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_FUSABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
# These choose an implementation, not a result.
_NOT_SETTINGS = ("params", "param_names", "fused", "foreach")


class MirroredOptimizer:
    """Has the class and groups of `original`, fresh state, and its settings as they are at each step."""

    def __init__(self, original: torch.optim.Optimizer, stand_ins: Iterable[tuple[Tensor, Tensor]]) -> None:
        self.original = original
        trained = [(full, small) for full, small in stand_ins if small.requires_grad]
        self.parameters = [small for _, small in trained]
        groups = []
        for group in original.param_groups:
            members = set(group["params"])
            groups.append(
                {**_settings(group), "params": [small for full, small in trained if full in members]}
            )
        # Adagrad reads some settings from its constructor alone.
        accepted = inspect.signature(type(original)).parameters
        options = {name: value for name, value in _settings(original.defaults).items() if name in accepted}
        if isinstance(original, _FUSABLE):
            options["fused"] = True
        self._own = type(original)(groups, **options)
        # A step without gradients changes nothing, and tells a scheduler that training has begun.
        original.zero_grad()
        original.step()

    def step(self) -> None:
        # Schedulers change more than the learning rate: OneCycle cycles the momentum too.
        for own, theirs in zip(self._own.param_groups, self.original.param_groups, strict=True):
            own.update(_settings(theirs))
        self._own.step()


def restart_adagrad(optimizer: torch.optim.Optimizer) -> None:
    """In torch 2.11 only Adagrad's constructor makes its state, which Avalanche and NICE both clear."""
    if isinstance(optimizer, torch.optim.Adagrad):
        for group in optimizer.param_groups:
            if cleared := [weight for weight in group["params"] if not optimizer.state.get(weight)]:
                first = optimizer.defaults["initial_accumulator_value"]
                optimizer.state.update(torch.optim.Adagrad(cleared, initial_accumulator_value=first).state)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NOT_SETTINGS}
