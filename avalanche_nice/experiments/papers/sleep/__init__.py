"""The experiments of the sleep paper. Each turns a `Study` into tables and one figure."""

from pathlib import Path

from avalanche_nice.experiments.papers.sleep.case_study import case_study
from avalanche_nice.experiments.papers.sleep.correlations import class_correlations
from avalanche_nice.experiments.papers.sleep.degradation import noise_and_blur
from avalanche_nice.experiments.papers.sleep.forgetting import accuracy_by_phase, forward_transfer
from avalanche_nice.experiments.papers.sleep.patches import overlap_sweep, weight_spread
from avalanche_nice.experiments.papers.sleep.study import Finding, Study
from avalanche_nice.experiments.reporting.figures import save
from avalanche_nice.experiments.running.folder import spreadsheet_csv, write_text

__all__ = ["EXPERIMENTS", "Finding", "Study", "write_finding"]

EXPERIMENTS = {
    "phases": accuracy_by_phase,
    "transfer": forward_transfer,
    "overlap": overlap_sweep,
    "spread": weight_spread,
    "case-study": case_study,
    "correlations": class_correlations,
    "degradation": noise_and_blur,
}


def write_finding(finding: Finding, out: Path) -> None:
    for name, table in {"summary": finding.summary.reset_index(), **finding.tables}.items():
        write_text(out / f"{name}.csv", spreadsheet_csv(table))
    save(finding.figure, out / "figure.png")
