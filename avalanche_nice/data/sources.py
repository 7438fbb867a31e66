"""From a path or a standard set's name to raw examples in one format, whatever kind of file it is."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from avalanche_nice.data.arrays import read_npy, read_npz
from avalanche_nice.data.embedding import backbone_for, embed_arrays, embed_images
from avalanche_nice.data.examples import Conventions, Examples, Source
from avalanche_nice.data.folders import Listing, image_files, list_folder
from avalanche_nice.data.formats import InputFormat
from avalanche_nice.data.images import IMAGE_SUFFIXES, common_form, count_colour, read_images
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.splits import Rows, episodes_in_fixed_order
from avalanche_nice.data.standard.readers import DEFAULT_ROOT, READERS
from avalanche_nice.data.tables.categories import (
    categories_of,
    describe_new,
    extended,
    recoded,
    with_spare_inputs,
)
from avalanche_nice.data.tables.missing import filled, fills_from
from avalanche_nice.data.tables.reading import read_frame, read_table

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")


def load_source(
    settings: DataSettings, seed: int = 0, like: InputFormat | None = None, learned: Sequence[str] = ()
) -> Source:
    """For a trained model, `like` is the format of its inputs, and `learned` names its classes."""
    if settings.options and settings.source not in ("patches", "cub200"):
        raise ValueError(f"data.options is for patches and cub200, not for {settings.source}.")
    listed_classes = settings.episodes if isinstance(settings.episodes, list) else []
    classes = [*learned, *(name for episode in listed_classes for name in episode)]
    if settings.source in READERS:
        source = _embedded(_read_standard(settings, seed), settings, like)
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
        source = _with_common_inputs(source, settings, like)
    if not like and settings.backbone not in (None, "none", "auto") and not source.train.conventions.backbone:
        raise ValueError(
            f"{settings.source} has no images or free text for the backbone {settings.backbone}. Leave that "
            "out, or name a table's text in data.text_columns."
        )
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
    texts = [name for name, own in (like.columns or {}).items() if isinstance(own, int)]
    hint = f" Put texts into a table, under the header {texts[0]!r}." if texts else ""
    for are_images, group in groupby((_existing(path, hint) for path in paths), _holds_images):
        if not are_images:
            yield from ((path, _read_rows(path, settings, like)) for path in group)
            continue
        files = []
        for path in group:
            if not (found := image_files(path) if path.is_dir() else [path]):
                raise ValueError(f"{path} holds no images.")
            files += found
        names = Examples(np.array([]), np.array([str(file) for file in files], dtype=object), name=str(path))
        yield None, read_pictures(files, names, settings, like)


def read_pictures(images: Any, blank: Examples, settings: DataSettings, like: InputFormat | None) -> Examples:
    """`blank` with the inputs for these images: vectors if there is a backbone, and otherwise pixels."""
    if like:
        blank = replace(blank, conventions=Conventions(white=like.conventions.white))
    if backbone := backbone_for("images", settings, like.conventions if like else None):
        return embed_images(images, blank, backbone, settings)
    shape = like.image_shape(Path(blank.name)) if like else common_form(images, settings.image_size)[0]
    return replace(blank, inputs=read_images(images, shape, settings.memory_limit, blank.conventions.white))


def read_data_frame(
    frame: pd.DataFrame, labels: np.ndarray | None, settings: DataSettings, like: InputFormat | None
) -> Examples:
    """Rows to learn from or, without `labels`, to classify."""
    examples = read_frame(frame, settings, like.columns if like else None, like.conventions if like else None)
    if labels is None and like:
        return _as_trained(examples, settings, like)
    return _with_common_inputs(Source(replace(examples, labels=np.asarray(labels))), settings, like).train


def _embedded(source: Source, settings: DataSettings, like: InputFormat | None) -> Source:
    """Arrays go through the backbone if they are pictures. "auto" leaves other arrays as they are."""
    inputs = source.train.inputs
    are_pictures = inputs.ndim == 4 and inputs.dtype == np.uint8 and inputs.shape[1] in (1, 3, 4)
    if not are_pictures or not (
        backbone := backbone_for("images", settings, like.conventions if like else None)
    ):
        return source
    return embed_arrays(source, backbone, settings)


def _read_standard(settings: DataSettings, seed: int) -> Source:
    try:
        return replace(READERS[settings.source](settings, seed), is_standard=True)
    except (RuntimeError, ConnectionError, TypeError) as error:
        root = settings.root or DEFAULT_ROOT
        raise ValueError(f"Cannot read or download {settings.source} under {root}: {error}") from error


def _read_labelled(
    path: Path, settings: DataSettings, like: InputFormat | None, classes: list[str]
) -> Source:
    path = _existing(path, "" if path.suffix else f" The standard data sets are {', '.join(READERS)}.")
    if path.is_dir():
        return _read_folder(path, settings, like, classes)
    if path.suffix.lower() == ".npz":
        return _embedded(read_npz(path, settings), settings, like)
    if path.suffix.lower() in _TABLE_SUFFIXES:
        return Source(_read_table(path, settings, like, labelled=True))
    raise ValueError(f"Cannot read {path}: give an .npz, .csv or .xlsx file, or a folder of image folders.")


def _read_table(path: Path, settings: DataSettings, like: InputFormat | None, labelled: bool) -> Examples:
    if like is None or like.columns is None:
        plain = settings.model_copy(update={"backbone": None}) if like else settings
        return read_table(path, plain, labelled=labelled)
    return read_table(path, settings, like.columns, like.conventions, labelled)


def _read_folder(
    folder: Path, settings: DataSettings, like: InputFormat | None, classes: list[str]
) -> Source:
    listings, notes = list_folder(folder, classes, is_later=like is not None)
    train = listings[0]
    backbone = backbone_for("images", settings, like.conventions if like else None)
    if like:
        shape, white = (3,) if backbone else like.image_shape(folder), like.conventions.white
    else:
        first = set(episodes_in_fixed_order(train.labels, settings)[0])
        files = [file for file, label in zip(train.files, train.labels, strict=True) if label in first]
        shape, white = common_form(files, settings.image_size)
    if not backbone and shape[0] == 1 and (count := count_colour(train.files)):
        notes.append(f"{count} colour images are read as grey, since the first episode has grey ones alone")

    def read(listing: Listing) -> Examples:
        blank = Examples(
            np.array([]),
            np.array(listing.labels, dtype=object),
            conventions=Conventions(white=white),
            name=listing.name,
            label_origin="folder names",
            notes=tuple(notes),
        )
        if backbone:
            return embed_images(listing.files, blank, backbone, settings)
        return replace(blank, inputs=read_images(listing.files, shape, settings.memory_limit, white))

    first_part, *others = map(read, listings)
    return Source(first_part, others[0] if others else None)


def _with_common_inputs(source: Source, settings: DataSettings, like: InputFormat | None) -> Source:
    """Later episodes move nothing: categories get their inputs in turn, and the first gives the fills."""
    episodes = episodes_in_fixed_order(source.train.labels, settings)
    found = [categories_of(source.parts, classes) for classes in episodes]
    before = columns = like.columns if like and like.columns else with_spare_inputs(found[0])
    for more in found:
        columns = extended(columns, more)
    parts = [recoded(part, columns, settings.memory_limit) for part in source.parts]
    fills = (like and like.conventions.fills) or fills_from(Rows.whole(parts[0]).of_classes(episodes[0]))
    train, *others = (filled(part, fills, settings.memory_limit) for part in parts)
    notes = describe_new(columns, before, "after the first episode" if like is None else f"in {train.name}")
    return Source(replace(train, notes=train.notes + notes), others[0] if others else None)


def _as_trained(table: Examples, settings: DataSettings, like: InputFormat) -> Examples:
    table = recoded(table, like.columns, settings.memory_limit) if like.columns else table
    return filled(table, like.conventions.fills, settings.memory_limit)


def _holds_images(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES


def _read_rows(path: Path, settings: DataSettings, like: InputFormat) -> Examples:
    if path.suffix.lower() == ".npz":
        examples = _embedded(read_npz(path, settings, labelled=False), settings, like).train
    elif path.suffix.lower() == ".npy":
        examples = _embedded(Source(read_npy(path, settings)), settings, like).train
    elif path.suffix.lower() in _TABLE_SUFFIXES:
        examples = _as_trained(_read_table(path, settings, like, labelled=False), settings, like)
    else:
        raise ValueError(
            f"Cannot read {path}: give images, a folder of them, or a .csv, .xlsx, .npz or .npy file."
        )
    like.check(examples, str(path), settings.check_range)
    return replace(examples, name=str(path))


def _existing(path: Path, hint: str) -> Path:
    path = path.expanduser()
    if not path.exists():
        raise FileNotFoundError(f"The data {path} does not exist.{hint}")
    return path
