"""The `avalanche-nice` command. Handlers import what they need, so that `--help` does not wait for torch."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from avalanche_nice.cli import classifiers, comparisons, sleep, studies
from avalanche_nice.experiments.terminal import tidy_warnings

# The packages of the optional extras, by the name that Python fails to import.
_EXTRAS = {"submitit": "slurm", "optuna": "tune", "onnx": "onnx", "onnxscript": "onnx"}
_RESUMES = "Finished runs are kept; the same command goes on from there."
_RESTARTS = "This command keeps no unfinished work; run it again from the start."


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="avalanche-nice",
        description="Train a classifier that keeps learning, and compare continual learning methods.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (classifiers, comparisons, studies, sleep):
        module.add_commands(commands)
    arguments = parser.parse_args(argv)
    tidy_warnings()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status = arguments.handler(arguments) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough.
        pass
    except (ValueError, OSError) as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        print(f"error: {error.name} is missing; install the [{_EXTRAS[error.name]}] extra.", file=sys.stderr)
    except KeyboardInterrupt:
        print(f"Stopped. {_RESUMES if arguments.resumes else _RESTARTS}", file=sys.stderr)
        return 130
    _drop_unwritable_output()
    return 1


def _drop_unwritable_output() -> None:
    """Python would try it again on its way out, and print the error a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
