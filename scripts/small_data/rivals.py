"""Simple classifiers that see all the training data at once. Each gives its variants' answers by name."""

from collections.abc import Callable

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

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
    """RanPAC's head (McDonnell et al., 2023): ridge regression on rectified random projections."""
    projection = torch.randn(x.shape[1], RANPAC_COLUMNS)
    seen, asked = (x @ projection).relu(), (queries @ projection).relu()
    targets, unit = nn.functional.one_hot(y).float(), 10 ** seen.square().sum(0).mean().log10().round()
    # The same solution from the smaller of the two Gram matrices.
    is_dual = len(seen) < RANPAC_COLUMNS
    gram, sums = (seen @ seen.T, targets) if is_dual else (seen.T @ seen, seen.T @ targets)
    asked = asked @ seen.T if is_dual else asked
    factors = {ridge: gram + ridge * unit * torch.eye(len(gram)) for ridge in (0.1, 1, 10, 100)}
    return {ridge: (asked @ torch.linalg.solve(each, sums)).argmax(1) for ridge, each in factors.items()}


def _scalings(x: Tensor, queries: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    mean, deviations = x.mean(0), x.std(0)
    scales = {"one scale": deviations.square().mean().sqrt(), "columns": deviations.where(deviations > 0, 1)}
    return {name: ((x - mean) / scale, (queries - mean) / scale) for name, scale in scales.items()}
