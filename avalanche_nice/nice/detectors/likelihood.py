"""The likelihood of features under every class's Gaussian, as two matrix products."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# The diagonal of the shared covariance, as parts of the residual variance and of the whole variance.
RESIDUAL_SHARE = 0.5
RIDGE = 0.04


@dataclass(frozen=True, eq=False)
class Gaussian:
    """Its covariance is loadings' @ loadings + residual x I, with one loading in each row."""

    mean: Tensor
    loadings: Tensor
    residual: float


def signed_root(features: Tensor, is_rooted: Tensor) -> Tensor:
    return torch.where(is_rooted, features.abs().sqrt() * features.sign(), features)


class GaussianScorer(nn.Module):
    """Class c has the covariance S + (1 - sharing) W_c' W_c, where S is the same for all classes.

    S is `sharing` times the classes' average W' W, plus a constant diagonal.
    The term x' S^-1 x cancels between classes, which leaves a linear term and a few squared projections.
    """

    is_rooted: Tensor
    centre: Tensor
    slots: Tensor
    padding: Tensor

    def __init__(
        self, episodes: Sequence[Sequence[Gaussian]], is_rooted: Tensor, scale: Tensor, sharing: float
    ) -> None:
        super().__init__()
        gaussians = [gaussian for classes in episodes for gaussian in classes]
        means = torch.stack([gaussian.mean for gaussian in gaussians])
        loadings = nn.utils.rnn.pad_sequence([gaussian.loadings for gaussian in gaussians], batch_first=True)
        residuals = torch.tensor([gaussian.residual for gaussian in gaussians])
        centre = means.mean(0)
        weight, bias = _projections((means - centre).double(), loadings.double(), residuals.double(), sharing)
        self.table_shape = tuple(bias.shape)
        self.projections = nn.Linear(len(scale), bias.numel(), device="meta")
        self.projections.weight = nn.Parameter((weight.flatten(0, 1) / scale).float(), requires_grad=False)
        self.projections.bias = nn.Parameter(bias.flatten().float(), requires_grad=False)

        # Classes are laid out in a table with one row for each episode, padded to the longest.
        sizes = torch.tensor([len(classes) for classes in episodes])
        is_filled = torch.arange(int(sizes.max())) < sizes[:, None]
        self.register_buffer("slots", is_filled.flatten().cumsum(0) - 1)
        self.register_buffer("padding", torch.where(is_filled, 0, -1e30))
        self.register_buffer("is_rooted", is_rooted)
        self.register_buffer("centre", centre * scale)

    def forward(self, features: list[Tensor]) -> Tensor:
        """An episode's evidence is its classes' likelihoods, weighted by the network's belief in each."""
        belief = (self._by_episode(features[-1]) + self.padding).log_softmax(2)
        return (self._by_episode(self.class_scores(features)) + belief).logsumexp(2).log_softmax(1)

    def class_scores(self, features: list[Tensor]) -> Tensor:
        """Tempered log-likelihoods up to a constant, in the order of fitting. The logits play no part."""
        centred = signed_root(torch.cat(features[:-1], 1), self.is_rooted) - self.centre
        terms = self.projections(centred).unflatten(1, self.table_shape)
        return terms[:, :, 0] + terms[:, :, 1:].square().sum(2)

    def _by_episode(self, scores: Tensor) -> Tensor:
        return scores.index_select(1, self.slots).unflatten(1, self.padding.shape)


def _projections(means: Tensor, loadings: Tensor, residuals: Tensor, sharing: float) -> tuple[Tensor, Tensor]:
    """Weights and biases of each class's linear term, then of its terms to square, by Woodbury's identity."""
    n_classes, rank, width = loadings.shape
    stacked = loadings.flatten(0, 1)
    shared = stacked.T @ stacked / n_classes
    variance = shared.diagonal().mean() + residuals.mean()
    # The last term covers classes that do not vary at all.
    diagonal = RESIDUAL_SHARE * residuals.mean() + RIDGE * variance + 1e-4 * (1 + means.square().mean())
    factor = torch.linalg.cholesky(sharing * shared + diagonal * torch.eye(width))
    own = (1 - sharing) ** 0.5 * loadings
    solved = torch.cholesky_solve(torch.cat([means[:, None], own], 1).flatten(0, 1).T, factor)
    linear, directions = solved.T.reshape(n_classes, 1 + rank, width).split([1, rank], 1)
    # Features are far from independent, so the plain likelihood is much too sure of itself.
    temperature = max(1, width**0.5 / 3)
    inner = torch.linalg.cholesky(torch.eye(rank) + directions @ own.mT)
    squared = torch.linalg.solve_triangular(inner, directions, upper=False) / (2 * temperature) ** 0.5
    constant = (linear[:, 0] * means).sum(1) / 2 + inner.diagonal(dim1=1, dim2=2).log().sum(1)
    weight = torch.cat([linear / temperature, squared], 1)
    return weight, -torch.cat([constant[:, None] / temperature, (squared * means[:, None]).sum(2)], 1)
