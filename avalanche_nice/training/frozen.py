"""Keeping what the user has frozen in eval mode while the rest of a model trains."""

from torch import nn


def is_frozen(module: nn.Module) -> bool:
    """Whether the module has weights, and none of them is trained."""
    flags = [weight.requires_grad for weight in module.parameters()]
    return bool(flags) and not any(flags)


def frozen_modules(model: nn.Module) -> list[nn.Module]:
    """Each frozen module with all that is inside it, such as its dropout.

    A norm without weights cannot be frozen itself, so it goes with the weights that are defined before it.
    """
    found: dict[nn.Module, None] = {}
    follows_frozen = False
    for module in model.modules():
        if own := list(module.parameters(recurse=False)):
            follows_frozen = not any(weight.requires_grad for weight in own)
        only_keeps_statistics = not own and getattr(module, "track_running_stats", False)
        if module not in found and (is_frozen(module) or (follows_frozen and only_keeps_statistics)):
            found |= dict.fromkeys(module.modules())
    return list(found)


class FrozenModes:
    """Puts frozen modules in eval mode, and back in train mode if they are unfrozen later."""

    def __init__(self) -> None:
        self._frozen: list[nn.Module] = []

    def follow(self, model: nn.Module) -> None:
        """Look again at what is frozen."""
        frozen = frozen_modules(model)
        for module in set(self._frozen).difference(frozen):
            module.training = model.training
        self._frozen = frozen
        self.enforce()

    def enforce(self) -> None:
        """Undo a `model.train()`. Quick enough for every step."""
        for module in self._frozen:
            if module.training:
                module.training = False
