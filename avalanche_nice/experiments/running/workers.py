"""Calling one function for many items in other processes, where a crash costs only its own item."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor
from tqdm import tqdm

from avalanche_nice.experiments.terminal import tidy_warnings

# An item, and the error if its process died.
Outcome = tuple[Any, BaseException | None]

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


def in_workers(
    function: Callable[..., None], items: Sequence[Any], arguments: Sequence[tuple[Any, ...]], threads: int
) -> Iterator[Outcome]:
    """Worker w calls `function(item, *arguments[w])`, so that it keeps to one device.

    Each worker is a pool of its own, because joblib gives up a whole pool when one of its processes dies.
    """

    def new_pool() -> ProcessPoolExecutor:
        environment = dict.fromkeys(_THREAD_VARIABLES, str(threads))
        return ProcessPoolExecutor(1, initializer=_start_worker, initargs=(os.getpid(),), env=environment)

    def feed(worker: int) -> None:
        if waiting:
            item = waiting.pop()
            running[pools[worker].submit(function, item, *arguments[worker])] = worker, item

    waiting, pools = list(reversed(items)), [new_pool() for _ in arguments]
    running: dict[Future[None], tuple[int, Any]] = {}
    try:
        for worker in range(len(pools)):
            feed(worker)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                worker, item = running.pop(future)
                if isinstance(error := future.exception(), KeyboardInterrupt):
                    raise error
                if error is not None:
                    pools[worker].shutdown(kill_workers=True)
                    pools[worker] = new_pool()
                feed(worker)
                yield item, error
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)


def on_cluster(
    function: Callable[..., None],
    items: Sequence[Any],
    arguments: tuple[Any, ...],
    cluster: str,
    log_folder: Path,
    resources: dict[str, Any],
) -> Iterator[Outcome]:
    """One job array through submitit. Jobs that have not ended when the caller stops are cancelled."""
    import submitit

    # submitit reads %j and the like in its folder's name as placeholders.
    if "%" in str(log_folder.resolve()):
        raise ValueError(f"submitit cannot use {log_folder.resolve()}; choose an --out path without %.")
    # A FunctionSequence that is preempted or out of time is queued again.
    calls = [submitit.helpers.FunctionSequence() for _ in items]
    for call, item in zip(calls, items, strict=True):
        call.add(function, item, *arguments)
    try:
        executor = submitit.AutoExecutor(log_folder, cluster=cluster)
        executor.update_parameters(**{"name": "avalanche-nice", "timeout_min": 24 * 60, **resources})
        jobs = executor.submit_array(calls)
    except (RuntimeError, NameError, AssertionError) as error:
        raise ValueError(f"Cannot submit to {cluster}: {error}") from error
    running = dict(zip(jobs, items, strict=True))
    try:
        for job in submitit.helpers.as_completed(jobs, poll_frequency=1):
            yield running.pop(job), job.exception()
    finally:
        for job in running:
            job.cancel(check=False)


def _start_worker(parent: int) -> None:
    """A sweep that is killed must not leave workers training, and holding their runs' locks."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    tidy_warnings()
    # tqdm's default lock is a named semaphore, which a stopped worker would leave behind.
    tqdm.set_lock(threading.RLock())
    threading.Thread(target=watch, daemon=True).start()
