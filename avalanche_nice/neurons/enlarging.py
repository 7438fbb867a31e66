"""Making a model wider or deeper without changing what its used neurons compute (supplement A.6)."""

import torch
from torch import Tensor, nn

from avalanche_nice.neurons.catalogue import UnsupportedModelError
from avalanche_nice.neurons.graph import NeuronGraph
from avalanche_nice.neurons.operations import Weighted
from avalanche_nice.neurons.parts import Operation
from avalanche_nice.neurons.resizing import NEW, resize


class DeeperHead(nn.Module):
    """An output layer that reads the `direct` features and a new hidden layer on all features."""

    direct: Tensor

    def __init__(self, output: nn.Linear, direct: Tensor, units: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(output.in_features, units).to(output.weight)
        self.output: nn.Module = output
        self.register_buffer("direct", direct.to(output.weight.device))

    def forward(self, features: Tensor) -> Tensor:
        hidden = torch.relu(self.hidden(features))
        if len(self.direct):
            hidden = torch.cat([features.index_select(1, self.direct), hidden], 1)
        return self.output(hidden)


def family_of(graph: NeuronGraph, layer: Weighted) -> int:
    return int(graph.families[layer.labels[0]])


def head_of(graph: NeuronGraph) -> Weighted:
    outputs = graph.mask_of([graph.output.labels])
    return [layer for layer in graph.weighted if outputs[layer.labels].any()][-1]


def widen(graph: NeuronGraph, extra: dict[str, int], protected: Tensor) -> None:
    """Append neurons to the named layers and to all that are tied to them, in place.

    The `protected` neurons get zero weights from the new ones. `graph` is out of date afterwards.
    """
    by_family = {
        family_of(graph, layer): extra[layer.name] for layer in graph.weighted if layer.name in extra
    }
    origins: dict[Operation, Tensor] = {}
    for operation in graph.operations:
        count = by_family.get(family_of(graph, operation), 0) if isinstance(operation, Weighted) else 0
        origins[operation] = operation.widen([origins[each] for each in operation.inputs], count, protected)


def deepen(model: nn.Module, graph: NeuronGraph, units: int, protected: Tensor) -> None:
    """Replace the head with a `DeeperHead`; only `protected` features keep their direct connections."""
    head = head_of(graph)
    if not isinstance(head.module, nn.Linear):
        raise UnsupportedModelError(f"Depth is added before a linear head, and '{head.name}' is not one.")
    direct = protected[head.inputs[0].labels].nonzero()[:, 0]
    deeper = DeeperHead(head.module, direct, units)
    head.module.weight.data = head.module.weight.data[:, direct]
    columns = torch.cat([direct, torch.full((units,), NEW)])
    resize(head.module, torch.arange(head.shape[0]), columns, protected[head.labels].nonzero()[:, 0])
    model.set_submodule(head.name, deeper)
