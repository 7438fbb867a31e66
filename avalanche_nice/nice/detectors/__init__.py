"""Context detectors."""

from typing import Any

from avalanche_nice.nice.detectors.base import Detector, Episode
from avalanche_nice.nice.detectors.published import ChainDetector

__all__ = ["Detector", "Episode", "make_detector"]

DEFAULT_DETECTOR = "logistic"


def make_detector(detector: Any, options: dict[str, Any] | None = None) -> Detector:
    if isinstance(detector, Detector):
        return detector
    if detector != "logistic":
        raise ValueError(f"detector={detector!r} is unknown; use logistic.")
    return ChainDetector(**(options or {}))
