"""A model's neurons: its operations, its layers, and which neurons must age together."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor, fx, nn

from avalanche_nice.neurons.catalogue import (
    NEEDS_HEAD,
    Kind,
    UnsupportedModelError,
    UntraceableError,
    module_of,
    refusal,
    short_name,
)
from avalanche_nice.neurons.labelling import Labeller
from avalanche_nice.neurons.operations import (
    Channelwise,
    Combine,
    Inlet,
    Parametric,
    PerChannel,
    Weighted,
)
from avalanche_nice.neurons.parts import INPUT, Operation
from avalanche_nice.neurons.tracing import trace, with_sources
from avalanche_nice.training.checks import evaluating
from avalanche_nice.training.randomness import preserved_randomness

FRONT, OUTPUT = "front", "output"
_PROBE_BATCH = 3

Role = Literal["input", "hidden", "output"]


@dataclass(frozen=True, eq=False)
class Recording:
    """Where a layer's activations are read. `needs_relu` if no activation function of its own follows it."""

    name: str
    role: Role
    operation: Operation
    needs_relu: bool = False


class NeuronGraph:
    """The analysis of one model for one input shape.

    A vector over neurons has one more entry at its end, which the label INPUT (-1) indexes.
    The *front* computes what the neurons read. It holds what the user has frozen, and the smallest part
    that cannot be split into neurons, whose trainable parameters are `front_weights`.
    `cut` is traced in place of the model; see `watching.cuts_of`.
    """

    def __init__(self, model: nn.Module, example: Tensor, cut: nn.Sequential | None = None) -> None:
        names = {module: name for name, module in model.named_modules()}
        traced, opaque = trace(model, names) if cut is None else trace(cut, names | {cut[0]: FRONT})
        with evaluating(model), preserved_randomness():
            labeller, self.output = _labelled(traced, opaque, example)
        self.operations = upstream(labeller.operations, [self.output])
        self.n_neurons, merged = _components(labeller.n_labels, labeller.ties)
        merged = torch.cat([merged, torch.tensor([INPUT])])
        for operation in self.operations:
            operation.labels = merged[operation.labels]

        self.inlets = [each for each in self.operations if isinstance(each, Inlet)]
        self.parametric = [each for each in self.operations if isinstance(each, Parametric)]
        self.weighted = [each for each in self.operations if isinstance(each, Weighted)]
        self.creators = [each for each in self.parametric if len(each.created)]
        self.front = _front(traced, [inlet.node for inlet in self.inlets])
        self.front_modules = _modules_run_by(self.front.graph.nodes)
        self.front_weights: list[Tensor] = []
        self.has_opaque_front = bool(opaque)
        if opaque:
            # Opaque code may run any module or weight that the neurons do not.
            behind = {module for node in labeller.learning for module in node.meta["inside"]}
            behind.update(_modules_run_by(labeller.learning), [model] if cut is None else [])
            self.front_modules = [module for module in model.modules() if module not in behind]
            owned = {weight for each in self.parametric for weight in each.module.parameters()}
            self.front_weights = [
                each for each in model.parameters() if each.requires_grad and each not in owned
            ]
        self._check_outputs()
        self.recordings = _by_name(list(self._recordings()))

        # Neurons of layers that are tied together form a family, which is selected and widened as one.
        own = [each.labels[each.created] for each in self.creators]
        _, self.families = _components(self.n_neurons, [torch.stack([ids[:-1], ids[1:]]) for ids in own])
        # A norm or activation applied straight to the input has no spare channels to give up.
        self.pinned = self.mask_of(
            each.labels[each.created]
            for each in self.creators
            if isinstance(each, PerChannel) and not each.is_convolution
        )
        self.hidden = ~self.mask_of([self.output.labels, torch.tensor([INPUT])])

    def mask_of(self, label_groups: Iterable[Tensor]) -> Tensor:
        mask = torch.zeros(self.n_neurons + 1, dtype=torch.bool)
        for labels in label_groups:
            mask[labels] = True
        return mask

    def needed(self, neurons: Tensor, roots: list[Operation]) -> list[Operation]:
        """The operations that must run, in order, to compute the roots' channels that are in `neurons`."""
        return upstream([each for each in self.operations if neurons[each.labels].any()], roots)

    def _check_outputs(self) -> None:
        labels = self.output.labels
        read = self.mask_of([torch.tensor([INPUT]), *(layer.inputs[0].labels for layer in self.weighted)])
        if len(self.output.shape) != 1 or len(labels.unique()) != len(labels) or read[labels].any():
            raise refusal(
                self.output.node,
                "the model must end in one logit for each class, tied to no hidden neuron; "
                "end it with a linear layer.",
            )

    def _recordings(self) -> Iterable[Recording]:
        readers: dict[Operation, list[Operation]] = defaultdict(list)
        depths: dict[Operation, int] = {}
        for operation in self.operations:
            depths[operation] = 1 + max((depths[source] for source in operation.inputs), default=0)
            for source in operation.inputs:
                readers[source].append(operation)
        outputs = self.mask_of([self.output.labels])
        layers = [each for each in self.parametric if _is_layer(each) and not outputs[each.labels].all()]
        ends = {layer: _end_of_layer(layer, readers) for layer in layers}

        for inlet in self.inlets:
            # Raw columns can differ in scale by decades, so a model's own input norm is read instead.
            first, *others = readers[inlet]
            is_normalised = not others and isinstance(first, PerChannel) and not first.is_convolution
            yield Recording(inlet.name, "input", first if is_normalised and len(inlet.shape) == 1 else inlet)
        bare_ends = {end for end, is_activated in ends.values() if not is_activated}
        for layer, (end, is_activated) in ends.items():
            # Layers that are summed before any activation, such as a block's last convolution and its
            # projection shortcut, are one layer. It is read on the deepest branch.
            sums = [each for each in readers[end] if isinstance(each, Combine) and len(readers[end]) == 1]
            branches = [each for each in sums[0].inputs if each in bare_ends] if sums else []
            if is_activated or not branches or max(branches, key=depths.__getitem__) is end:
                yield Recording(layer.name, "hidden", end, needs_relu=not is_activated)
        yield Recording(OUTPUT, "output", self.output)


