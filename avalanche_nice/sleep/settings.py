"""The settings of a sleep phase."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from avalanche_nice.training.settings import Count, NonNegative, Positive, Whole, validated_setting

Number = TypeVar("Number")
# One number for all layers, one for each layer, or three: the first layer, those between, the output.
PerLayer = Annotated[
    Number | Annotated[Sequence[Number], Field(min_length=1)] | None,
    Field(description="one number, or a list of one for each layer"),
]
LayerNames = Annotated[
    Annotated[Sequence[str], Field(min_length=1)] | None,
    Field(description="a list of module names, such as ['fc1', 'fc2']"),
]
StimulusName = Literal["mean", "window", "active"]

# What a setting left at None stands for. Without `thresholds` the first table applies, with them the second.
RECALL: dict[str, float | Sequence[float]] = {
    "activity": 0.6,
    "depression": 1.0,
    "potentiation": 1.0,
    "kept_activity": 0.0,
}
PUBLISHED: dict[str, float | Sequence[float]] = {
    "decay": 0.999,
    "steepness": 1000.0,
    "scales": 1.0,
    "increase": 0.01,
    "decrease": 0.001,
}


@dataclass(frozen=True, kw_only=True)
class SleepSettings:
    """By default the network dreams of each class; `thresholds` selects the authors' rule.

    Args:
        layers: Names of the linear layers that sleep, ending at the output. By default, all trainable ones.
        steps: Length of the first phase: 300 dreams of each class, or 1,000 steps of the authors' rule.
        extra_steps: Steps added for each earlier episode.
        input_rate: The firing rate in Hz of a neuron with a typical input; a dream lasts 20 ms. In the
            authors' rule, an input of intensity 1 spikes with probability 0.002 * input_rate at each step.
        noise_modes: Default rule only. Directions of correlated noise that are kept beside the class means.
        activity: Default rule only. Share of the dreams in which a hidden neuron comes to fire.
        depression: Default rule only. Strength of a layer's plasticity; 0 leaves it alone.
        potentiation: Default rule only. Strength of the changes that raise a drive, relative to the others.
        kept_activity: Default rule only. Share of a layer's positive activations that a phase must leave.
        thresholds: The paper's thresholds, for weights scaled by the layer's largest activation. The
            settings below belong to this rule.
        stimulus: "mean" shows the whole mean input, "window" a random part of it at each step, and "active"
            every input that was ever active.
        window: The window's share of an image's side.
        decay: Share of its potential that a neuron keeps from one step to the next.
        steepness: How sharply plasticity ends at positive weights.
        scales: The paper's synaptic scaling factors.
        increase: Gain of a weight whose input spiked.
        decrease: Loss of every other weight.
    """

    layers: LayerNames = None
    steps: Count | None = None
    extra_steps: Whole = 0
    stimulus: StimulusName = "mean"
    window: Annotated[float, Field(gt=0, le=1, description="a share of the image's side")] = 0.4
    input_rate: Positive = 220.0
    noise_modes: Whole = 16
    decay: PerLayer[Annotated[float, Field(ge=0, lt=1)]] = None
    steepness: PerLayer[NonNegative] = None
    activity: PerLayer[Annotated[float, Field(gt=0, lt=1)]] = None
    depression: PerLayer[NonNegative] = None
    potentiation: PerLayer[NonNegative] = None
    kept_activity: PerLayer[Annotated[float, Field(ge=0, le=1)]] = None
    thresholds: PerLayer[Positive] = None
    scales: PerLayer[Positive] = None
    increase: PerLayer[NonNegative] = None
    decrease: PerLayer[NonNegative] = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = validated_setting(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)
        given = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        unread = (*RECALL, "noise_modes") if self.is_published else ("scales", "increase", "decrease")
        if refused := [name for name in given if name in unread]:
            remedy = "leave thresholds out" if self.is_published else "give thresholds too"
            raise ValueError(f"{refused[0]} would have no effect; {remedy}, or remove {refused[0]}.")
        # These only shape the authors' spike trains, and have no bearing on which rule was meant.
        ignored = [name for name in given if name in ("stimulus", "window", "decay", "steepness")]
        if ignored and not self.is_published:
            warnings.warn(f"Sleep's rule does not read {', '.join(ignored)}; leave that out.", stacklevel=4)

    @property
    def is_published(self) -> bool:
        return self.thresholds is not None

    def steps_after(self, episode: int) -> int:
        return (self.steps or (1000 if self.is_published else 300)) + episode * self.extra_steps

    def per_layer(self, n_layers: int) -> list[dict[str, float]]:
        """The values of the settings that apply, for each layer of a head."""
        columns = {}
        for name, default in self._defaults.items():
            value = getattr(self, name)
            columns[name] = _spread(name, default if value is None else value, n_layers)
        return [{name: column[k] for name, column in columns.items()} for k in range(n_layers)]

    @property
    def _defaults(self) -> dict[str, float | Sequence[float]]:
        return RECALL if self.thresholds is None else {**PUBLISHED, "thresholds": self.thresholds}


def _spread(name: str, value: float | Sequence[float], n_layers: int) -> list[float]:
    if not isinstance(value, Sequence):
        return [value] * n_layers
    if len(value) == n_layers:
        return list(value)
    if len(value) == 3:
        first, between, output = value
        return [output] if n_layers == 1 else [first, *[between] * (n_layers - 2), output]
    raise ValueError(
        f"{name} has {len(value)} values, but {n_layers} layer(s) sleep; give one number, one for each "
        "layer, or three (first layer, layers between, output layer)."
    )
