"""The experiments of the sleep paper. Each turns a `Study` into tables and one figure."""

from avalanche_nice.experiments.papers.sleep.case_study import case_study
from avalanche_nice.experiments.papers.sleep.correlations import class_correlations
from avalanche_nice.experiments.papers.sleep.degradation import noise_and_blur
from avalanche_nice.experiments.papers.sleep.forgetting import accuracy_by_phase, forward_transfer
from avalanche_nice.experiments.papers.sleep.patches import overlap_sweep, weight_spread
from avalanche_nice.experiments.papers.sleep.study import Finding, Study

__all__ = ["EXPERIMENTS", "Finding", "Study"]

EXPERIMENTS = {
    "phases": accuracy_by_phase,
    "transfer": forward_transfer,
    "overlap": overlap_sweep,
    "spread": weight_spread,
    "case-study": case_study,
    "correlations": class_correlations,
    "degradation": noise_and_blur,
}
