import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import results, run
from helpers import blobs

from avalanche_nice.experiments.config.files import load_config

pytestmark = pytest.mark.usefixtures("project")


def test_a_grid_search_picks_on_validation_data_and_ends_in_a_config():
    x, y = (part.numpy() for part in blobs(range(6), per_class=30))
    # Every test label is wrong, so a search that looked at them would find no good trial.
    np.savez("data.npz", x_train=x, y_train=y, x_test=x, y_test=(y + 1) % 6)
    space = [
        "lr=1e-9",
        "data.validation_fraction=0.25",
        "search.er={lr: [1e-8, 0.02, 1e30], momentum: [0.9]}",
    ]
    assert run("tune small.yaml --dataset data.npz --methods er --out out --set", *space) == 0
    trials = pd.read_csv("out/tuning/trials.csv")
    assert trials["validation_accuracy"].max() > 90
    assert trials["error"].notna().tolist() == [False, False, False, True]
    assert load_config("out/tuning/tuned.yaml").settings == {"er": {"lr": 0.02, "momentum": 0.9}}
    assert run("compare out/tuning/tuned.yaml --out out") == 0
    assert results("out")[["dataset", "budget", "accuracy"]].to_numpy().tolist() == [["data", 1, 0]]


def test_an_evolutionary_search_goes_on_where_it_stopped():
    command = "tune small.yaml --methods own_methods:WatchedFDR --search evolution --population 2"
    assert run(f"{command} --trials 6 --out whole") == 0
    episodes = Path("episodes.log").read_text()
    Path("episodes.log").unlink()
    for trials in (3, 6):
        assert run(f"{command} --trials {trials} --out parts") == 0
    assert Path("episodes.log").read_text() == episodes
    for name in ("trials.csv", "tuned.yaml"):
        assert Path("parts/tuning", name).read_text() == Path("whole/tuning", name).read_text()
    assert pd.read_csv("whole/tuning/trials.csv")["changes"].nunique() > 2


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("{rate: [1]}", "unknown key 'rate'"),
        ("{lr: {low: 0.1, high: 1}}", "--search evolution"),
        ("{a.b: [1]}", "a.b"),
    ],
)
def test_a_bad_search_space_stops_before_any_training(capsys, space, message):
    assert run("tune small.yaml --methods naive er --out out --set", f"search.er={space}") == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_forget_relearn_scores_every_update_of_first_epochs_without_changing_training():
    methods = ["nice", "der", "fdr", "er", "agem", "naive"]
    assert run("forget-relearn small.yaml --budgets 1 --out out --methods", *methods) == 0
    assert run("compare small.yaml --out out --methods", *methods) == 0
    points = pd.read_csv("out/forget-relearn/forget_relearn.csv")
    for method, row in results("out").set_index("method").iterrows():
        # 48 samples in batches of 8 are 6 updates an epoch.
        own = points[points["method"] == method]
        assert own["update"].tolist() == [1, 2, 3, 4, 5, 6, 12, 18, 24] * 3
        (traced,) = Path("out/forget-relearn/runs").glob(f"animals_{method}_*/result.json")
        plain = Path("out/runs", row["run"], "result.json")
        matrices = [json.loads(path.read_text())["accuracy_matrix"] for path in (traced, plain)]
        assert matrices[0] == matrices[1]
    last = points.groupby("method")["accuracy"].last()
    assert last["naive"] < 90 < last["nice"]
    assert Path("out/forget-relearn/forget_relearn.png").exists()


def test_activations_rank_first_the_neurons_that_tell_episode_1_apart():
    table = pd.read_csv("animals.csv")
    noise = np.random.default_rng(0).normal(size=(len(table), 12))
    noise[:, 7] += 10 * table["label"].isin(["ant", "bee"])
    table.iloc[:, :12] = noise
    table.to_csv("animals.csv", index=False)
    # Scaling would centre the column on episode 1, and inputs are recorded rectified.
    assert run("activations small.yaml --out out --set data.normalize=none") == 0
    ranking = pd.read_csv("out/activations/activations.csv")
    assert (len(ranking), ranking["importance"].sum()) == (12 + 48 + 6, pytest.approx(100, abs=0.01))
    best_input = ranking[ranking.groupby("layer")["neuron"].transform("size") == 12].iloc[0]
    assert best_input["neuron"] == 7
    assert best_input["episode_1"] > 1 > best_input["other_classes"]
    assert Path("out/activations/activations.png").exists()
