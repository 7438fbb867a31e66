"""Numbers as spreadsheets write them, with either decimal mark and with thousands separators."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from avalanche_nice.data.examples import Conventions

_MINUS = "\N{MINUS SIGN}"
_OTHER_MARK = {".": ",", ",": "."}
_USUAL_MARK_BY_SEPARATOR = {",": ".", ";": ","}
# The whole part of a number with thousands separators, by the file's decimal mark.
_GROUPED = {
    mark: f"[-+{_MINUS}]?[1-9][0-9]{{0,2}}(?:[{other}' \xa0\u202f][0-9]{{3}})+"
    for mark, other in _OTHER_MARK.items()
}
# What can be read under each decimal mark.
_NUMBER = {
    mark: re.compile(rf"(?:{grouped}|[-+{_MINUS}]?\d*)(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?")
    for mark, grouped in _GROUPED.items()
}


def find_decimal(
    rows: Iterable[list[str]], numeric: list[int], separator: str, earlier: Conventions | None
) -> str | None:
    """The mark that the file's own numbers show. A file with only the likes of 4.850 follows `earlier`."""
    unclear: dict[int, str] = {}
    has_plain_numbers = set()
    for row in rows:
        for at in numeric:
            cell = row[at] if at < len(row) else ""
            if "." not in cell and "," not in cell:
                has_plain_numbers.update([at] if cell else [])
                continue
            marks = [mark for mark, number in _NUMBER.items() if number.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            if marks:
                unclear.setdefault(at, cell)
    if not unclear:
        return None
    cell, usual = next(iter(unclear.values())), _USUAL_MARK_BY_SEPARATOR.get(separator)
    is_written_alike = earlier is not None and earlier.separator == separator
    if earlier and earlier.decimal and (is_written_alike or usual in (None, earlier.decimal)):
        return earlier.decimal
    # A program that writes fractions such as 4.850 would write 373 as 373.000.
    has_fixed_decimals = earlier is None and usual is None and not has_plain_numbers & unclear.keys()
    if "." in cell and (usual == "." or has_fixed_decimals):
        return "."
    raise ValueError(f"{cell!r} may be a fraction or thousands; set data.decimal to '.' or ','")


def as_numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    """float32, which is not finite where a cell is not a number."""
    numbers = cells
    if not pd.api.types.is_numeric_dtype(cells):
        texts = cells.astype(str).str.normalize("NFKC").str.strip().str.replace(_MINUS, "-")
        is_grouped = texts.str.fullmatch(rf"{_GROUPED[decimal]}(?:[{decimal}]\d*)?")
        texts = texts.mask(is_grouped, texts.str.replace(rf"[^-\d{decimal}]", "", regex=True))
        if decimal == ",":
            texts = texts.str.translate(str.maketrans(",.", ".,"))
        numbers = pd.to_numeric(texts, errors="coerce")
    with np.errstate(over="ignore"):
        return numbers.to_numpy(np.float32, na_value=np.nan)
