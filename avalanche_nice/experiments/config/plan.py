"""Resolving a config into runs, each of which holds all that its result depends on."""

import hashlib
import inspect
import json
import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from avalanche.core import BasePlugin
from avalanche.training.templates import SupervisedTemplate
from pydantic import BaseModel, ConfigDict
from torch import nn

from avalanche_nice.data.examples import Source
from avalanche_nice.data.settings import LOCATION_KEYS, DataSettings
from avalanche_nice.data.sources import load_source
from avalanche_nice.data.standard.readers import GENERATED
from avalanche_nice.data.summary import DataSummary
from avalanche_nice.experiments.config.budgets import memory_keywords
from avalanche_nice.experiments.config.methods import STRATEGIES, build_strategy, keywords_of, method_settings
from avalanche_nice.experiments.config.schema import Config, Training, suggestion
from avalanche_nice.experiments.published import has_papers_form
from avalanche_nice.experiments.scenarios import Scenario
from avalanche_nice.experiments.stream import Stream, make_stream
from avalanche_nice.experiments.terminal import show
from avalanche_nice.models.recipe import ModelRecipe, find
from avalanche_nice.serving.model import Description
from avalanche_nice.serving.settings import make_augmentation, pixel_statistics
from avalanche_nice.training.checks import check_labels, count_outputs

# They train only for being scored, on all data or on a memory, so batches would just repeat that work.
_NEVER_ONLINE = ("joint", "gdumb")
_last_loaded: dict[str, Source] = {}


class Trace(BaseModel):
    """Score episode 1 after `every` updates, in the first `epochs` of each episode."""

    every: int
    epochs: int


class Run(BaseModel):
    """`budget` is 0 for a method without a memory. `keywords` go to the strategy's constructor."""

    model_config = ConfigDict(frozen=True)

    dataset: str
    method: str
    budget: float
    seed: int
    strategy: str
    keywords: dict[str, Any]
    training: Training
    model: ModelRecipe
    data: DataSettings
    data_digest: str | None
    code_digest: str
    device_type: str
    paper: str | None
    trace: Trace | None = None
    data_summary: DataSummary | None = None
    scenario: Scenario = Scenario()

    @property
    def data_key(self) -> str:
        generator = self.data.source if self.data_digest is None else None
        data = self.data.model_dump(exclude=LOCATION_KEYS) | self.scenario.model_dump(exclude_defaults=True)
        return _digest([data, self.data_digest, generator])

    @property
    def settings_key(self) -> str:
        """Equal for runs that differ in their seed alone."""
        settings = self.model_dump(exclude={"seed", "data", "data_summary", "paper", "scenario"})
        return _digest([settings, self.data_key])

    @property
    def name(self) -> str:
        """A folder name that is safe whatever the data set and the method are called."""
        words = [re.sub(r"[^A-Za-z0-9]+", "-", text)[:40].strip("-") for text in (self.dataset, self.method)]
        budget = f"x{self.budget:g}" if self.budget else ""
        return "_".join(filter(None, [*words, budget, f"seed{self.seed}", self.settings_key[:12]]))

    def stream(self, device: str = "cpu") -> Stream:
        source = _last_loaded.get(self.data_digest or "") or _load(self.data, self.seed, device)
        if self.data_digest not in (None, source.digest):
            raise ValueError(f"{self.data.source} changed after the sweep began; run the command again.")
        scenario = self.scenario
        if self.strategy in _NEVER_ONLINE:
            scenario = scenario.model_copy(update={"online_batch": None})
        return make_stream(source, self.data, self.seed, self.strategy == "joint", scenario)

    def build(
        self,
        model: nn.Module,
        data: Stream | Description,
        device: str = "cpu",
        plugins: Sequence[BasePlugin] = (),
    ) -> SupervisedTemplate:
        augment = make_augmentation(self.training, data.input_format, data.scaling)
        return build_strategy(self.strategy, self.training, self.keywords, model, device, plugins, augment)


