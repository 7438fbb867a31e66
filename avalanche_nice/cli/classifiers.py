"""The arguments of `train`, and of the commands that need nothing but a saved model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from avalanche_nice.cli import options

_DATA = "an image folder, or a .csv, .xlsx or .npz file"
_READING = "how to read the files, such as data.encoding=cp1252"


def add_commands(commands: options.Commands) -> None:
    parser = _add_command(commands, "train", "train a classifier on all of the data", takes_saved=False)
    parser.add_argument("data", metavar="DATA", type=Path, help=_DATA)
    _add_out(parser)
    meaning = "a Hugging Face name, a folder, or none (default: a small one, for photos and for text)"
    parser.add_argument("--backbone", metavar="NAME", default="auto", help=meaning)
    parser.add_argument("--test", metavar="DATA", type=Path, help="labelled data to score")
    _add_settings(parser, "change settings, such as data.label_column=species or model.hidden=[512]")

    parser = _add_command(commands, "learn", "add classes or samples without the old data, into a new file")
    parser.add_argument("data", metavar="DATA", type=Path, help=_DATA)
    parser.add_argument("--test", metavar="DATA", type=Path, help="labelled data to score before and after")
    _add_out(parser, default="beside SAVED")
    _add_settings(parser, "change the method's settings, such as epochs=20 or data.episodes=2")

    parser = _add_command(commands, "forget", "remove classes, into a new file")
    parser.add_argument("classes", metavar="CLASS", nargs="+")
    _add_out(parser)

    parser = _add_command(commands, "rename", "rename a class, into a new file")
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")
    _add_out(parser)

    parser = _add_command(commands, "evaluate", "score each class, and list the commonest confusions")
    parser.add_argument("data", metavar="DATA", type=Path, help=_DATA)
    _add_settings(parser, _READING)

    parser = _add_command(commands, "predict", "print the class of each input, as CSV")
    meaning = "images, folders, .csv, .xlsx, .npz or .npy"
    parser.add_argument("files", metavar="FILES", nargs="+", type=Path, help=meaning)
    parser.add_argument(
        "--top", metavar="K", type=options.positive, default=1, help="the K likeliest classes"
    )
    _add_settings(parser, _READING)

    parser = _add_command(commands, "export", "write a model that runs without this package")
    _add_out(parser, "a .pt2 or .onnx file", default="SAVED as .pt2")
    meaning = "give a run of compare the output familiarity, which a file of train always has"
    parser.add_argument("--known", action="store_true", help=meaning)
    options.add_set_option(parser, "data.backbone=FOLDER, for a local backbone on another machine")


def _add_command(
    commands: options.Commands, name: str, summary: str, takes_saved: bool = True
) -> ArgumentParser:
    def handler(arguments: Namespace) -> None:
        from avalanche_nice.cli import serving

        getattr(serving, name)(arguments)

    parser = options.add_command(commands, name, summary, handler)
    if takes_saved:
        meaning = "a file of train or learn, or a run's checkpoint.pt or its folder"
        parser.add_argument("saved", metavar="SAVED", type=_checkpoint, help=meaning)
        meaning = "let the file use your own model or strategy, package.module:name"
        parser.add_argument("--trust", metavar="NAME", action="append", default=[], help=meaning)
    return parser


def _add_out(parser: ArgumentParser, meaning: str = "the new file", default: str | None = None) -> None:
    meaning += f" (default: {default})" if default else ""
    parser.add_argument("--out", metavar="FILE", type=Path, required=default is None, help=meaning)


def _add_settings(parser: ArgumentParser, meaning: str) -> None:
    options.add_set_option(parser, meaning)
    options.add_device_option(parser)


def _checkpoint(text: str) -> Path:
    return Path(text, "checkpoint.pt") if Path(text).is_dir() else Path(text)
