"""Each Python call of the five strategies, at the usual size and at ten times that.

Each case runs in a process of its own, so that its peak memory is its own.
"""

import multiprocessing
import resource
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import avalanche_nice
from timings.common import Options, Row, seconds_of
from timings.nice import generated, stream_of

FEATURES, WIDTH = 256, 256
METHODS = {
    "NICE": {"max_growth": 4},
    "Sleep": {},
    "XDER": {"mem_size": 200},
    "FDR": {"mem_size": 200},
    "TAMiL": {"mem_size": 200},
}
# Samples, classes and episodes.
USUAL = (2000, 10, 5)
LARGER = {
    "samples": (20_000, 10, 5),
    "classes and samples": (20_000, 100, 5),
    "episodes, classes and samples": (20_000, 100, 50),
}


def run(options: Options) -> Iterator[Row]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "avalanche_nice.nice", "avalanche_nice.baselines", "avalanche_nice.sleep"]
    )
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in list(METHODS)[: 1 if options.quick else None]:
            usual = pool.submit(measure, name, *USUAL, options.device, torch.get_num_threads()).result()
            for what, size in list(LARGER.items())[: 1 if options.quick else None]:
                large = pool.submit(measure, name, *size, options.device, torch.get_num_threads()).result()
                for call in usual:
                    yield Row(f"{name} {call}, 10x {what}", "usual size", usual[call], large[call])


def measure(
    name: str, samples: int, classes: int, episodes: int, device: str, threads: int
) -> dict[str, float]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)

    def build() -> "avalanche_nice.NICE":
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.ReLU(), nn.Linear(WIDTH, classes))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
        settings = {"train_epochs": 2, "device": device, "evaluator": None, **METHODS[name]}
        return getattr(avalanche_nice, name)(model=model, optimizer=optimizer, **settings)

    x, y, _ = generated((FEATURES,), samples, classes)
    stream, strategy = stream_of(x, y, episodes), build()
    build().train(stream_of(x[: 2 * classes], y[: 2 * classes], episodes)[0])  # Loads the kernels.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "checkpoint.pt"
        figures = {
            "train": seconds_of(lambda: strategy.train(stream)),
            "eval": seconds_of(lambda: strategy.eval(stream), repeats=2),
            "predict": seconds_of(lambda: strategy.predict(x), repeats=2),
            "save": seconds_of(lambda: avalanche_nice.save_checkpoint(strategy, path), repeats=2),
            "load": seconds_of(lambda: avalanche_nice.load_checkpoint(build(), path), repeats=2),
        }
    figures["peak memory (GB, not seconds)"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    if name == "NICE":
        figures["export"] = seconds_of(strategy.export, repeats=2)
    return figures
