"""Sleep: after awake training, the network runs as spiking neurons under a local plasticity rule."""

from avalanche_nice.sleep.conversion import LayerReport, sleep_once
from avalanche_nice.sleep.settings import SleepSettings

__all__ = ["LayerReport", "SleepSettings", "sleep_once"]
