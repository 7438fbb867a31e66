"""The papers' data sets, read whole from their usual folders and downloaded there if missing.

Each reader imports its own library, so that reading a user's file waits for none of them.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from avalanche_nice.data.examples import Examples, Source, label_names
from avalanche_nice.data.folders import image_files
from avalanche_nice.data.images import read_images
from avalanche_nice.data.settings import DataSettings

DEFAULT_ROOT = "data"
_TINY_IMAGENET_URL = "http://cs231n.stanford.edu/tiny-imagenet-200.zip"
_TINY_IMAGENET_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"


def _digits(settings: DataSettings, seed: int) -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return Source(_examples(np.round(digits.images[:, None] * 255 / 16).astype(np.uint8), digits.target))


def _torchvision(
    name: str, has_titles: bool = False, **keywords: Any
) -> Callable[[DataSettings, int], Source]:
    def read(settings: DataSettings, seed: int) -> Source:
        from torchvision import datasets

        parts = []
        for train in (True, False):
            dataset = getattr(datasets, name)(_root(settings), train=train, download=True, **keywords)
            images = np.asarray(dataset.data)
            images = images[:, None] if images.ndim == 3 else np.moveaxis(images, -1, 1).copy()
            titles = {str(k): f"{k} {each}" for k, each in enumerate(dataset.classes if has_titles else ())}
            parts.append(replace(_examples(images, dataset.targets), titles=titles))
        return Source(parts[0], parts[1])

    return read


def _emnist_letters(settings: DataSettings, seed: int) -> Source:
    """The files hold each letter transposed, and count the classes from 1."""
    stored = _torchvision("EMNIST", split="letters")(settings, seed)
    upright = [
        _examples(part.inputs.swapaxes(2, 3).copy(), part.labels.astype(int) - 1) for part in stored.parts
    ]
    return Source(upright[0], upright[1])


def _tiny_imagenet(settings: DataSettings, seed: int) -> Source:
    from torchvision.datasets.utils import download_and_extract_archive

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
    return Source(parts[0], parts[1])


def _patches(settings: DataSettings, seed: int) -> Source:
    from avalanche_nice.data.standard.patches import make_patches

    examples = _examples(*make_patches(seed=seed, **settings.options))
    return Source(examples, examples)


def _cub200(settings: DataSettings, seed: int) -> Source:
    from avalanche_nice.data.standard.embeddings import cub200_embeddings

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
    "fashion": _torchvision("FashionMNIST", has_titles=True),
    "emnist": _emnist_letters,
    "cifar10": _torchvision("CIFAR10", has_titles=True),
    "cifar100": _torchvision("CIFAR100", has_titles=True),
    "tiny-imagenet": _tiny_imagenet,
    "patches": _patches,
    "cub200": _cub200,
}
# These are drawn afresh for each seed.
GENERATED = {"patches"}
