"""Reading .npz and .npy files, never through pickle."""

import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from avalanche_nice.data.examples import Examples, Source, chunks_of, label_names
from avalanche_nice.data.settings import DataSettings

_INPUT_NAMES = ("x", "images", "data", "features", "inputs")
_LABEL_NAMES = ("y", "labels", "label", "targets", "target")
_CHANNEL_COUNTS = (1, 3, 4)


def read_npz(path: Path, settings: DataSettings, labelled: bool = True) -> Source:
    """Arrays `x_train`, `y_train` and optionally `x_test`, `y_test`; or just `x` and `y`."""
    with _explained(path), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
        if not labelled and len(members) == 1:
            members = {"x": archive.namelist()[0]}
        parts = []
        for split in ("", "train", "test"):
            x, y = (_member(members, names, split) for names in (_INPUT_NAMES, _LABEL_NAMES))
            if x and (y or not labelled):
                inputs = _channels_first(_load(archive, x, settings.memory_limit), x, settings.layout)
                labels: Any = _labels(_load(archive, y, settings.memory_limit), y) if y and labelled else []
                if labelled and len(labels) != len(inputs):
                    raise ValueError(f"{x} has {len(inputs)} rows and {y} has {len(labels)}")
                parts.append(Examples(inputs, np.asarray(labels)))
            elif labelled and (x or y):
                raise ValueError(f"{x or y} has no matching {'labels' if x else 'inputs'} among {[*members]}")
        if len(parts) not in (1, 2):
            raise ValueError(
                f"it holds {[*members]}; name the arrays x and y, or x_train, y_train, x_test and y_test"
            )
    return Source(*parts)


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


def _member(members: dict[str, str], names: tuple[str, ...], split: str) -> str | None:
    spellings = [
        key for name in names for key in ([f"{name}_{split}", f"{split}_{name}"] if split else [name])
    ]
    return next((members[key] for key in spellings if key in members), None)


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
        finite = np.concatenate(
            [np.isfinite(part).reshape(len(part), -1).all(1) for part in chunks_of(inputs)]
        )
        if not finite.all():
            raise ValueError(f"row {finite.argmin()} of {name} (counted from 0) holds a NaN or an infinity")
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
