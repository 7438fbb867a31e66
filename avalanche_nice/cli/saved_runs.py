"""`predict`, `export` and `learn`: the commands that need nothing but a saved run."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from avalanche_nice.cli import options
from avalanche_nice.training.files import check_new, new_path


def add_commands(commands: options.Commands) -> None:
    parser = _add_command(commands, "predict", "print the class of each input, as CSV", _predict)
    parser.add_argument(
        "files", metavar="FILES", nargs="+", type=Path, help="images, folders, .csv, .npz or .npy"
    )
    options.add_set_option(parser, "how to read the files, such as data.encoding=cp1252")
    options.add_device_option(parser)

    parser = _add_command(commands, "export", "write a model that runs without this package", _export)
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="a .pt2 or .onnx file (default: SAVED as .pt2)"
    )

    parser = _add_command(commands, "learn", "add classes without the old data, into a new file", _learn)
    parser.add_argument(
        "new_data", metavar="NEW_DATA", type=Path, help="an .npz, a CSV file or an image folder"
    )
    parser.add_argument("--test", metavar="PATH", type=Path, help="labelled data to score before and after")
    parser.add_argument("--out", metavar="FILE", type=Path, help="the new file (default: beside SAVED)")
    options.add_set_option(parser, "change the method's settings, such as epochs=20 or data.episodes=2")
    options.add_device_option(parser)


def _add_command(
    commands: options.Commands, name: str, summary: str, handler: options.Handler
) -> ArgumentParser:
    parser = options.add_command(commands, name, summary, handler)
    parser.add_argument(
        "saved", metavar="SAVED", type=_checkpoint, help="a run's checkpoint.pt, or its folder"
    )
    meaning = "let the file use your own model or strategy, package.module:name"
    parser.add_argument("--trust", metavar="NAME", action="append", default=[], help=meaning)
    return parser


def _checkpoint(text: str) -> Path:
    return Path(text, "checkpoint.pt") if Path(text).is_dir() else Path(text)


def _predict(arguments: Namespace) -> None:
    import pandas as pd

    from avalanche_nice.experiments.running.folder import spreadsheet_csv
    from avalanche_nice.experiments.running.saved import open_saved

    saved = open_saved(arguments.saved, options.device_of(arguments), arguments.trust, arguments.set)
    sys.stdout.write(spreadsheet_csv(pd.concat(saved.classify_files(arguments.files), ignore_index=True)))


def _export(arguments: Namespace) -> None:
    out = arguments.out or arguments.saved.with_suffix(".pt2")
    check_new(out)

    from avalanche_nice.experiments.running.exporting import export
    from avalanche_nice.experiments.running.saved import open_saved

    saved = open_saved(arguments.saved, "cpu", arguments.trust)
    companions = export(saved, out)
    shape = ", ".join(map(str, saved.input_format.shape))
    print(f"Wrote {out}: unscaled float32 (batch, {shape}) in, {len(saved.class_names)} probabilities out.")
    for path in companions:
        print(f"Its weights are in {path}; keep the two together, under these names.")


def _learn(arguments: Namespace) -> None:
    out = arguments.out or arguments.saved.with_name(
        f"{arguments.saved.stem}+{arguments.new_data.absolute().stem}.pt"
    )
    # The new file holds all that the old one does.
    check_new(out, arguments.saved.stat().st_size)

    from avalanche_nice.experiments.reporting.tables import as_text, rounded
    from avalanche_nice.experiments.running.extending import learn
    from avalanche_nice.experiments.running.saved import open_saved

    saved = open_saved(arguments.saved, options.device_of(arguments), arguments.trust, arguments.set)
    n_old = len(saved.class_names)
    accuracy = learn(saved, arguments.new_data, arguments.test)
    with new_path(out) as draft:
        saved.save(draft)
    if accuracy is not None:
        print(f"Accuracy (%)\n{as_text(rounded(accuracy.rename_axis('class').reset_index()))}\n")
    print(f"Wrote {out}: {len(saved.class_names)} classes, {len(saved.class_names) - n_old} of them new.")
