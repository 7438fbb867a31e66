"""Running commands on a small table of six well separated classes."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
from helpers import blobs

from avalanche_nice.cli import main

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
TIMINGS = ["train_seconds", "eval_seconds"]
CONFIG = """
data: {source: animals.csv, episodes: 3}
model: {name: mlp, hidden: [48]}
epochs: 4
batch_size: 8
lr: 2e-2
memory_per_class: 40
"""


def write_table(path, labels=range(6), seed=0):
    x, y = blobs(labels, per_class=30, seed=seed)
    table = pd.DataFrame(100 * x.numpy() + 500).add_prefix("f").assign(label=[NAMES[label] for label in y])
    table.to_csv(path, index=False)
    return table


def write_project(folder):
    write_table(folder / "animals.csv")
    (folder / "small.yaml").write_text(CONFIG)


def run(command, *more):
    has_device = (
        command.split()[0] not in ("report", "export", "forget", "rename") and "--device" not in command
    )
    return main([*command.split(), *map(str, more), *["--device", "cpu"] * has_device])


def launch(command):
    paths = os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).parents[2])])
    arguments = [sys.executable, "-m", "avalanche_nice.cli", *command.split(), "--device", "cpu"]
    return subprocess.Popen(arguments, env=os.environ | {"PYTHONPATH": paths})


def results(out):
    return pd.read_csv(Path(out, "results.csv"), dtype={"mem_size": float}).drop(columns=TIMINGS)


def saved_run(out, method):
    return Path(out, "runs", results(out).set_index("method").loc[method, "run"], "checkpoint.pt")
