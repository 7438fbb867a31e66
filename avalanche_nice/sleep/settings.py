"""The settings of a sleep phase."""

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
CALIBRATED: dict[str, float | Sequence[float]] = {
    "decay": (0.95, 0.98, 0.67),
    "steepness": 20.0,
    "activity": (0.17, 0.08, 0.23),
    "depression": (2.9, 1.7, 0.45),
    "potentiation": (0.12, 0.035, 0.3),
    "kept_activity": (0.5, 0.0, 0.0),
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
    """By default each layer's constants are calibrated; `thresholds` selects the published, fixed ones.

    Args:
        layers: Names of the linear layers that sleep, ending at the output. By default, all trainable ones.
        steps: Length of the first sleep phase.
        extra_steps: Steps added for each earlier episode.
        stimulus: "mean" shows the whole mean input, "window" a random part of it at each step, and "active"
            every input that was ever active.
        window: The window's share of an image's side.
        input_rate: An input of intensity 1 spikes with probability 0.002 * input_rate at each step.
        decay: Share of its potential that a neuron keeps from one step to the next.
        steepness: How sharply plasticity ends at positive weights; calibrated, in units of the layer's
            root mean square weight.
        activity: Calibrated only. Share of the freely running potentials that lie above the threshold.
        depression: Calibrated only. Drive that a neuron loses over the phase if it fires in that share of
            the steps, in standard deviations of the layer's drive.
        potentiation: Calibrated only. Gain of the inputs that spiked, relative to the loss of the others.
        kept_activity: Calibrated only. Share of a layer's positive activations, on real inputs, that a phase
            must leave; its change is scaled down to that end.
        thresholds: The paper's thresholds, for weights scaled by the layer's largest activation.
        scales: With `thresholds` only. The paper's synaptic scaling factors.
        increase: With `thresholds` only. Gain of a weight whose input spiked.
        decrease: With `thresholds` only. Loss of every other weight.
    """

    layers: LayerNames = None
    steps: Count = 1000
    extra_steps: Whole = 0
    stimulus: StimulusName = "mean"
    window: Annotated[float, Field(gt=0, le=1, description="a share of the image's side")] = 0.4
    input_rate: Positive = 220.0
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
        for name in sorted((CALIBRATED.keys() | PUBLISHED.keys()) - self._defaults.keys()):
            if getattr(self, name) is not None:
                remedy = "give thresholds too" if self.is_calibrated else "leave thresholds out"
                raise ValueError(f"{name} would have no effect; {remedy}, or remove {name}.")

    @property
    def is_calibrated(self) -> bool:
        return self.thresholds is None

    def per_layer(self, n_layers: int) -> list[dict[str, float]]:
        """The values of the settings that apply, for each layer of a head."""
        columns = {}
        for name, default in self._defaults.items():
            value = getattr(self, name)
            columns[name] = _spread(name, default if value is None else value, n_layers)
        return [{name: column[k] for name, column in columns.items()} for k in range(n_layers)]

    @property
    def _defaults(self) -> dict[str, float | Sequence[float]]:
        return CALIBRATED if self.thresholds is None else {**PUBLISHED, "thresholds": self.thresholds}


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