def plan_runs(config: Config, device: str = "cpu", show_data: bool = True) -> list[Run]:
    """One run for each method, budget and seed. What can be checked without training is checked here."""
    for method, own in config.settings.items():
        if method not in STRATEGIES and ":" not in method and "based_on" not in own:
            hint = suggestion(method, [*STRATEGIES])
            raise ValueError(f"settings.{method} is for no known method and has no based_on; {hint}")
    settings = {method: method_settings(config, method) for method in config.methods}
    source = _load(config.data, config.seeds[0], device)
    stream = make_stream(source, config.data, config.seeds[0], scenario=config.stream)
    summary = None if source.is_standard else DataSummary.of(source, stream.split)
    if summary and show_data:
        show(summary.lines())
    recipe = config.model.resolved(stream.input_format.shape, len(stream.class_names))
    model = recipe.build(stream.input_format.shape)
    check_labels(range(len(stream.class_names)), count_outputs(model, stream.example))
    is_validation = config.data.validation_fraction > 0
    matches_paper = not config.stream.suffix and has_papers_form(
        config.paper, stream.input_format.shape, stream.episodes
    )
    common: dict[str, Any] = {
        "dataset": (config.name or Path(config.data.source).stem)
        + config.stream.suffix
        + "-validation" * is_validation,
        "model": recipe,
        "data": config.data,
        "scenario": config.stream,
        "data_summary": summary,
        "data_digest": None if config.data.source in GENERATED else source.digest,
        "device_type": torch.device(device).type,
        "paper": config.paper if matches_paper and not is_validation else None,
    }
    runs = []
    for method, (strategy, training, keywords) in settings.items():
        has_memory = bool(keywords_of(strategy).keys() & {"mem_size", "memory_per_class"})
        for budget in config.budgets if has_memory else [0]:
            run = Run(
                method=method,
                budget=budget,
                seed=config.seeds[0],
                strategy=strategy,
                keywords=_completed(strategy, keywords, budget, config, model, stream),
                training=training,
                code_digest=_code_digest(strategy, recipe.name),
                **common,
            )
            try:
                built = run.build(recipe.build(stream.input_format.shape), stream)
                if training.augment:
                    built.augment.check(stream.example)
                _check_fit(run, built)
            except ValueError as error:
                raise ValueError(f"Settings of {method}: {error}") from error
            runs += [run.model_copy(update={"seed": seed}) for seed in config.seeds]
    # Seed by seed, so that an unfinished sweep already compares all methods.
    return sorted(runs, key=lambda run: config.seeds.index(run.seed))


def version_of(package: str) -> str:
    return str(getattr(import_module(package), "__version__", "unknown"))


def _completed(
    strategy: str, own: dict[str, Any], budget: float, config: Config, model: nn.Module, stream: Stream
) -> dict[str, Any]:
    """The method's keywords, with those that follow from the budget and the stream."""
    accepted, sample_bytes = keywords_of(strategy), stream.input_format.sample_bytes
    known = {"sample_bytes": sample_bytes, "n_experiences": len(stream.episodes)}
    if is_online := config.stream.online_batch is not None:
        known["reservoir"] = True
    keywords = {key: value for key, value in known.items() if key in accepted} | own
    if keywords.get("last_episode") == "final":
        keywords["last_episode"] = None if is_online else stream.count_tests(len(stream.episodes))
    if keywords.get("views") == "colour":
        if not stream.input_format.is_image or stream.input_format.shape[0] != 3:
            raise ValueError(
                "views: colour needs RGB images with 8-bit pixels; leave it out to use crops alone."
            )
        keywords["views"] = pixel_statistics(stream.input_format, stream.scaling)
    return keywords | memory_keywords(strategy, own, budget, config.memory_per_class, model, stream)


def _check_fit(run: Run, strategy: SupervisedTemplate) -> None:
    """Refuse a method that would fail or mislead in the middle of this stream."""
    is_online = run.scenario.online_batch and run.strategy not in _NEVER_ONLINE
    if run.scenario.repeats_classes and not getattr(strategy, "allows_returning_classes", True):
        raise ValueError("it cannot learn a class twice, as this stream asks. Leave it out with --methods.")
    if is_online and getattr(strategy, "needs_whole_episodes", False):
        raise ValueError(
            "it must know where episodes end, which online batches hide. Leave it out with --methods."
        )
    if is_online and run.training.scheduler:
        raise ValueError("a scheduler would start anew with each online batch; remove it.")


def _load(settings: DataSettings, seed: int, device: str) -> Source:
    """The latest data is kept under its digest, so that a process reads it once for all its runs."""
    _last_loaded.clear()
    # A cluster's login node may lack the GPUs that its jobs get.
    device = device if settings.has_backbone and torch.cuda.is_available() else "cpu"
    source = load_source(settings.model_copy(update={"device": device}), seed)
    _last_loaded[source.digest] = source
    return source


def _code_digest(*names: str) -> str:
    """Changes with this package's version, and with the file of a user's own strategy or model."""
    modules = [inspect.getmodule(find(name, "class", [])) for name in names if ":" in name]
    files = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
    return _digest(
        [version_of("avalanche_nice"), *(file.read_bytes().hex() for file in files if file.is_file())]
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
