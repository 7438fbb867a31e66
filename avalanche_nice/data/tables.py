"""Reading a CSV file of features and labels, a chunk at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from avalanche_nice.data.examples import Columns, Examples, collect, folded, label_names
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.table_layout import TableLayout, find_layout, grouped_digits

MOST_CATEGORIES = 100
_CELLS_PER_CHUNK = 4_000_000


def read_table(
    path: Path, settings: DataSettings, columns: Columns | None = None, labelled: bool = True
) -> Examples:
    """Numbers become float32 and text columns one-hot. Given `columns`, those are read, by name."""
    try:
        layout = find_layout(path, settings, None if columns is None else list(columns), labelled)
        columns = columns or _find_columns(path, layout, settings.encoding)
        by_position = dict(zip(layout.features, columns.values(), strict=True))
        text = [at for at, categories in by_position.items() if categories]
        labels = [np.array([], dtype=object)]

        def features() -> Iterator[np.ndarray]:
            for chunk in _chunks(path, layout, settings.encoding, text):
                if layout.label is not None:
                    labels.append(label_names(_texts(chunk[layout.label], layout)))
                yield _features(chunk, layout, by_position)

        inputs = collect(features(), settings.memory_limit)
    except UnicodeError as error:
        raise ValueError(
            f"Cannot read {path}: it is not {settings.encoding.removesuffix('-sig')} text. Save it as "
            "CSV UTF-8, or set data.encoding (cp1252 and utf-16 are common on Windows)."
        ) from error
    except (ValueError, LookupError) as error:
        raise ValueError(f"Cannot read {path}: {str(error).strip()}.") from error
    return Examples(inputs, np.concatenate(labels), columns)


def _chunks(path: Path, layout: TableLayout, encoding: str, text: list[int]) -> Iterator[pd.DataFrame]:
    """The rows that are not blank, indexed by their number in a spreadsheet."""
    width = len(layout.names)
    # Nameless columns must be empty, but for a leading index. One more catches rows that run over.
    nameless = [at for at in range(1, width) if not layout.names[at] and layout.names[at - 1]] + [width]
    with pd.read_csv(
        path,
        sep=layout.separator,
        decimal=layout.decimal,
        encoding=encoding,
        skiprows=layout.header_row + 1,
        names=range(width + 1),
        dtype={at: object for at in (layout.label, *text) if at is not None},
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


def _find_columns(path: Path, layout: TableLayout, encoding: str) -> Columns:
    categories: dict[int, set[str]] = {at: set() for at in layout.text_features}
    n_rows = 0
    for chunk in _chunks(path, layout, encoding, layout.text_features) if categories else ():
        n_rows += len(chunk)
        for at, seen in categories.items():
            seen.update(_categories(chunk[at], layout).cat.categories)
            if len(seen) > min(MOST_CATEGORIES, max(2, n_rows - 1)):
                raise ValueError(
                    f"text column {layout.names[at]!r} has {len(seen)} different values, too many for "
                    "categories; list it in data.ignore_columns"
                )
    return {layout.names[at]: sorted(categories[at]) if at in categories else None for at in layout.features}


def _features(chunk: pd.DataFrame, layout: TableLayout, columns: dict[int, list[str] | None]) -> np.ndarray:
    parts = []
    for at, categories in columns.items():
        if categories is None:
            parts.append(_numbers(chunk[at], layout))
            continue
        texts = _categories(chunk[at], layout)
        _require(texts.isin(categories), chunk[at], layout, "is not among the training data's categories")
        parts += [(texts == category).to_numpy(np.float32) for category in categories]
    return np.stack(parts, axis=1)


def _texts(cells: pd.Series, layout: TableLayout) -> pd.Series:
    texts = cells.fillna("").astype(str).str.strip()
    _require(texts != "", cells, layout, "is blank")
    return texts


def _categories(cells: pd.Series, layout: TableLayout) -> pd.Series:
    return _texts(cells, layout).astype("category").map(folded).astype("category")


def _numbers(cells: pd.Series, layout: TableLayout) -> np.ndarray:
    numbers = cells
    if not pd.api.types.is_numeric_dtype(cells):
        texts = cells.astype(str).str.normalize("NFKC").str.strip().str.replace("\N{MINUS SIGN}", "-")
        is_grouped = texts.str.fullmatch(rf"{grouped_digits(layout.decimal)}(?:[{layout.decimal}]\d*)?")
        texts = texts.mask(is_grouped, texts.str.replace(rf"[^-\d{layout.decimal}]", "", regex=True))
        if layout.decimal == ",":
            texts = texts.str.translate(str.maketrans(",.", ".,"))
        numbers = pd.to_numeric(texts, errors="coerce")
    with np.errstate(over="ignore"):
        values = numbers.to_numpy(np.float32)
    problem = f"is not a finite number with {layout.decimal!r} as its decimal mark"
    _require(
        np.isfinite(values),
        cells,
        layout,
        f"{problem}; correct it, or list the column in data.ignore_columns",
    )
    return values


def _require(is_good: pd.Series | np.ndarray, cells: pd.Series, layout: TableLayout, problem: str) -> None:
    if not is_good.all():
        first = int(np.argmin(np.asarray(is_good)))
        value = cells.iloc[first]
        problem = "the value is missing" if pd.isna(value) else f"{str(value)!r} {problem}"
        raise ValueError(f"row {cells.index[first]}, column {layout.names[cells.name]!r}: {problem}")
