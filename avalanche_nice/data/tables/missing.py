"""Filling a table's missing cells, which are read as NaN, with the means of the training data."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from avalanche_nice.data.examples import Examples, chunks_of, collect
from avalanche_nice.data.splits import Rows

_MOST_VALUES_MEASURED = 2**24


def fills_from(rows: Rows) -> list[float]:
    """One for each input, so a missing category becomes the categories' shares. An empty column gets 0."""
    from sklearn.impute import SimpleImputer

    inputs = rows.examples.inputs
    sample = inputs[rows.indices[:: math.ceil(len(rows.indices) * inputs.shape[1] / _MOST_VALUES_MEASURED)]]
    return SimpleImputer(keep_empty_features=True).fit(sample.astype(float)).statistics_.tolist()


def filled(examples: Examples, fills: Sequence[float] | None, memory_limit: int) -> Examples:
    inputs = examples.inputs
    if any(np.isnan(chunk).any() for chunk in chunks_of(inputs)):
        if fills is None:
            raise ValueError(
                f"{examples.name} has missing cells, and this model holds no statistics to fill them with. "
                "Fill them in, or train it again from a table."
            )
        values = np.array(fills, inputs.dtype)
        inputs = collect((np.where(np.isnan(each), values, each) for each in chunks_of(inputs)), memory_limit)
    return replace(examples, inputs=inputs, conventions=replace(examples.conventions, fills=fills))
