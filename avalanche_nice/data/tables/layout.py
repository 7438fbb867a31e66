"""Finding a table's separator, header, features and label column from its first rows."""

import csv
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from avalanche_nice.data.examples import Columns, Conventions, listed
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.tables.kinds import DateOrder, Kind, check_text, find_date_order, kind_of
from avalanche_nice.data.tables.numbers import find_decimal

_LABEL_NAMES = ("label", "labels", "target")
# Features have these names too: a ticket's class, a product's category, a coordinate.
_POSSIBLE_LABEL_NAMES = ("class", "category", "y")
_MOST_CLASSES_OF_A_RIVAL = 20
# id, Sample ID, sample_id, sampleId, and the index that pandas writes.
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|uuid)|index|unnamed: 0)|.*[a-z]I[dD]")
_WHOLE_NUMBER = re.compile(r"[-+]?\d+(\.0*)?")
_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class TableLayout:
    """Columns are given by position. `decimal` is None if the file has no fractions to show it."""

    encoding: str
    separator: str
    decimal: str | None
    header_row: int
    names: list[str]
    label: int | None
    features: dict[int, Kind]
    dates: dict[int, DateOrder | None]
    possible_counters: list[int]


class _Header:
    def __init__(self, names: list[str]) -> None:
        self.names, self.keys = names, [_key(name) for name in names]
        self.positions = {key: at for at, key in enumerate(self.keys) if key}
        if repeated := [key for key, count in Counter(self.keys).items() if key and count > 1]:
            raise ValueError(f"the header names column {names[self.positions[repeated[0]]]!r} twice")

    def position(self, name: str, named_by: str) -> int:
        if _key(name) not in self.positions:
            raise ValueError(
                f"it has no column {name!r}, which {named_by} names; its header is "
                + listed(map(repr, self.names))
            )
        return self.positions[_key(name)]


def find_layout(
    path: Path,
    settings: DataSettings,
    encoding: str,
    wanted: Columns | None,
    earlier: Conventions | None,
    labelled: bool,
) -> TableLayout:
    """`wanted` and `earlier` come from the training file, when this is a later one."""
    separator, rows = _split_first_rows(path, encoding, settings.separator, wanted, earlier)
    label_name = settings.label_column or (earlier.label_column if earlier else None)
    label_names = [label_name] if label_name else [*_LABEL_NAMES, *_POSSIBLE_LABEL_NAMES]
    header_row = _find_header(rows, set(map(_key, [*label_names, *(wanted or ())])))
    width = max(map(len, rows[header_row:]))
    names, *body = [row + [""] * (width - len(row)) for row in rows[header_row:] if any(row)]
    if not body:
        raise ValueError("it has no rows under its header")
    header = _Header(names)
    cells = [[cell for cell in column if cell] for column in zip(*body, strict=True)]

    ignored, texts = _named_columns(header, settings, wanted)
    features = [header.position(name, "the training data") for name in wanted or ()]
    taken = {*ignored, *features}
    free = [
        at for at in header.positions.values() if at not in taken and not _IDENTIFIER.fullmatch(names[at])
    ]
    label = None
    if labelled and label_name and (settings.label_column or _key(label_name) in header.positions):
        label = header.position(label_name, "data.label_column")
    elif labelled:
        # Beside another column that could be the label, sentences are no classes.
        short = [at for at in free if at not in texts and kind_of(cells[at]) != "text"]
        named = {at for at in free if header.keys[at] in (*_LABEL_NAMES, *_POSSIBLE_LABEL_NAMES)}
        has_rival = named <= set(short) and any(at in named or _is_text(cells[at]) for at in short)
        label = _find_label(header, short if has_rival else [at for at in free if at not in texts], cells)
    features = features or [at for at in free if at != label]
    if not features:
        raise ValueError("it has no feature column")

    found: list[Kind] = [] if wanted else ["text" if at in texts else kind_of(cells[at]) for at in features]
    kinds, dates = _settled_kinds({at: cells[at] for at in features}, found, settings, wanted, earlier)
    numeric = [at for at in features if kinds[at] == "number"]
    # Beside commas a fraction is the rule, so only other files are searched to their end for a mark.
    more = () if separator == "," else islice(_rows(path, encoding, separator), _SAMPLE_ROWS, None)
    decimal = settings.decimal or find_decimal(chain(body, more), numeric, separator, earlier)
    n_distinct = len(set(map(tuple, body)))
    counters = [
        at for at in numeric if not wanted and len(set(cells[at])) == n_distinct and _are_whole(cells[at])
    ]
    return TableLayout(encoding, separator, decimal, header_row, names, label, kinds, dates, counters)


