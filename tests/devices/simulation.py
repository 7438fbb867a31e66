"""Running tests in the one process that has the simulated device."""

import functools
import importlib
import multiprocessing
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import pytest
import simulated_device
import torch

SIM = "sim:0"
also_on_a_gpu = pytest.mark.parametrize("device", [SIM, pytest.param("cuda", marks=pytest.mark.gpu)])


def simulated(test):
    """The test's body runs in that process, so its arguments must pickle."""

    @functools.wraps(test)
    def send(**arguments):
        if arguments.get("device") == "cuda":  # A real GPU needs no such process.
            return test(**arguments)
        try:
            return _process().submit(_run, test.__module__, test.__name__, arguments).result()
        except BrokenExecutor:
            _process.cache_clear()  # A crash fails only its own test.
            raise

    return send


@functools.cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=simulated_device.install)


def _run(module, name, arguments):
    vars(simulated_device.state).update(vars(simulated_device.State()))
    torch.manual_seed(0)
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(str(failure)) from failure
