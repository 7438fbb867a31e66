"""Saving a strategy between episodes and going on from the file."""

import copy
import os
from collections import deque
from collections.abc import Mapping, Sized
from types import ModuleType
from typing import Any

import numpy as np
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin, LRSchedulerPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor
from torch.utils.data import Dataset

from avalanche_nice.serving.files import (
    CHECKPOINT_VERSION,
    FilePath,
    check_version,
    read_contents,
    write_contents,
)
from avalanche_nice.strategies.forgetting import Pairing, forgetting_records
from avalanche_nice.strategies.internals import TEMPLATE_ATTRIBUTES
from avalanche_nice.strategies.recipe import RecipePlugin
from avalanche_nice.strategies.state import capture_state, restore_state, stateful_parts
from avalanche_nice.training.randomness import preserved_randomness, random_state, set_random_state

FORMAT = "avalanche-nice checkpoint"
FORMAT_VERSION = CHECKPOINT_VERSION

_SAVED_OR_SHORT_LIVED = (Clock, EarlyStoppingPlugin, EvaluationPlugin, LRSchedulerPlugin, RecipePlugin)


def save_checkpoint(
    strategy: SupervisedTemplate, path: FilePath, extra: dict[str, Any] | None = None
) -> None:
    """Write all that `strategy` needs to go on, and any plain values in `extra`, replacing `path` whole."""
    _refuse_unsaved_memory(strategy)
    contents = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "strategy": type(strategy).__name__,
        "random": random_state(),
        "extra": extra or {},
        "forgetting": {name: vars(record) for name, record in forgetting_records(strategy.evaluator).items()},
        "pairing": vars(getattr(strategy, "pairing", Pairing())),
        **capture_state(strategy),
    }
    write_contents(contents, path)


def load_checkpoint(strategy: SupervisedTemplate, path: FilePath) -> dict[str, Any]:
    """Put a saved state into a strategy built like the saved one, and return the file's `extra`.

    The global random generators are restored too. After an error the strategy is as it was.
    """
    contents = _read(path)
    try:
        if contents["strategy"] != type(strategy).__name__:
            raise ValueError(f"it holds a {contents['strategy']}, not a {type(strategy).__name__}")
        with preserved_randomness():
            restore_state(_stand_in(strategy), copy.deepcopy(contents))
    except (ValueError, KeyError) as error:
        raise ValueError(f"Cannot load {os.fspath(path)}: {error}.") from error
    restore_state(strategy, contents)
    for name, record in forgetting_records(strategy.evaluator).items():
        vars(record).update(contents["forgetting"].get(name, {}))
    if hasattr(strategy, "pairing"):
        strategy.pairing = Pairing(**contents.get("pairing", {}))
    set_random_state(contents["random"])
    return contents["extra"]


def read_extra(path: FilePath) -> dict[str, Any]:
    """The `extra` values of a checkpoint, without a strategy."""
    return _read(path)["extra"]


def _read(path: FilePath) -> dict[str, Any]:
    contents = read_contents(path)
    if contents.get("format") != FORMAT:
        raise ValueError(f"{os.fspath(path)} was not written by avalanche_nice.save_checkpoint.")
    check_version(contents, FORMAT_VERSION, path)
    return contents


def _stand_in(strategy: SupervisedTemplate) -> SupervisedTemplate:
    """A copy to try the file on. It shares the plugins that loading leaves alone, such as loggers."""
    untouched = [
        plugin
        for plugin in strategy.plugins
        if not hasattr(plugin, "state_dict") and not isinstance(plugin, Clock | LRSchedulerPlugin)
    ]
    return copy.deepcopy(strategy, {id(plugin): plugin for plugin in untouched})


def _refuse_unsaved_memory(strategy: SupervisedTemplate) -> None:
    """A strategy or plugin without `state_dict` must hold no data of its own, which would be lost."""
    model = strategy.model
    saved = [strategy, strategy.optimizer, *strategy.plugins, *stateful_parts(strategy).values()]
    seen = {id(each): each for each in (*saved, *model.modules(), *model.parameters(), *model.buffers())}
    for part in (strategy, *strategy.plugins):
        if hasattr(part, "state_dict") or isinstance(part, _SAVED_OR_SHORT_LIVED):
            continue
        for name, value in vars(part).items():
            if not (part is strategy and name in TEMPLATE_ATTRIBUTES) and _holds_data(value, seen):
                raise ValueError(
                    f"Cannot save this {type(strategy).__name__}: what {type(part).__name__} remembers in "
                    f"{name!r} would be lost. Give that class state_dict() and load_state_dict(state), or "
                    "save model.state_dict() for the weights alone."
                )


def _holds_data(value: object, seen: dict[int, object]) -> bool:
    """Whether a tensor, an array or a dataset that is not empty can be reached from `value`."""
    if id(value) in seen or isinstance(value, type | ModuleType):
        return False
    seen[id(value)] = value
    if isinstance(value, Tensor | np.ndarray):
        return 0 not in value.shape
    if isinstance(value, AvalancheDataset | Dataset):
        return not isinstance(value, Sized) or len(value) > 0
    if isinstance(value, list | tuple | set | deque):
        return any(_holds_data(member, seen) for member in value)
    members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return any(_holds_data(member, seen) for member in members.values())
