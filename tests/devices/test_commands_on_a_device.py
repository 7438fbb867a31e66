"""The commands with --device, beside the same commands on the CPU."""

import contextlib
import io
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import blobs
from simulated_device import state
from simulation import SIM, simulated

from avalanche_nice.cli import main

CONFIG = """
data: {source: animals.csv, episodes: [[ant, bee], [cat, dog]]}
model: {name: mlp, hidden: [32], outputs: 6}
epochs: 2
batch_size: 8
lr: 2e-2
memory_per_class: 40
settings: {gdumb: {epochs: 2}, sleep: {steps: 100}}
"""
NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
SAVED = ["nice", "sleep", "xder", "fdr", "tamil"]


def write_table(path, labels, seed=0):
    x, y = blobs(labels, per_class=25, seed=seed)
    pd.DataFrame(x.numpy()).add_prefix("f").assign(label=[NAMES[label] for label in y]).to_csv(
        path, index=False
    )
    return x


def output_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(command.split()) == 0
    return io.StringIO(output.getvalue())


def compare(methods, device):
    """The results without their timings, and each method's folder."""
    write_table("animals.csv", range(4))
    Path("small.yaml").write_text(CONFIG)
    out = Path(device[:3])
    output_of(f"compare small.yaml --methods {methods} --device {device} --out {out}")
    table = pd.read_csv(out / "results.csv")
    return table[["method", "accuracy", "forgetting", "memory_bytes"]], out / "runs" / table["run"][0]


def assert_agree(found, expected):
    pd.testing.assert_frame_equal(found, expected, atol=2e-3)


@simulated
def test_compare_scores_the_wrapped_baselines_as_on_the_cpu(tmp_path):
    with contextlib.chdir(tmp_path):
        expected, found = (compare("er der gdumb agem icarl joint", device)[0] for device in ("cpu", SIM))
    assert len(found) == 6 and state.operations > 0
    assert_agree(found, expected)


@pytest.mark.parametrize("method", SAVED)
@simulated
def test_compare_learn_and_predict_agree_with_the_cpu_and_the_files_cross_over(method, tmp_path):
    with contextlib.chdir(tmp_path):
        write_table("more.csv", [4, 5])
        x = write_table("new.csv", range(6), seed=5)
        results = []
        for device in ("cpu", SIM):
            table, run = compare(method, device)
            results.append(table)
            output_of(f"learn {run} more.csv --out {device[:3]}.pt --device {device}")
        assert_agree(results[1], results[0])
        expected = pd.read_csv(output_of("predict cpu.pt new.csv --device cpu"))
        for saved, device in (("sim.pt", SIM), ("sim.pt", "cpu"), ("cpu.pt", SIM)):
            state.operations = 0
            assert_agree(pd.read_csv(output_of(f"predict {saved} new.csv --device {device}")), expected)
            assert (state.operations > 0) == (device == SIM)
        if method in ("nice", "tamil"):
            output_of("export sim.pt --out model.pt2")
            probabilities = torch.export.load("model.pt2").module()(x).detach()
            assert probabilities.amax(1).tolist() == pytest.approx(list(expected["probability"]), abs=2e-3)
