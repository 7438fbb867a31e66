"""How a network's neurons and weights are allotted."""

from dataclasses import dataclass

from avalanche_nice.neurons.operations import PerChannel
from avalanche_nice.nice.network import NEVER, AgedNetwork


@dataclass(frozen=True)
class LayerSummary:
    name: str
    spare: int
    learning: int
    by_episode: tuple[int, ...]  # The mature neurons of each finished episode.

    @property
    def mature(self) -> int:
        return sum(self.by_episode)

    @property
    def width(self) -> int:
        return self.spare + self.learning + self.mature


@dataclass(frozen=True)
class Summary:
    """Weights are counted as in the supplement's Table 3: no biases, norms or frozen front."""

    layers: tuple[LayerSummary, ...]
    live_weights: int
    dense_weights: int
    memory_bytes: int = 0  # All that is saved about past data.
    prediction_bytes: int = 0  # What prediction builds from that and the model, and holds.

    @property
    def capacity_left(self) -> float:
        """The share of hidden neurons that is spare."""
        hidden = self.layers[:-1]
        return sum(layer.spare for layer in hidden) / max(sum(layer.width for layer in hidden), 1)

    def as_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {
            "NICE/live_weights": self.live_weights,
            "NICE/memory_bytes": self.memory_bytes,
        }
        for layer in self.layers:
            metrics[f"Neurons/{layer.name}/spare"] = layer.spare
            metrics[f"Neurons/{layer.name}/newest"] = layer.by_episode[-1]
            metrics[f"Neurons/{layer.name}/older"] = layer.mature - layer.by_episode[-1]
        return metrics

    def __str__(self) -> str:
        indent = max(len(layer.name) for layer in self.layers)
        rows = [
            f"{layer.name:<{indent}} {layer.width:>7} {layer.spare:>7} {layer.learning:>8}  "
            + " ".join(f"{count:>4}" for count in layer.by_episode)
            for layer in self.layers
        ]
        return "\n".join(
            [
                f"{'layer':<{indent}} neurons   spare learning  mature, by episode",
                *rows,
                f"capacity left: {self.capacity_left:.0%} of hidden neurons",
                f"live weights: {self.live_weights:,} of {self.dense_weights:,}",
                f"memory: {self.memory_bytes:,} bytes",
                f"held for prediction: {self.prediction_bytes:,} bytes",
            ]
        )


def summarise(network: AgedNetwork, finished_episodes: int, memory_bytes: int = 0) -> Summary:
    layers = []
    for layer in network.layers(finished_episodes):
        if layer.role != "input":
            counts = (
                layer.episodes[layer.episodes != NEVER].bincount(minlength=finished_episodes + 2).tolist()
            )
            spare = layer.shape[0] - sum(counts)
            layers.append(LayerSummary(layer.name, spare, counts[-1], tuple(counts[1:-1])))
    graph = network.graph
    depthwise = [each for each in graph.parametric if isinstance(each, PerChannel) and each.is_convolution]
    uncut = sum(each.module.weight.numel() for each in depthwise)
    live = 0
    for each in graph.weighted:
        patterns, pattern_of_row = each.allowed(network.ages)
        live += int(patterns.sum(1)[pattern_of_row].sum()) * each.module.weight[0, 0].numel()
    dense = sum(each.module.weight.numel() for each in graph.weighted)
    return Summary(tuple(layers), live + uncut, dense + uncut, memory_bytes)
