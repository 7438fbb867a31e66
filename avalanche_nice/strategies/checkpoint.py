"""Saving a strategy between episodes and going on from the file."""

import copy
import os
import pickle
import warnings
import zipfile
from typing import Any

import torch
from avalanche.evaluation.metrics import Forgetting
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin, LRSchedulerPlugin
from avalanche.training.plugins.clock import Clock

from avalanche_nice.strategies.state import capture_state, restore_state
from avalanche_nice.training.files import atomic_path
from avalanche_nice.training.randomness import preserved_randomness, random_state, set_random_state

FORMAT = "avalanche-nice checkpoint"
FORMAT_VERSION = 1

FilePath = str | os.PathLike[str]


def save_checkpoint(strategy: Any, path: FilePath, extra: dict[str, Any] | None = None) -> None:
    """Write all that `strategy` needs to go on, and any plain values in `extra`, replacing `path` whole."""
    if not getattr(strategy, "has_checkpoints", True):
        raise ValueError(
            f"{type(strategy).__name__} has no checkpoints: its memory is a view into the episodes' "
            "datasets, and would be lost. For the weights alone, save model.state_dict()."
        )
    _warn_of_unsaved_plugins(strategy)
    contents = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "strategy": type(strategy).__name__,
        "random": random_state(),
        "extra": extra or {},
        "forgetting": {name: vars(record) for name, record in _forgetting_records(strategy).items()},
        **capture_state(strategy),
    }
    with atomic_path(path) as draft:
        with draft.open("wb") as file:
            torch.save(contents, file)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(draft):
            raise ValueError(f"Cannot save {unsafe[0]}: a checkpoint holds tensors and plain values only.")


def load_checkpoint(strategy: Any, path: FilePath) -> dict[str, Any]:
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
    for name, record in _forgetting_records(strategy).items():
        vars(record).update(contents["forgetting"].get(name, {}))
    set_random_state(contents["random"])
    return contents["extra"]


def read_extra(path: FilePath) -> dict[str, Any]:
    """The `extra` values of a checkpoint, without a strategy."""
    return _read(path)["extra"]


def _read(path: FilePath) -> dict[str, Any]:
    name = os.fspath(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():
                raise zipfile.BadZipFile(f"{member} fails its checksum")
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, RuntimeError) as error:
        raise ValueError(f"{name} is truncated, damaged or not a checkpoint ({error}).") from error
    except pickle.UnpicklingError as error:
        raise ValueError(f"{name} holds Python objects, so it was not written by save_checkpoint.") from error
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise ValueError(f"{name} was not written by avalanche_nice.save_checkpoint.")
    if contents["version"] > FORMAT_VERSION:
        raise ValueError(
            f"{name} has format version {contents['version']}, newer than this release's "
            f"{FORMAT_VERSION}; upgrade avalanche_nice."
        )
    return contents


def _forgetting_records(strategy: Any) -> dict[str, Forgetting]:
    """The accuracies that Avalanche's forgetting and backward transfer metrics compare later ones with."""
    records = {
        type(metric).__name__: getattr(metric, "forgetting", None) for metric in strategy.evaluator.metrics
    }
    return {name: record for name, record in records.items() if isinstance(record, Forgetting)}


def _stand_in(strategy: Any) -> Any:
    """A copy to try the file on. It shares the plugins that loading leaves alone, such as loggers."""
    untouched = [
        plugin
        for plugin in strategy.plugins
        if not hasattr(plugin, "state_dict") and not isinstance(plugin, Clock | LRSchedulerPlugin)
    ]
    return copy.deepcopy(strategy, {id(plugin): plugin for plugin in untouched})


def _warn_of_unsaved_plugins(strategy: Any) -> None:
    for plugin in strategy.plugins:
        is_stock = type(plugin).__module__.startswith("avalanche.training.plugins")
        is_covered = isinstance(plugin, Clock | EarlyStoppingPlugin | EvaluationPlugin | LRSchedulerPlugin)
        if is_stock and not is_covered:
            warnings.warn(
                f"{type(plugin).__name__} has no state_dict, so what it remembers is not in the checkpoint.",
                stacklevel=3,
            )
