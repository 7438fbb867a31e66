"""From a config's `data.source` to raw examples, whatever kind of file it names."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from avalanche_nice.data.arrays import read_npy, read_npz
from avalanche_nice.data.examples import Examples, Source
from avalanche_nice.data.images import IMAGE_SUFFIXES, image_files, read_image_folder, read_images
from avalanche_nice.data.preprocessing import InputFormat
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.standard import DEFAULT_ROOT, READERS
from avalanche_nice.data.tables import read_table

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


def load_source(settings: DataSettings, seed: int = 0, like: InputFormat | None = None) -> Source:
    """`like` is the form that the inputs must have, when a trained model is to read them."""
    if settings.options and settings.source not in ("patches", "cub200"):
        raise ValueError(f"data.options is for patches and cub200, not for {settings.source}.")
    if settings.source in READERS:
        try:
            source = READERS[settings.source](settings, seed)
        except (RuntimeError, ConnectionError, TypeError) as error:
            root = settings.root or DEFAULT_ROOT
            raise ValueError(f"Cannot read or download {settings.source} under {root}: {error}") from error
    else:
        source = read_labelled(Path(settings.source), settings, like)
    like = like or InputFormat.of(source.train)
    if settings.test is not None:
        held_out = read_labelled(Path(settings.test), settings, like)
        source = Source(source.train, held_out.test or held_out.train)
    like.check(source.train, settings.source)
    if source.test is not None:
        like.check(source.test, settings.test or f"The test split of {settings.source}")
    return source


def read_labelled(path: Path, settings: DataSettings, like: InputFormat | None) -> Source:
    path = _existing(path)
    if path.is_dir():
        return read_image_folder(path, settings, like.image_shape(path) if like else None)
    if path.suffix.lower() == ".npz":
        return read_npz(path, settings)
    if path.suffix.lower() in _TABLE_SUFFIXES:
        return Source(read_table(path, settings, like.columns if like else None))
    raise ValueError(f"Cannot read {path}: give an .npz file, a .csv file or a folder of image folders.")


def read_unlabelled(
    paths: Sequence[Path], settings: DataSettings, like: InputFormat
) -> Iterator[tuple[Path | None, Examples]]:
    """Each table or array with its path; images come together, labelled with their paths."""
    for are_images, group in groupby(map(_existing, paths), _holds_images):
        if not are_images:
            yield from ((path, _read_rows(path, settings, like)) for path in group)
            continue
        files = []
        for path in group:
            shape, found = like.image_shape(path), image_files(path) if path.is_dir() else [path]
            if not found:
                raise ValueError(f"{path} holds no images.")
            files += found
        names = np.array([str(file) for file in files], dtype=object)
        yield None, Examples(read_images(files, shape, settings.memory_limit), names)


def _holds_images(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES


def _read_rows(path: Path, settings: DataSettings, like: InputFormat) -> Examples:
    if path.suffix.lower() == ".npz":
        source = read_npz(path, settings, labelled=False)
        examples = source.test or source.train
    elif path.suffix.lower() == ".npy":
        examples = read_npy(path, settings)
    elif path.suffix.lower() in _TABLE_SUFFIXES:
        examples = read_table(path, settings, like.columns, labelled=False)
    else:
        raise ValueError(f"Cannot read {path}: give images, a folder of them, or a .csv, .npz or .npy file.")
    like.check(examples, str(path))
    return examples


def _existing(path: Path) -> Path:
    path = path.expanduser()
    if not path.exists():
        hint = f" The standard data sets are {', '.join(READERS)}." if not path.suffix else ""
        raise FileNotFoundError(f"The data {path} does not exist.{hint}")
    return path
