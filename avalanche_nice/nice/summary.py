"""How a network's neurons and weights are allotted."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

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
class FrontSummary:
    """The trainable part of a model that cannot be split into neurons."""

    parts: tuple[str, ...]
    weights: int
    state: str

    def __str__(self) -> str:
        return f"front ({self.state}): {self.weights:,} weights in {', '.join(self.parts)}"


@dataclass(frozen=True)
class Summary:
    """Weights are counted as in the supplement's Table 3: no biases, norms or front."""

    layers: tuple[LayerSummary, ...]
    live_weights: int
    dense_weights: int
    memory_bytes: int = 0  # All that is saved about past data.
    prediction_bytes: int = 0  # What prediction builds from that and the model, and holds.
    front: FrontSummary | None = None
    frozen_weights: int = 0  # Those without `requires_grad`.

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
        frozen = self.frozen_weights and f"frozen by requires_grad: {self.frozen_weights:,} weights"
        return "\n".join(
            [
                *(str(part) for part in (frozen, self.front) if part),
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
        patterns, pattern_of_row = each.allowed(network.ages, network.shared)
        live += int(patterns.sum(1)[pattern_of_row].sum()) * each.module.weight[0, 0].numel()
    dense = sum(each.module.weight.numel() for each in graph.weighted)
    frozen = sum(weight.numel() for weight in network.model.parameters() if not weight.requires_grad)
    return Summary(tuple(layers), live + uncut, dense + uncut, memory_bytes, 0, _front_of(network), frozen)


def _front_of(network: AgedNetwork) -> FrontSummary | None:
    if not (weights := set(network.graph.front_weights)):
        return None
    state = "trained in episode 1, now fixed" if network.has_trained_front else "fixed as it was given"
    parts = tuple(_parts_with(weights, network.model, {each.module for each in network.graph.parametric}))
    count = sum(weight.numel() for weight in weights)
    return FrontSummary(parts, count, "learns in episode 1" if network.front_learns else state)


def _parts_with(weights: set[Tensor], module: nn.Module, layers: set[nn.Module]) -> Iterator[str]:
    """The names of the largest parts that hold some of `weights` and none of `layers`."""
    yield from (name for name, weight in module.named_parameters(recurse=False) if weight in weights)
    for name, child in module.named_children():
        if not layers.isdisjoint(child.modules()):
            yield from (f"{name}.{inner}" for inner in _parts_with(weights, child, layers))
        elif not weights.isdisjoint(child.parameters()):
            yield name
