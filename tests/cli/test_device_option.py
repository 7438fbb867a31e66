import json
from pathlib import Path

import pytest
import torch
from commands import run

from avalanche_nice.cli import main
from avalanche_nice.experiments.running import sweep
from avalanche_nice.training import devices

pytestmark = pytest.mark.usefixtures("project")

COMMANDS = [
    "compare small.yaml",
    "compare small.yaml --cluster local",
    "tune small.yaml",
    "forget-relearn small.yaml",
    "activations small.yaml",
    "sleep-paper case-study",
    "predict small.yaml animals.csv",
    "learn small.yaml animals.csv",
]


@pytest.fixture
def old_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "_gpu_problems", lambda: {0: "The driver is too old"})


def test_a_gpu_that_runs_no_kernel_is_not_the_default(old_driver):
    with pytest.warns(UserWarning, match="driver is too old"):
        assert main(["compare", "small.yaml", "--methods", "naive", "--out", "out"]) == 0
    (result,) = Path("out/runs").glob("*/result.json")
    assert json.loads(result.read_text())["device"] == "cpu"


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("device", "cause"), [("cuda", "driver is too old"), ("mps", "mps is not supported")]
)
def test_a_device_that_cannot_work_is_refused_with_the_cause(old_driver, capsys, command, device, cause):
    assert run(f"{command} --device {device}") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not Path("results").exists()


@pytest.mark.filterwarnings("ignore:cuda.0 is not used")
@pytest.mark.parametrize(
    ("options", "expected"),
    [("--jobs 3", ["cuda:1", "cuda:2"]), ("--cluster slurm", ["cuda"]), ("--device cuda:2", ["cuda:2"])],
)
def test_jobs_get_the_gpus_that_work_and_slurm_chooses_its_own(monkeypatch, options, expected):
    def stop(runs, out, execution):
        assert execution.devices == expected
        raise KeyboardInterrupt

    monkeypatch.setattr(devices, "_gpu_problems", lambda: {0: "no kernel image", 1: None, 2: None})
    monkeypatch.setattr(sweep, "sweep", stop)
    assert main(["compare", "small.yaml", "--methods", "naive", *options.split()]) == 130
