"""Continual learning strategies for Avalanche."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from avalanche_nice.baselines import FDR, XDER, TAMiL
    from avalanche_nice.serving.classifier import NICEClassifier
    from avalanche_nice.sleep import sleep_once
    from avalanche_nice.strategies.checkpoint import load_checkpoint, save_checkpoint
    from avalanche_nice.strategies.nice import NICE, AgingPlugin, ContextPlugin
    from avalanche_nice.strategies.sleep import Sleep, SleepPlugin
    from avalanche_nice.training.augmentation.pipeline import Augmentation

__version__ = "0.3.0"

__all__ = [
    "FDR",
    "NICE",
    "XDER",
    "AgingPlugin",
    "Augmentation",
    "ContextPlugin",
    "NICEClassifier",
    "Sleep",
    "SleepPlugin",
    "TAMiL",
    "load_checkpoint",
    "save_checkpoint",
    "sleep_once",
]

# Names are imported on first use, so that the command line starts without torch.
_HOMES = {
    "baselines": ("FDR", "XDER", "TAMiL"),
    "strategies.nice": ("NICE", "AgingPlugin", "ContextPlugin"),
    "serving.classifier": ("NICEClassifier",),
    "sleep": ("sleep_once",),
    "strategies.sleep": ("Sleep", "SleepPlugin"),
    "strategies.checkpoint": ("load_checkpoint", "save_checkpoint"),
    "training.augmentation.pipeline": ("Augmentation",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
