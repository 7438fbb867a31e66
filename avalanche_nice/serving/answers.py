"""A model's answers as tables: one row for each input, for each class, or for each confusion."""

import numpy as np
import pandas as pd

from avalanche_nice.data.examples import Examples, in_natural_order
from avalanche_nice.serving.confusions import Confusions
from avalanche_nice.serving.model import Model


def predictions(model: Model, examples: Examples, top: int = 1) -> pd.DataFrame:
    """`label`, `probability` and `known`, which is None if the method cannot tell; then the runners-up."""
    probabilities, familiarity = model.answer(examples)
    names, threshold = np.array(model.class_names, dtype=object), model.known_threshold
    columns = {}
    for rank, chosen in enumerate(np.argsort(-probabilities, axis=1, kind="stable")[:, :top].T, 1):
        suffix = f"_{rank}" if rank > 1 else ""
        columns[f"label{suffix}"] = names[chosen]
        columns[f"probability{suffix}"] = probabilities[np.arange(len(chosen)), chosen].astype(float)
    table = pd.DataFrame(columns)
    table.insert(2, "known", None if threshold is None else familiarity >= threshold)
    return table


def by_class(model: Model, answers: pd.DataFrame, truth: np.ndarray) -> pd.DataFrame:
    """Each class's samples, and shares in percent. A class that the model lacks has no accuracy."""
    table = Confusions.of(truth, answers["label"]).by_class()
    table["accuracy"] = table["accuracy"].where(table.index.isin(model.class_names))
    table["known"] = 100 * answers["known"].astype(float).groupby(truth).mean()
    return table.loc[in_natural_order(set(truth))].rename_axis("class")


def confusions(answers: pd.DataFrame, truth: np.ndarray) -> pd.DataFrame:
    """The wrong answers, commonest first."""
    return Confusions.of(truth, answers["label"]).mistakes()
