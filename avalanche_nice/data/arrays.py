"""Reading .npz and .npy files, never through pickle."""

import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from avalanche_nice.data.examples import Examples, Source, chunks_of, label_names, listed
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.splits import TEST_WORDS, TRAIN_WORDS

_INPUT_NAMES = ("x", "images", "data", "features", "inputs")
_LABEL_NAMES = ("y", "labels", "label", "targets", "target")
_CHANNEL_COUNTS = (1, 3, 4)


def read_npz(path: Path, settings: DataSettings, labelled: bool = True) -> Source:
    """Arrays `x_train`, `y_train` and optionally `x_test`, `y_test`; or just `x` and `y`.

    Without labels there is one part: the test inputs, if the file has any.
    """
    with _explained(path), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        pairs = [
            pair for words in ((*TRAIN_WORDS, ""), TEST_WORDS) if (pair := _pair(names, words, labelled))
        ]
        if not labelled:
            pairs = [(names[0], None)] if len(names) == 1 else pairs[-1:]
        if not pairs:
            raise ValueError(
                f"it holds {listed(names)}; name the arrays x and y, or x_train, y_train, x_test and y_test"
            )
        first, *others = [_examples(archive, x, y, path.name, settings) for x, y in pairs]
    if unused := [name.removesuffix(".npy") for name in names if not any(name in pair for pair in pairs)]:
        first = replace(first, notes=(f"unused arrays in {path.name}: {listed(unused)}",))
    return Source(first, others[0] if others else None)


def read_npy(path: Path, settings: DataSettings) -> Examples:
    with _explained(path):
        inputs = np.lib.format.open_memmap(path, mode="r")
        return Examples(_channels_first(inputs, "the array", settings.layout), np.array([]))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error)
        if "allow_pickle" in cause or "Python objects" in cause:
            cause = (
                "it holds Python objects, which are never unpickled. Save numbers as arrays of one shape, "
                "and text labels with labels.astype(str)"
            )
        raise ValueError(f"Cannot read {path}: {cause}.") from error


def _pair(names: list[str], split_words: tuple[str, ...], labelled: bool) -> tuple[str, str | None] | None:
    """The inputs and labels of the first of these splits that the file has."""
    for word in split_words:
        x, y = (_member(names, kinds, word) for kinds in (_INPUT_NAMES, _LABEL_NAMES))
        if labelled and bool(x) != bool(y):
            raise ValueError(f"{x or y} has no matching {'labels' if x else 'inputs'} among {listed(names)}")
        if x:
            return x, y if labelled else None
    return None


def _member(names: list[str], kinds: tuple[str, ...], split_word: str) -> str | None:
    by_letters = {re.sub(r"[\W_]", "", name.removesuffix(".npy").lower()): name for name in names}
    spellings = [spelling for kind in kinds for spelling in (kind + split_word, split_word + kind)]
    return next((by_letters[spelling] for spelling in spellings if spelling in by_letters), None)


def _examples(
    archive: zipfile.ZipFile, x: str, y: str | None, file_name: str, settings: DataSettings
) -> Examples:
    inputs = _channels_first(_load(archive, x, settings.memory_limit), x, settings.layout)
    if y is None:
        return Examples(inputs, np.array([]))
    labels = _labels(_load(archive, y, settings.memory_limit), y)
    if len(labels) != len(inputs):
        raise ValueError(f"{x} has {len(inputs)} rows and {y} has {len(labels)}")
    x, y = x.removesuffix(".npy"), y.removesuffix(".npy")
    return Examples(inputs, labels, name=f"{x} of {file_name}", label_origin=f"array {y}")


def _load(archive: zipfile.ZipFile, member: str, memory_limit: int) -> np.ndarray:
    if archive.getinfo(member).file_size <= memory_limit:
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    # The mapping outlives the file's name.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return np.lib.format.open_memmap(archive.extract(member, folder), mode="r")


def _channels_first(inputs: np.ndarray, name: str, layout: str) -> np.ndarray:
    if inputs.dtype.kind not in "biuf" or inputs.ndim < 2 or inputs.size == 0:
        raise ValueError(f"{name} must be numbers with one row a sample, not {inputs.dtype} {inputs.shape}")
    if inputs.dtype.kind == "f":
        fits = (np.isfinite(part) & (np.abs(part) <= np.finfo(np.float32).max) for part in chunks_of(inputs))
        finite = np.concatenate([part.reshape(len(part), -1).all(1) for part in fits])
        if not finite.all():
            raise ValueError(
                f"row {finite.argmin()} of {name} (counted from 0) holds a NaN or a value beyond 3e38"
            )
    if layout == "auto" and inputs.ndim == 3 and min(inputs.shape[1:]) >= 4:
        return inputs[:, None]
    if layout == "auto" and inputs.ndim == 4:
        first, last = inputs.shape[1], inputs.shape[3]
        if first == last or (min(first, last) > 4 and inputs.shape[2] not in (first, last)):
            raise ValueError(
                f"{name} has shape {inputs.shape}, so the channel axis is unclear; "
                "set data.layout to channels-first or channels-last"
            )
        is_last = last < first if min(first, last) <= max(_CHANNEL_COUNTS) else first == inputs.shape[2]
        layout = "channels-last" if is_last else "channels-first"
    if layout != "channels-last":
        return inputs
    moved = np.moveaxis(inputs, -1, 1)
    return moved if isinstance(inputs, np.memmap) else np.ascontiguousarray(moved)


def _labels(labels: np.ndarray, name: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1:
        raise ValueError(f"{name} has shape {labels.shape}; give one label or one one-hot row a sample")
    names = label_names(labels)
    if (missing := pd.isna(labels) | (names == "")).any():
        raise ValueError(f"row {missing.argmax()} of {name} (counted from 0) has no label")
    return names
