import shutil
import sys

import huggingface_hub
import numpy as np
import pytest
import torch
from PIL import Image
from tiny_backbones import COLOURS, TOPICS, messages, photos

from avalanche_nice import NICEClassifier
from avalanche_nice.data.embedding import embed_texts
from avalanche_nice.models import backbones
from avalanche_nice.models.backbones import Backbone, Resize


@pytest.mark.parametrize("kind", ["timm", "vit", None])
def test_photos_may_be_images_arrays_or_paths(backbone, tmp_path, kind):
    classifier = NICEClassifier(kind and backbone(kind), epochs=2).fit(*photos(COLOURS[:2]))
    classifier.partial_fit(*photos(COLOURS[2:3])).save(tmp_path / "saved.pt")
    images, labels = photos(COLOURS[:3], 2, seed=1)
    paths = [tmp_path / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    assert classifier.score(images, labels) == 1
    backbones._encoder.cache_clear()
    loaded = NICEClassifier.load(tmp_path / "saved.pt")
    for same in (paths, list(map(str, paths)), list(map(np.asarray, images))):
        assert np.array_equal(loaded.score_samples(same), classifier.score_samples(images))


def test_texts_may_be_strings_or_a_column(backbone):
    train, test = messages([*TOPICS]), messages([*TOPICS], seed=1)
    classifier = NICEClassifier(backbone("bert")).fit(train["message"], train["topic"])
    assert classifier.score(test["message"].tolist(), test["topic"]) > 0.95
    with pytest.raises(ValueError, match="Texts need a backbone"):
        NICEClassifier().fit(train["message"], train["topic"])
    with pytest.raises(ValueError, match="reads images, and this data needs one for text"):
        NICEClassifier(backbone("timm")).fit(train["message"], train["topic"])
    with pytest.raises(ValueError, match="no images or free text"):
        NICEClassifier(backbone("bert")).fit(np.eye(3), [0, 1, 2])


def test_each_image_backbone_brings_its_own_size_and_scaling(backbone):
    timm, vit = (Backbone.find(str(backbone(kind)), "images").encoder() for kind in ("timm", "vit"))
    assert (timm.resize, vit.resize) == (Resize(32, 32, 0.5, True, "BICUBIC"), Resize(16, 16))
    assert vit.mean.flatten().tolist() == pytest.approx([51, 102, 153]) and not vit.has_pooler


def test_a_resize_keeps_the_middle_of_the_largest_square():
    pixels = np.arange(32, dtype=np.uint8).reshape(4, 8)
    assert Resize(2, 2, 0.5, True, "NEAREST")(Image.fromarray(pixels)).tolist() == [[[11, 12], [19, 20]]]


def test_a_texts_vector_is_its_mean_token_whatever_the_padding(backbone):
    bert = Backbone.find(str(backbone("bert")), "text")
    vectors = embed_texts(["rain " * 100, "the bank", ""], bert, "cpu")
    mean = bert.encoder().network(bert.encoder().tokens(["the bank"])[0]).last_hidden_state[0].mean(0)
    assert vectors[1] == pytest.approx((mean / mean.norm()).numpy(), abs=1e-5)
    assert np.isnan(vectors[2]).all()


def test_a_local_backbone_is_found_by_its_digest_and_not_by_its_path(backbone, tmp_path, monkeypatch):
    def on_machine(cache):
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / cache))
        monkeypatch.setattr(backbones, "_folders", {})
        backbones._encoder.cache_clear()

    folder, saved = shutil.copytree(backbone("timm"), tmp_path / "first"), tmp_path / "saved.pt"
    images, labels = photos(COLOURS[:2], 3)
    on_machine("here")
    NICEClassifier(folder).fit(images, labels).save(saved)
    assert bytes(tmp_path) not in saved.read_bytes()
    moved = folder.rename(tmp_path / "moved")
    on_machine("here")
    assert NICEClassifier.load(saved).score(images, labels) == 1

    on_machine("elsewhere")
    with pytest.raises(ValueError, match="folder called first, which this machine has not seen"):
        NICEClassifier.load(saved)
    for other in (backbone("vit"), "some/name"):
        with pytest.raises(ValueError, match="not the backbone that the model was trained with"):
            NICEClassifier.load(saved, backbone=other)
    # No cache can be made inside a file.
    on_machine("saved.pt")
    assert NICEClassifier.load(saved, backbone=moved).score(images, labels) == 1
    with pytest.raises(ValueError, match="first does not exist"):
        NICEClassifier(folder).fit(images, labels)


def test_a_saved_file_pins_the_hubs_revision(backbone, tmp_path, monkeypatch):
    asked, folder = [], shutil.copytree(backbone("timm"), tmp_path / ("a" * 40))

    def download(name, revision, allow_patterns):
        asked.append((name, revision))
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    images, labels = photos(COLOURS[:2], 3)
    NICEClassifier("someone/tiny").fit(images, labels).save(tmp_path / "saved.pt")
    backbones._encoder.cache_clear()
    asked.clear()
    NICEClassifier.load(tmp_path / "saved.pt").predict(images)
    assert asked == [("someone/tiny", "a" * 40)]


@pytest.mark.parametrize("lacks", ["hub", "extra"])
def test_without_the_hub_or_the_extra_one_message_names_both_remedies(monkeypatch, lacks):
    def offline(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    if lacks == "extra":
        monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match=r"pip install 'avalanche-nice\[backbones\]'.*--backbone none"):
        NICEClassifier("auto").fit(*photos(COLOURS[:2], 1))


def test_a_backbones_own_code_and_pickles_are_never_run(backbone, tmp_path):
    folder = shutil.copytree(backbone("vit"), tmp_path / "own")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    config = '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}'
    (folder / "config.json").write_text(config)
    with pytest.raises(ValueError, match="custom code"):
        Backbone.find(str(folder), "images").encoder()
    assert not (tmp_path / "ran").exists()
    (folder / "model.safetensors").unlink()
    torch.save({}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="safetensors"):
        Backbone.find(str(folder), "images")
