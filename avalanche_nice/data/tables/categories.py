"""Which one-hot input stands for which category, when categories go on arriving after training begins.

A model's width is fixed by its first episode. So each text column has spare inputs, which later categories
take in the order in which they are learned. A category without an input of its own is all zeros.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from avalanche_nice.data.examples import Columns, Examples, chunks_of, collect, folded, listed

# Stands for a spare input among a column's categories. A blank cell is never a category.
SPARE = ""
_FEWEST_SPARE = 8


def categories_of(parts: Sequence[Examples], classes: Sequence[str]) -> Columns:
    """The categories that occur in the rows of these classes."""
    found = set()
    for part in parts:
        if any(isinstance(own, list) for own in (part.columns or {}).values()):
            in_classes = pd.Series(part.labels).isin(classes).to_numpy()
            # Unlike max, this passes over missing cells.
            is_used = np.fmax.reduce(part.inputs, axis=0, where=in_classes[:, None], initial=0) > 0
            found |= {each for each, used in zip(_inputs(part.columns or {}), is_used, strict=True) if used}
    return {
        name: sorted(each for column, each in found if column == name and each)
        if isinstance(own, list)
        else own
        for name, own in (parts[0].columns or {}).items()
    }


def with_spare_inputs(columns: Columns) -> Columns:
    return {
        name: own + [SPARE] * (_FEWEST_SPARE + len(own)) if isinstance(own, list) else own
        for name, own in columns.items()
    }


def extended(columns: Columns, more: Columns) -> Columns:
    """`columns` with the new categories of `more` in their spare inputs, as far as those reach."""
    result = dict(columns)
    for name, own in columns.items():
        if isinstance(own, list):
            new = iter(_missing(more[name], own))
            result[name] = [category or next(new, SPARE) for category in own]
    return result


def recoded(examples: Examples, columns: Columns, memory_limit: int) -> Examples:
    """The same rows with the inputs that `columns` lists."""
    if examples.columns is None or examples.columns == columns:
        return examples
    position = {each: at for at, each in enumerate(_inputs(examples.columns))}
    origins = np.array([position.pop(each, -1) for each in _inputs(columns)])
    chunks = (np.where(origins >= 0, chunk[:, origins], 0) for chunk in chunks_of(examples.inputs))
    notes = describe_new(examples.columns, columns, f"in {examples.name}, read as none of the known ones")
    return replace(
        examples, inputs=collect(chunks, memory_limit), columns=columns, notes=examples.notes + notes
    )


def describe_new(found: Columns, known: Columns, remark: str) -> tuple[str, ...]:
    new = {name: _missing(found[name], own) for name, own in known.items() if isinstance(own, list)}
    return tuple(f"new categories of {name!r} {remark}: {listed(each)}" for name, each in new.items() if each)


def _missing(categories: Any, known: list[str]) -> list[str]:
    have = {SPARE, *map(folded, known)}
    return [category for category in categories or () if folded(category) not in have]


def _inputs(columns: Columns) -> Iterator[tuple[str, Any]]:
    """Each input's column, with its category or else its place in the column."""
    for name, own in columns.items():
        yield from ((name, each) for each in (map(folded, own) if isinstance(own, list) else range(own or 1)))
