"""Raw inputs with text labels, as every reader returns them."""

import hashlib
import json
import re
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

# A table's feature columns: None for a number, or the categories of a text column.
Columns = dict[str, list[str] | None]

_CHUNK_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Examples:
    """`inputs` has channels first, and may be mapped from disk. `labels` is empty if there are none."""

    inputs: np.ndarray
    labels: np.ndarray
    columns: Columns | None = None


@dataclass(frozen=True)
class Source:
    train: Examples
    test: Examples | None = None

    @cached_property
    def digest(self) -> str:
        """Changes with any value or label, and not with the file's name or date."""
        digest = hashlib.sha256()
        for part in filter(None, (self.train, self.test)):
            codes, names = pd.factorize(part.labels)
            header = [part.inputs.shape, part.inputs.dtype.str, part.columns, names.tolist()]
            digest.update(json.dumps(header).encode())
            for chunk in chain([codes], chunks_of(part.inputs)):
                digest.update(np.ascontiguousarray(chunk).data)
        return digest.hexdigest()


def label_names(labels: Any) -> np.ndarray:
    """Labels as text, with one spelling for 3, 3.0 and " 3"."""
    codes, values = pd.factorize(np.asarray(labels), use_na_sentinel=False)
    texts = (value.decode() if isinstance(value, bytes) else str(value) for value in values)
    names = [re.sub(r"^(-?\d+)\.0$", r"\1", unicodedata.normalize("NFC", text).strip()) for text in texts]
    return np.array(names, dtype=object)[codes]


def folded(name: str) -> str:
    """What is left of a name without its case, letter widths, spacing and closing full stop."""
    visible = "".join(filter(str.isprintable, " ".join(unicodedata.normalize("NFKC", name).split())))
    # A and a can be two classes of letters.
    return visible if len(visible) < 2 else visible.casefold().removesuffix(".")


def check_no_lookalikes(names: Iterable[str]) -> None:
    first_spelling: dict[str, str] = {}
    for name in names:
        if (first := first_spelling.setdefault(folded(name), name)) != name:
            raise ValueError(
                f"Classes {first!r} and {name!r} look like one; spell them alike, or rename one."
            )


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Numbers by value, and "class2" before "class10"."""

    def key(name: str) -> tuple[Any, ...]:
        if re.fullmatch(r"-?\d+(\.\d+)?", name):
            return (0, float(name), name)
        parts = re.split(r"(\d+)", name)
        return (1, [float(part) if index % 2 else part for index, part in enumerate(parts)], name)

    return sorted(names, key=key)


def chunks_of(inputs: np.ndarray) -> Iterator[np.ndarray]:
    size = max(1, _CHUNK_BYTES // max(1, inputs[:1].nbytes))
    return (inputs[start : start + size] for start in range(0, len(inputs), size))


def collect(chunks: Iterable[np.ndarray], memory_limit: int) -> np.ndarray:
    """Join chunks of rows, in memory up to the limit and in a mapped temporary file beyond it."""
    chunks, held, size = iter(chunks), [], 0
    for chunk in chunks:
        held.append(chunk)
        size += chunk.nbytes
        if size > memory_limit:
            break
    else:
        return np.concatenate(held)
    with tempfile.TemporaryFile() as file:
        for chunk in chain(held, chunks):
            file.write(np.ascontiguousarray(chunk).data)
        file.flush()
        return np.memmap(file, chunk.dtype, mode="r").reshape(-1, *chunk.shape[1:])
