"""Whether a column holds numbers, dates, categories or free text; and dates as numbers."""

import re
import statistics
from typing import Literal

import numpy as np
import pandas as pd

Kind = Literal["number", "date", "category", "text"]
DateOrder = Literal["day-first", "month-first"]

# Among categories these are names like any other.
MISSING = {"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "?", "-"}
# Near today's dates, so that float32 still tells seconds from minutes.
DAY_ZERO = "2020-01-01"

_TIME = r"(?:[ T]\d\d?:\d\d.*)?"
_YEAR_FIRST = re.compile(rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?{_TIME}")
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.])(\d\d?)[-/.](\d{{4}})({_TIME})")
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
# 5 Mar 2024, 5-Mar-2024 and March 5, 2024.
_NAMED_MONTH = re.compile(
    rf"(?:(\d\d?)[- ]([A-Za-z]{{3,}})|([A-Za-z]{{3,}})\.? (\d\d?)),?[- ](\d{{4}})({_TIME})"
)
# Chinese, Japanese and Thai have no spaces, so two of their characters count as a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{2}|[^\W\d_]{2,}")
_IMAGE_FILE = re.compile(r"\.(jpe?g|png|gif|bmp|tiff?|webp|avif)$", re.IGNORECASE)
_MOST_FIXED_PHRASES = 10


def kind_of(cells: list[str]) -> Kind:
    """Numbers and dates may hold a mistake, which is then reported with its row."""
    cells = [cell for cell in cells if cell.lower() not in MISSING]
    if not cells:
        return "number"
    dates = [
        each for each in map(_in_digits, cells) if _YEAR_FIRST.fullmatch(each) or _YEAR_LAST.fullmatch(each)
    ]
    if len(dates) > len(cells) / 2:
        return "date"
    distinct = set(cells)
    n_words = statistics.median_high(len(_WORD.findall(cell)) for cell in distinct)
    if (n_words >= 2 and len(distinct) > len(cells) / 2) or (
        n_words >= 4 and len(distinct) > _MOST_FIXED_PHRASES
    ):
        return "text"
    return "category" if all(cell[0].isalpha() for cell in cells) else "number"


def check_text(cells: list[str], has_backbone: bool) -> None:
    """Refuse a column of kind "text" that would teach nothing true."""
    if sum(bool(_IMAGE_FILE.search(cell)) for cell in cells) > len(cells) / 2:
        raise ValueError(
            f"a column holds names of pictures, such as {cells[0]!r}, and a table's pictures are not read. "
            "Sort them into a folder for each class, or leave the column out (data.ignore_columns)"
        )
    # As categories they would match no later row, and be saved word for word.
    if not has_backbone and len(set(cells)) > max(len(cells) / 2, _MOST_FIXED_PHRASES):
        raise ValueError(
            f"a column holds free text, such as {cells[0]!r:.60}, which needs a backbone. Give one, or leave "
            "the column out (data.ignore_columns)"
        )


def find_date_order(cells: list[str], otherwise: DateOrder | None) -> DateOrder | None:
    """The order that the column's own dates show. None if the year comes first in all of them."""
    matches = [match for cell in cells if (match := _YEAR_LAST.fullmatch(cell))]
    for match in matches:
        if int(match[1]) > 12 or int(match[3]) > 12:
            return "day-first" if int(match[1]) > 12 else "month-first"
    if matches and otherwise is None and matches[0][2] != ".":
        raise ValueError(
            f"{matches[0][0]!r} may begin with the day or the month; set data.date_order to day-first or "
            "month-first"
        )
    return otherwise or ("day-first" if matches else None)


def as_days(texts: pd.Series, order: DateOrder | None) -> np.ndarray:
    """Days since `DAY_ZERO`, and NaN where a cell is no date. A time without a zone counts as UTC."""
    texts = texts.map(_in_digits).astype(object)
    if order:
        texts = texts.str.replace(
            f"^{_YEAR_LAST.pattern}$", r"\4-\3-\1\5" if order == "day-first" else r"\4-\1-\3\5", regex=True
        )
    texts = texts.where(texts.str.fullmatch(_YEAR_FIRST.pattern), "")
    dates = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
    return ((dates - pd.Timestamp(DAY_ZERO, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(np.float32)


def _in_digits(cell: str) -> str:
    """A date with an English month's name, with the year first. Other cells stay as they are."""
    if (
        not (match := _NAMED_MONTH.fullmatch(cell))
        or (month := (match[2] or match[3])[:3].lower()) not in _MONTHS
    ):
        return cell
    return f"{match[5]}-{1 + _MONTHS.index(month)}-{match[1] or match[4]}{match[6]}"
