"""How well each class explains some features, and the chain that joins classes seen through unlike ones."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from avalanche_nice.nice.detectors.records import BLUR, Record, pooled, spreads_of
from avalanche_nice.nice.detectors.shared import Shared

# Degrees of freedom. Heavy tails let each input have a scale of its own.
TAILS = 4.0
# The samples for each feature at which a class's own directions get half their weight.
OWN_PRIOR = 1.5
# Log-odds beyond this grow only with their logarithm.
DOUBT = 6.0
# A mean so many times further out than the usual one does not move the origin.
_ASTRAY = 30


class Link(nn.Module):
    """A Student's t density for each record, on the features that `shared` has.

    Class c has the covariance spread_c S, with S the shared one, plus w_c times what its own directions have
    in excess of that. Woodbury's identity, used on both, turns all distances into one matrix product.

    :param sharing: 1 - w_c. By default it falls as the class's samples grow.
    """

    centre: Tensor
    unit: Tensor
    floors: Tensor
    constants: Tensor

    def __init__(
        self, records: Sequence[Record], shared: Shared, ridge: float, sharing: float | None
    ) -> None:
        super().__init__()
        width = len(shared.rest)
        counts, spreads = torch.tensor([record.count for record in records]), spreads_of(records)
        means = torch.stack([record.mean[:width] for record in records])
        # Tight classes need the most precision, so the origin lies near them.
        offsets = (means - means.median(0).values).norm(dim=1)
        pulls = (offsets <= _ASTRAY * offsets.quantile(0.5, interpolation="higher")) / spreads
        centre = pulls @ means / pulls.sum()
        rows, diagonal, prior = shared.regularised(ridge)
        unit = diagonal.rsqrt()
        # In these units S^-1 = I - common' @ common.
        common = _woodbury(rows * unit)

        def solved(vectors: Tensor) -> Tensor:
            return vectors - vectors @ common.T @ common

        self.dimensions = _dimensions(shared, (1 - common.square().sum(0)) * prior / diagonal)
        means = (means - centre) * unit
        blurs = torch.tensor([0.0 if record.spread else BLUR for record in records])
        errors = self.dimensions * spreads * (1 / counts + blurs)
        means = means * _reliability((means * solved(means)).sum(1), errors)[:, None]

        earned = (counts - 1) / (counts - 1 + OWN_PRIOR * width)
        weights = earned if sharing is None else torch.full_like(counts, 1 - sharing)
        own = nn.utils.rnn.pad_sequence([record.directions[:, :width] for record in records], True)
        # Wider records have room for fewer directions, and a class with more than they would have an edge.
        own = own[:, : max(each.directions.numel() for each in records) // len(records[-1].mean)]
        own = own * unit / spreads.sqrt()[:, None, None]
        squared, log_volumes = _excess(own, solved(own), weights)
        linear = -2 * solved(means)
        class_weights = torch.cat([linear[:, None], squared], 1)
        class_biases = -(torch.cat([linear[:, None] / 2, squared], 1) * means[:, None]).sum(2)

        self.n_common, self.table_shape = len(common), tuple(class_biases.shape)
        self.projections = nn.Linear(1, 1, device="meta")
        self.projections.weight = nn.Parameter(torch.cat([common, class_weights.flatten(0, 1)]), False)
        self.projections.bias = nn.Parameter(
            nn.functional.pad(class_biases.flatten(), (len(common), 0)), False
        )
        self.register_buffer("centre", centre)
        self.register_buffer("unit", unit)
        self.register_buffer("floors", TAILS * spreads)
        self.register_buffer("constants", TAILS / 2 * spreads.log() - log_volumes)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Log-densities up to a constant, and how much nearer the input is to each class than to all."""
        x = (features[:, : len(self.centre)] - self.centre) * self.unit
        projected = self.projections(x)
        to_centre = (x.square().sum(1) - projected[:, : self.n_common].square().sum(1)).clamp(min=0)[:, None]
        terms = projected[:, self.n_common :].unflatten(1, self.table_shape)
        distances = (to_centre + terms[:, :, 0] - terms[:, :, 1:].square().sum(2)).clamp(min=0)
        logs = (self.floors + distances).log()
        return self.constants - (TAILS + self.dimensions) / 2 * logs, (self.floors + to_centre).log() - logs


