"""Doing the runs that an output folder lacks: in this process, in workers, or on a cluster."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from avalanche_nice.experiments.config.plan import Run
from avalanche_nice.experiments.running import folder
from avalanche_nice.experiments.running.board import Board
from avalanche_nice.experiments.running.learning import perform
from avalanche_nice.experiments.running.workers import Outcome, in_workers, on_cluster
from avalanche_nice.experiments.terminal import printable


@dataclass(frozen=True)
class Execution:
    """`cluster` is submitit's "slurm" or "local", and `resources` are its parameters."""

    device: str = "cpu"
    jobs: int = 1
    threads: int | None = None
    cluster: str | None = None
    resources: dict[str, Any] = field(default_factory=dict)


def choose_device(name: str, must_be_here: bool = True) -> str:
    if name == "auto":
        return "cuda" if torch.cuda.device_count() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"Unknown device {name!r}; use auto, cpu, cuda or cuda:N.") from error
    if must_be_here and device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no device {name}: PyTorch sees {torch.cuda.device_count()} GPU(s).")
    return name


def worker_devices(device: str, jobs: int, n_gpus: int) -> list[str]:
    return [f"cuda:{worker % n_gpus}" if device == "cuda" else device for worker in range(jobs)]


def sweep(runs: Sequence[Run], out: Path, execution: Execution) -> list[folder.Record]:
    """The record of each run, with "history" if it finished and "error" if it failed."""
    for run in runs:
        folder.request(out, run)
    missing = [run for run in runs if not (folder.run_folder(out, run) / folder.RESULT).exists()]
    if len(missing) < len(runs):
        print(f"{len(runs) - len(missing)} of {len(runs)} runs are already done.", file=sys.stderr)
    with tqdm(total=len(missing), unit="run", leave=False, disable=None) as bar:
        for run, crash in _outcomes(missing, out, execution) if missing else ():
            if crash is not None:
                _note_failure(folder.run_folder(out, run), crash)
            with folder.updating(out):
                record = folder.read_record(folder.run_folder(out, run))
            bar.write(printable(_outcome_line(record)), file=sys.stderr)
            bar.update()
    return [folder.read_record(folder.run_folder(out, run)) for run in runs]


def execute(run: Run, out: Path, device: str, threads: int, show_progress: bool = False) -> None:
    """Leave a result or an error in the run's folder. If another sweep is doing the run, wait for it."""
    home = folder.run_folder(out, run)
    with FileLock(home / ".lock"):
        if (home / folder.RESULT).exists():
            return
        for leftover in home.glob(".*.pt.tmp"):
            leftover.unlink()
        try:
            torch.set_num_threads(threads)
            if device.startswith("cuda:"):
                torch.cuda.set_device(device)
            with threadpool_limits(threads), Board(out / "tensorboard" / run.name, run) as board:
                result = perform(run, device, home / folder.CHECKPOINT, board.log, show_progress)
                board.log(result["history"])
            folder.write_json(home / folder.RESULT, result)
            (home / folder.ERROR).unlink(missing_ok=True)
        except Exception as error:
            _note_failure(home, error)


def _outcomes(runs: list[Run], out: Path, execution: Execution) -> Iterator[Outcome]:
    if execution.cluster:
        threads = execution.threads or execution.resources.get("cpus_per_task", 1)
        resources = {"cpus_per_task": threads, "gpus_per_node": int(execution.device != "cpu")}
        if execution.jobs > 1:
            resources["slurm_array_parallelism"] = execution.jobs
        arguments = (out.resolve(), execution.device, threads)
        yield from on_cluster(
            execute, runs, arguments, execution.cluster, out / "cluster", resources | execution.resources
        )
        return
    # The share of threads does not depend on how many runs are left, so a resumed sweep rounds the same.
    threads = execution.threads or max(1, torch.get_num_threads() // execution.jobs)
    if execution.jobs == 1:
        for run in runs:
            execute(run, out, execution.device, threads, show_progress=True)
            yield run, None
        return
    devices = worker_devices(execution.device, min(execution.jobs, len(runs)), torch.cuda.device_count())
    yield from in_workers(execute, runs, [(out.resolve(), device, threads) for device in devices], threads)


def _note_failure(home: Path, error: BaseException) -> None:
    cause = " ".join(str(error).split())[:500]
    cause = cause if isinstance(error, ValueError) else f"{type(error).__name__}: {cause}"
    folder.write_text(home / folder.ERROR, f"{cause}\n\n{''.join(traceback.format_exception(error))}")


def _outcome_line(record: folder.Record) -> str:
    title = f"{folder.row_name(record)}, seed {record['seed']}"
    if "history" not in record:
        return f"{title}: FAILED: {record['error']}"
    row = folder.result_row(record)
    return f"{title}: accuracy {row['accuracy']:.1f} after {row['train_seconds']:.1f} s of training"
