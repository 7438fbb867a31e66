"""Calling one function for many items in other processes, where a crash costs only its own item."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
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
