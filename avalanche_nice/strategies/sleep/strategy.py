"""The Sleep strategy: ordinary training, with a spiking phase after it (Krishnan and others, 2019)."""

from collections.abc import Sequence
from typing import Any

from avalanche.core import BasePlugin

from avalanche_nice.sleep.settings import PerLayer, SleepSettings, StimulusName
from avalanche_nice.strategies.base import Strategy
from avalanche_nice.strategies.sleep.plugin import SleepPlugin


class Sleep(Strategy):
    """Fine-tuning plus a `SleepPlugin`, which is `self.sleep_plugin`.

    `SleepPlugin` and `SleepSettings` describe the keywords below; the others are Avalanche's usual ones.
    """

    def __init__(
        self,
        *,
        when: str = "each",
        layers: Sequence[str] | None = None,
        steps: int | None = None,
        extra_steps: int = SleepSettings.extra_steps,
        stimulus: StimulusName = SleepSettings.stimulus,
        window: float = SleepSettings.window,
        input_rate: float = SleepSettings.input_rate,
        noise_modes: int = SleepSettings.noise_modes,
        decay: PerLayer[float] = None,
        steepness: PerLayer[float] = None,
        activity: PerLayer[float] = None,
        depression: PerLayer[float] = None,
        potentiation: PerLayer[float] = None,
        kept_activity: PerLayer[float] = None,
        thresholds: PerLayer[float] = None,
        scales: PerLayer[float] = None,
        increase: PerLayer[float] = None,
        decrease: PerLayer[float] = None,
        plugins: Sequence[BasePlugin] | None = None,
        **kwargs: Any,
    ) -> None:
        if any(isinstance(plugin, SleepPlugin) for plugin in plugins or ()):
            raise ValueError(
                "Sleep has its own SleepPlugin; give the settings to Sleep and remove the plugin."
            )
        self.sleep_plugin = SleepPlugin(
            when=when,
            layers=layers,
            steps=steps,
            extra_steps=extra_steps,
            stimulus=stimulus,
            window=window,
            input_rate=input_rate,
            noise_modes=noise_modes,
            decay=decay,
            steepness=steepness,
            activity=activity,
            depression=depression,
            potentiation=potentiation,
            kept_activity=kept_activity,
            thresholds=thresholds,
            scales=scales,
            increase=increase,
            decrease=decrease,
        )
        # Last, so that the user's plugins see the awake network at the end of an episode.
        super().__init__(plugins=[*(plugins or ()), self.sleep_plugin], **kwargs)
