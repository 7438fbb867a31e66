"""Doing the runs that an output folder lacks: in this process, in workers, or on a cluster."""

import sys
import traceback
from collections.abc import Generator, Sequence
from contextlib import closing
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
from avalanche_nice.experiments.running.workers import Outcome, in_workers
from avalanche_nice.experiments.terminal import printable
from avalanche_nice.training.devices import check_device
from avalanche_nice.training.files import WriteError, write_file


@dataclass(frozen=True)
class Execution:
    """`cluster` is submitit's "slurm" or "local", and `resources` are its parameters."""

    devices: Sequence[str] = ("cpu",)
    jobs: int = 1
    threads: int | None = None
    cluster: str | None = None
    resources: dict[str, Any] = field(default_factory=dict)

    @property
    def device(self) -> str:
        return self.devices[0]

    def devices_in_turn(self, count: int) -> list[str]:
        return [self.devices[index % len(self.devices)] for index in range(count)]


def sweep(runs: Sequence[Run], out: Path, execution: Execution) -> list[folder.Record]:
    """The record of each run, with "history" if it finished and "error" if it failed."""
    folder.check_usable(out)
    for run in runs:
        folder.request(out, run)
    missing = [run for run in runs if not (folder.run_folder(out, run) / folder.RESULT).exists()]
    if len(missing) < len(runs):
        print(f"{len(runs) - len(missing)} of {len(runs)} runs are already done.", file=sys.stderr)
    # Closing stops the workers and jobs at once if this loop fails.
    outcomes = closing(_outcomes(missing, out, execution))
    with outcomes as ended, tqdm(total=len(missing), unit="run", leave=False, disable=None) as bar:
        for run, crash in ended if missing else ():
            if isinstance(crash, WriteError):
                raise crash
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
            # On a cluster, this is the first look at the machine.
            check_device(device)
            if device.startswith("cuda:"):
                torch.cuda.set_device(device)
            with threadpool_limits(threads), Board(out / "tensorboard" / run.name, run) as board:
                result = perform(run, device, home / folder.CHECKPOINT, board.log, show_progress, board.plot)
            folder.write_json(home / folder.RESULT, result)
            (home / folder.ERROR).unlink(missing_ok=True)
        except WriteError:
            raise
        except Exception as error:
            _note_failure(home, error)


def _outcomes(runs: list[Run], out: Path, execution: Execution) -> Generator[Outcome, None, None]:
    if execution.cluster:
        from avalanche_nice.experiments.running.cluster import on_cluster

        threads = execution.threads or execution.resources.get("cpus_per_task", 1)
        resources = {"cpus_per_task": threads, "gpus_per_node": int(execution.device != "cpu")}
        if execution.jobs > 1:
            resources["slurm_array_parallelism"] = execution.jobs
        arguments = [(out.resolve(), device, threads) for device in execution.devices_in_turn(len(runs))]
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
    devices = execution.devices_in_turn(min(execution.jobs, len(runs)))
    yield from in_workers(execute, runs, [(out.resolve(), device, threads) for device in devices], threads)


def _note_failure(home: Path, error: BaseException) -> None:
    cause = " ".join(str(error).split())[:500]
    cause = cause if isinstance(error, ValueError) else f"{type(error).__name__}: {cause}"
    write_file(home / folder.ERROR, f"{cause}\n\n{''.join(traceback.format_exception(error))}")


def _outcome_line(record: folder.Record) -> str:
    title = f"{folder.row_name(record)}, seed {record['seed']}"
    if "history" not in record:
        return f"{title}: FAILED: {record['error']}"
    row = folder.result_row(record)
    return f"{title}: accuracy {row['accuracy']:.1f} after {row['train_seconds']:.1f} s of training"
