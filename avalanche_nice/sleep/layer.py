"""A layer as arrays, and the limit on how far one sleep phase may silence it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_UNDONE_SHARES = np.linspace(0, 1, 65)


@dataclass
class LayerArrays:
    """A linear layer in float32. The next one reads `gain * relu(weights @ x + bias)`."""

    weights: np.ndarray
    bias: np.ndarray | None = None
    gain: float = 1.0

    def drive(self, x: np.ndarray) -> np.ndarray:
        return x @ self.weights.T + (0 if self.bias is None else self.bias)


def keep_activity(
    layers: Sequence[LayerArrays], awake: Sequence[LayerArrays], probe: np.ndarray, shares: Sequence[float]
) -> None:
    """Undo as little of each layer's change as keeps its share of the positive drives on `probe`.

    Depression is sized by the spread of the spikes' drive. Real inputs that vary little around a large mean
    have a far smaller spread, and the same depression would switch every neuron off.
    """
    x = probe.astype(np.float64)
    for k, (layer, earlier, share) in enumerate(zip(layers, awake, shares, strict=True)):
        if share:
            before, after = earlier.drive(x), layer.drive(x)
            wanted = share * (before > 0).sum()
            undone = next(
                (u for u in _UNDONE_SHARES if ((1 - u) * after + u * before > 0).sum() >= wanted), 0
            )
            for now, then in ((layer.weights, earlier.weights), (layer.bias, earlier.bias)):
                if undone and now is not None:
                    now += np.float32(undone) * (then - now)
        if not any(shares[k + 1 :]):
            break
        x = layer.gain * np.maximum(layer.drive(x), 0)
