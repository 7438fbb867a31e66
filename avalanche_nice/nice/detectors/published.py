"""The published detector, a chain of logistic regressions, and its alternatives (supplement, Table 6)."""

import inspect
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from avalanche_nice.nice.detectors.base import Detector, Episode
from avalanche_nice.nice.detectors.patterns import PatternDetector
from avalanche_nice.nice.network import Tap

# A forest can be certain, and the chain needs finite odds.
_LEAST_PROBABILITY = 1e-6


class ChainDetector(PatternDetector):
    """Link e tells episode e's patterns from all later ones, by the neurons in use at the end of e.

    :param classifier: a scikit-learn classifier. Each link is a copy of it.
    """

    def __init__(self, classifier: Any) -> None:
        from sklearn.base import clone  # The default detector does not wait for it.

        super().__init__()
        self.classifier = clone(classifier)
        # Links are fitted again after loading, and must come out the same.
        settings = self.classifier.get_params()
        unseeded = [name for name in settings if name.endswith("random_state") and settings[name] is None]
        self.classifier.set_params(**dict.fromkeys(unseeded, 0))
        if hasattr(self.classifier, "_validate_params"):
            # scikit-learn would wait until the first fit, which comes after two episodes.
            self.classifier._validate_params()

    @property
    def settings(self) -> dict[str, Any]:
        return _chosen_settings(self.classifier)

    def scorer(self) -> nn.Module:
        from sklearn.base import clone
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        patterns, known = self.patterns()
        links = []
        with warnings.catch_warnings():
            # The paper stops its solvers early on purpose.
            warnings.simplefilter("ignore", ConvergenceWarning)
            for index, own in enumerate(patterns[:-1]):
                x = torch.cat(patterns[index:])[:, known[index]].numpy()
                links.append(clone(self.classifier).fit(x, np.arange(len(x)) < len(own)))
        is_linear = type(self.classifier) is LogisticRegression
        odds = _linear_links(links, known) if is_linear else _FittedLinks(links, known)
        return nn.Sequential(self.binarizer(), odds, _Chain())


class HammingDetector(PatternDetector):
    """The episode with the nearest pattern, or with the least average distance to its patterns.

    A distance is the share of differing bits among the neurons that the episode knew.
    """

    def __init__(self, *, average: bool = False) -> None:
        super().__init__()
        self.average = average

    @property
    def settings(self) -> dict[str, Any]:
        return {"average": self.average}

    def scorer(self) -> nn.Module:
        return nn.Sequential(self.binarizer(), _Hamming(*self.patterns(), self.average))


class RandomDetector(Detector):
    """Chance: every answer is a fresh draw."""

    def __init__(self) -> None:
        self.n_episodes, self.seed, self.layer = 0, 0, ""

    def fit(self, episode: Episode) -> None:
        self.n_episodes += 1
        self.seed = int(torch.randint(2**31, (), generator=episode.generator))
        self.layer = episode.layers[0].name

    def taps(self) -> list[Tap]:
        """Read only for the size of the batch."""
        return [Tap(self.layer, torch.tensor([0]), nn.Identity())]

    def scorer(self) -> nn.Module:
        return _Draws(self.n_episodes, self.seed)

    @property
    def memory_bytes(self) -> int:
        return 0

    def state_dict(self) -> dict[str, Any]:
        return {"n_episodes": self.n_episodes, "seed": self.seed, "layer": self.layer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.n_episodes, self.seed, self.layer = state["n_episodes"], state["seed"], state["layer"]


def _chosen_settings(classifier: Any) -> dict[str, Any]:
    """Its kind, and its parts' plain settings. Defaults are left out, as they vary by version."""
    from sklearn.base import BaseEstimator

    parts = {"": classifier} | classifier.get_params()
    settings: dict[str, Any] = {}
    for prefix, part in parts.items():
        if isinstance(part, BaseEstimator):
            path = f"{prefix}__" * bool(prefix)
            settings[f"{path}classifier"] = type(part).__name__
            for name, default in inspect.signature(type(part)).parameters.items():
                value = getattr(part, name, None)
                if isinstance(value, int | float | str | tuple) and str(value) != str(default.default):
                    settings[path + name] = str(value)
    return settings


class _Chain(nn.Module):
    """From each link's log-odds: an episode is chosen if its link accepts and all earlier ones decline."""

    def forward(self, odds: Tensor) -> Tensor:
        pad = nn.functional.pad
        accepts = -nn.functional.softplus(-odds)
        return pad(accepts, (0, 1)) + pad((accepts - odds).cumsum(1), (1, 0))


def _linear_links(links: list[Any], known: Tensor) -> nn.Module:
    layer = nn.Linear(known.shape[1], len(links)).requires_grad_(False)
    layer.weight.zero_()
    for index, link in enumerate(links):
        layer.weight[index, known[index]] = torch.from_numpy(link.coef_[0]).float()
        layer.bias[index] = float(link.intercept_[0])
    return layer


class _FittedLinks(nn.Module):
    def __init__(self, links: list[Any], known: Tensor) -> None:
        super().__init__()
        self.links, self.known = links, known.numpy()

    def forward(self, bits: Tensor) -> Tensor:
        _refuse_export(f"A chain of {type(self.links[0]).__name__}")
        x = bits.cpu().float().numpy()
        odds = [_log_odds(link, x[:, known]) for link, known in zip(self.links, self.known, strict=False)]
        return torch.stack(odds, 1).to(bits)


def _log_odds(link: Any, x: np.ndarray) -> Tensor:
    if hasattr(link, "predict_proba"):
        return torch.from_numpy(link.predict_proba(x)[:, 1]).double().logit(_LEAST_PROBABILITY)
    if hasattr(link, "decision_function"):
        return torch.from_numpy(link.decision_function(x))
    return torch.from_numpy(link.predict(x)).double().logit(_LEAST_PROBABILITY)


class _Hamming(nn.Module):
    signs: Tensor
    ones: Tensor
    sizes: Tensor

    def __init__(self, patterns: list[Tensor], known: Tensor, average: bool) -> None:
        super().__init__()
        if average:
            patterns = [own.mean(0, keepdim=True) for own in patterns]
        self.counts = [len(own) for own in patterns]
        # For a bit b and a stored value p, |b - p| = b (1 - 2p) + p.
        signs = [(1 - 2 * own) * mask for own, mask in zip(patterns, known, strict=True)]
        self.register_buffer("signs", torch.cat(signs))
        self.register_buffer("ones", torch.cat(patterns).sum(1))
        self.register_buffer("sizes", known.sum(1).float())

    def forward(self, bits: Tensor) -> Tensor:
        _refuse_export("A Hamming detector")
        distances = nn.functional.linear(bits, self.signs, self.ones).split(self.counts, 1)
        shares = torch.stack([each.amin(1) for each in distances], 1) / self.sizes
        return (-shares * self.sizes[0]).log_softmax(1)


class _Draws(nn.Module):
    def __init__(self, n_episodes: int, seed: int) -> None:
        super().__init__()
        self.n_episodes, self.generator = n_episodes, np.random.default_rng(seed)

    def forward(self, features: list[Tensor]) -> Tensor:
        _refuse_export("The random detector")
        draws = self.generator.random((len(features[0]), self.n_episodes))
        return torch.from_numpy(draws).to(features[0]).log_softmax(1)


def _refuse_export(name: str) -> None:
    if torch.compiler.is_exporting():
        raise ValueError(f'{name} cannot be exported; train with detector="gaussian" or "logistic".')
