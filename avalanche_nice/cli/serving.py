"""What the commands of `classifiers.py` do. Only the run of a method other than NICE imports Avalanche."""

import sys
from argparse import Namespace
from functools import reduce
from pathlib import Path
from typing import Any

import pandas as pd

from avalanche_nice.cli import options
from avalanche_nice.data.examples import Examples, Source, check_no_lookalikes, label_names
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.sources import load_source, read_unlabelled
from avalanche_nice.data.splits import Split, split_new_data
from avalanche_nice.data.summary import DataSummary
from avalanche_nice.experiments.config.files import merged, parse_override
from avalanche_nice.experiments.config.schema import validated
from avalanche_nice.experiments.reporting.tables import as_text, rounded
from avalanche_nice.experiments.running.folder import spreadsheet_csv
from avalanche_nice.experiments.terminal import printable, show
from avalanche_nice.serving import answers, portable
from avalanche_nice.serving.files import read_contents
from avalanche_nice.serving.model import KEPT_DATA_KEYS, Model
from avalanche_nice.serving.nice_model import NICEModel, as_classifier
from avalanche_nice.serving.settings import Settings
from avalanche_nice.training.files import check_new, new_path

# The training file's conventions only settle what a later file leaves open.
_LATER_KEYS = {
    *KEPT_DATA_KEYS,
    *("root", "label_column", "decimal", "date_order", "check_range", "episodes", "class_order", "backbone"),
}
_FIRST_KEYS = {*_LATER_KEYS, "ignore_columns", "text_columns", "image_size", "normalize", "options"}
_MOST_CONFUSIONS = 5


def train(arguments: Namespace) -> None:
    check_new(arguments.out)
    changes, device = _changes(arguments), options.device_of(arguments)
    data = _data_settings({"source": "", "backbone": arguments.backbone}, changes, _FIRST_KEYS, device)
    settings = validated(Settings, _with_exact_epochs(changes), "--set")
    source, split = _lesson(arguments, data, None, settings.seed)
    summary = _shown(source, split)
    model = NICEModel.trained(split, settings, _located(data, arguments), device)
    model.about.history.append(summary)
    _write(model, arguments.out)
    if source.test is not None:
        _print_scores(model, source.test)
    print(f"Wrote {arguments.out}: {len(model.class_names)} classes.")


def learn(arguments: Namespace) -> None:
    saved = arguments.saved
    out = arguments.out or saved.with_name(f"{saved.stem}+{arguments.data.absolute().stem}.pt")
    model = _open(arguments, out)
    n_old = len(model.class_names)
    source, split = _lesson(arguments, model.about.data, model, 0)
    summary = _shown(source, split)
    before = None if source.test is None else _accuracy(model, source.test)
    model.learn(split)
    model.about.history.append(summary)
    after = None if source.test is None else _accuracy(model, source.test)
    _write(model, out)
    if before is not None and after is not None:
        table = pd.DataFrame({"before": before, "after": after, "change": after - before})
        table = table.reindex(model.class_names).dropna(subset="after")
        print(f"Accuracy (%)\n{as_text(rounded(table.reset_index()))}\n")
    print(f"Wrote {out}: {len(model.class_names)} classes, {len(model.class_names) - n_old} of them new.")


def forget(arguments: Namespace) -> None:
    model = _open(arguments, arguments.out)
    model.forget([_as_name(model, each) for each in arguments.classes])
    _write(model, arguments.out)
    print(f"Wrote {arguments.out}: {len(model.class_names)} classes.")


def rename(arguments: Namespace) -> None:
    model = _open(arguments, arguments.out)
    model.rename(_as_name(model, arguments.old), label_names([arguments.new])[0])
    _write(model, arguments.out)
    print(f"Wrote {arguments.out}: {len(model.class_names)} classes.")


def evaluate(arguments: Namespace) -> None:
    model = _open(arguments)
    source = load_source(
        _located(model.about.data, arguments), 0, model.about.input_format, model.class_names
    )
    scored = source.parts[-1]
    check_no_lookalikes(set(scored.labels), model.class_names)
    show(
        [
            f"Data: {scored.name}, labelled by {scored.label_origin}",
            *(f"Note: {each}" for each in source.notes),
        ]
    )
    _print_scores(model, scored)


def predict(arguments: Namespace) -> None:
    model, tables = _open(arguments), []
    for path, examples in read_unlabelled(arguments.files, model.about.data, model.about.input_format):
        for note in examples.notes:
            print(printable(f"note: {note}"), file=sys.stderr)
        table = answers.predictions(model, examples, arguments.top)
        table["known"] = table["known"].map({True: "true", False: "false"})
        table.insert(0, "file", str(path) if path else examples.labels)
        table.insert(1, "sample", table.index + 1 if path else 1)
        tables.append(table)
    sys.stdout.write(spreadsheet_csv(pd.concat(tables, ignore_index=True)))


