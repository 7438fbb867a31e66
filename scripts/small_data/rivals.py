"""Simple classifiers that see all the training data at once. Each gives its variants' answers by name."""

import copy
from collections.abc import Callable

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from avalanche_nice.baselines.peers.ranpac import RanPACHead

Rival = Callable[[Tensor, Tensor, Tensor], dict[object, Tensor]]

RANPAC_COLUMNS = 5000


def class_means(x: Tensor, y: Tensor, queries: Tensor) -> dict[object, Tensor]:
    guesses = {}
    for name, (seen, asked) in _scalings(x, queries).items():
        means = torch.stack([seen[y == label].mean(0) for label in y.unique()])
        guesses[name] = torch.cdist(asked, means).argmin(1)
        guesses[f"{name}, cosine"] = (asked @ nn.functional.normalize(means).T).argmax(1)
    return guesses


def logistic_regression(x: Tensor, y: Tensor, queries: Tensor) -> dict[object, Tensor]:
    return {
        (name, C): torch.from_numpy(
            LogisticRegression(C=C, class_weight="balanced", max_iter=1000).fit(seen, y).predict(asked)
        )
        for name, (seen, asked) in _scalings(x, queries).items()
        for C in (0.01, 1)
    }


def ranpac(x: Tensor, y: Tensor, queries: Tensor) -> dict[object, Tensor]:
    head, guesses = RanPACHead(RANPAC_COLUMNS, ridge=1.0), {}
    head.learn(x, y)
    for ridge in (0.03, 0.1, 0.3, 1.0):
        variant = copy.copy(head)
        variant.ridge = ridge
        guesses[ridge] = torch.tensor(head.labels)[variant.scores(queries).argmax(1)]
    return guesses


def _scalings(x: Tensor, queries: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    mean, deviations = x.mean(0), x.std(0)
    scales = {"one scale": deviations.square().mean().sqrt(), "columns": deviations.where(deviations > 0, 1)}
    return {name: ((x - mean) / scale, (queries - mean) / scale) for name, scale in scales.items()}
