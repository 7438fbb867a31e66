import struct
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from torchvision import datasets

from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.sources import load_source
from avalanche_nice.experiments.config.files import load_config
from avalanche_nice.experiments.stream import make_stream


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*arguments, **keywords):
        raise RuntimeError("offline")

    for module in (datasets.utils, datasets.mnist, datasets.cifar):
        monkeypatch.setattr(module, "download_and_extract_archive", refuse)


def stream_of(name, root, *overrides):
    settings = load_config(f"nice/{name}", overrides, {"data": {"root": str(root)}}).data
    return make_stream(load_source(settings), settings, seed=1)


def write_idx(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes())


@pytest.mark.parametrize(
    ("name", "prefixes", "labels"),
    [
        ("mnist", ["MNIST/raw/train", "MNIST/raw/t10k"], range(10)),
        ("fashion", ["FashionMNIST/raw/train", "FashionMNIST/raw/t10k"], range(10)),
        ("emnist", ["EMNIST/raw/emnist-letters-train", "EMNIST/raw/emnist-letters-test"], range(1, 27)),
    ],
)
def test_the_grey_benchmarks_pair_consecutive_classes(tmp_path, name, prefixes, labels):
    labels = np.array(labels, np.uint8)[::-1]
    for prefix in prefixes:
        write_idx(tmp_path / f"{prefix}-labels-idx1-ubyte", labels)
        write_idx(tmp_path / f"{prefix}-images-idx3-ubyte", np.tile(labels[:, None, None], (1, 28, 28)))
    benchmark = stream_of(name, tmp_path).benchmark()
    classes = [sorted(each.classes_in_this_experience) for each in benchmark.train_stream]
    assert classes == [[first, first + 1] for first in range(0, len(labels), 2)]
    x, y, _ = benchmark.test_stream[0].dataset[0]
    # EMNIST's first letter has pixels of 1 here. Digits 0 to 9 have mean 4.5 and variance 8.25.
    assert (x.shape, y) == ((1, 28, 28), 0)
    assert x.mean().item() == pytest.approx(1 / 255 if name == "emnist" else -4.5 / 8.25**0.5)


def test_emnist_letters_stand_upright(tmp_path):
    stored = np.zeros((1, 28, 28), np.uint8)
    stored[0, 14] = 255  # An I, which the files hold lying down.
    for part in ("train", "test"):
        write_idx(tmp_path / f"EMNIST/raw/emnist-letters-{part}-labels-idx1-ubyte", np.array([9], np.uint8))
        write_idx(tmp_path / f"EMNIST/raw/emnist-letters-{part}-images-idx3-ubyte", stored)
    for part in load_source(DataSettings(source="emnist", root=str(tmp_path))).parts:
        assert part.inputs[0, 0, :, 14].all()


@pytest.mark.parametrize(("name", "classes", "episodes"), [("cifar10", 10, 5), ("cifar100", 100, 10)])
def test_cifar_is_standardised_by_channel(tmp_path, monkeypatch, name, classes, episodes):
    # torchvision checks the real files' checksums, so its reader is replaced.
    images = (np.random.default_rng(0).random((classes, 32, 32, 3)) * [50, 100, 250]).astype(np.uint8)
    monkeypatch.setattr(
        datasets,
        name.upper(),
        lambda *_, **__: SimpleNamespace(data=images, targets=range(classes), classes=["thing"] * classes),
    )
    stream = stream_of(name, tmp_path)
    x = stream.scaling.read(stream.train.inputs, slice(None))
    assert (x.shape, len(stream.episodes)) == ((classes, 3, 32, 32), episodes)
    assert x.mean((0, 2, 3)).tolist() == pytest.approx([0] * 3, abs=1e-4)
    assert x.std((0, 2, 3)).tolist() == pytest.approx([1] * 3, abs=1e-3)


def test_tiny_imagenet_takes_its_class_order_from_wnids(tmp_path):
    folder = tmp_path / "tiny-imagenet-200"
    for file, shade in (("train/n9/images/a", 0), ("train/n1/images/b", 255), ("val/images/v", 255)):
        (folder / file).parent.mkdir(parents=True)
        Image.new("L", (64, 64), shade).save(folder / f"{file}.JPEG")
    (folder / "wnids.txt").write_text("n9\nn1\n")
    (folder / "train/n9/n9_boxes.txt").write_text("")
    (folder / "val/val_annotations.txt").write_text("v.JPEG\tn1\t0\t0\t9\t9\n")
    source = load_source(load_config("nice/tiny-imagenet", changes={"data": {"root": str(tmp_path)}}).data)
    assert (source.train.labels.tolist(), source.test.labels.tolist()) == (["0", "1"], ["1"])
    assert source.train.inputs.mean((1, 2, 3)).tolist() == [0, 255]
    assert source.test.inputs.shape == (1, 3, 64, 64)


@pytest.mark.parametrize("name", ["mnist", "cifar10", "tiny-imagenet"])
def test_a_missing_folder_and_a_failed_download_name_the_folder(tmp_path, name):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        stream_of(name, tmp_path / "absent")
    with pytest.raises(ValueError, match=f"(?s)Cannot read or download {name} under .*offline"):
        stream_of(name, tmp_path)
