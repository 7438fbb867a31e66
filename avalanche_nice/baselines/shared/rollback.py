"""Taking a method's own networks back with the model when early stopping returns to its best weights."""

import copy
from typing import Any

import torch
from avalanche.training.plugins import EarlyStoppingPlugin
from torch import nn


class Rollback:
    """Avalanche's plugin saves and restores the model alone, and has no hook for either."""

    def __init__(self, *companions: nn.Module) -> None:
        self._companions = nn.ModuleList(companions)
        # For each plugin: its best weights, and the companions' at that time.
        self._best: dict[EarlyStoppingPlugin, tuple[dict[str, Any], dict[str, Any]]] = {}

    def note_best(self, strategy: Any) -> None:
        """Call between the plugins' hooks and the next update."""
        for plugin in strategy.plugins:
            best = plugin.best_state if isinstance(plugin, EarlyStoppingPlugin) else None
            if best is not None and (plugin not in self._best or self._best[plugin][0] is not best):
                self._best[plugin] = best, copy.deepcopy(self._companions.state_dict())

    def follow(self, strategy: Any) -> None:
        """Restore the companions if the model is back at some best weights."""
        weights = strategy.model.state_dict()
        for best, companions in self._best.values():
            if all(torch.equal(weights[name], best[name]) for name in best):
                self._companions.load_state_dict(companions)
