"""Raw inputs with text labels, as every reader returns them."""

import hashlib
import json
import re
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from avalanche_nice.data.tables.kinds import DateOrder
from avalanche_nice.models.backbones import Backbone

# A table's feature columns: None for a number or a date, the category of each one-hot input, or for free
# text the length of its vector.
Columns = dict[str, list[str] | int | None]
ClassKey = str | Decimal

_CHUNK_BYTES = 32 * 2**20
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


@dataclass(frozen=True)
class Conventions:
    """How the files were written. Later files follow these where they leave it open. None is unknown."""

    separator: str | None = None
    decimal: str | None = None
    label_column: str | None = None
    # The value of white in images of more than 8 bits.
    white: int = 255
    dates: dict[str, DateOrder | None] = field(default_factory=dict)
    # What stands in for a missing value, for each input of a table.
    fills: Sequence[float] | None = None
    # What turned the images, or a table's free text, into vectors.
    backbone: Backbone | None = None


@dataclass(frozen=True)
class Examples:
    """`inputs` has channels first, and may be mapped from disk. `labels` is empty if there are none.

    `name`, `label_origin` and `notes` are for the user: which data this is, where its labels stood, and
    what was left unused or is new. None of them holds a path beyond the name that the user gave.
    """

    inputs: np.ndarray
    labels: np.ndarray
    columns: Columns | None = None
    conventions: Conventions = field(default_factory=Conventions)
    name: str = ""
    label_origin: str = ""
    notes: tuple[str, ...] = ()
    # For a report, the names of a standard set's numbered classes.
    titles: dict[str, str] = field(default_factory=dict)
    # Of what went into a backbone, whose last bits vary with the device and the threads.
    raw_digest: str = ""
    # For inputs of which only some have gone through a backbone.
    raw_fingerprints: np.ndarray | None = None

    @cached_property
    def extremes(self) -> np.ndarray:
        """Two inputs: the lowest and the highest value at each position."""
        return np.stack([self.inputs.min(0), self.inputs.max(0)]).astype(float)

    @cached_property
    def fingerprints(self) -> np.ndarray:
        """One number a row, which is equal for equal inputs within one process."""
        if self.raw_fingerprints is not None:
            return self.raw_fingerprints
        # Adding zero turns -0.0 into 0.0.
        chunks = (chunk + chunk.dtype.type(0) for chunk in chunks_of(self.inputs))
        return np.array([hash(row.tobytes()) for chunk in chunks for row in chunk])


@dataclass(frozen=True)
class Source:
    """`is_standard` marks a paper's data set, which is split and scaled by the paper's protocol."""

    train: Examples
    test: Examples | None = None
    is_standard: bool = False

    @property
    def parts(self) -> list[Examples]:
        return [part for part in (self.train, self.test) if part is not None]

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for part in self.parts for note in part.notes))

    @cached_property
    def digest(self) -> str:
        """Changes with any value or label, and not with the file's name or date."""
        digest = hashlib.sha256()
        for part in self.parts:
            codes, names = pd.factorize(part.labels)
            header = [part.inputs.shape, part.inputs.dtype.str, part.columns, names.tolist()]
            digest.update(json.dumps(header).encode())
            digest.update(part.raw_digest.encode())
            for chunk in chain([codes], () if part.raw_digest else chunks_of(part.inputs)):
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
    return visible.casefold().removesuffix(".") or visible


def class_key(name: str) -> ClassKey:
    """Equal for names that look like one class, such as cat and Cat, or 1, 01 and 1.00."""
    if _NUMBER.fullmatch(name):
        return Decimal(name)
    # A and a can be two classes of letters.
    return name if len(name) == 1 else folded(name)


def check_no_lookalikes(names: Iterable[str], settled: Sequence[str] = ()) -> None:
    """`settled` are the classes of a trained model, which can no longer be renamed."""
    first_spelling = {class_key(name): name for name in settled}
    for name in in_natural_order(set(names) - set(settled)):
        if (first := first_spelling.setdefault(class_key(name), name)) != name:
            raise ValueError(
                f"Classes {first!r} and {name!r} look like one; spell them alike, or rename one."
            )


def listed(items: Iterable[str], most: int = 12) -> str:
    """Items for a message, without the middle of a long list."""
    items = list(items)
    if len(items) > most:
        items[most // 2 : 1 - most // 2] = [f"... {len(items) - most + 1} more ..."]
    return ", ".join(items)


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
