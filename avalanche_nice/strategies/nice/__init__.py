"""NICE in Avalanche: the strategy and its two plugins."""

from avalanche_nice.strategies.nice.plugins import AgingPlugin, ContextPlugin
from avalanche_nice.strategies.nice.strategy import NICE

__all__ = ["NICE", "AgingPlugin", "ContextPlugin"]