class Chain(nn.Module):
    """Compares two classes on the features that both were seen through.

    Each set of features has a link: a softmax over the classes that know all of it. A class gets its share
    in the last link that it knows, times the share that each earlier link gave to the classes that go on.
    """

    bearings: Tensor

    def __init__(
        self,
        records: Sequence[Record],
        shared: Shared,
        ridge: float,
        temperature: float,
        sharing: float | None,
    ) -> None:
        super().__init__()
        widths = [len(record.mean) for record in records]  # They never fall.
        self.temperature = temperature
        self.n_ending = [widths.count(width) for width in sorted(set(widths))]
        means = torch.stack([record.mean[: widths[0]] for record in records])
        self.register_buffer("bearings", nn.functional.normalize(means))
        self.links = nn.ModuleList()
        for width in sorted(set(widths)):
            knowing = records[widths.index(width) :]
            self.links.append(Link(knowing, pooled(knowing, shared, width), ridge, sharing))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's log-probability, and the input's familiarity."""
        results = [link(features) for link in self.links]
        parts, reached = [], torch.zeros_like(features[:, :1])
        for (densities, _), n_ending in zip(results, self.n_ending, strict=True):
            shares = tempered(densities, self.temperature).log_softmax(1)
            parts.append(reached + shares[:, :n_ending])
            if n_ending < shares.shape[1]:
                reached = reached + shares[:, n_ending:].logsumexp(1, keepdim=True)
        # Embeddings tell the unknown by their angle, and tables and pixels by their distance.
        cosines = nn.functional.normalize(features[:, : self.bearings.shape[1]]) @ self.bearings.T
        return torch.cat(parts, 1), (results[0][1] - (1 + 1e-4 - cosines).log() / 2).amax(1)


def tempered(densities: Tensor, temperature: Tensor | float) -> Tensor:
    """Log-odds against the best class. Features are not independent, and large leads are often wrong."""
    gaps = (densities.amax(-1, keepdim=True) - densities) / temperature
    return -DOUBT * (gaps / DOUBT).log1p()


def _woodbury(rows: Tensor) -> Tensor:
    """P with (I + rows' rows)^-1 = I - P' P."""
    factor = torch.linalg.cholesky((rows @ rows.T).double() + torch.eye(len(rows))).to(rows.dtype)
    return torch.linalg.solve_triangular(factor, rows, upper=False)


def _excess(own: Tensor, solved: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """P with C^-1 = S^-1 - P' P for each class, given own S^-1; and half the log of its gain in volume."""
    variances, axes = torch.linalg.eigh((solved @ own.mT).double())  # In units of S.
    gains = weights[:, None] * (variances - 1).clamp(min=0)
    factors = axes * (gains / (1 + gains) / variances.clamp(min=1)).sqrt()[:, None]
    return factors.mT.to(own.dtype) @ solved, gains.log1p().sum(1).to(own.dtype) / 2


def _dimensions(shared: Shared, prior_shares: Tensor) -> float:
    """The squared distance of a new sample from its class's true mean, for a spread of 1."""
    width = len(prior_shares)
    fitted = width - float(prior_shares.sum())
    if not shared.count:
        return width
    # Samples that the covariance was fitted to seem nearer than new ones will.
    return max(fitted / shared.trust / max(1 - fitted / shared.count, 0.1), 1.0)


def _reliability(lengths: Tensor, errors: Tensor) -> Tensor:
    """The share of each mean's offset that is real, from their squared lengths and expected errors."""
    real = (lengths.sum() / max(len(lengths) - 1, 1) - errors.mean()).clamp(min=0.1 * errors.mean())
    return real / (real + errors)
