"""Configs, runs, sweeps, tuning and reports."""

import warnings

# Avalanche imports qpsolvers for GEM, which no comparison here uses.
warnings.filterwarnings("ignore", "no QP solver found")


def show_warnings_briefly() -> None:
    """To a command's user, the source line behind a warning is noise."""
    warnings.formatwarning = lambda message, *origin, **line: f"warning: {message}\n"  # type: ignore[assignment]