def frame_layout(
    frame: pd.DataFrame, settings: DataSettings, wanted: Columns | None, earlier: Conventions | None
) -> TableLayout:
    """A data frame holds no label, and its types are believed."""
    header = _Header([str(name) for name in frame.columns])
    ignored, texts = _named_columns(header, settings, wanted)
    features = [header.position(name, "the training data") for name in wanted or header.names]
    if not (features := [at for at in features if at not in ignored]):
        raise ValueError("it has no feature column")
    is_number = [pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes]
    cells: dict[int, list[str]] = {
        at: []
        if is_number[at]
        else frame.iloc[:, at].dropna()[:_SAMPLE_ROWS].astype(str).str.strip().tolist()
        for at in features
    }

    def kind(at: int) -> Kind:
        if at in texts:
            return "text"
        own = kind_of(cells[at])
        is_code = isinstance(frame.dtypes.iloc[at], pd.CategoricalDtype) or (
            own == "number"
            and cells[at]
            and pd.to_numeric(pd.Series(cells[at]), errors="coerce").isna().mean() > 0.5
        )
        return "category" if is_code else own

    kinds, dates = _settled_kinds(cells, [] if wanted else [*map(kind, features)], settings, wanted, earlier)
    return TableLayout("", "", None, 0, header.names, None, kinds, dates, [])


def joined_frames(first: pd.DataFrame, later: pd.DataFrame) -> pd.DataFrame:
    """The later rows and then the first, in the first's columns, which are found by name."""
    try:
        header = _Header([str(name) for name in later.columns])
        places = [header.position(str(name), "the training data") for name in first.columns]
    except ValueError as error:
        raise ValueError(f"Cannot read X: {error}.") from error
    return pd.concat([later.iloc[:, places].set_axis(first.columns, axis=1), first])


def _named_columns(header: _Header, settings: DataSettings, wanted: Columns | None) -> list[set[int]]:
    """Those to ignore, and those of free text. A later table takes both from the first."""
    return [
        {header.position(name, f"data.{key}") for name in getattr(settings, key) if not wanted}
        for key in ("ignore_columns", "text_columns")
    ]


def _settled_kinds(
    cells: dict[int, list[str]],
    found: list[Kind],
    settings: DataSettings,
    wanted: Columns | None,
    earlier: Conventions | None,
) -> tuple[dict[int, Kind], dict[int, DateOrder | None]]:
    """The features' kinds, which a later file takes from the first, and the order of each one's dates."""
    known = earlier.dates if earlier else {}
    for column, kind in zip(cells.values(), found, strict=False):
        if kind == "text":
            check_text(column, settings.has_backbone)
    # Without a backbone, a few fixed phrases can only be categories.
    kinds: list[Kind] = [
        "category" if each == "text" and not settings.has_backbone else each for each in found
    ]
    for name, own in (wanted or {}).items():
        kinds.append(
            "category" if isinstance(own, list) else "text" if own else "date" if name in known else "number"
        )
    orders = [known.get(name) for name in wanted] if wanted else [None] * len(cells)
    dates = {
        at: find_date_order(cells[at], settings.date_order or order)
        for at, kind, order in zip(cells, kinds, orders, strict=True)
        if kind == "date"
    }
    return dict(zip(cells, kinds, strict=True)), dates


def _key(name: str) -> str:
    return " ".join(name.split()).casefold()


