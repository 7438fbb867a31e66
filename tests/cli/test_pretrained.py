"""The `pretrained` config, on a tiny backbone and pictures of plain colours."""

from pathlib import Path

import numpy as np
import pytest
import torch
from commands import NAMES, results, run, saved_run
from tiny_backbones import COLOURS, TOPICS, messages, photos

from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.sources import load_source
from avalanche_nice.data.splits import split_source
from avalanche_nice.experiments.config import plan
from avalanche_nice.experiments.running.saved import SavedRun
from avalanche_nice.models.backbones import ImageEncoder, TextEncoder


@pytest.fixture
def batches(project, monkeypatch):
    """The shapes of all that goes through a backbone, besides the blank that tries out a size."""
    images, labels = photos(COLOURS[:4], 15)
    x = np.stack([image.resize((12, 12)) for image in images])
    np.savez("colours.npz", x_train=x[::2], y_train=labels[::2], x_test=x[1::2], y_test=labels[1::2])
    shapes = []
    for kind in (ImageEncoder, TextEncoder):

        def forward(self, x, *more, original=kind.forward):
            shapes.extend([x.shape] * bool(x.any()))
            return original(self, x, *more)

        monkeypatch.setattr(kind, "forward", forward)
    return shapes


def test_all_methods_seeds_and_processes_share_the_vectors_of_the_images_in_use(batches, backbone, capsys):
    command = (
        f"compare pretrained --dataset colours.npz --backbone {backbone('timm')} --out out --set "
        "data.episodes=2 data.image_size=24 data.train_per_class=5 data.test_per_class=3 "
        "settings.ranpac.width=200"
    )
    assert run(f"{command} --seeds 0") == 0
    assert sum(shape[0] for shape in batches) == 4 * (5 + 3) and batches[0][2:] == (24, 24)
    table = results("out").set_index("method")
    assert sorted(table.index) == ["fecam", "ncm", "nice", "ranpac", "slda"]
    assert table["accuracy"].min() > 90 and table["memory_bytes"].min() > 0
    batches.clear()
    # As a worker would find it.
    plan._last_loaded.clear()
    assert run(f"{command} --seeds 1 --methods ncm") == 0
    assert batches == []
    capsys.readouterr()
    assert run("evaluate", saved_run("out", "slda"), "colours.npz") == 0
    assert "Accuracy: 100.0% of 30 samples" in capsys.readouterr().out and batches[0][2:] == (24, 24)


def test_a_limit_changes_neither_the_validation_rows_nor_their_vectors(batches, backbone):
    def validation_rows(**limit):
        settings = DataSettings(
            source="colours.npz", backbone=str(backbone("timm")), validation_fraction=0.3, **limit
        )
        source = load_source(settings)
        split = split_source(source, settings, seed=3)
        assert np.isfinite(source.train.inputs[split.train.indices]).all()
        return source.train.inputs[split.test.indices]

    np.testing.assert_allclose(validation_rows(train_per_class=2), validation_rows(), atol=1e-4)


def test_texts_are_kept_too_and_a_damaged_cache_is_named(batches, backbone):
    messages([*TOPICS]).to_csv("texts.csv", index=False)
    settings = DataSettings(
        source="texts.csv", label_column="topic", backbone=str(backbone("bert")), cache="kept"
    )
    first = load_source(settings).train.inputs
    assert batches
    batches.clear()
    assert np.array_equal(load_source(settings).train.inputs, first) and batches == []
    next(Path("kept").rglob("*.npz")).write_text("half a file")
    with pytest.raises(ValueError, match="is damaged; delete it"):
        load_source(settings)


def test_a_backbone_with_a_fixed_size_says_so(batches, backbone):
    with pytest.raises(ValueError, match=r"cannot read images of 24 x 24.*its own 16 x 16"):
        load_source(DataSettings(source="colours.npz", backbone=str(backbone("vit")), image_size=24))


@pytest.mark.parametrize("method", ["slda", "fecam", "ranpac"])
def test_a_peer_on_a_network_takes_returning_classes_and_exports(project, method):
    changes = "stream=repetition scheduler=cosine settings.ranpac.width=100 epochs=1"
    assert run(f"compare small.yaml --out out --methods {method} --set {changes}") == 0
    assert run("export", saved_run("out", method), "--out", "model.pt2") == 0
    x = torch.tensor(np.loadtxt("animals.csv", np.float32, delimiter=",", skiprows=1, usecols=range(12)))
    answers = torch.export.load("model.pt2").module()(x).argmax(1)
    names = np.array(SavedRun.open(saved_run("out", method), "cpu", [], {}).class_names)
    assert names[answers].tolist() == np.repeat(NAMES, 30).tolist()


def test_a_peer_whose_network_trains_is_refused_an_online_stream(project, capsys):
    command = "compare small.yaml --out out --methods ncm --set stream.online_batch=16"
    assert run(command) == 1 and "where episodes end" in capsys.readouterr().err
    assert run(command, "model.hidden=[]") == 0 and results("out")["accuracy"].item() == 100
