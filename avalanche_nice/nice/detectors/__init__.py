"""Decision rules: our Gaussians, and the context detectors that guess the episode of an input."""

import copy
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

from avalanche_nice.nice.detectors.base import DecisionRule, Detector, Episode
from avalanche_nice.nice.detectors.gaussian import GaussianDetector
from avalanche_nice.nice.detectors.published import ChainDetector, HammingDetector, RandomDetector

__all__ = [
    "DEFAULT_DETECTOR",
    "DETECTORS",
    "DecisionRule",
    "Detector",
    "Episode",
    "GaussianDetector",
    "make_detector",
]

DEFAULT_DETECTOR = "gaussian"


def _logistic_regression(C: float, **options: Any) -> Any:
    """The paper gives C, which scikit-learn 1.10 replaces with its inverse."""
    from sklearn.linear_model import LogisticRegression

    if not C > 0:
        raise ValueError(f"the 'C' parameter must be above 0, not {C}")
    strength = {"alpha": 1 / C} if "alpha" in LogisticRegression().get_params() else {"C": C}
    return LogisticRegression(**strength | options)


def _chain_of(kind: Callable[..., Any] | str, **defaults: Any) -> Callable[..., Detector]:
    """scikit-learn takes a second to import, so a class of its comes by name."""
    return lambda **options: ChainDetector(
        (pkgutil.resolve_name(kind) if isinstance(kind, str) else kind)(**defaults | options)
    )


DETECTORS: dict[str, Callable[..., DecisionRule]] = {
    "gaussian": GaussianDetector,
    "logistic": _chain_of(_logistic_regression, C=0.4, max_iter=50),
    "mlp": _chain_of("sklearn.neural_network:MLPClassifier", hidden_layer_sizes=(100,)),
    "forest": _chain_of("sklearn.ensemble:RandomForestClassifier", n_estimators=100),
    "nearest-hamming": HammingDetector,
    "average-hamming": partial(HammingDetector, average=True),
    "random": RandomDetector,
}


def make_detector(detector: Any, options: dict[str, Any] | None = None) -> DecisionRule:
    """A new detector from a name with its options, a scikit-learn classifier, or a `Detector` to copy."""
    if isinstance(detector, str) and detector in DETECTORS:
        try:
            return DETECTORS[detector](**(options or {}))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"detector_options={options} do not suit detector={detector!r}: {error}"
            ) from error
    from sklearn.base import BaseEstimator, is_classifier

    is_chain_link = isinstance(detector, BaseEstimator) and is_classifier(detector)
    if not is_chain_link and not isinstance(detector, DecisionRule):
        raise ValueError(
            f"detector={detector!r} is unknown; use one of {', '.join(DETECTORS)}, "
            "a scikit-learn classifier object or a Detector."
        )
    if options:
        raise ValueError("detector_options are for a detector given by name; set them on the object instead.")
    return ChainDetector(detector) if is_chain_link else copy.deepcopy(detector)
