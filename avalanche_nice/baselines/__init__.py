"""Replay methods: x-DER, FDR and TAMiL, and Avalanche's own set up for a fair comparison."""

from avalanche_nice.baselines.agem import AGEM
from avalanche_nice.baselines.baseline import Naive
from avalanche_nice.baselines.der import DER
from avalanche_nice.baselines.er import ER
from avalanche_nice.baselines.fdr import FDR
from avalanche_nice.baselines.gdumb import GDumb
from avalanche_nice.baselines.icarl import ICaRL
from avalanche_nice.baselines.tamil import TAMiL
from avalanche_nice.baselines.views import ColourViews
from avalanche_nice.baselines.xder import XDER

__all__ = ["AGEM", "DER", "ER", "FDR", "XDER", "ColourViews", "GDumb", "ICaRL", "Naive", "TAMiL"]
