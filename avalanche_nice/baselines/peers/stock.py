"""Avalanche's nearest class mean, streaming LDA and FeCAM, fed from class statistics that merge exactly."""

import warnings
from typing import Annotated, Any

import torch
from avalanche.models import FeCAMClassifier, NCMClassifier
from avalanche.training import StreamingLDA
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import normalize as unit_length

from avalanche_nice.baselines.peers.head import Head, Scorer
from avalanche_nice.baselines.peers.strategy import Peer
from avalanche_nice.training.settings import NonNegative, Positive, checks_settings, validated_setting

_Share = Annotated[float, Field(gt=0, le=1)]


class NCM(Peer):
    """The nearest class mean. With `normalize`, nearness is the cosine."""

    @checks_settings
    def __init__(self, *, normalize: bool = True, **kwargs: Any) -> None:
        super().__init__(head=NCMHead(normalize), **kwargs)


class SLDA(Peer):
    """Streaming linear discriminant analysis (Hayes and Kanan, 2020): class means and one covariance.

    :param shrinkage: the share of the covariance that is replaced by its mean variance.
    :param normalize: scale each feature vector to length 1 first.
    """

    @checks_settings
    def __init__(self, *, shrinkage: float = 0.3, normalize: bool = True, **kwargs: Any) -> None:
        super().__init__(
            head=SLDAHead(validated_setting("shrinkage", shrinkage, _Share), normalize), **kwargs
        )


class FeCAM(Peer):
    """FeCAM (Goswami et al., 2023): the Mahalanobis distance under each class's own correlations.

    :param tukey: take the features' square roots first. A negative one keeps its sign.
    :param shrink1: how many mean variances are added to a covariance's diagonal.
    :param shrink2: how many mean covariances are added to its other entries.
    """

    @checks_settings
    def __init__(
        self, *, tukey: bool = True, shrink1: Positive = 1.0, shrink2: NonNegative = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(head=FeCAMHead(tukey, shrink1, shrink2), **kwargs)


class _MeansHead(Head):
    def _update(self, features: Tensor, rows: Tensor) -> None:
        features = self._transformed(features)
        counts, means = self._by_class("counts", rows[0]), self._by_class("means", features[0])
        for row in rows.unique().tolist():
            own, earlier = features[rows == row], int(counts[row])
            shift, total = own.mean(0) - means[row], earlier + len(own)
            # The scatter of two groups is that within each, plus that of their means (Chan et al., 1979).
            between = shift * (earlier * len(own) / total) ** 0.5
            self._add_scatter(row, torch.cat([own - own.mean(0), between[None]]))
            means[row] += shift * (len(own) / total)
            counts[row] = total

    def _transformed(self, features: Tensor) -> Tensor:
        return features

    def _add_scatter(self, row: int, deviations: Tensor) -> None:
        """The class's scatter matrix grows by `deviations.T @ deviations`."""


class NCMHead(_MeansHead):
    def __init__(self, normalize: bool) -> None:
        super().__init__()
        self.normalize = normalize

    def _transformed(self, features: Tensor) -> Tensor:
        # Avalanche's own scaling would divide a vector of zeros by its length.
        return unit_length(features) if self.normalize else features

    def _make_scorer(self) -> Scorer:
        means = self._transformed(self.statistics["means"])
        # Distances are computed from squared lengths, in which a large common offset would drown them.
        centre, classifier = means.mean(0), NCMClassifier(normalize=False)
        classifier.replace_class_means_dict(dict(enumerate(means - centre)))
        return lambda features: classifier(self._transformed(features) - centre)


class SLDAHead(_MeansHead):
    def __init__(self, shrinkage: float, normalize: bool) -> None:
        super().__init__()
        self.shrinkage, self.normalize = shrinkage, normalize

    def _transformed(self, features: Tensor) -> Tensor:
        return unit_length(features) if self.normalize else features

    def _add_scatter(self, row: int, deviations: Tensor) -> None:
        self.statistics["scatter"] = self.statistics.get("scatter", 0) + _triangle(deviations.T @ deviations)

    def _make_scorer(self) -> Scorer:
        means = self.statistics["means"]
        covariance = _symmetric(self.statistics["scatter"], means.shape[1]) / self.statistics["counts"].sum()
        # Avalanche shrinks toward the identity, which suits features whose mean variance is 1.
        centre, variance = means.mean(0), float(covariance.diagonal().mean()) or 1.0
        # It is built as a strategy that will never train, and warns of plugins and loggers.
        with warnings.catch_warnings(action="ignore"):
            lda = StreamingLDA(
                slda_model=nn.Identity(),
                criterion=nn.CrossEntropyLoss(),
                input_size=means.shape[1],
                num_classes=len(means),
                shrinkage_param=self.shrinkage,
                device=means.device,
            )
        lda.muK, lda.Sigma = (means - centre) / variance**0.5, covariance / variance
        return lambda features: lda.predict((self._transformed(features) - centre) / variance**0.5)


class FeCAMHead(_MeansHead):
    def __init__(self, tukey: bool, shrink1: float, shrink2: float) -> None:
        super().__init__()
        self.tukey, self.shrink1, self.shrink2 = tukey, shrink1, shrink2

    def _transformed(self, features: Tensor) -> Tensor:
        return features.sign() * features.abs().sqrt() if self.tukey else features

    def _add_scatter(self, row: int, deviations: Tensor) -> None:
        scatter = _triangle(deviations.T @ deviations)
        self._by_class("scatters", scatter)[row] += scatter

    def _make_scorer(self) -> Scorer:
        """The scores of Avalanche's classifier, which would invert every class's matrix for every batch."""
        means, inverses = unit_length(self.statistics["means"]), []
        rules = FeCAMClassifier(shrink1=self.shrink1, shrink2=self.shrink2)
        for scatter in self.statistics["scatters"]:
            # A correlation matrix is the same for any multiple of the covariance.
            (correlations,) = rules.apply_cov_transforms({0: _symmetric(scatter, means.shape[1])}).values()
            inverse = torch.linalg.inv_ex(correlations).inverse.contiguous()
            # A class of one sample has no correlations.
            inverses.append(inverse if inverse.isfinite().all() else torch.eye(len(inverse)).to(inverse))

        def scores(features: Tensor) -> Tensor:
            x = unit_length(self._transformed(features))
            pairs = zip((x - mean for mean in means), inverses, strict=True)
            return -torch.stack([(gaps @ inverse * gaps).sum(1) for gaps, inverse in pairs], 1)

        return scores


def _triangle(symmetric: Tensor) -> Tensor:
    rows, columns = torch.tril_indices(*symmetric.shape, device=symmetric.device)
    return symmetric[rows, columns]


def _symmetric(triangle: Tensor, size: int) -> Tensor:
    rows, columns = torch.tril_indices(size, size, device=triangle.device)
    matrix = triangle.new_empty(size, size)
    matrix[rows, columns] = matrix[columns, rows] = triangle
    return matrix
