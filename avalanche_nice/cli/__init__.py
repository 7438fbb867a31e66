"""The `avalanche-nice` command. Handlers import what they need, so that `--help` does not wait for torch."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from avalanche_nice.cli import comparisons, saved_runs, sleep, studies
from avalanche_nice.experiments.terminal import tidy_warnings

# The packages of the optional extras, by the name that Python fails to import.
_EXTRAS = {"submitit": "slurm", "optuna": "tune", "onnx": "onnx", "onnxscript": "onnx"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="avalanche-nice", description="Compare, tune and use continual learning methods."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (comparisons, saved_runs, studies, sleep):
        module.add_commands(commands)
    arguments = parser.parse_args(argv)
    tidy_warnings()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        return arguments.handler(arguments) or 0
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError) as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        print(f"error: {error.name} is missing; install the [{_EXTRAS[error.name]}] extra.", file=sys.stderr)
    except KeyboardInterrupt:
        print("Stopped. Finished work is kept; the same command goes on from there.", file=sys.stderr)
        return 130
    return 1
