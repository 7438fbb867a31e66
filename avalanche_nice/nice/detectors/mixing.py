"""Mixing a layer's channels, the same way in every cell, so that few directions describe a class.

Channels of one layer are much alike. Left so, their likeness would use up each record's directions.
"""

import torch
from torch import Tensor

# 1 would give all mixtures the same variance, the noisiest too.
WHITENING = 0.75
_LEAST_RIDGE = 1e-3


def mixtures(cells: Tensor, is_given: Tensor, count: int) -> Tensor:
    """Rows of weights for the `count` largest parts of the other channels that the given ones do not explain.

    `cells` has the shape (samples, channels, cells).
    """
    deviations = (cells - cells.mean(0)).mT.flatten(0, 1).double()
    covariance = deviations.T @ deviations / len(deviations)
    doubt, identity = _LEAST_RIDGE + len(covariance) / len(deviations), torch.eye(len(covariance)).double()

    def with_ridge(part: Tensor) -> Tensor:
        return part + (doubt * part.diagonal().mean() + 1e-30) * identity[: len(part), : len(part)]

    given, weights = covariance[is_given], identity[~is_given]
    weights[:, is_given] = -torch.linalg.solve(with_ridge(given[:, is_given]), given[:, ~is_given]).T
    variances, axes = torch.linalg.eigh(with_ridge(weights @ covariance @ weights.T))
    gains = (variances / variances.max()) ** (-WHITENING / 2)
    return (axes * gains).T.flip(0)[:count].matmul(weights).to(cells.dtype)