def upstream(operations: list[Operation], roots: list[Operation]) -> list[Operation]:
    """Those of `operations`, which are in running order, that lead to a root through one another."""
    wanted, found = set(roots), []
    for operation in reversed(operations):
        if operation in wanted:
            found.append(operation)
            wanted.update(operation.inputs)
    return found[::-1]


def _labelled(traced: fx.GraphModule, opaque: set[fx.Node], example: Tensor) -> tuple[Labeller, Operation]:
    """Label again and again, until `opaque` has taken in all that cannot be split; and the logits."""
    while True:
        labeller = Labeller(traced, opaque)
        try:
            labeller.run(example[:1].repeat_interleave(_PROBE_BATCH, 0))
        except (UnsupportedModelError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UntraceableError(f"torch.fx has not followed the model's code: {error}") from error
        if labeller.logits is None and labeller.refusals:
            raise UnsupportedModelError(f"{labeller.refusals[-1]} {NEEDS_HEAD}")
        if labeller.logits is None:
            raise UntraceableError(f"No trainable layer gives the model's logits. {NEEDS_HEAD}")
        if not labeller.refusals:
            return labeller, labeller.logits


def _modules_run_by(nodes: Iterable[fx.Node]) -> list[nn.Module]:
    return [inner for node in nodes if (module := module_of(node)) is not None for inner in module.modules()]


def _by_name(recordings: list[Recording]) -> dict[str, Recording]:
    """A layer may be named like the input or the output; the earlier of the two gets its role added."""
    named: dict[str, Recording] = {}
    for recording in reversed(recordings):
        name = recording.name
        while name in named:
            name = f"{name} ({recording.role})"
        named[name] = replace(recording, name=name)
    return dict(reversed(named.items()))


def _is_layer(operation: Parametric) -> bool:
    return isinstance(operation, Weighted) or (isinstance(operation, PerChannel) and operation.is_convolution)


def _end_of_layer(layer: Operation, readers: dict[Operation, list[Operation]]) -> tuple[Operation, bool]:
    """The layer's activation function, or without one its last norm; and which of the two it is."""
    end = current = layer
    while len(readers[current]) == 1:
        current = readers[current][0]
        if isinstance(current, PerChannel) and not current.is_convolution:
            end = current
            # timm fuses the activation into its norm.
            if short_name(current.node) == "prelu" or not isinstance(
                getattr(current.module, "act", None), nn.Identity | None
            ):
                return current, True
        elif not isinstance(current, Channelwise):
            break
        elif current.kind is Kind.ACTIVATION:
            return current, True
    return end, False


def _components(count: int, pairs: list[Tensor]) -> tuple[int, Tensor]:
    edges = torch.cat([torch.zeros(2, 0, dtype=torch.long), *pairs], 1).numpy()
    links = coo_array((edges[0] >= 0, (edges[0], edges[1])), shape=(count, count))
    total, component = connected_components(links, directed=False)
    return total, torch.from_numpy(component).long()


def _front(traced: fx.GraphModule, results: list[fx.Node]) -> fx.GraphModule:
    """The part of the model that computes `results`. It shares its modules with the model."""
    wanted, graph = with_sources(results), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in traced.graph.nodes:
        if node in wanted:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    return fx.GraphModule(traced, graph)
