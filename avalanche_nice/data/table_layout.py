"""Finding a CSV file's separator, header, label column and decimal mark from its first rows."""

import csv
import re
import statistics
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from avalanche_nice.data.settings import DataSettings

LABEL_NAMES = ("label", "labels", "class", "target", "y", "category")
_ROW_NUMBER_NAMES = ("id", "index", "unnamed: 0")
_SAMPLE_ROWS = 200
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+"


@dataclass(frozen=True)
class TableLayout:
    separator: str
    decimal: str
    header_row: int
    names: list[str]
    label: int | None
    features: list[int]
    text_features: list[int]


def column_key(name: str) -> str:
    return " ".join(name.split()).casefold()


def grouped_digits(decimal: str) -> str:
    """Matches the whole part of a number that is written with thousands separators."""
    return _GROUPED.format("[,' \xa0\u202f]" if decimal == "." else "[.' \xa0\u202f]")


def find_layout(path: Path, settings: DataSettings, wanted: list[str] | None, labelled: bool) -> TableLayout:
    """`wanted` names the feature columns when an earlier file has fixed them."""
    separator, rows = _split_first_rows(path, settings)
    label_keys = [column_key(settings.label_column)] if settings.label_column else LABEL_NAMES
    header_row = _find_header(rows, [*label_keys, *map(column_key, wanted or ())])
    width = max(map(len, rows[header_row:]))
    names, *body = [row + [""] * (width - len(row)) for row in rows[header_row:] if any(row)]
    if not body:
        raise ValueError("it has no rows under its header")
    keys = [column_key(name) for name in names]
    if repeated := [name for name, key in zip(names, keys, strict=True) if key and keys.count(key) > 1]:
        raise ValueError(f"the header names column {repeated[0]!r} twice")
    cells = [[cell for cell in column if cell] for column in zip(*body, strict=True)]
    is_text = [bool(column) and all(cell[0].isalpha() for cell in column) for column in cells]
    if wanted is None:
        ignored = [_position(name, names, "data.ignore_columns") for name in settings.ignore_columns]
        usable = [
            at for at, key in enumerate(keys) if key not in ("", *_ROW_NUMBER_NAMES) and at not in ignored
        ]
    else:
        features = [_position(name, names, "the training data") for name in wanted]
        usable = [at for at, key in enumerate(keys) if key and at not in features]
    label = _find_label(names, usable, is_text, settings.label_column) if labelled else None
    if wanted is None:
        features = [at for at in usable if at != label]
    if not features:
        raise ValueError("it has no feature column")
    numbers = [cell for at in features if not is_text[at] for cell in cells[at]]
    decimal = settings.decimal or _find_decimal(numbers, separator)
    return TableLayout(
        separator, decimal, header_row, names, label, features, [a for a in features if is_text[a]]
    )


def _split_first_rows(path: Path, settings: DataSettings) -> tuple[str, list[list[str]]]:
    # The comma comes last, since files with the other separators often hold decimal commas.
    for separator in settings.separator or "\t;|,":
        with path.open(encoding=settings.encoding, newline="") as file:
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
            try:
                rows = [[cell.strip() for cell in row] for row in islice(reader, _SAMPLE_ROWS)]
            except csv.Error:
                # Under the wrong separator, a wide row is one field that is too long.
                continue
        if any(map(any, rows)) and statistics.median_high(len(row) for row in rows if any(row)) > 1:
            return separator, rows
    raise ValueError("it has no columns separated by commas, semicolons, tabs or bars; set data.separator")


def _find_header(rows: list[list[str]], expected: list[str]) -> int:
    """Titles and notes above the header fill fewer cells than the table's rows do."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = statistics.median_high(count for count in filled if count)
    wide = [index for index, count in enumerate(filled) if count > usual / 2]
    first_full = next(index for index in wide if filled[index] >= usual)
    named = [
        index for index in wide if index <= first_full and set(map(column_key, rows[index])) & {*expected}
    ]
    return named[-1] if named else wide[0]


def _position(name: str, names: list[str], named_by: str) -> int:
    keys = [column_key(each) for each in names]
    if column_key(name) not in keys:
        raise ValueError(f"it has no column {name!r}, which {named_by} names; its header is {_listed(names)}")
    return keys.index(column_key(name))


def _find_label(names: list[str], usable: list[int], is_text: list[bool], given: str | None) -> int:
    if given:
        return _position(given, names, "data.label_column")
    named = [at for at in usable if column_key(names[at]) in LABEL_NAMES]
    # Beside a column called label, one called y is a coordinate.
    named = [at for at in named if column_key(names[at]) != "y" or len(named) == 1]
    if len(named) == 1:
        return named[0]
    has_header = any(name[:1].isalpha() for name in names[:-1])
    if not named and has_header and usable and [at for at in usable if is_text[at]] == usable[-1:]:
        return usable[-1]
    raise ValueError(
        f"it is unclear which of {_listed([names[at] for at in named or usable])} is the label column; "
        "give the file a header row with a column called label, or set data.label_column"
    )


def _find_decimal(numbers: list[str], separator: str) -> str:
    unclear = []
    for mark, other in (".,", ",."):
        fraction = re.compile(rf"(?:{grouped_digits(mark)}|[-+−]?\d*)[{mark}]\d+(?:[eE][-+]?\d+)?")  # noqa: RUF001
        for cell in filter(fraction.fullmatch, numbers):
            if not re.fullmatch(grouped_digits(other), cell):
                return mark
            if mark == "," or separator == ";":
                unclear.append(cell)
    if unclear:
        raise ValueError(f"{unclear[0]!r} may be a fraction or thousands; set data.decimal to '.' or ','")
    return "."


def _listed(names: list[str]) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:6], "...", *shown[-5:]])
