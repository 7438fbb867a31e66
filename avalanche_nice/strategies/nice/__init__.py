"""NICE in Avalanche: the strategy and its two plugins."""

from avalanche_nice.strategies.nice.aging import AgingPlugin
from avalanche_nice.strategies.nice.context import ContextPlugin
from avalanche_nice.strategies.nice.strategy import NICE

__all__ = ["NICE", "AgingPlugin", "ContextPlugin"]
