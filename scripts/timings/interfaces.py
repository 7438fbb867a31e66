"""Each Python call of the five strategies, at the usual size and at ten times that.

Each case runs in a process of its own, so that its peak memory is its own.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import avalanche_nice
from timings.common import Options, Row, in_new_process, seconds_of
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
    for name in list(METHODS)[: 1 if options.quick else None]:
        usual, usual_peak = in_new_process(measure, name, *USUAL, options.device)
        for what, size in list(LARGER.items())[: 1 if options.quick else None]:
            large, peak = in_new_process(measure, name, *size, options.device)
            for call in usual:
                yield Row(f"{name} {call}, 10x {what}", "usual size", usual[call], large[call])
            yield Row(f"{name} peak memory, 10x {what}", "usual size", usual_peak, peak, "GB")


def measure(name: str, samples: int, classes: int, episodes: int, device: str) -> dict[str, float]:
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
    if name == "NICE":
        figures["export"] = seconds_of(strategy.export, repeats=2)
    return figures
