"""Reading and writing files of tensors and plain values, which can run no code."""

import os
import pickle
import zipfile
from typing import Any

import torch

from avalanche_nice.training.files import atomic_path

# Of a strategy's checkpoint. A NICE run's is also read here, without its strategy.
CHECKPOINT_VERSION = 2

FilePath = str | os.PathLike[str]


def read_contents(path: FilePath) -> dict[str, Any]:
    """Empty if the file holds no mapping."""
    name = os.fspath(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():
                raise zipfile.BadZipFile(f"{member} fails its checksum")
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, RuntimeError) as error:
        raise ValueError(f"{name} is truncated, damaged or not a checkpoint ({error}).") from error
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{name} holds Python objects, so it was not written by save_checkpoint or train."
        ) from error
    return contents if isinstance(contents, dict) else {}


def write_contents(contents: dict[str, Any], path: FilePath) -> None:
    """`path` is replaced whole, or not at all."""
    with atomic_path(path) as draft:
        with draft.open("wb") as file:
            torch.save(contents, file)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(draft):
            raise ValueError(f"Cannot save {unsafe[0]}: a checkpoint holds tensors and plain values only.")


def check_version(contents: dict[str, Any], newest: int, path: FilePath) -> None:
    if contents["version"] > newest:
        raise ValueError(
            f"{os.fspath(path)} has format version {contents['version']}, newer than this release's "
            f"{newest}; upgrade avalanche_nice."
        )
