"""The paper's data sets, network, configs and experiments, on generated data."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from timings import sleep as timing
from timings.common import Options
from torch import nn

from avalanche_nice.cli import main
from avalanche_nice.cli.sleep import DEFAULT_CONFIGS
from avalanche_nice.data.standard import embeddings
from avalanche_nice.data.standard.patches import make_patches
from avalanche_nice.experiments.papers.sleep import EXPERIMENTS, Study
from avalanche_nice.experiments.papers.sleep.case_study import analyse
from avalanche_nice.experiments.papers.sleep.correlations import mean_correlations
from avalanche_nice.models.sleep_mlp import SleepMLP, rectified_error


@pytest.fixture
def cub_root(tmp_path, monkeypatch):
    """Four classes of six images in CUB's layout, and a small stand-in for ResNet-50."""
    folder, rng = tmp_path / "CUB_200_2011", np.random.default_rng(0)
    lists = {"images": [], "image_class_labels": [], "train_test_split": []}
    for index in range(24):
        name = f"{index // 6 + 1:03}.Bird/{index}.jpg"
        (folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.full((20 + index, 30, 3), 60 * (index // 6), np.uint8) + rng.integers(
            9, size=3, dtype=np.uint8
        )
        # CUB holds a few grey images.
        Image.fromarray(pixels).convert("L" if index == 3 else "RGB").save(folder / "images" / name)
        for lines, value in zip(lists.values(), (name, index // 6 + 1, int(index % 6 < 4)), strict=True):
            lines.append(f"{index + 1} {value}\n")
    for name, lines in lists.items():
        (folder / f"{name}.txt").write_text("".join(lines))
    backbone = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2048), nn.ReLU())
    monkeypatch.setattr(embeddings, "resnet50", lambda weights: _WithHead(backbone))
    return tmp_path


class _WithHead(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.fc = backbone, nn.Linear(2048, 1000)

    def forward(self, x):
        return self.fc(self.backbone(x))


@pytest.mark.parametrize("overlap", [0, 15, 25])
def test_patches_share_exactly_the_overlap(overlap):
    x = make_patches(overlap, seed=1)[0].flatten(1)
    assert torch.equal(x @ x.T, overlap + (25 - overlap) * torch.eye(4))


@pytest.mark.parametrize(("options", "cause"), [({"overlap": 26}, "overlap=26"), ({"side": 7}, "side=7")])
def test_impossible_patches_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        make_patches(**options)


def test_rectified_error_has_the_authors_gradient():
    logits = torch.tensor([[-1.0, 0.5, -2.0], [0.0, 3.0, 0.25]], requires_grad=True)
    rectified_error(logits, torch.tensor([0, 2])).backward()
    assert logits.grad.tolist() == [[-0.5, 0.25, 0.0], [0.0, 1.5, -0.375]]


def test_rectified_error_moves_a_logit_that_is_exactly_zero():
    logits = torch.zeros(1, 2, requires_grad=True)
    rectified_error(logits, torch.tensor([1])).backward()
    assert logits.grad.tolist() == [[0, -1]]


def test_old_dropout_gives_the_mean_of_training_in_eval_mode():
    model, x = SleepMLP((5,), 2, hidden=[50], init_range=0.5), torch.rand(1, 5)
    masked = model(x.expand(4000, 5))
    assert masked.std(0).min() > 0.05
    torch.testing.assert_close(masked.mean(0), model.eval()(x)[0], atol=0.03, rtol=0)


def test_cub_embeddings_are_extracted_once(cub_root, monkeypatch):
    first = embeddings.cub200_embeddings(cub_root)
    assert first[0].shape == (16, 2048) and first[2].shape == (8, 2048)
    assert first[3].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert torch.equal(first[1][torch.cdist(first[2], first[0]).argmin(1)], first[3])
    monkeypatch.setattr(embeddings, "embed_images", None)
    assert all(map(torch.equal, first, embeddings.cub200_embeddings(cub_root)))


def test_cub_config_runs_on_an_image_folder(cub_root):
    study = Study("sleep/cub200", n_seeds=1, changes={"data": {"root": str(cub_root)}})
    (replicate,) = study.replicates("epochs=2", "settings.sleep.steps=200")
    assert [*replicate.models] == ["T1", "S1", "T2", "S2"]
    assert not torch.equal(replicate.models["T2"].layers[0].weight, replicate.models["S2"].layers[0].weight)


def test_sleep_recovers_the_patches():
    summary = EXPERIMENTS["phases"](Study("sleep/patches", ["settings.sleep.when=end"], 10)).summary
    assert summary.loc["task 1", "T1"] == 100 and summary.loc["task 1", "T2"] < 50
    assert summary.loc["all", "S2"] >= 95


def test_mean_correlations_equal_the_mean_over_all_pairs():
    activations, labels = torch.rand(9, 7), torch.tensor([0, 0, 0, 0, 1, 1, 1, 2, 2])
    pairs = np.corrcoef(activations)
    np.fill_diagonal(pairs, np.nan)
    members = [np.flatnonzero(labels == label) for label in range(3)]
    expected = [[np.nanmean(pairs[np.ix_(rows, columns)]) for columns in members] for rows in members]
    np.testing.assert_allclose(mean_correlations(activations, labels), expected, atol=1e-6)


def test_case_study_by_hand():
    hidden = torch.zeros(4, 10)
    hidden[0, 5], hidden[1, 9], hidden[2, 0], hidden[3, 0] = 1, 1, 2, -1
    found = analyse(hidden, torch.tensor([[1.0, 0, 0, 0], [0, 3, 1, 0]]))
    assert [found[name] for name in "ABCDabpq"] == [1, 1, 1, 1, -1, 3, -2, -2]
    # The first vector gives outputs (1, 2).
    assert (found["first forgotten"], found["both right"], found["C is empty"]) == (100, 0, 0)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_experiment_is_one_command(name, tmp_path):
    small = {
        "sleep/patches": ["--set", "settings.sleep.steps=500"],
        "sleep/mnist": ["--set", "data.source=digits", "model.hidden=[40,40]", "model.init_range=0.1"],
        "": [],
    }[DEFAULT_CONFIGS[name]]
    assert (
        main(["sleep-paper", name, "--trials", "1", "--device", "cpu", "--out", str(tmp_path), *small]) == 0
    )
    numbers = pd.read_csv(tmp_path / "summary.csv").select_dtypes("number")
    assert len(numbers) > 1 and numbers.notna().all(axis=None)
    assert np.asarray(Image.open(tmp_path / "figure.png")).std() > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["case-study", "sleep/patches"], "fixed settings"),
        (["overlap", "quickstart"], "data.source is patches"),
        (["spread", "--set", "model.hidden=[4]"], "no hidden layer"),
        (["transfer", "sleep/patches", "--set", "settings.sleep.when=end"], "when=each"),
    ],
)
def test_experiment_on_the_wrong_config_is_refused(arguments, cause, tmp_path, capsys):
    assert main(["sleep-paper", *arguments, "--trials", "1", "--out", str(tmp_path)]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:No neuron fired")
def test_timing_section_runs():
    rows = [*timing.run(Options("cpu", None, quick=True))]
    assert [row.baseline for row in rows] == [
        "dense NumPy step loop",
        "10 x our time above",
        "the awake training before them",
    ]
