"""Reading the Gaussians of checkpoint format 1, which had no counts and no shared covariance of their own."""

from typing import Any

import torch

from avalanche_nice.nice.detectors.calibration import Belief
from avalanche_nice.nice.detectors.packing import restored
from avalanche_nice.nice.detectors.records import Records, usable_spreads
from avalanche_nice.nice.detectors.shared import Shared
from avalanche_nice.nice.detectors.views import View

_SAMPLES_PER_LOADING = 8
_LOGIT_WEIGHT = 0.25
# There are no samples to set the temperature with, and wide records were found to act like this many.
_INDEPENDENT_FEATURES = 200
# Format 1 took the loadings on trust. With these two, its files answer as well as they did.
_SAMPLES_PER_FEATURE = 50
_RESIDUAL_SHARE = 0.25


def from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Means and loadings stay as they are. The classes' residual variances become the shared diagonal."""
    width = sum(View.restore(stored).width for stored in state["layers"])
    old = {stored["label"]: stored for classes in state["episodes"] for stored in classes}
    records = Records({label: _record(stored, width) for label, stored in old.items()})
    if old:
        moments = records.moments
        rests = torch.tensor([float(stored["residual"]) for stored in old.values()]) / usable_spreads(moments)
        has_loadings = any(len(stored["loadings"]["levels"]) for stored in old.values())
        count = max(float((moments[:, 0] - 1).sum()), _SAMPLES_PER_FEATURE * width * has_loadings)
        shared = Shared(count, torch.zeros(0, width), _RESIDUAL_SHARE * rests.mean().expand(width))
        records.shared = shared.store(width + 8, torch.Generator())
    return {
        "views": [state["layers"]] if old else [],
        "records": records.state_dict(),
        "belief": Belief.first(min(width, _INDEPENDENT_FEATURES)).table,
        "logit_weights": torch.full((len(state["episodes"]),), _LOGIT_WEIGHT, dtype=torch.bfloat16),
    }


def _record(stored: dict[str, Any], width: int) -> dict[str, Any]:
    """The count is the least that these loadings, or a mean of so many bits, needed."""
    loadings = restored(stored["loadings"], width)
    count = max(stored["mean"]["bits"], _SAMPLES_PER_LOADING * len(loadings))
    spread = float(loadings.square().sum() / width + stored["residual"])
    moments = torch.tensor([count, spread])
    return {"width": width, "moments": moments, "mean": stored["mean"], "directions": [stored["loadings"]]}
