"""The command line: start-up, parallel sweeps, reading a user's own data, the report and prediction."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from torchvision import datasets, transforms

from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.sources import load_source
from avalanche_nice.experiments.reporting.report import write_report
from avalanche_nice.experiments.stream import make_stream
from timings.common import Options, Row, seconds_of


def run(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        yield Row(
            "--help", "starting Python", _python("-c", "pass", repeats=3), _command("--help", repeats=3)
        )
        yield from _sweeps(folder, options)
        for size in (200,) if options.quick else (20_000, 200_000):
            yield from _own_data(folder / str(size), size)


def _sweeps(folder: Path, options: Options) -> Iterator[Row]:
    seeds, epochs = (range(1), 2) if options.quick else (range(12), 60)
    sweep = (
        f"compare quickstart --methods nice er --set epochs={epochs} --threads 1 --device {options.device}"
    )
    one, two = (
        _command(*sweep.split(), "--seeds", *seeds, "--jobs", jobs, "--out", folder / f"jobs{jobs}")
        for jobs in (1, 2)
    )
    yield Row(f"compare --jobs 2, {2 * len(seeds)} runs", "--jobs 1, one thread", one, two)

    out = folder / "jobs1"
    originals, few = list(out.glob("runs/*")), seconds_of(partial(write_report, out), 2)
    for original in originals:
        request = json.loads((original / "run.json").read_text())
        for copy in range(1, 10):
            twin = shutil.copytree(original, f"{original}-{copy}", ignore=shutil.ignore_patterns("*.pt"))
            Path(twin, "run.json").write_text(json.dumps(request | {"seed": request["seed"] + 100 * copy}))
    yield Row(
        f"report, {10 * len(originals)} runs",
        "a tenth of the runs",
        few,
        seconds_of(partial(write_report, out)),
    )

    count = 100 if options.quick else 100_000
    np.save(folder / "inputs.npy", np.random.default_rng(0).integers(0, 256, (count, 8, 8), dtype=np.uint8))
    saved = min(out.glob("runs/*_nice_*/checkpoint.pt"))
    seconds = _command("predict", saved, folder / "inputs.npy", "--device", options.device)
    yield Row(f"predict, {count:,} images", "importing Avalanche", _python("-c", "import avalanche"), seconds)


def _own_data(folder: Path, size: int) -> Iterator[Row]:
    """Ours also checks, fingerprints, splits and scales the data; the baselines only read it."""
    generator = np.random.default_rng(0)
    labels = np.arange(size) % 10
    folder.mkdir()
    table = pd.DataFrame(generator.normal(size=(size, 50)).round(4)).add_prefix("f").assign(label=labels)
    table.to_csv(folder / "table.csv", index=False)
    baseline = seconds_of(lambda: pd.read_csv(folder / "table.csv"))
    yield Row(f"CSV, {size:,} x 50", "pandas.read_csv", baseline, _loading(folder / "table.csv"))

    np.savez(folder / "arrays.npz", x=generator.integers(0, 256, (size, 32, 32, 3), dtype=np.uint8), y=labels)
    baseline = seconds_of(lambda: dict(np.load(folder / "arrays.npz")))
    yield Row(f".npz, {size:,} x 32x32x3", "numpy.load", baseline, _loading(folder / "arrays.npz"))

    photo = Image.fromarray(generator.integers(0, 256, (30, 40, 3), dtype=np.uint8)).resize((640, 480))
    photo.save(folder / "photo.jpg")
    for index, label in enumerate(labels[: max(20, size // 100)]):
        (folder / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        os.link(folder / "photo.jpg", folder / "photos" / str(label) / f"{index}.jpg")
    stock = datasets.ImageFolder(folder / "photos", transforms.Resize((48, 64)))
    baseline = seconds_of(lambda: [stock[index] for index in range(len(stock))])
    yield Row(
        f"{len(stock):,} JPEGs of 640x480", "torchvision's ImageFolder", baseline, _loading(folder / "photos")
    )


def _loading(path: Path) -> float:
    def load() -> object:
        settings = DataSettings(source=str(path))
        source = load_source(settings)
        return source.digest, make_stream(source, settings, seed=0)

    return seconds_of(load)


def _command(*arguments: object, repeats: int = 1) -> float:
    return _python("-m", "avalanche_nice.cli", *arguments, repeats=repeats)


def _python(*arguments: object, repeats: int = 1) -> float:
    command = [sys.executable, *map(str, arguments)]
    return seconds_of(partial(subprocess.run, command, check=True, capture_output=True), repeats)
