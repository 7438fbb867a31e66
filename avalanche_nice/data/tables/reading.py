"""Reading a CSV file of features and labels, a chunk at a time."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from avalanche_nice.data.examples import Columns, Conventions, Examples, collect, folded, label_names, listed
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.tables.layout import TableLayout, find_layout
from avalanche_nice.data.tables.numbers import as_numbers

MOST_CATEGORIES = 100
_CELLS_PER_CHUNK = 4_000_000
_FEWEST_ROWS_OF_A_COUNTER = 20


def read_table(
    path: Path,
    settings: DataSettings,
    wanted: Columns | None = None,
    earlier: Conventions | None = None,
    labelled: bool = True,
) -> Examples:
    """Numbers become float32, and text columns one-hot over the categories of this file.

    A later file is read by the names of the training file's `wanted` columns, and by its conventions.
    """
    try:
        # UTF-8 goes first: other text is hardly ever valid UTF-8, whereas cp1252 takes UTF-8 and garbles it.
        for encoding in dict.fromkeys(["utf-8-sig", settings.encoding]):
            with suppress(UnicodeError):
                layout = find_layout(path, settings, encoding, wanted, earlier, labelled)
                return _read(path, layout, wanted, settings.memory_limit)
        raise ValueError(
            f"it is not {settings.encoding.removesuffix('-sig')} text. Save it as CSV UTF-8, or set "
            "data.encoding (cp1252 and utf-16 are common on Windows)"
        )
    except (ValueError, LookupError, csv.Error) as error:
        raise ValueError(f"Cannot read {path}: {str(error).strip()}.") from error


def _read(path: Path, layout: TableLayout, wanted: Columns | None, memory_limit: int) -> Examples:
    features = _survey(path, layout, is_first=wanted is None)
    labels = [np.array([], dtype=object)]

    def rows() -> Iterator[np.ndarray]:
        for chunk in _chunks(path, layout):
            if layout.label is not None:
                labels.append(label_names(_texts(chunk[layout.label], layout)))
            yield _encoded(chunk, layout, features)

    inputs = collect(rows(), memory_limit)
    label = None if layout.label is None else layout.names[layout.label]
    unused = [name for at, name in enumerate(layout.names) if name and name != label and at not in features]
    return Examples(
        inputs,
        np.concatenate(labels),
        dict(zip(wanted or [layout.names[at] for at in features], features.values(), strict=True)),
        Conventions(layout.separator, layout.decimal, label),
        name=path.name,
        label_origin=f"column {label!r}",
        notes=(f"unused columns in {path.name}: {listed(unused)}",) if unused and label else (),
    )


def _chunks(path: Path, layout: TableLayout) -> Iterator[pd.DataFrame]:
    """The rows that are not blank, indexed by their number in a spreadsheet."""
    width = len(layout.names)
    # Nameless columns must be empty, but for a leading index. One more catches rows that run over.
    nameless = [at for at in range(1, width) if not layout.names[at] and layout.names[at - 1]] + [width]
    with pd.read_csv(
        path,
        sep=layout.separator,
        decimal=layout.decimal or ".",
        encoding=layout.encoding,
        skiprows=layout.header_row + 1,
        names=range(width + 1),
        dtype={at: object for at in (layout.label, *layout.text_features) if at is not None},
        # "None" and "NA" can be class names.
        keep_default_na=False,
        na_values=[""],
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
        chunksize=max(1, _CELLS_PER_CHUNK // width),
    ) as reader:
        for chunk in reader:
            chunk.index += layout.header_row + 2
            chunk = chunk.dropna(how="all")
            if (overflows := chunk[nameless].notna().any(axis=1)).any():
                raise ValueError(f"row {overflows.idxmax()} has a value in a column without a name")
            yield chunk


def _survey(path: Path, layout: TableLayout, is_first: bool) -> dict[int, list[str] | None]:
    """The features by position, without row counters, and with the categories of each text column."""
    categories: dict[int, set[str]] = {at: set() for at in layout.text_features}
    counts, n_rows = [], 0
    for chunk in _chunks(path, layout) if categories or layout.possible_counters else ():
        n_rows += len(chunk)
        if layout.possible_counters:
            row_hashes = pd.util.hash_pandas_object(chunk, index=False).to_numpy()
            counts.append(chunk[layout.possible_counters].set_axis(row_hashes))
        for at, seen in categories.items():
            seen.update(_categories(chunk[at], layout).cat.categories)
            # A later file may add categories to the training file's, and may have a single row of each.
            if len(seen) > (min(MOST_CATEGORIES, max(2, n_rows - 1)) if is_first else 3 * MOST_CATEGORIES):
                raise ValueError(
                    f"text column {layout.names[at]!r} has {len(seen)} different values, too many for "
                    "categories; list it in data.ignore_columns"
                )
    distinct_rows = pd.concat(counts).groupby(level=0).first() if counts else pd.DataFrame()
    counters = {at for at in distinct_rows if _counts_rows(distinct_rows[at])}
    if counters == set(layout.features):
        raise ValueError(f"it has no feature column, since {layout.names[min(counters)]!r} counts the rows")
    features = [at for at in layout.features if at not in counters]
    return {at: sorted(categories[at]) if at in categories else None for at in features}


def _counts_rows(cells: pd.Series) -> bool:
    """Whole numbers, all different and mostly one step apart. Rows may have been shuffled or filtered."""
    values = np.sort(pd.to_numeric(cells, errors="coerce").to_numpy())
    if len(values) < _FEWEST_ROWS_OF_A_COUNTER or not (values == values.round()).all():
        return False
    steps = np.diff(values)
    return bool(steps.min() > 0 and np.mean(steps == steps.min()) >= 0.5)


def _encoded(chunk: pd.DataFrame, layout: TableLayout, features: dict[int, list[str] | None]) -> np.ndarray:
    parts = []
    for at, categories in features.items():
        if categories is None:
            parts.append(_numbers(chunk[at], layout))
        else:
            texts = _categories(chunk[at], layout)
            parts += [(texts == category).to_numpy(np.float32) for category in categories]
    return np.stack(parts, axis=1)


def _texts(cells: pd.Series, layout: TableLayout) -> pd.Series:
    texts = cells.fillna("").astype(str).str.strip()
    _require(texts != "", cells, layout, "is blank")
    return texts


def _categories(cells: pd.Series, layout: TableLayout) -> pd.Series:
    return _texts(cells, layout).astype("category").map(folded).astype("category")


def _numbers(cells: pd.Series, layout: TableLayout) -> np.ndarray:
    decimal = layout.decimal or "."
    values = as_numbers(cells, decimal)
    problem = f"is not a finite number with {decimal!r} as its decimal mark"
    remedy = "correct it, or list the column in data.ignore_columns"
    _require(np.isfinite(values), cells, layout, f"{problem}; {remedy}")
    return values


def _require(is_good: pd.Series | np.ndarray, cells: pd.Series, layout: TableLayout, problem: str) -> None:
    if not is_good.all():
        first = int(np.argmin(np.asarray(is_good)))
        value = cells.iloc[first]
        problem = "the value is missing" if pd.isna(value) else f"{str(value)!r} {problem}"
        raise ValueError(f"row {cells.index[first]}, column {layout.names[cells.name]!r}: {problem}")
