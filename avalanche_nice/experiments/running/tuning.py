"""Searching a method's settings on validation data: the NICE supplement's grid (A.4), or evolution.

Every trial is a run of an ordinary sweep, and the search is seeded. So a search that is started again
meets its finished runs in the same order and goes on where it stopped.
"""

import copy
import itertools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from avalanche_nice.experiments.config.methods import method_settings
from avalanche_nice.experiments.config.plan import plan_runs
from avalanche_nice.experiments.config.schema import Config, Range
from avalanche_nice.experiments.running import folder
from avalanche_nice.experiments.running.sweep import Execution, sweep
from avalanche_nice.training.files import write_keeping_earlier

VALIDATION_FRACTION = 0.1
MOST_GRID_POINTS = 10_000
DEFAULT_SPACES: dict[str, "Space"] = {
    "grid": {"lr": [0.001, 0.005, 0.01, 0.05], "batch_size": [32, 128], "epochs": [10, 40]},
    "evolution": {
        "lr": Range(low=1e-4, high=0.1, log=True),
        "batch_size": [8, 16, 32, 64, 128],
        "epochs": [10, 20, 40],
    },
}

Space = dict[str, list[Any] | Range]
Changes = dict[str, Any]


@dataclass(frozen=True)
class Search:
    """The paper tunes on seed 0 at budget x2. `trials` and `population` are for evolution."""

    kind: str = "grid"
    seeds: tuple[int, ...] = (0,)
    budgets: tuple[float, ...] = (2,)
    trials: int = 40
    population: int = 8


@dataclass(frozen=True)
class Trial:
    """One point of a search: a method's changed settings, and their validation accuracy."""

    method: str
    changes: Changes
    accuracy: float
    error: str | None


def tune(config: Config, search: Search, out: Path, execution: Execution) -> list[Trial]:
    """Write trials.csv and tuned.yaml, and return each method's best trial."""
    data = config.data.model_copy(
        update={"validation_fraction": config.data.validation_fraction or VALIDATION_FRACTION}
    )
    scored = config.model_copy(update={"data": data, "seeds": [*search.seeds], "budgets": [*search.budgets]})
    for method in config.search:
        method_settings(config, method)
    spaces = {method: config.search.get(method, DEFAULT_SPACES[search.kind]) for method in config.methods}
    for method, space in spaces.items():
        # A mistake in the last method's space should not wait for the other searches.
        corners = _with_variants(scored, method, [{}, *_corners(space, search.kind)])
        plan_runs(corners, execution.device, show_data=method == config.methods[0])
    trials, best, settings = [], [], dict(config.settings)
    for method, space in spaces.items():
        evaluate = partial(_evaluate, scored, method, out, execution)
        # The config's own settings compete too, and win a tie.
        own = (
            evaluate([{}, *_grid(space)])
            if search.kind == "grid"
            else [*evaluate([{}]), *_evolve(space, search, evaluate)]
        )
        trials += own
        best.append(max(own, key=lambda trial: (trial.error is None, trial.accuracy)))
        if best[-1].error is not None:
            write_keeping_earlier(out, {"trials.csv": _as_csv(trials)})
            raise ValueError(f"Every trial of {method} failed; the first: {best[-1].error}")
        chosen = _applied(config, method, best[-1].changes)
        changed = {key.split(".")[0] for key in best[-1].changes}
        settings[method] = settings.get(method, {}) | {key: chosen[key] for key in sorted(changed)}
    # The tuned config is for the test set, however the search was scored.
    values = config.model_dump(mode="json", exclude_unset=True, exclude={"data": {"validation_fraction"}})
    values["settings"] = {method: own for method, own in settings.items() if own}
    tuned = yaml.safe_dump(values, sort_keys=False, default_flow_style=None)
    write_keeping_earlier(out, {"trials.csv": _as_csv(trials), "tuned.yaml": tuned})
    return best


def describe(changes: Changes) -> str:
    return " ".join(f"{key}={value}" for key, value in changes.items())


