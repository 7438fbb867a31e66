"""The papers' data sets, read whole from their usual folders and downloaded there if missing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torchvision import datasets
from torchvision.datasets.utils import download_and_extract_archive

from avalanche_nice.data.examples import Examples, Source, label_names
from avalanche_nice.data.images import image_files, read_images
from avalanche_nice.data.settings import DataSettings

DEFAULT_ROOT = "data"
_TINY_IMAGENET_URL = "http://cs231n.stanford.edu/tiny-imagenet-200.zip"
_TINY_IMAGENET_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"


def _digits(settings: DataSettings, seed: int) -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return Source(_examples(np.round(digits.images[:, None] * 255 / 16).astype(np.uint8), digits.target))


def _torchvision(name: str, first_label: int = 0, **keywords: Any) -> Callable[[DataSettings, int], Source]:
    def read(settings: DataSettings, seed: int) -> Source:
        parts = []
        for train in (True, False):
            dataset = getattr(datasets, name)(_root(settings), train=train, download=True, **keywords)
            images = np.asarray(dataset.data)
            images = images[:, None] if images.ndim == 3 else np.moveaxis(images, -1, 1).copy()
            parts.append(_examples(images, np.asarray(dataset.targets) - first_label))
        return Source(*parts)

    return read


def _tiny_imagenet(settings: DataSettings, seed: int) -> Source:
    folder = _root(settings) / "tiny-imagenet-200"
    if not folder.exists():
        download_and_extract_archive(_TINY_IMAGENET_URL, folder.parent, md5=_TINY_IMAGENET_MD5)
    order = {wnid: label for label, wnid in enumerate((folder / "wnids.txt").read_text().split())}
    train = [(file, wnid) for wnid in order for file in image_files(folder / "train" / wnid)]
    # The test images have no public labels, so the validation images stand in, as in all published work.
    annotations = (folder / "val" / "val_annotations.txt").read_text().splitlines()
    test = [(folder / "val" / "images" / file, wnid) for file, wnid, *_ in map(str.split, annotations)]
    parts = []
    for listing in (train, test):
        images = read_images([file for file, _ in listing], (3, 64, 64), settings.memory_limit)
        parts.append(_examples(images, [order[wnid] for _, wnid in listing]))
    return Source(*parts)


def _patches(settings: DataSettings, seed: int) -> Source:
    from avalanche_nice.data.patches import make_patches

    examples = _examples(*make_patches(seed=seed, **settings.options))
    return Source(examples, examples)


def _cub200(settings: DataSettings, seed: int) -> Source:
    from avalanche_nice.data.embeddings import cub200_embeddings

    x_train, y_train, x_test, y_test = cub200_embeddings(_root(settings), **settings.options)
    return Source(_examples(x_train, y_train), _examples(x_test, y_test))


def _examples(inputs: Any, labels: Any) -> Examples:
    return Examples(np.asarray(inputs), label_names(labels))


def _root(settings: DataSettings) -> Path:
    if settings.root is None:
        return Path(DEFAULT_ROOT)
    root = Path(settings.root).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(
            f"The data folder {root} does not exist. Check --data-root, or create it to download into."
        )
    return root


READERS = {
    "digits": _digits,
    "mnist": _torchvision("MNIST"),
    "fashion": _torchvision("FashionMNIST"),
    "emnist": _torchvision("EMNIST", first_label=1, split="letters"),
    "cifar10": _torchvision("CIFAR10"),
    "cifar100": _torchvision("CIFAR100"),
    "tiny-imagenet": _tiny_imagenet,
    "patches": _patches,
    "cub200": _cub200,
}
# These are drawn afresh for each seed.
GENERATED = {"patches"}
