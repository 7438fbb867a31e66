"""The Sleep strategy: ordinary training, with a spiking phase after it (Krishnan and others, 2019)."""

from collections.abc import Sequence
from typing import Any

from avalanche_nice.sleep.settings import PerLayer, SleepSettings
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
        steps: int = SleepSettings.steps,
        extra_steps: int = SleepSettings.extra_steps,
        stimulus: str = SleepSettings.stimulus,
        window: float = SleepSettings.window,
        input_rate: float = SleepSettings.input_rate,
        decay: PerLayer | None = None,
        steepness: PerLayer | None = None,
        activity: PerLayer | None = None,
        depression: PerLayer | None = None,
        potentiation: PerLayer | None = None,
        kept_activity: PerLayer | None = None,
        thresholds: PerLayer | None = None,
        scales: PerLayer | None = None,
        increase: PerLayer | None = None,
        decrease: PerLayer | None = None,
        plugins: Sequence[Any] | None = None,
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