def _grid(space: Space) -> list[Changes]:
    lists = [values for values in space.values() if isinstance(values, list)]
    points = list(itertools.islice(itertools.product(*lists), MOST_GRID_POINTS + 1))
    if len(lists) < len(space) or len(points) > MOST_GRID_POINTS:
        raise ValueError(
            f"A grid takes lists of values with at most {MOST_GRID_POINTS} combinations, which "
            f"{', '.join(space)} are not; use --search evolution."
        )
    return [dict(zip(space, point, strict=True)) for point in points]


def _corners(space: Space, kind: str) -> Iterator[Changes]:
    if kind == "grid":
        _grid(space)
    for key, values in space.items():
        if isinstance(values, Range) and not (
            values.low <= values.high and (values.low > 0 or not values.log)
        ):
            raise ValueError(f"The search range of {key} needs low <= high, and low > 0 if log is true.")
        yield from (
            {key: value} for value in (values if isinstance(values, list) else (values.low, values.high))
        )


def _evolve(
    space: Space, search: Search, evaluate: Callable[[list[Changes]], list[Trial]]
) -> Iterator[Trial]:
    """A generation at a time, so that its runs can go in parallel without changing the search."""
    import optuna

    def draw(trial: optuna.Trial, key: str, values: list[Any] | Range) -> Any:
        if isinstance(values, list):
            return values[trial.suggest_categorical(key, range(len(values)))]
        if isinstance(values.low, int) and isinstance(values.high, int):
            return trial.suggest_int(key, values.low, values.high, log=values.log)
        return float(f"{trial.suggest_float(key, values.low, values.high, log=values.log):.4g}")

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.NSGAIISampler(population_size=search.population, seed=0)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for first in range(0, search.trials, search.population):
        asked = [study.ask() for _ in range(min(search.population, search.trials - first))]
        generation = evaluate(
            [{key: draw(each, key, values) for key, values in space.items()} for each in asked]
        )
        for each, trial in zip(asked, generation, strict=True):
            study.tell(each, trial.accuracy)
        yield from generation


def _evaluate(
    config: Config, method: str, out: Path, execution: Execution, points: list[Changes]
) -> list[Trial]:
    """A trial's accuracy is its mean over seeds and budgets, or 0 if a run fails."""
    records = sweep(
        plan_runs(_with_variants(config, method, points), execution.device, show_data=False), out, execution
    )
    trials = []
    for changes in points:
        own = [record for record in records if record["method"] == _variant_name(config, method, changes)]
        error = next((record["error"] for record in own if "history" not in record), None)
        accuracy = 0 if error else statistics.mean(record["history"][-1]["accuracy"] for record in own)
        trials.append(Trial(method, changes, accuracy, error))
    return trials


def _with_variants(config: Config, method: str, points: list[Changes]) -> Config:
    variants = {
        _variant_name(config, method, changes): _applied(config, method, changes) for changes in points
    }
    return config.model_copy(update={"methods": list(variants), "settings": config.settings | variants})


def _variant_name(config: Config, method: str, changes: Changes) -> str:
    """A point that changes nothing shares the run of the config's own settings."""
    is_same = _applied(config, method, changes) == _applied(config, method, {})
    return method if is_same else f"{method} {describe(changes)}"


def _applied(config: Config, method: str, changes: Changes) -> dict[str, Any]:
    """All the method's settings after `changes`, whose keys may reach into mappings and lists with dots."""
    strategy, training, keywords = method_settings(config, method)
    settings = copy.deepcopy({"based_on": strategy, **training.model_dump(), **keywords})
    for key, value in changes.items():
        *path, last = (int(part) if part.isdecimal() else part for part in key.split("."))
        holder: Any = settings
        try:
            for part in path:
                holder = holder[part]
            holder[last] = value
        except (LookupError, TypeError) as error:
            raise ValueError(
                f"search.{method}.{key} needs that list or mapping in settings.{method}."
            ) from error
    return settings


def _as_csv(trials: list[Trial]) -> str:
    rows = [
        {
            "method": each.method,
            "validation_accuracy": each.accuracy,
            "changes": describe(each.changes),
            "error": each.error,
        }
        for each in trials
    ]
    return folder.spreadsheet_csv(pd.DataFrame(rows))
