"""Reading a CSV file, a workbook or a data frame of features and labels, a chunk at a time."""

import csv
import hashlib
import re
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from avalanche_nice.data.embedding import backbone_for, embed_texts
from avalanche_nice.data.examples import Columns, Conventions, Examples, collect, folded, label_names, listed
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.tables.kinds import MISSING, as_days
from avalanche_nice.data.tables.layout import TableLayout, find_layout, frame_layout
from avalanche_nice.data.tables.numbers import as_numbers

MOST_CATEGORIES = 100
_CELLS_PER_CHUNK = 4_000_000
_CELLS_OF_A_TEXT = 400
_FEWEST_ROWS_OF_A_COUNTER = 20

_Chunks = Callable[[], Iterable[pd.DataFrame]]


def read_table(
    path: Path,
    settings: DataSettings,
    wanted: Columns | None = None,
    earlier: Conventions | None = None,
    labelled: bool = True,
) -> Examples:
    """Float32 inputs, with categories one-hot, free text as vectors, and NaN for missing cells.

    A later file is read by the names of the training file's `wanted` columns, and by its conventions.
    """

    def read(file: Path, settings: DataSettings) -> Examples:
        # UTF-8 goes first: other text is hardly ever valid UTF-8, whereas cp1252 takes UTF-8 and garbles it.
        for encoding in dict.fromkeys(["utf-8-sig", settings.encoding]):
            with suppress(UnicodeError):
                layout = find_layout(file, settings, encoding, wanted, earlier, labelled)
                return _read(partial(_chunks, file, layout), path.name, layout, settings, wanted, earlier)
        raise ValueError(
            f"it is not {settings.encoding.removesuffix('-sig')} text. Save it as CSV UTF-8, or set "
            "data.encoding (cp1252 and utf-16 are common on Windows)"
        )

    try:
        if path.suffix.lower() != ".xlsx":
            return read(path, settings)
        with tempfile.TemporaryDirectory() as folder, pd.ExcelFile(path, engine="openpyxl") as book:
            name, sheet = _first_table(book, n_columns=(len(wanted) if wanted else 1) + labelled)
            # As CSV, the sheet meets the same rules for its header, its label and its cells.
            sheet.to_csv(Path(folder, "sheet.csv"), sep="\t", header=False, index=False)
            examples = read(
                Path(folder, "sheet.csv"), settings.model_copy(update={"separator": "\t", "decimal": "."})
            )
            others = [str(each) for each in book.sheet_names if each != name]
            unused = [f"unused sheets in {path.name}: {listed(others)}"] if others else []
        # A workbook says nothing of how later CSV files write their numbers.
        conventions = replace(examples.conventions, separator=None, decimal=None)
        return replace(examples, conventions=conventions, notes=(*examples.notes, *unused))
    except (ValueError, LookupError, csv.Error, zipfile.BadZipFile) as error:
        raise ValueError(f"Cannot read {path}: {str(error).strip().rstrip('.')}.") from error


def read_frame(
    frame: pd.DataFrame, settings: DataSettings, wanted: Columns | None, earlier: Conventions | None
) -> Examples:
    """As `read_table`, without labels. Errors name a row by its index."""
    try:
        layout = frame_layout(frame, settings, wanted, earlier)
        chunk = frame.set_axis(range(frame.shape[1]), axis=1)
        chunk = chunk.astype({at: object for at, kind in layout.features.items() if kind != "number"})
        return _read(lambda: [chunk], "X", layout, settings, wanted, earlier)
    except ValueError as error:
        raise ValueError(f"Cannot read X: {str(error).rstrip('.')}.") from error


def _first_table(book: pd.ExcelFile, n_columns: int) -> tuple[str | int, pd.DataFrame]:
    """The first sheet that is wide enough, which a cover is not; or else the first, for its error."""
    for name in (*book.sheet_names, book.sheet_names[0]):
        sheet = pd.read_excel(book, name, header=None, dtype=object, keep_default_na=False)
        if sheet.ne("").any().sum() >= n_columns:
            break
    return name, sheet


