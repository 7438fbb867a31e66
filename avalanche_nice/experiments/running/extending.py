"""Teaching a saved run new classes, without its old data."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from avalanche_nice.data.examples import Examples
from avalanche_nice.data.sources import load_source
from avalanche_nice.data.splits import split_new_data
from avalanche_nice.data.summary import DataSummary
from avalanche_nice.experiments.running.saved import SavedRun
from avalanche_nice.experiments.stream import ScaledRows, Stream
from avalanche_nice.experiments.terminal import show
from avalanche_nice.nice.growth import SPARE_SHARE
from avalanche_nice.strategies.nice import NICE
from avalanche_nice.training.checks import count_outputs


def learn(saved: SavedRun, new_data: Path, test_data: Path | None = None) -> pd.DataFrame | None:
    """Train on `new_data`, as one episode unless `data.episodes` says otherwise.

    With test data, of its own or inside `new_data`, return each class's accuracy before and after.
    """
    settings = saved.run.data.model_copy(
        update={
            "source": str(new_data.absolute()),
            "test": str(test_data) if test_data else None,
            "episodes": saved.run.data.episodes or 1,
        }
    )
    old = saved.class_names
    source = load_source(settings, like=saved.input_format, learned=old)
    split = split_new_data(source, settings, saved.run.seed, old)
    for part in source.parts:
        saved.scaling.check(part, part.name)
    summary, taught = DataSummary.of(source, split), split.class_names
    show(summary.lines())
    if (known := [name for name in taught if name in old]) and not saved.strategy.allows_returning_classes:
        raise ValueError(
            f"{saved.run.method} has already learned class {known[0]!r} and cannot learn it twice. "
            f"Remove it from {new_data}, or list the new classes in data.episodes."
        )
    names = [*old, *(name for name in taught if name not in old)]
    # New categories have taken spare inputs.
    input_format = replace(saved.input_format, columns=source.train.columns)
    stream = Stream.of(replace(split, test=None), names, input_format, saved.scaling)
    before = None if source.test is None else _accuracy_by_class(saved, source.test)
    _make_room(saved, len(names), len(split.episodes), stream.train)
    for experience in stream.benchmark().train_stream:
        saved.strategy.train(experience)
    saved.class_names, saved.input_format = names, input_format
    saved.later_data.append(summary)
    if source.test is None or before is None:
        return None
    table = pd.DataFrame({"before": before, "after": _accuracy_by_class(saved, source.test)})
    return table.assign(change=table["after"] - table["before"]).reindex(names).dropna(subset="after")


def _make_room(saved: SavedRun, n_classes: int, n_episodes: int, train: ScaledRows) -> None:
    strategy = saved.strategy
    if isinstance(strategy, NICE):
        strategy.grow_outputs(n_classes)
        # The saved episodes may have used up a layer. A user's own model may be unable to grow.
        if saved.run.model.is_built_in and saved.run.keywords.get("max_growth") is None:
            strategy.learner.growth.max_growth = 1 + SPARE_SHARE * (
                len(strategy.episode_classes) + n_episodes
            )
    n_outputs = count_outputs(strategy.model, train[0][0].unsqueeze(0).to(strategy.device))
    if n_outputs < n_classes:
        raise ValueError(
            f"The model has {n_outputs} outputs for {n_classes} classes, and {saved.run.method} cannot add "
            "any. Use nice, or keep spare outputs from the start with model.outputs."
        )


def _accuracy_by_class(saved: SavedRun, test: Examples) -> pd.Series:
    is_right = saved.classify(test.inputs)["label"] == test.labels
    return (100 * is_right.groupby(test.labels).mean()).reindex(saved.class_names)
