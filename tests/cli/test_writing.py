"""Whatever is in the way of a command's output, nothing is lost and the cause is named."""

import errno
import os
import resource
import shutil
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from commands import NAMES, run, saved_run, write_project, write_table
from torch.onnx._internal.exporter import _onnx_program

from avalanche_nice import NICEClassifier
from avalanche_nice.experiments.config.files import load_config
from avalanche_nice.nice.learner import Learner
from avalanche_nice.strategies.base import Strategy

WRITERS = [
    "compare small.yaml --methods nice --out place/out",
    "compare small.yaml --methods nice --jobs 2 --out place/out",
    "tune small.yaml --methods nice --out place/out",
    "forget-relearn small.yaml --methods nice --out place/out",
    "activations small.yaml --out place/out",
    "sleep-paper case-study --out place/out",
    "train more.csv --out place/new.pt",
    "learn saved.pt more.csv --out place/new.pt",
    "export saved.pt --out place/model.pt2",
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_project(folder)
    settings = ["--set", "data.episodes=[[ant, bee], [cat, dog]]", "--out", folder / "out"]
    assert run("compare", folder / "small.yaml", "--methods", "nice", *settings) == 0
    return saved_run(folder / "out", "nice")


@pytest.fixture(autouse=True)
def saved(trained, project):
    write_table("more.csv", [4, 5])
    return Path(shutil.copy(trained, "saved.pt"))


@pytest.fixture
def before_training(monkeypatch):
    """Makes something happen when an episode is about to be learned."""

    def arrange(event):
        usual = {(Strategy, "train"): Strategy.train, (Learner, "learn"): Learner.learn}

        def interrupted(method):
            def call(*arguments, **options):
                for place, each in usual.items():
                    monkeypatch.setattr(*place, each)
                event()
                return method(*arguments, **options)

            return call

        for place, method in usual.items():
            monkeypatch.setattr(*place, interrupted(method))

    return arrange


@contextmanager
def files_of_at_most(n_bytes):
    """Writes then fail half way, as on a disk that fills up."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        # A module imported meanwhile would leave a truncated .pyc file.
        patch.setattr(sys, "dont_write_bytecode", True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def the_error(capsys):
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    return line


def files_here():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", ["export saved.pt", "learn saved.pt more.csv"])
@pytest.mark.parametrize("out", ["mine.pt2", "saved.pt"])
def test_an_existing_file_is_never_overwritten(capsys, command, out):
    Path("mine.pt2").write_text("mine")
    before = files_here()
    assert run(command, "--out", out) == 1
    assert f"{out} exists" in the_error(capsys)
    assert files_here() == before


def test_two_learn_commands_with_one_out_both_keep_their_result(before_training, capsys):
    write_table("eels.csv", [4])
    before_training(lambda: run("learn saved.pt eels.csv --out new.pt"))
    assert run("learn saved.pt more.csv --out new.pt") == 1
    assert "result is new-1/new.pt" in the_error(capsys)
    assert NICEClassifier.load("new.pt").classes_.tolist() == NAMES[:5]
    assert NICEClassifier.load("new-1/new.pt").classes_.tolist() == NAMES


def test_a_comparison_leaves_someone_elses_files_alone(capsys):
    Path("results.csv").write_text("mine")
    before = files_here()
    assert run("compare small.yaml --methods naive --out .") == 1
    assert "results.csv would be overwritten" in the_error(capsys)
    assert files_here() == before


def test_a_second_search_keeps_the_config_of_the_first():
    for method in ("naive", "joint", "joint"):
        assert (
            run(f"tune small.yaml --out out --methods {method} --set epochs=1 search.{method}.lr=[0.1]") == 0
        )
    assert load_config("out/tuning/tuned.yaml").methods == ["joint"]
    (earlier,) = Path("out/tuning").glob("earlier-*/tuned.yaml")
    assert load_config(earlier).methods == ["naive"]


def test_a_second_experiment_keeps_the_numbers_of_the_first():
    for n_seeds in (2, 1):
        assert run(f"sleep-paper case-study --trials {n_seeds} --out out") == 0
    assert set(pd.read_csv("out/trials.csv")["seed"]) == {0}
    assert set(pd.read_csv("out/earlier-1/trials.csv")["seed"]) == {0, 1}


@pytest.mark.parametrize("command", WRITERS)
def test_a_read_only_place_is_named_before_any_training(before_training, monkeypatch, capsys, command):
    def refuse(dir):
        assert Path(dir).name == "place"
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    Path("place").mkdir()
    # Permission bits would not stop the superuser.
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    before_training(lambda: pytest.fail("Training began."))
    assert run(command) == 1
    assert "Read-only file system" in the_error(capsys)
    assert not any(Path("place").iterdir())


@pytest.mark.parametrize("command", [WRITERS[0], "learn saved.pt more.csv"])
def test_a_disk_without_room_is_named_before_any_training(before_training, monkeypatch, capsys, command):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    before_training(lambda: pytest.fail("Training began."))
    assert run(command) == 1
    assert "the disk has 1,000 free" in the_error(capsys)


@pytest.mark.parametrize(
    "command",
    [
        "learn saved.pt more.csv --out new.pt",
        "export saved.pt --out new.pt2",
        "export saved.pt --out new.onnx",
    ],
)
def test_a_write_that_fails_half_way_gives_the_cause_and_leaves_nothing(capsys, command):
    before = files_here()
    with files_of_at_most(4096):
        status = run(command)
    assert status == 1
    assert f"Cannot write to {command.split()[-1]}: File too large" in the_error(capsys)
    assert files_here() == before


def test_a_sweep_stops_at_the_first_failed_write_and_goes_on_later(capsys):
    command = "compare small.yaml --methods own_methods:WatchedFDR --seeds 0 1 --out out"
    with files_of_at_most(8192):
        status = run(command)
    assert (status, Path("episodes.log").read_text()) == (1, "0")
    assert "checkpoint.pt: File too large" in the_error(capsys)
    assert run(command) == 0


def test_answers_that_cannot_be_written_are_an_error(monkeypatch, capsys):
    write_table("one.csv", [0])
    with open("answers.csv", "w") as answers, monkeypatch.context() as patch, files_of_at_most(100):
        patch.setattr(sys, "stdout", answers)
        status = run("predict saved.pt one.csv")
    assert status == 1 and "File too large" in the_error(capsys)


@pytest.mark.parametrize(
    "command", [each for each in WRITERS if "--jobs" not in each and "export" not in each]
)
def test_ctrl_c_promises_to_go_on_only_where_runs_are_kept(before_training, capsys, command):
    before_training(lambda: signal.default_int_handler(signal.SIGINT, None))
    assert run(command) == 130
    has_runs = any(Path().glob("place/**/run.json"))
    assert ("runs are kept" if has_runs else "keeps no unfinished work") in capsys.readouterr().err
    assert has_runs or not Path("place").exists()


def test_weights_too_large_for_one_onnx_file_go_beside_it(monkeypatch, capsys):
    monkeypatch.setattr(_onnx_program, "_LARGE_MODEL_THRESHOLD", 1000)
    assert run("export saved.pt --out place/model.onnx") == 0
    assert "place/model.onnx.data" in capsys.readouterr().out
    assert sorted(os.listdir("place")) == ["model.onnx", "model.onnx.data"]
    table = write_table("new.csv", range(4), seed=5)
    session = onnxruntime.InferenceSession(Path("place").rename("moved") / "model.onnx")
    (probabilities,) = session.run(None, {"x": table.drop(columns="label").to_numpy(np.float32)})
    assert (np.array(NAMES)[probabilities.argmax(1)] == table["label"]).mean() > 0.9
