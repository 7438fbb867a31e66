"""Configs, runs, sweeps, tuning and reports."""

import warnings

# Avalanche imports qpsolvers for GEM, which no comparison here uses.
warnings.filterwarnings("ignore", "no QP solver found")