def _is_text(cells: list[str]) -> bool:
    return bool(cells) and all(cell[0].isalpha() for cell in cells)


def _are_whole(cells: list[str]) -> bool:
    return all(map(_WHOLE_NUMBER.fullmatch, cells))


def _rows(path: Path, encoding: str, separator: str) -> Iterator[list[str]]:
    with path.open(encoding=encoding, newline="") as file:
        for row in csv.reader(file, delimiter=separator, skipinitialspace=True):
            yield [cell.strip() for cell in row]


def _split_first_rows(
    path: Path, encoding: str, given: str | None, wanted: Columns | None, earlier: Conventions | None
) -> tuple[str, list[list[str]]]:
    """A first file must fall into several columns. A later one must show a column that is wanted."""
    # The comma comes last, since files with the other separators often hold decimal commas.
    separators = given or "\t;|,"
    if earlier:
        separators = "\t;|," + (given or "") + (earlier.separator or "")
    wanted_keys, failures = set(map(_key, wanted or ())), []
    for separator in separators:
        try:
            rows = list(islice(_rows(path, encoding, separator), _SAMPLE_ROWS))
        except csv.Error:
            # Under the wrong separator, a wide row is one field that is too long.
            continue
        if not (filled := [row for row in rows if any(row)]):
            raise ValueError("it is empty")
        if "\0" in filled[0][0]:
            raise UnicodeError("UTF-16 without a byte order mark passes for UTF-8")
        has_columns = statistics.median_high(map(len, filled)) > 1
        if any(wanted_keys.intersection(map(_key, row)) for row in filled) if wanted else has_columns:
            return separator, rows
        failures.append((has_columns, separator, rows))
    # The caller names the column that is missing.
    if wanted and failures:
        return max(failures, key=lambda failure: failure[0])[1:]
    raise ValueError("it has no columns separated by commas, semicolons, tabs or bars; set data.separator")


def _find_header(rows: list[list[str]], expected: set[str]) -> int:
    """Titles and notes above the header fill fewer cells than the table's rows do."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = statistics.median_high(count for count in filled if count)
    wide = [index for index, count in enumerate(filled) if count > usual / 2]
    first_full = next(index for index in wide if filled[index] >= usual)
    named = [index for index in wide if index <= first_full and expected & set(map(_key, rows[index]))]
    return named[-1] if named else wide[0]


def _find_label(header: _Header, free: list[int], cells: list[list[str]]) -> int:
    """The one column that is named like a label, or else a last column that is the only text."""
    keys = header.keys
    rivals = [at for at in free if keys[at] in (*_LABEL_NAMES, *_POSSIBLE_LABEL_NAMES)]
    if (y := header.positions.get("y")) in rivals:
        is_coordinate = "x" in header.positions and len(header.positions) > 2
        if len(rivals) > 1 or is_coordinate or not (_is_text(cells[y]) or _are_whole(cells[y])):
            rivals.remove(y)
    if len(rivals) == 1 and keys[rivals[0]] in _POSSIBLE_LABEL_NAMES and rivals[0] != free[-1]:
        # Labels usually come last.
        rivals += [free[-1]] if _could_be_classes(cells[free[-1]]) else []
    has_header = any(name[:1].isalpha() for name in header.names[:-1])
    if not rivals and has_header and free and [at for at in free if _is_text(cells[at])] == free[-1:]:
        rivals = free[-1:]
    if len(rivals) == 1:
        return rivals[0]
    if not free:
        raise ValueError("it has no label column beside the features; add one called label")
    raise ValueError(
        f"it is unclear which of {listed(repr(header.names[at]) for at in rivals or free)} is the label "
        "column; give the file a header row with a column called label, or set data.label_column"
    )


def _could_be_classes(cells: list[str]) -> bool:
    few = min(_MOST_CLASSES_OF_A_RIVAL, len(cells) // 2)
    return _is_text(cells) or (_are_whole(cells) and len(set(cells)) <= few)
