"""NICE: Neurogenesis Inspired Contextual Encoding (Gurbuz, Moorman and Dovrolis, CVPR 2024)."""

from avalanche_nice.nice.aging import AgingPlugin
from avalanche_nice.nice.context import ContextPlugin
from avalanche_nice.nice.network import count_neurons
from avalanche_nice.nice.strategy import NICE

__all__ = ["NICE", "AgingPlugin", "ContextPlugin", "count_neurons"]
