import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import NAMES, results, run, write_table
from helpers import same_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from avalanche_nice.experiments.config.files import load_config
from avalanche_nice.experiments.config.plan import plan_runs
from avalanche_nice.experiments.running.learning import start

REPLAY = ["xder", "fdr", "tamil", "er", "der", "gdumb", "agem", "icarl"]

pytestmark = pytest.mark.usefixtures("project")


def test_help_imports_no_heavy_package():
    program = "import sys, avalanche_nice.cli as c\ntry: c.main(['--help'])\nfinally: print(*sys.modules)"
    root = Path(__file__).parents[2]
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=root).stdout
    assert "compare" in printed
    assert not {"torch", "numpy", "pandas", "pydantic"} & set(printed.split())


def test_a_comparison_writes_results_tables_a_page_and_tensorboard(capsys):
    methods = ["nice", "nice-logistic", "sleep", *REPLAY, "naive", "joint"]
    assert run("compare small.yaml --out out --set settings.gdumb.epochs=8 --methods", *methods) == 0
    table = results("out").set_index("method")
    assert sorted(table.index) == sorted(methods)
    assert table.loc[["nice", "er", "joint"], "accuracy"].min() > 90 > table.loc["naive", "accuracy"]
    # 40 patterns of 6 classes over 12 + 48 + 6 neurons are 1,980 bytes, or 41 inputs of 48 bytes.
    assert table.loc[["nice", "nice-logistic"], "memory_bytes"].between(1, 1980).all()
    assert set(table.loc[REPLAY, "mem_size"]) == {41}
    assert table.loc["er", "memory_bytes"] == 41 * (48 + 8)
    assert table.loc["nice", "accuracy_given_episode"] >= table.loc["nice", "accuracy"]

    result = json.loads(Path("out/runs", table.loc["naive", "run"], "result.json").read_text())
    (a,), (b, c), (d, e, f) = result["accuracy_matrix"]
    assert table.loc["naive", "accuracy"] == pytest.approx((d + e + f) / 3, abs=1e-3)
    assert table.loc["naive", "forgetting"] == pytest.approx((max(a, b) - d + c - e) / 2, abs=1e-3)
    average = (a + (b + c) / 2 + (d + e + f) / 3) / 3
    assert table.loc["naive", "average_accuracy"] == pytest.approx(average, abs=1e-3)
    assert result["episodes"] == [NAMES[:2], NAMES[2:4], NAMES[4:]]

    log = EventAccumulator(f"out/tensorboard/{table.loc['nice', 'run']}").Reload()
    for tag in (
        "Comparison/accuracy",
        "Comparison/forgetting",
        "Comparison/memory_bytes",
        "NICE/live_weights",
        "NICE/context_accuracy/test_stream",
    ):
        assert [event.step for event in log.Scalars(tag)] == [1, 2, 3]
    assert "_hparams_/session_start_info" in log.PluginTagToContent("hparams")
    for method in methods:
        log = EventAccumulator(f"out/tensorboard/{table.loc[method, 'run']}").Reload()
        loss, accuracy, rate = (
            log.Scalars(f"Training/{name}") for name in ("loss", "accuracy", "learning_rate")
        )
        assert len(loss) == len(accuracy) == len(rate) >= 3, method
        # Twice chance. iCaRL, whose logits do not give its answers, has the least.
        assert accuracy[-1].value > 100 / 3 and 0 < rate[0].value <= 0.02 + 1e-8, method

    page = Path("out/report.html").read_text()
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 5
    summary, _, printed = capsys.readouterr().out.partition("\n\n")
    assert summary.startswith("Data:     animals.csv")
    for name in ("results.csv", "tables.md", "tables.tex"):
        Path("out", name).unlink()
    assert run("report out") == 0
    assert capsys.readouterr().out == printed
    assert f"{table.loc['naive', 'accuracy']:.1f}" in Path("out/tables.tex").read_text()


def test_budgets_scale_both_kinds_of_memory_and_skip_methods_without_one():
    runs = plan_runs(load_config("small.yaml", ["methods=[nice, agem, naive]", "budgets=[1, 4]"]))
    sizes = [
        (each.budget, each.keywords.get("memory_per_class"), each.keywords.get("mem_size")) for each in runs
    ]
    assert sizes == [(1, 40, None), (4, 160, None), (1, None, 41), (4, None, 165), (0, None, None)]


def test_nice_is_rounded_down_to_its_budget():
    runs = plan_runs(
        load_config("small.yaml", ["methods=nice", "memory_per_class=100", "budgets=[0.019, 0.29]"])
    )
    assert [each.keywords["memory_per_class"] for each in runs] == [1, 29]


def test_colour_views_get_the_datas_own_pixel_statistics():
    images = np.tile(np.array([0, 102], np.uint8)[:, None, None, None], (2, 3, 8, 8))
    np.savez("images.npz", x_train=images, y_train=[0, 0, 1, 1], x_test=images, y_test=[0, 0, 1, 1])
    changes = ["data.source=images.npz", "methods=xder", "settings.xder.views=colour"]
    (planned,) = plan_runs(load_config("quickstart", changes))
    views = start(planned, planned.stream(), "cpu").views
    assert [*views.mean.flatten(), *views.std.flatten()] == pytest.approx([51 / 255] * 6)


def test_methods_share_their_start_for_a_seed():
    runs = plan_runs(
        load_config("small.yaml", ["methods=[nice, xder]", "seeds=[1, 2]", "data.class_order=shuffled"])
    )
    nice, xder, other, _ = [
        (each.stream().class_names, start(each, each.stream(), "cpu").model) for each in runs
    ]
    assert nice[0] == xder[0] != other[0]
    assert same_weights(nice[1], xder[1]) and not same_weights(nice[1], other[1])


