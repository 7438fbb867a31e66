"""From a method's name and settings to a strategy."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from avalanche.core import BasePlugin
from avalanche.logging import BaseLogger
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import BaseTemplate, SupervisedTemplate
from torch import nn

from avalanche_nice.baselines import BASELINES, OWN_DEFAULTS, ColourViews
from avalanche_nice.experiments.config.extras import build_with_extras
from avalanche_nice.experiments.config.files import lineage, merged
from avalanche_nice.experiments.config.schema import Config, Training, suggestion, validated
from avalanche_nice.models.recipe import find
from avalanche_nice.nice.learner import LEAST_STEPS
from avalanche_nice.serving.settings import make_criterion, make_optimizer
from avalanche_nice.training.augmentation.pipeline import Augmentation
from avalanche_nice.training.settings import checked_setting

STRATEGIES = {
    "nice": "avalanche_nice.strategies.nice:NICE",
    "nice-logistic": "avalanche_nice.strategies.nice:NICE",
    "sleep": "avalanche_nice.strategies.sleep:Sleep",
    **{name: f"{kind.__module__}:{kind.__name__}" for name, kind in BASELINES.items()},
}
EVAL_BATCH_SIZE = 256

# These beat the config's shared keys, and yield to the method's own settings.
_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "nice-logistic": {"detector": "logistic"},
    **OWN_DEFAULTS,
}
_SET_BY_THE_RUN = {
    *("self", "model", "optimizer", "criterion", "train_mb_size", "train_epochs"),
    *("device", "plugins", "evaluator", "eval_every", "peval_mode"),
}


def method_settings(config: Config, method: str) -> tuple[str, Training, dict[str, Any]]:
    """The method's strategy name, its training settings, and the keywords of its constructor."""
    own: dict[str, Any] = {}
    for strategy in lineage(method, config.settings):
        own = merged(config.settings.get(strategy, {}), own)
    own.pop("based_on", None)
    given = {key: getattr(config, key) for key in Training.model_fields}
    values = given | _OWN_DEFAULTS.get(strategy, {}) | own
    if "epochs" not in config.model_fields_set | own.keys() and "least_steps" in keywords_of(strategy):
        values.setdefault("least_steps", LEAST_STEPS)
    shared = {key: values.pop(key) for key in Training.model_fields}
    where = f"Settings of {method}"
    return strategy, validated(Training, shared, where), checked_keywords(strategy, values, where)


def strategy_class(strategy: str) -> type:
    found = find(STRATEGIES.get(strategy, strategy), "method", list(STRATEGIES))
    if not (isinstance(found, type) and issubclass(found, BaseTemplate)):
        raise ValueError(f"Method {strategy} is not an Avalanche strategy class.")
    return found


def keywords_of(strategy: str) -> dict[str, inspect.Parameter]:
    """The constructor's parameters, with those that it hands to its bases through **kwargs."""
    keywords: dict[str, inspect.Parameter] = {}
    for base in strategy_class(strategy).__mro__[:-1]:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
            keywords = {each.name: each for each in named} | keywords
            if not any(each.kind == each.VAR_KEYWORD for each in parameters):
                break
    return keywords


def checked_keywords(strategy: str, values: Mapping[str, Any], where: str) -> dict[str, Any]:
    parameters = {name: each for name, each in keywords_of(strategy).items() if name not in _SET_BY_THE_RUN}
    checked = dict(values)
    for key, value in values.items():
        if key not in parameters:
            hint = suggestion(str(key), [*Training.model_fields, *parameters])
            raise ValueError(f"{where}: unknown key {key!r}; {hint}")
        if (key, value) != ("last_episode", "final"):
            try:
                checked[key] = checked_setting(key, value, parameters[key].annotation)
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from error
    return checked


def build_strategy(
    strategy: str,
    training: Training,
    keywords: Mapping[str, Any],
    model: nn.Module,
    device: str = "cpu",
    plugins: Sequence[BasePlugin] = (),
    augment: Augmentation | None = None,
) -> SupervisedTemplate:
    offered = {
        "optimizer": make_optimizer(training, model.to(device)),
        "criterion": make_criterion(training),
        "train_mb_size": training.batch_size,
        "train_epochs": training.epochs,
        "eval_mb_size": EVAL_BATCH_SIZE,
        "device": device,
        "plugins": list(plugins),
        # It only gathers what the strategy publishes; the run does its own scoring and logging.
        "evaluator": EvaluationPlugin(loggers=[BaseLogger()], collect_all=False),
    }
    criterion = keywords_of(strategy).get("criterion")
    # A method with a default loss of its own keeps it.
    has_default = criterion is None or criterion.default is not criterion.empty
    if training.label_smoothing:
        if criterion is None or (
            has_default and not isinstance(criterion.default, nn.CrossEntropyLoss | None)
        ):
            raise ValueError("it has a loss of its own, so set label_smoothing: 0 for this method.")
    elif training.loss == "cross-entropy" and has_default:
        del offered["criterion"]
    try:
        if isinstance(keywords.get("views"), dict):
            keywords = {**keywords, "views": ColourViews(**keywords["views"])}
        return build_with_extras(
            strategy_class(strategy), training, augment, {"model": model, **offered, **keywords}
        )
    except TypeError as error:
        raise ValueError(f"Method {strategy} cannot be built from {dict(keywords)}: {error}") from error
