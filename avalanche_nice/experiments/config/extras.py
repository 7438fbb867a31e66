"""Giving a strategy of any class the keys `augment`, `scheduler`, `plugins` and `precision`."""

from typing import Any

import avalanche.training.plugins as stock
from avalanche.core import BasePlugin
from avalanche.training.templates import SupervisedTemplate

from avalanche_nice.experiments.config.schema import Training, suggestion
from avalanche_nice.strategies.recipe import Recipe
from avalanche_nice.training.augmentation.pipeline import Augmentation
from avalanche_nice.training.settings import name_and_arguments

_REFUSED = {
    "EarlyStoppingPlugin": "needs a validation stream, which a run does not have; tune `epochs` instead",
    "LRSchedulerPlugin": "needs a scheduler object; use the key `scheduler`",
    "EvaluationPlugin": "is set by the run",
    "GenerativeReplayPlugin": "needs a generator, which only Python can give",
    "TrainGeneratorAfterExpPlugin": "needs a generator, which only Python can give",
}
# A config can name nothing else, so it never chooses a module to import.
PLUGINS = {
    name: kind
    for name, kind in vars(stock).items()
    if isinstance(kind, type) and issubclass(kind, BasePlugin) and kind.__module__.startswith(stock.__name__)
}
# These run stored samples through the model in passes of their own.
_REPLAYING_APART = (stock.AGEMPlugin, stock.GEMPlugin, stock.MIRPlugin, stock.RARPlugin)


def make_plugin(section: dict[str, Any]) -> BasePlugin:
    given, arguments = name_and_arguments("plugins", section)
    by_key = {_key(name): name for name in PLUGINS}
    if (name := by_key.get(_key(given))) is None:
        usable = [key for key, name in by_key.items() if name not in _REFUSED]
        raise ValueError(f"{given!r} is not in avalanche.training.plugins; {suggestion(given, usable)}")
    if name in _REFUSED:
        raise ValueError(f"plugins: {name} {_REFUSED[name]}.")
    try:
        return PLUGINS[name](**arguments)
    except (TypeError, ValueError, AssertionError) as error:
        raise ValueError(f"Plugin {name} cannot be built from {arguments}: {error}") from error


def build_with_extras(
    kind: type, training: Training, augment: Augmentation | None, keywords: dict[str, Any]
) -> SupervisedTemplate:
    """`augment` is the training's, made for the data."""
    extras = training.model_dump(include={"scheduler", "precision"}) | (
        {"augment": augment} if augment else {}
    )
    is_foreign = not issubclass(kind, Recipe)
    if extras and is_foreign:
        if not issubclass(kind, SupervisedTemplate):
            raise ValueError(f"{kind.__name__} has no supervised training step to apply {min(extras)} to.")
        kind = type(kind.__name__, (Recipe, kind), {})
    plugins = [*map(make_plugin, training.plugins), *keywords["plugins"]]
    strategy = kind(**keywords | extras | {"plugins": plugins})
    apart = [each for each in strategy.plugins if type(each) in _REPLAYING_APART]
    if augment and (apart or (is_foreign and hasattr(strategy, "replay_loader"))):
        name = type(apart[0] if apart else strategy).__name__
        raise ValueError(
            f"augment cannot reach the samples that Avalanche's {name} replays. "
            "Set augment: [] for this method, or use the method er, der or agem."
        )
    return strategy


def _key(name: str) -> str:
    """ewc, EWC and EWCPlugin are one name."""
    return name.lower().removesuffix("plugin").replace("_", "").replace("-", "")
