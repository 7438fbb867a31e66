"""From a path or a standard set's name to raw examples in one format, whatever kind of file it is."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from avalanche_nice.data.arrays import read_npy, read_npz
from avalanche_nice.data.examples import Conventions, Examples, Source
from avalanche_nice.data.folders import image_files, list_folder
from avalanche_nice.data.formats import InputFormat
from avalanche_nice.data.images import IMAGE_SUFFIXES, common_form, count_colour, read_images
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.splits import episodes_in_fixed_order
from avalanche_nice.data.standard.readers import DEFAULT_ROOT, READERS
from avalanche_nice.data.tables.categories import (
    categories_of,
    describe_new,
    extended,
    recoded,
    with_spare_inputs,
)
from avalanche_nice.data.tables.reading import read_table

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


def load_source(
    settings: DataSettings, seed: int = 0, like: InputFormat | None = None, learned: Sequence[str] = ()
) -> Source:
    """For a trained model, `like` is the format of its inputs, and `learned` names its classes."""
    if settings.options and settings.source not in ("patches", "cub200"):
        raise ValueError(f"data.options is for patches and cub200, not for {settings.source}.")
    listed_classes = settings.episodes if isinstance(settings.episodes, list) else []
    classes = [*learned, *(name for episode in listed_classes for name in episode)]
    if settings.source in READERS:
        source = _read_standard(settings, seed)
    else:
        source = _read_labelled(Path(settings.source), settings, like, classes)
    if settings.test is not None:
        # The test file may be written otherwise, and falls back on what the training file showed.
        test_settings, classes = (
            settings.model_copy(update={"decimal": None}),
            [*classes, *set(source.train.labels)],
        )
        given = _read_labelled(
            Path(settings.test), test_settings, like or InputFormat.of(source.train), classes
        )
        unused = [f"unused: {part.name}" for part in (source.test, given.test and given.train) if part]
        test = replace(given.parts[-1], notes=(*given.notes, *unused))
        source = replace(source, test=test)
    if source.train.columns is not None:
        source = _with_common_categories(source, settings, like)
    if like:
        like.check(source.train, settings.source, settings.check_range)
    if source.test is not None and (settings.test or not source.is_standard):
        name = settings.test or f"The test split of {settings.source}"
        (like or InputFormat.of(source.train)).check(source.test, name, settings.check_range)
    return source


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
        yield None, Examples(read_images(files, shape, settings.memory_limit, like.conventions.white), names)


def _read_standard(settings: DataSettings, seed: int) -> Source:
    try:
        return replace(READERS[settings.source](settings, seed), is_standard=True)
    except (RuntimeError, ConnectionError, TypeError) as error:
        root = settings.root or DEFAULT_ROOT
        raise ValueError(f"Cannot read or download {settings.source} under {root}: {error}") from error


def _read_labelled(
    path: Path, settings: DataSettings, like: InputFormat | None, classes: list[str]
) -> Source:
    path = _existing(path)
    if path.is_dir():
        return _read_folder(path, settings, like, classes)
    if path.suffix.lower() == ".npz":
        return read_npz(path, settings)
    if path.suffix.lower() in _TABLE_SUFFIXES:
        return Source(_read_table(path, settings, like, labelled=True))
    raise ValueError(f"Cannot read {path}: give an .npz file, a .csv file or a folder of image folders.")


def _read_table(path: Path, settings: DataSettings, like: InputFormat | None, labelled: bool) -> Examples:
    if like is None or like.columns is None:
        return read_table(path, settings, labelled=labelled)
    return read_table(path, settings, like.columns, like.conventions, labelled)


def _read_folder(
    folder: Path, settings: DataSettings, like: InputFormat | None, classes: list[str]
) -> Source:
    listings, notes = list_folder(folder, classes, is_later=like is not None)
    train = listings[0]
    if like:
        shape, white = like.image_shape(folder), like.conventions.white
    else:
        first = set(episodes_in_fixed_order(train.labels, settings)[0])
        files = [file for file, label in zip(train.files, train.labels, strict=True) if label in first]
        shape, white = common_form(files, settings.image_size)
    if shape[0] == 1 and (count := count_colour(train.files)):
        notes.append(f"{count} colour images are read as grey, since the first episode has grey ones alone")
    first_part, *others = [
        Examples(
            read_images(listing.files, shape, settings.memory_limit, white),
            np.array(listing.labels, dtype=object),
            conventions=Conventions(white=white),
            name=listing.name,
            label_origin="folder names",
            notes=tuple(notes),
        )
        for listing in listings
    ]
    return Source(first_part, others[0] if others else None)


def _with_common_categories(source: Source, settings: DataSettings, like: InputFormat | None) -> Source:
    """Categories get their inputs episode by episode, so that later ones move nothing."""
    found = [
        categories_of(source.parts, classes)
        for classes in episodes_in_fixed_order(source.train.labels, settings)
    ]
    before = columns = like.columns if like and like.columns else with_spare_inputs(found[0])
    for more in found:
        columns = extended(columns, more)
    train, *others = (recoded(part, columns, settings.memory_limit) for part in source.parts)
    notes = describe_new(columns, before, "after the first episode" if like is None else f"in {train.name}")
    return Source(replace(train, notes=train.notes + notes), others[0] if others else None)


def _holds_images(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES


def _read_rows(path: Path, settings: DataSettings, like: InputFormat) -> Examples:
    if path.suffix.lower() == ".npz":
        examples = read_npz(path, settings, labelled=False).train
    elif path.suffix.lower() == ".npy":
        examples = read_npy(path, settings)
    elif path.suffix.lower() in _TABLE_SUFFIXES:
        examples = _read_table(path, settings, like, labelled=False)
        examples = recoded(examples, like.columns, settings.memory_limit) if like.columns else examples
    else:
        raise ValueError(f"Cannot read {path}: give images, a folder of them, or a .csv, .npz or .npy file.")
    like.check(examples, str(path), settings.check_range)
    return examples


def _existing(path: Path) -> Path:
    path = path.expanduser()
    if not path.exists():
        hint = f" The standard data sets are {', '.join(READERS)}." if not path.suffix else ""
        raise FileNotFoundError(f"The data {path} does not exist.{hint}")
    return path
