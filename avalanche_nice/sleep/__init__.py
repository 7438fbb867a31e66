"""Sleep: after awake training, the network runs as spiking neurons under a local plasticity rule."""

from avalanche_nice.sleep.conversion import LayerReport, sleep_once
from avalanche_nice.sleep.plugin import SleepPlugin
from avalanche_nice.sleep.settings import SleepSettings
from avalanche_nice.sleep.strategy import Sleep

__all__ = ["LayerReport", "Sleep", "SleepPlugin", "SleepSettings", "sleep_once"]