def export(arguments: Namespace) -> None:
    out = arguments.out or arguments.saved.with_suffix(".pt2")
    model = _open(arguments, out)
    pipeline, companions = portable.export(model, out, arguments.known)
    inputs = [
        f"unscaled float32 (batch, {', '.join(map(str, example.shape[1:]))})" if name == "x" else name
        for name, example in pipeline.examples().items()
    ]
    outputs = " and ".join(pipeline.output_names)
    print(f"Wrote {out}: {', '.join(inputs)} in, {len(model.class_names)} {outputs} out.")
    for path in companions:
        print(f"Its weights are in {path}; keep the two together, under these names.")


def _open(arguments: Namespace, out: Path | None = None) -> Model:
    """The saved model with the changes of --set, once it is clear that `out` can be written."""
    path, changes = arguments.saved, _changes(arguments)
    if out:
        check_new(out, path.stat().st_size)
    device = options.device_of(arguments) if "device" in arguments else "cpu"
    own = {key: value for key, value in changes.items() if key != "data"}
    model: Model
    if contents := as_classifier(read_contents(path), path):
        if "model" in own:
            raise ValueError("--set model does not apply to a saved model, whose network is fixed.")
        settings = validated(Settings, merged(contents["settings"], _with_exact_epochs(own)), "--set")
        model = NICEModel.restore(
            contents | {"settings": settings.model_dump()}, path, device, arguments.trust
        )
    else:
        from avalanche_nice.experiments.running.saved import SavedRun

        model = SavedRun.open(path, device, arguments.trust, own)
    model.about.data = _data_settings(
        model.about.data.model_dump(include=KEPT_DATA_KEYS), changes, _LATER_KEYS, device
    )
    if model.about.data.backbone is not None:
        model.use_backbone(model.about.data.backbone)
    return model


def _changes(arguments: Namespace) -> dict[str, Any]:
    return reduce(merged, map(parse_override, getattr(arguments, "set", ())), {})


def _with_exact_epochs(changes: dict[str, Any]) -> dict[str, Any]:
    return ({"least_steps": 0} if "epochs" in changes else {}) | changes


def _data_settings(
    given: dict[str, Any], changes: dict[str, Any], allowed: set[str], device: str
) -> DataSettings:
    """It takes its keys out of `changes`."""
    values = merged({"data": {"episodes": 1} | given}, {"data": changes.pop("data", {})})["data"]
    data = validated(DataSettings, values, "--set data")
    if unused := data.model_fields_set - allowed:
        raise ValueError(f"data.{min(unused)} does not apply here; use {', '.join(sorted(allowed))}.")
    return data.model_copy(update={"device": device})


def _located(data: DataSettings, arguments: Namespace) -> DataSettings:
    test = getattr(arguments, "test", None)
    return data.model_copy(
        update={"source": str(arguments.data.expanduser().absolute()), "test": test and str(test)}
    )


def _lesson(arguments: Namespace, data: DataSettings, model: Model | None, seed: int) -> tuple[Source, Split]:
    data, learned = _located(data, arguments), model.class_names if model else []
    source = load_source(data, seed, model.about.input_format if model else None, learned)
    return source, split_new_data(source, data, seed, learned)


def _shown(source: Source, split: Split) -> DataSummary:
    summary = DataSummary.of(source, split)
    show(summary.lines())
    return summary


def _write(model: Model, out: Path) -> None:
    with new_path(out) as draft:
        model.save(draft)


def _as_name(model: Model, text: str) -> str:
    return text if text in model.class_names else label_names([text])[0]


def _accuracy(model: Model, test: Examples) -> pd.Series:
    return answers.by_class(model, answers.predictions(model, test), test.labels)["accuracy"]


def _print_scores(model: Model, test: Examples) -> None:
    found = answers.predictions(model, test)
    table = answers.by_class(model, found, test.labels)
    learned = table.dropna(subset="accuracy")
    print(f"In percent\n{as_text(rounded(_with_counts(table.reset_index())))}\n")
    if len(learned) < len(table):
        print(f"Classes that the model lacks, and that have no accuracy: {len(table) - len(learned)}")
    if len(learned):
        n_samples = int(learned["samples"].sum())
        overall, mean = learned["accuracy"] @ learned["samples"] / n_samples, learned["accuracy"].mean()
        print(f"Accuracy: {overall:.1f}% of {n_samples} samples, and {mean:.1f}% as a mean of the classes\n")
    if len(wrong := answers.confusions(found, test.labels)):
        print(f"Commonest confusions\n{as_text(_with_counts(wrong[:_MOST_CONFUSIONS]))}\n")


def _with_counts(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(samples=table["samples"].astype(int).astype(str))
