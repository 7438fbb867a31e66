"""Calling one function for many items as a job array, through submitit."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import submitit
from submitit.slurm.slurm import SlurmInfoWatcher

from avalanche_nice.experiments.running.workers import Outcome

# Slurm's states from which a job does not come back. After PREEMPTED, submitit queues it again.
_ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "REVOKED",
    "TIMEOUT",
)


class _Watcher(SlurmInfoWatcher):
    """submitit's own takes every state that it does not know for the end, such as SUSPENDED."""

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        return self.get_state(job_id, mode).upper().startswith(_ENDED)


def on_cluster(
    function: Callable[..., None],
    items: Sequence[Any],
    arguments: Sequence[tuple[Any, ...]],
    cluster: str,
    log_folder: Path,
    resources: dict[str, Any],
) -> Iterator[Outcome]:
    """Job j calls `function(items[j], *arguments[j])`. Jobs that outlast the caller are cancelled."""
    # submitit reads %j and the like in its folder's name as placeholders.
    if "%" in str(log_folder.resolve()):
        raise ValueError(f"submitit cannot use {log_folder.resolve()}; choose an --out path without %.")
    # A FunctionSequence that is preempted or out of time is queued again.
    calls = [submitit.helpers.FunctionSequence() for _ in items]
    for call, item, own in zip(calls, items, arguments, strict=True):
        call.add(function, item, *own)
    try:
        executor = submitit.AutoExecutor(log_folder, cluster=cluster, local_python=_python_with_our_gpus())
        executor.update_parameters(**{"name": "avalanche-nice", "timeout_min": 24 * 60, **resources})
        jobs = executor.submit_array(calls)
    except (RuntimeError, NameError, AssertionError) as error:
        raise ValueError(f"Cannot submit to {cluster}: {error}") from error
    running, watcher = dict(zip(jobs, items, strict=True)), _Watcher()
    try:
        for job in jobs:
            # A local job asks its process instead.
            job.watcher = watcher
            watcher.register_job(job.job_id)
        for job in submitit.helpers.as_completed(jobs, poll_frequency=1):
            yield running.pop(job), job.exception()
    finally:
        for job in running:
            job.cancel(check=False)


def _python_with_our_gpus() -> str:
    """The local executor shows its jobs GPU 0, whichever we were given. Its `visible_gpus` takes no UUIDs."""
    name = "CUDA_VISIBLE_DEVICES"
    setting = [f"{name}={os.environ[name]}"] if name in os.environ else ["-u", name]
    return shlex.join(["env", *setting, sys.executable])
