"""Two ways to a layer's constants: the paper's fixed ones, and calibration on the layer's own input."""

from collections.abc import Sequence

import numpy as np

from avalanche_nice.sleep.kernel import Rule, Spikes, SpikingLayer

CALIBRATION_STEPS = 96
# A spike resets the potential to 0, so the threshold must lie above 0: by this many standard deviations.
LOWEST_THRESHOLD = 0.35
# The part of an output neuron's depression that its bias takes, if it has one.
BIAS_SHARE = 0.5

SILENT = Rule(threshold=np.inf, decay=0.0, increase=0.0, decrease=0.0, steepness=0.0)


def published_rules(
    weights: Sequence[np.ndarray], peaks: Sequence[float], values: Sequence[dict[str, float]]
) -> list[Rule]:
    """Scale each layer by its largest weight or activation (`peaks`), as in the authors' code.

    Dividing the threshold by the layer's factor gives the same spikes as multiplying its input.
    """
    rules, previous = [], 1.0
    for matrix, peak, value in zip(weights, peaks, values, strict=True):
        largest = max(float(matrix.max()), peak)
        if largest <= 0:
            rules.append(SILENT)
            continue
        previous = largest / previous
        threshold = value["thresholds"] * previous / value["scales"]
        rules.append(
            Rule(threshold, value["decay"], value["increase"], value["decrease"], value["steepness"])
        )
    return rules


class Calibration:
    """Derives one layer's constants from its potentials, so that no setting depends on their units."""

    def __init__(self, layer: SpikingLayer, values: dict[str, float], steps: int, adapts_bias: bool) -> None:
        self.layer = layer
        self.values = values
        self.steps = steps
        self.bias_share = BIAS_SHARE if adapts_bias else 0.0
        self.weight_size = float(np.sqrt(np.square(layer.weights).mean()))
        # Measured once: the weights that sleep makes larger must not make its own steps larger.
        self._drive_spread: float | None = None

    def next_rule(self, inputs: Spikes) -> Rule:
        """Set the threshold anew, and raise the layer's currents if it could not fire otherwise."""
        decay, activity = self.values["decay"], self.values["activity"]
        potentials = self.layer.free_potentials(inputs, decay, CALIBRATION_STEPS)
        spread = float(potentials.std())
        if not (spread > 0 and inputs.per_step > 0 and self.weight_size > 0):
            return SILENT
        level = float(np.quantile(potentials, 1 - activity))
        threshold = max(level, LOWEST_THRESHOLD * spread)
        self.layer.currents += (threshold - level) * (1 - decay)

        if self._drive_spread is None:
            self._drive_spread = spread * (1 - decay) ** 0.5
        loss = self.values["depression"] * self._drive_spread / (activity * self.steps)
        decrease = (1 - self.bias_share) * loss / inputs.per_step
        rates = np.bincount(inputs.neurons) / inputs.steps
        typical_rate = float(np.square(rates).sum()) / inputs.per_step
        increase = self.values["potentiation"] * decrease * (1 - typical_rate) / typical_rate
        steepness = self.values["steepness"] / self.weight_size
        return Rule(threshold, decay, increase, decrease, steepness, self.bias_share * loss)
