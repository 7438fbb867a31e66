import runpy
import sys
from pathlib import Path

import pandas as pd

from avalanche_nice.experiments.config.files import load_config
from avalanche_nice.experiments.config.plan import plan_runs
from avalanche_nice.experiments.running.learning import perform

SCRIPT = Path(__file__).parents[2] / "scripts" / "context_detectors.py"


def test_table_agrees_with_separate_runs(tmp_path, monkeypatch):
    settings = ["epochs=5", "data.train_per_class=40", "model=mlp", "data.episodes=3"]
    arguments = ["quickstart", "--methods", "gaussian", "logistic", "--budgets", "1", "2", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["script", *arguments, "--out", str(tmp_path), "--set", *settings])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    rows = pd.read_csv(tmp_path / "context-detectors.csv").set_index(["detector", "budget"])

    config = load_config("quickstart", settings, {"methods": ["nice", "nice-logistic"], "budgets": [2]})
    for run, name in zip(plan_runs(config), ("gaussian", "logistic"), strict=True):
        last = perform(run)["history"][-1]
        assert rows.accuracy[name, 2] == round(last["accuracy"], 2)
        assert rows.memory_bytes[name, 2] == last["memory_bytes"]
    given = last["published"]["NICE/accuracy_given_episode/test_stream"]
    assert rows.accuracy["nice-logistic, episode given", 0] == round(100 * given, 2)
