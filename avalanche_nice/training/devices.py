"""Which devices can really compute. PyTorch also counts GPUs whose driver is too old to run its kernels."""

import json
import subprocess
import sys
import warnings
from functools import cache

import torch
from torch import Tensor

_PROBE_SECONDS = 300


def parse_device(name: torch.device | str | int) -> torch.device:
    """Refuse what works on no machine. The device itself is not touched, so it may be another machine's."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"Unknown device {name!r}; use cpu, cuda or cuda:N.") from error
    if device.type == "mps":
        raise ValueError("The device mps is not supported, as it has no float64; use cpu or a CUDA GPU.")
    return device


def check_device(name: torch.device | str | int) -> torch.device:
    """For the process that will compute there: run a kernel on the device, or refuse it with the cause."""
    device = parse_device(name)
    if problem := _problem_of(device):
        raise _unusable(device, problem)
    return device


def choose_devices(name: str) -> list[str]:
    """The working devices that `name` stands for: "cuda" for every GPU, "auto" for these or else the CPU.

    This process gets no CUDA context, which would hold memory on every GPU while its workers train.
    """
    device = parse_device("cuda" if name == "auto" else name)
    if device.type != "cuda":
        return [str(check_device(device))]
    problems = {gpu: problem for gpu, problem in _gpu_problems().items() if device.index in (None, gpu)}
    usable = [f"cuda:{gpu}" for gpu, problem in problems.items() if problem is None]
    if not usable and name != "auto":
        raise _unusable(device, next(filter(None, problems.values()), _count_gpus()))
    for gpu, problem in problems.items():
        if problem:
            warnings.warn(f"cuda:{gpu} is not used: {problem}.", stacklevel=2)
    return usable or ["cpu"]


def spare_bytes(like: Tensor, wanted: int) -> int:
    """How much of `wanted` a cache may take beside this tensor. Training, and other jobs, need the rest."""
    if not like.is_cuda:
        return wanted
    free, _ = torch.cuda.mem_get_info(like.device)
    reusable = torch.cuda.memory_reserved(like.device) - torch.cuda.memory_allocated(like.device)
    return min(wanted, (free + reusable) // 2)


def _unusable(device: torch.device, problem: str) -> ValueError:
    return ValueError(f"There is no device {device} that works: {problem}. Use cpu, or another device.")


def _count_gpus() -> str:
    return f"PyTorch {torch.__version__} sees {torch.cuda.device_count()} GPU(s)"


def _problem_of(device: torch.device) -> str | None:
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        return _count_gpus()
    try:
        # Reading the result waits for the kernel, whose errors would otherwise come later.
        torch.ones(2, dtype=torch.float64, device=device).sum().item()
    except Exception as error:  # Each backend has its own kinds, from AssertionError to ImportError.
        return (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
    return None


@cache
def _gpu_problems() -> dict[int, str | None]:
    """What keeps each GPU from working. A child process tries them, by running this file."""
    gpus = range(torch.cuda.device_count())
    if not gpus:
        return {}
    try:
        command = [sys.executable, "-P", __file__, *map(str, gpus)]
        child = subprocess.run(command, capture_output=True, check=True, timeout=_PROBE_SECONDS)
    except subprocess.SubprocessError as error:
        return dict.fromkeys(gpus, f"the process that tried it failed ({error})")
    return dict(zip(gpus, json.loads(child.stdout.splitlines()[-1]), strict=True))


if __name__ == "__main__":
    print(json.dumps([_problem_of(torch.device("cuda", int(gpu))) for gpu in sys.argv[1:]]))