def test_only_what_is_missing_or_changed_is_run():
    log, command = Path("episodes.log"), "compare small.yaml --out out --methods own_methods:WatchedFDR"

    def episodes_trained(more=""):
        log.write_text("")
        assert run(f"{command} {more}") == 0
        return len(log.read_text())

    assert episodes_trained() == 3
    assert episodes_trained("--seeds 0 1") == 3
    both_seeds = results("out")
    assert episodes_trained("--set lr=1e-9") == 3
    assert results("out")["seed"].tolist() == [0]
    Path("moved").mkdir()
    Path("animals.csv").rename("moved/animals.csv")
    assert episodes_trained("--dataset moved/animals.csv") == 0
    pd.testing.assert_frame_equal(results("out"), both_seeds)
    write_table("animals.csv", seed=1)
    assert episodes_trained() == 3


def test_a_stock_avalanche_strategy_runs_by_its_name_with_its_own_settings():
    # Old classes dip in an episode's first steps, and the config's four epochs end before they recover.
    settings = ["epochs=12", "settings.ewc.based_on=avalanche.training:EWC", "settings.ewc.ewc_lambda=0.1"]
    assert run("compare small.yaml --out out --methods ewc avalanche.training:Replay --set", *settings) == 0
    replay, ewc = results("out").itertuples()
    assert (replay.mem_size, ewc.budget) == (41, 0)
    assert replay.accuracy > 90 and np.isnan(replay.memory_bytes)


def test_a_sweep_in_which_every_run_diverges_still_reports(capsys):
    assert run("compare small.yaml --out out --methods nice --set lr=1e30") == 1
    assert "episode 1" in capsys.readouterr().err
    assert results("out").empty and "episode 1" in Path("out/report.html").read_text()


def test_an_outside_strategy_that_diverges_gets_no_result(capsys):
    assert run("compare small.yaml --out out --methods avalanche.training:Naive --set lr=1e30") == 1
    assert "outputs are NaN" in capsys.readouterr().err
    assert results("out").empty


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_results_folder_still_opens(version):
    shutil.copytree(Path(__file__).parents[1] / "stored" / f"format-{version}" / "results", "out")
    kept = results("out")
    Path("out/results.csv").unlink()
    assert run("report out") == 0
    pd.testing.assert_frame_equal(results("out")[kept.columns], kept)
    for row in results("out").itertuples():
        matrix = json.loads(Path("out/runs", row.run, "result.json").read_text())["accuracy_matrix"]
        # The last of the five episodes of digits has one test sample less.
        means = [np.average(each, weights=[72, 72, 72, 72, 71][: len(each)]) for each in matrix]
        assert row.average_accuracy == pytest.approx(np.mean(means), abs=1e-3)
    assert ("Worst mistakes" in Path("out/report.html").read_text()) == (version > 1)


def test_odd_names_stay_text():
    name = "=../<script>$\\frac{$_&"
    settings = {name: {"based_on": "naive"}}
    Path("named.yaml").write_text(
        json.dumps({"extends": "small.yaml", "name": "../..", "settings": settings})
    )
    assert run("compare named.yaml --out out --methods", name) == 0
    assert results("out")["method"].tolist() == [f"'{name}"]
    assert "<script>" not in Path("out/report.html").read_text() + Path("out/tables.md").read_text()
    assert [bool(re.fullmatch(r"[\w-]+", path.name)) for path in Path("out/runs").iterdir()] == [True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nice/fashon", "did you mean 'nice/fashion'"),
        ("small.yaml --set epoch=3", "unknown key 'epoch'"),
        ("small.yaml --set lr=fast", "lr='fast'"),
        ("small.yaml --set lr", "write KEY=VALUE"),
        ("small.yaml --set settings.nice.phase_epoch=1", "did you mean 'phase_epochs'"),
        ("small.yaml --set settings.nice.activation_fraction=2", "activation_fraction=2"),
        ("small.yaml --set settings.nicee.lr=1", "did you mean 'nice'"),
        ("small.yaml --methods naive nice --set settings.nice.phase_epochs=4", "too few for phases"),
        ("small.yaml --set model.outputs=4", "Label 4 does not fit"),
        ("small.yaml --methods naive err", "Unknown method 'err'"),
        ("small.yaml --methods pathlib:Path", "not an Avalanche strategy"),
        ("small.yaml --dataset absent.csv", "absent.csv does not exist"),
        ("small.yaml --set data.options.side=3", "data.options is for"),
        ("small.yaml --budgets 0", "budgets.0=0"),
        ("small.yaml --methods nice --budgets 0.01", "less than one pattern a class"),
        # At x1 the budget holds 41.25 inputs.
        ("small.yaml --methods icarl --budgets 0.1", "icarl needs 6, one for each class. Use --budgets 0.2 "),
        (
            "small.yaml --methods agem --budgets 0.05",
            "agem needs 3, one for each episode. Use --budgets 0.1 ",
        ),
        ("small.yaml --methods icarl --budgets 0.5 --set settings.icarl.mem_size=8", "Use --budgets 0.8 "),
        ("small.yaml --set .=1", "write KEY=VALUE"),
        ("small.yaml --device gpu", "Unknown device"),
        ("small.yaml --device cuda:99", "no device cuda:99"),
        ("nice/mnist --data-root absent", "absent does not exist"),
    ],
)
def test_a_mistake_gives_one_line_before_any_training(capsys, arguments, message):
    assert run(f"compare {arguments} --out out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("out").exists()


@pytest.mark.gpu
def test_workers_share_a_gpu():
    assert run("compare small.yaml --methods nice er xder --jobs 2 --device cuda --out out") == 0
    assert results("out")["accuracy"].min() > 60
