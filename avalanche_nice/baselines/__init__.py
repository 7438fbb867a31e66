"""The replay methods and the peers: ours, and Avalanche's own set up for a fair comparison."""

from avalanche_nice.baselines.ours.fdr import FDR
from avalanche_nice.baselines.ours.tamil import TAMiL
from avalanche_nice.baselines.ours.views import ColourViews
from avalanche_nice.baselines.ours.xder import XDER
from avalanche_nice.baselines.peers.ranpac import RanPAC
from avalanche_nice.baselines.peers.stock import NCM, SLDA, FeCAM
from avalanche_nice.baselines.stock.agem import AGEM
from avalanche_nice.baselines.stock.baseline import Naive
from avalanche_nice.baselines.stock.der import DER
from avalanche_nice.baselines.stock.er import ER
from avalanche_nice.baselines.stock.gdumb import GDumb
from avalanche_nice.baselines.stock.icarl import ICaRL

__all__ = [
    "AGEM",
    "DER",
    "ER",
    "FDR",
    "NCM",
    "SLDA",
    "XDER",
    "ColourViews",
    "FeCAM",
    "GDumb",
    "ICaRL",
    "Naive",
    "RanPAC",
    "TAMiL",
]

# The names by which configs and commands know the baselines, and their own default training settings.
BASELINES: dict[str, type] = {
    "xder": XDER,
    "fdr": FDR,
    "tamil": TAMiL,
    "er": ER,
    "der": DER,
    "gdumb": GDumb,
    "agem": AGEM,
    "icarl": ICaRL,
    "ncm": NCM,
    "slda": SLDA,
    "fecam": FeCAM,
    "ranpac": RanPAC,
    "naive": Naive,
    "joint": Naive,
}
OWN_DEFAULTS: dict[str, dict[str, object]] = {"gdumb": {"epochs": 500}}
