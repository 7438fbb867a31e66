"""Teaching a saved run new classes, without its old data."""

from pathlib import Path

import numpy as np
import pandas as pd

from avalanche_nice.data.examples import Examples, check_no_lookalikes, in_natural_order
from avalanche_nice.data.sources import load_source
from avalanche_nice.experiments.running.saved import SavedRun
from avalanche_nice.experiments.stream import ScaledRows, Stream, plan_episodes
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
    source = load_source(settings, like=saved.input_format)
    episodes = plan_episodes(in_natural_order(set(source.train.labels)), settings, saved.run.seed)
    taught, old = [name for classes in episodes for name in classes], saved.class_names
    if (known := [name for name in taught if name in old]) and not saved.strategy.allows_returning_classes:
        raise ValueError(
            f"{saved.run.method} has already learned class {known[0]!r} and cannot learn it twice. "
            f"Remove it from {new_data}, or list the new classes in data.episodes."
        )
    names = [*old, *(name for name in taught if name not in old)]
    check_no_lookalikes(names)
    if source.test is not None and not set(source.test.labels) & set(names):
        raise ValueError(f"The test data has none of the classes {', '.join(names[:30])}.")
    rows = np.flatnonzero(pd.Series(source.train.labels).isin(taught))
    train = ScaledRows(source.train, rows, names, saved.scaling)
    labels = [[names.index(name) for name in classes] for classes in episodes]
    before = None if source.test is None else _accuracy_by_class(saved, source.test)
    _make_room(saved, len(names), len(episodes), train)
    for experience in (
        Stream(train, train, labels, names, saved.input_format, saved.scaling).benchmark().train_stream
    ):
        saved.strategy.train(experience)
    saved.class_names = names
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