def _read(
    chunks: _Chunks,
    name: str,
    layout: TableLayout,
    settings: DataSettings,
    wanted: Columns | None,
    earlier: Conventions | None,
) -> Examples:
    features = _survey(chunks, layout, wanted)
    backbone = backbone_for("text", settings, earlier) if "text" in layout.features.values() else None
    features |= {
        at: backbone.encoder(settings.device).width
        for at in features
        if backbone and layout.features[at] == "text"
    }
    labels, missing = [np.array([], dtype=object)], Counter[str]()
    digest = hashlib.sha256(backbone.revision.encode() if backbone else b"")

    def encoded(cells: pd.Series, own: list[str] | int | None) -> np.ndarray:
        if own is None:
            return _numbers(cells, layout)[:, None]
        if isinstance(own, list):
            found = _categories(cells).to_numpy(object)[:, None]
            return np.where(found == "", np.nan, found == np.array(own, dtype=object)).astype(np.float32)
        assert backbone is not None
        return embed_texts(_texts(cells).tolist(), backbone, settings.device, settings.cache)

    def rows() -> Iterator[np.ndarray]:
        for chunk in chunks():
            if layout.label is not None:
                texts = _texts(chunk[layout.label])
                _require(texts != "", chunk[layout.label], layout, "is blank")
                labels.append(label_names(texts))
            parts = {at: encoded(chunk[at], own) for at, own in features.items()}
            missing.update({layout.names[at]: int(np.isnan(part[:, :1]).sum()) for at, part in parts.items()})
            if backbone:
                digest.update(pd.util.hash_pandas_object(chunk.astype(str), index=False).to_numpy().tobytes())
            yield np.concatenate(list(parts.values()), axis=1)

    inputs = collect(rows(), settings.memory_limit)
    label = None if layout.label is None else layout.names[layout.label]
    names = dict(zip(features, wanted or [layout.names[at] for at in features], strict=True))
    unused = [
        each
        for at, each in enumerate(layout.names)
        if label and each not in ("", label) and at not in features
    ]
    remarks = {
        f"unused columns in {name}": unused,
        f"missing cells in {name}, filled with the training mean": [
            f"{each} {n}" for each, n in (+missing).items()
        ],
    }
    dates = {names[at]: order for at, order in layout.dates.items()}
    return Examples(
        inputs,
        np.concatenate(labels),
        {names[at]: own for at, own in features.items()},
        Conventions(layout.separator or None, layout.decimal, label, dates=dates, backbone=backbone),
        name=name,
        label_origin=f"column {label!r}",
        notes=tuple(f"{remark}: {listed(items)}" for remark, items in remarks.items() if items),
        raw_digest=digest.hexdigest() if backbone else "",
    )


