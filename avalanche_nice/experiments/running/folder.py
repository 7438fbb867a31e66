"""The output folder of a comparison: one subfolder a run, and the table made from them."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import pandas as pd
from filelock import FileLock

from avalanche_nice.training.files import check_writable, write_file

if TYPE_CHECKING:
    from avalanche_nice.experiments.config.plan import Run

# Format 2 has added "curve", "warnings" and "answers" to an episode's scores.
FORMAT_VERSION = 2
REQUEST, RESULT, ERROR, CHECKPOINT = "run.json", "result.json", "error.txt", "checkpoint.pt"
_REPORT_FILES = ("results.csv", "report.html", "tables.md", "tables.tex", "figures/[0-9]*_*.png")
COLUMNS = [
    *("dataset", "method", "budget", "seed", "accuracy", "forgetting", "memory_bytes"),
    *("train_seconds", "eval_seconds", "mem_size", "context_accuracy", "accuracy_given_episode", "run"),
    "average_accuracy",
]

# A run's resolved config, with its result or its error once it has one.
Record = dict[str, Any]


def run_folder(out: Path, run: "Run") -> Path:
    return out / "runs" / run.name


def check_usable(out: Path) -> None:
    """Refuse a folder that cannot be written, or in which the report would replace someone's own files."""
    if not _has_runs(out) and (foreign := [path for name in _REPORT_FILES for path in out.glob(name)]):
        raise FileExistsError(
            f"{foreign[0]} would be overwritten, and no runs there could bring it back; move it, or give "
            "--out another folder."
        )
    check_writable(out)


def request(out: Path, run: "Run") -> None:
    """Note that the run is wanted now. Tables show the settings that were asked for last."""
    keys = {"data_key": run.data_key, "settings_key": run.settings_key, "requested_at": time.time()}
    write_json(run_folder(out, run) / REQUEST, run.model_dump(mode="json") | keys)


def write_json(path: Path, values: dict[str, Any]) -> None:
    write_file(path, json.dumps({"format_version": FORMAT_VERSION, **values}, indent=1))


def read_record(folder: Path) -> Record:
    record = {"run": folder.name, **_read_json(folder / REQUEST)}
    # The error is read first, because a run that succeeds at last writes its result and then removes it.
    failure = {}
    with suppress(FileNotFoundError):
        failure["error"] = (folder / ERROR).read_text(encoding="utf-8").partition("\n")[0]
    return record | (_read_json(folder / RESULT) if (folder / RESULT).exists() else failure)


def current(records: list[Record]) -> list[Record]:
    """Of each data set the latest data, and of each method and budget the latest settings, with all seeds."""
    records = sorted(records, key=lambda record: record["requested_at"])
    for key, group in (("data_key", ("dataset",)), ("settings_key", ("dataset", "method", "budget"))):
        latest = {tuple(record[name] for name in group): record[key] for record in records}
        records = [
            record for record in records if record[key] == latest[tuple(record[name] for name in group)]
        ]
    return sorted(records, key=lambda record: [record[name] for name in COLUMNS[:4]])


@contextmanager
def updating(out: Path) -> Iterator[list[Record]]:
    """Rewrite results.csv, and give all records to whatever else is to be written under the same lock."""
    if not _has_runs(out):
        raise FileNotFoundError(f"{out} holds no runs; give the --out folder of a comparison.")
    check_writable(out)
    # Of two sweeps that end together, the one that writes last has also read last.
    with FileLock(out / ".lock"):
        records = [read_record(path.parent) for path in out.glob(f"runs/*/{REQUEST}")]
        write_file(out / "results.csv", spreadsheet_csv(results_table(current(records))))
        yield records


def budget_name(budget: float) -> str:
    return f"x{budget:g}" if budget else "-"


def row_name(record: Record) -> str:
    return f"{record['method']} {budget_name(record['budget'])}" if record["budget"] else record["method"]


def results_table(records: list[Record]) -> pd.DataFrame:
    """One row for each finished run."""
    table = pd.DataFrame([result_row(record) for record in records if "history" in record], columns=COLUMNS)
    return table.astype({"memory_bytes": "Int64", "mem_size": "Int64"})


def result_row(record: Record) -> dict[str, Any]:
    last = record["history"][-1]
    shares = {name: last["published"].get(published) for name, published in _PUBLISHED_SHARES.items()}
    return {
        **{name: record[name] for name in (*COLUMNS[:4], "run")},
        **{name: last[name] for name in ("accuracy", "forgetting", "memory_bytes")},
        **{
            name: sum(scores[name] for scores in record["history"])
            for name in ("train_seconds", "eval_seconds")
        },
        **{name: None if share is None else 100 * share for name, share in shares.items()},
        "mem_size": record["keywords"].get("mem_size"),
        # An episode's "accuracy" is its row of the accuracy matrix, with each entry weighed by its samples.
        "average_accuracy": fmean(scores["accuracy"] for scores in record["history"]),
    }


_PUBLISHED_SHARES = {
    "context_accuracy": "NICE/context_accuracy/test_stream",
    "accuracy_given_episode": "NICE/accuracy_given_episode/test_stream",
}


def spreadsheet_csv(table: pd.DataFrame, header: bool = True) -> str:
    """CSV in which an apostrophe leads any text that a spreadsheet would run as a formula."""

    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell)
        return f"'{cell}" if is_formula and not re.fullmatch(r"[-+]?\d+(\.\d+)?", cell) else cell

    texts = {
        name: table[name].map(as_text) for name in table if not pd.api.types.is_numeric_dtype(table[name])
    }
    return table.assign(**texts).to_csv(
        index=False, header=header, lineterminator="\n", float_format=lambda value: f"{round(value, 4):.12g}"
    )


def _has_runs(out: Path) -> bool:
    return any(out.glob(f"runs/*/{REQUEST}"))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}); delete its folder to do that run again.") from error
    if values["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer release; upgrade avalanche_nice.")
    return values
