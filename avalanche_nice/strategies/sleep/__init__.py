"""Sleep in Avalanche: the strategy and its plugin."""

from avalanche_nice.strategies.sleep.plugin import SleepPlugin
from avalanche_nice.strategies.sleep.strategy import Sleep

__all__ = ["Sleep", "SleepPlugin"]