def _chunks(path: Path, layout: TableLayout) -> Iterator[pd.DataFrame]:
    """The rows that are not blank, indexed by their number in a spreadsheet."""
    width = len(layout.names)
    # Nameless columns must be empty, but for a leading index. One more catches rows that run over.
    nameless = [at for at in range(1, width) if not layout.names[at] and layout.names[at - 1]] + [width]
    words = [at for at, kind in layout.features.items() if kind != "number"]
    n_texts = list(layout.features.values()).count("text")
    with pd.read_csv(
        path,
        sep=layout.separator,
        decimal=layout.decimal or ".",
        encoding=layout.encoding,
        skiprows=layout.header_row + 1,
        names=range(width + 1),
        dtype={at: object for at in (layout.label, *words) if at is not None},
        # "None" and "NA" can be class names.
        keep_default_na=False,
        na_values=[""],
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
        chunksize=max(1, _CELLS_PER_CHUNK // (width + _CELLS_OF_A_TEXT * n_texts)),
    ) as reader:
        for chunk in reader:
            chunk.index += layout.header_row + 2
            chunk = chunk.dropna(how="all")
            if (overflows := chunk[nameless].notna().any(axis=1)).any():
                raise ValueError(f"row {overflows.idxmax()} has a value in a column without a name")
            yield chunk


def _survey(
    chunks: _Chunks, layout: TableLayout, wanted: Columns | None
) -> dict[int, list[str] | int | None]:
    """The features by position, without row counters, and with the categories of those that have any."""
    known = dict(zip(layout.features, (wanted or {}).values(), strict=False))
    categories: dict[int, set[str]] = {
        at: set() for at, kind in layout.features.items() if kind == "category"
    }
    # A file's column in which all rows differ holds names. A data frame's first rows may be very few.
    fewest = 2 if layout.separator else _FEWEST_ROWS_OF_A_COUNTER
    counts, n_rows = [], 0
    for chunk in chunks() if categories or layout.possible_counters else ():
        n_rows += len(chunk)
        if layout.possible_counters:
            row_hashes = pd.util.hash_pandas_object(chunk, index=False).to_numpy()
            counts.append(chunk[layout.possible_counters].set_axis(row_hashes))
        for at, seen in categories.items():
            seen.update(set(_categories(chunk[at]).cat.categories) - {""})
            # A later file may add categories to the training file's, and may have a single row of each.
            if len(seen) > (3 * MOST_CATEGORIES if wanted else min(MOST_CATEGORIES, max(fewest, n_rows - 1))):
                raise ValueError(
                    f"text column {layout.names[at]!r} has {len(seen)} different values, too many for "
                    "categories; list it in data.ignore_columns, or in data.text_columns with a --backbone"
                )
    distinct_rows = pd.concat(counts).groupby(level=0).first() if counts else pd.DataFrame()
    counters = {at for at in distinct_rows if _counts_rows(distinct_rows[at])}
    if counters == set(layout.features):
        raise ValueError(f"it has no feature column, since {layout.names[min(counters)]!r} counts the rows")
    for at, seen in categories.items():
        # A missing cell is a share of each known category, so all of those need their input.
        seen.update(filter(None, own) if isinstance(own := known.get(at), list) else ())
    features = [at for at in layout.features if at not in counters]
    return {at: sorted(categories[at]) if at in categories else None for at in features}


def _counts_rows(cells: pd.Series) -> bool:
    """Whole numbers, all different and mostly one step apart. Rows may have been shuffled or filtered."""
    values = np.sort(pd.to_numeric(cells, errors="coerce").to_numpy())
    if len(values) < _FEWEST_ROWS_OF_A_COUNTER or not (values == values.round()).all():
        return False
    steps = np.diff(values)
    return bool(steps.min() > 0 and np.mean(steps == steps.min()) >= 0.5)


def _texts(cells: pd.Series) -> pd.Series:
    return cells.astype(object).where(cells.notna(), "").astype(str).str.strip()


def _categories(cells: pd.Series) -> pd.Series:
    # One missing cell turns a column of whole numbers into floats.
    names = _texts(cells).astype("category").map(lambda name: folded(re.sub(r"^(-?\d+)\.0$", r"\1", name)))
    return names.astype("category")


def _numbers(cells: pd.Series, layout: TableLayout) -> np.ndarray:
    decimal = layout.decimal or "."
    if cells.name in layout.dates:
        values, problem = as_days(_texts(cells), layout.dates[cells.name]), "is not a date like the others"
    else:
        values, problem = (
            as_numbers(cells, decimal),
            f"is not a finite number with {decimal!r} as its decimal mark",
        )
    if not (is_good := np.isfinite(values)).all():
        is_good |= _texts(cells).str.lower().isin(MISSING).to_numpy()
        _require(is_good, cells, layout, f"{problem}; correct it, or list the column in data.ignore_columns")
    return values


def _require(is_good: pd.Series | np.ndarray, cells: pd.Series, layout: TableLayout, problem: str) -> None:
    if not is_good.all():
        first = int(np.argmin(np.asarray(is_good)))
        value = cells.iloc[first]
        problem = "the value is missing" if pd.isna(value) else f"{str(value)!r} {problem}"
        raise ValueError(f"row {cells.index[first]}, column {layout.names[cells.name]!r}: {problem}")
