"""A user's model together with the episode that owns each of its neurons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.neurons.catalogue import UnsupportedModelError, is_incremental_head
from avalanche_nice.neurons.graph import OUTPUT, NeuronGraph, Role
from avalanche_nice.neurons.parts import INPUT
from avalanche_nice.neurons.slicing import Readout, channels_last, frozen_slice
from avalanche_nice.nice import ages as rule
from avalanche_nice.nice.steps.statistics import KeptStatistics
from avalanche_nice.training.batches import dtype_of
from avalanche_nice.training.checks import count_outputs, evaluating
from avalanche_nice.training.randomness import preserved_randomness

# A neuron's owner is the episode (from 1) that trained it, 0 for an input, or one of these.
NEVER = 2**30
LEARNER = NEVER - 1


@dataclass(frozen=True, eq=False)
class Layer:
    """`episodes[c]` is the episode (from 1) in which channel c learned: 0 for an input, NEVER if spare."""

    name: str
    role: Role
    shape: tuple[int, ...]
    episodes: Tensor


@dataclass(frozen=True, eq=False)
class Tap:
    """Some channels of a layer, read after its activation function and passed through `reduce`."""

    layer: str
    channels: Tensor
    reduce: nn.Module


class MeanActivation(nn.Module):
    """One number for each channel: the mean of its positive part, or of its size."""

    def __init__(self, *, by_size: bool = False) -> None:
        super().__init__()
        self.by_size = by_size

    def forward(self, x: Tensor) -> Tensor:
        x = x.abs() if self.by_size else x.relu()
        return x if x.ndim == 2 else x.mean(tuple(range(2, x.ndim)))


class Front(nn.Module):
    """The model's frozen front. Its modules are the model's own, so it sets their mode for each call."""

    def __init__(self, graph: NeuronGraph) -> None:
        super().__init__()
        self.body = graph.front

    def forward(self, x: Tensor) -> list[Tensor]:
        with evaluating(self.body):
            return [channels_last(inlet) for inlet in self.body(x)]


class AgedNetwork:
    """Owners live here and not in the model, whose state dict stays the user's own. Ages follow from them."""

    analyses = 0

    def __init__(self, model: nn.Module, example: Tensor, owners: dict[str, Tensor] | None = None) -> None:
        self.model = model
        self.input_shape = tuple(example.shape[1:])
        self.input_dtype = example.dtype
        self._frozen = _frozen_weights(model)
        self.analyse(owners)

    def __getstate__(self) -> dict[str, Any]:
        # The graph's linked nodes are too deep to copy, and can be found again.
        kept = ("model", "input_shape", "input_dtype", "_frozen")
        return {name: getattr(self, name) for name in kept} | {"owners": self.owners_by_layer()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.analyse(state["owners"])

    def analyse(self, known: dict[str, Tensor] | None, *, must_be_cut: bool = False) -> None:
        """Find the neurons afresh; those with no `known` owner are spare. An error changes nothing."""
        graph = self._find_graph(self.input_shape)
        owners = torch.full((graph.n_neurons + 1,), NEVER)
        owners[INPUT] = 0
        creators = {layer.name: layer.labels[layer.created] for layer in graph.creators}
        for name, own in (known or {}).items():
            if name in creators and len(own) <= len(creators[name]):
                owners[creators[name][: len(own)]] = own
            elif (own != NEVER).any():
                raise ValueError(f"Layer '{name}' was removed, narrowed or frozen after NICE trained it.")
        ages = _ages_of(owners)
        if must_be_cut and not rule.is_cut(graph, ages):
            raise ValueError(
                "A layer was added or unfrozen after NICE trained the model, and would change old neurons."
            )
        self.analyses += 1
        self.graph, self.owners, self.ages = graph, owners, ages
        self._layout, self._statistics = _layout(self.model), KeptStatistics(self.model)
        self._other_graphs: dict[tuple[int, ...], NeuronGraph] = {}

    def follow_model(self) -> bool:
        """Analyse again if the model has other parameters now, as after an `IncrementalClassifier` grew."""
        self._put_statistics_back()
        has_changed = self._layout != _layout(self.model)
        if has_changed:
            self.analyse(self.owners_by_layer(), must_be_cut=True)
        return has_changed

    def follow_freezing(self) -> None:
        """Take up changes to `requires_grad`, which matter for training only."""
        self._put_statistics_back()
        before, self._frozen = self._frozen, _frozen_weights(self.model)
        if list(map(id, before)) != list(map(id, self._frozen)):
            try:
                self.analyse(self.owners_by_layer(), must_be_cut=True)
            except ValueError:
                self._frozen = before
                raise

    def _put_statistics_back(self) -> None:
        if not (self.owners == LEARNER).any():
            self._statistics.put_back()

    def _find_graph(self, shape: tuple[int, ...]) -> NeuronGraph:
        now = _frozen_weights(self.model)
        _freeze_only(self.model, self._frozen)
        try:
            return _checked_graph(self.model, self.example(shape))
        finally:
            _freeze_only(self.model, now)

    def example(self, shape: tuple[int, ...] | None = None) -> Tensor:
        """A made-up batch; no real input is kept."""
        noise = torch.randn(2, *(shape or self.input_shape), generator=torch.Generator().manual_seed(0))
        device = next(self.model.parameters()).device
        if self.input_dtype.is_floating_point:
            return noise.to(device, dtype_of(self.model))
        return noise.gt(0).to(device, self.input_dtype)

    def graph_for(self, shape: Sequence[int]) -> NeuronGraph:
        """The same neurons, for inputs of another size."""
        shape = tuple(shape)
        if shape == self.input_shape:
            return self.graph
        if shape not in self._other_graphs:
            self._other_graphs[shape] = self._find_graph(shape)
        return self._other_graphs[shape]

    def owners_by_layer(self) -> dict[str, Tensor]:
        return {layer.name: self.owners[layer.labels[layer.created]] for layer in self.graph.creators}

    def set_ages(self, ages: Tensor) -> None:
        """Change which neurons learn and which are spare, and cut the weights that the age rule forbids."""
        unowned = torch.where(ages == rule.LEARNING, LEARNER, NEVER)
        self.owners, self.ages = torch.where(ages >= rule.MATURE, self.owners, unowned), ages
        rule.cut(self.graph, ages)

    def mature(self, episode: int) -> None:
        """The learners belong to this episode for good."""
        self.owners = torch.where(self.owners == LEARNER, episode, self.owners)
        self.ages, self._statistics = _ages_of(self.owners), KeptStatistics(self.model)

    def count_trained_episodes(self) -> int:
        """The finished episodes that own hidden neurons."""
        return len(self.owners[self.graph.hidden & (self.owners < LEARNER)].unique())

    def analysis(self) -> dict[str, Any]:
        """For `go_back`, once the model is again as it is now. No member is ever changed in place."""
        return dict(vars(self))

    def go_back(self, analysis: dict[str, Any]) -> None:
        vars(self).update(analysis, _statistics=KeptStatistics(self.model))

    def layers(self, finished_episodes: int) -> list[Layer]:
        episodes = torch.where(self.owners == LEARNER, finished_episodes + 1, self.owners)
        return [
            Layer(name, each.role, each.operation.shape, episodes[each.operation.labels])
            for name, each in self.graph.recordings.items()
        ]

    def reader(self, taps: Sequence[Tap], graph: NeuronGraph | None = None) -> nn.Module:
        """A copy of as much of the network as the taps need: the front's results in, one tensor a tap out."""
        graph = graph or self.graph
        readouts = []
        for tap in taps:
            recording = graph.recordings[tap.layer]
            reduce = nn.Sequential(nn.ReLU(), tap.reduce) if recording.needs_relu else tap.reduce
            readouts.append(Readout(recording.operation, tap.channels, reduce))
        # A neuron reads only neurons that are at least as old.
        youngest = min(int(self.ages[each.operation.labels[each.channels]].min()) for each in readouts)
        return frozen_slice(graph, self.ages >= youngest, readouts).module.to(self.example().device)


def count_neurons(model: nn.Module, example: Tensor) -> int:
    """The paper's count, inputs and outputs included, by which its memory is sized."""
    return sum(each.operation.shape[0] for each in NeuronGraph(model, example).recordings.values())


def logits_tap(classes: Sequence[int]) -> Tap:
    return Tap(OUTPUT, torch.tensor(list(classes)), nn.Identity())


def positions_of(shape: tuple[int, ...]) -> int:
    return math.prod(shape[1:])


def _ages_of(owners: Tensor) -> Tensor:
    ages = rule.MATURE + owners[owners < LEARNER].max() - owners
    ages[owners == LEARNER], ages[owners == NEVER], ages[INPUT] = rule.LEARNING, rule.SPARE, rule.INPUT_AGE
    return ages


def _layout(model: nn.Module) -> list[object]:
    return [(id(each), each.shape, each.device, each.dtype) for each in model.parameters()]


def _frozen_weights(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if not weight.requires_grad]


def _freeze_only(model: nn.Module, weights: list[Tensor]) -> None:
    frozen = set(weights)
    for weight in model.parameters():
        weight.requires_grad = weight not in frozen


def _checked_graph(model: nn.Module, example: Tensor) -> NeuronGraph:
    """Analyse the model, and prove on one input that the analysis computes what the model does."""
    count_outputs(model, example)
    graph = NeuronGraph(model, example)
    everything = torch.ones(graph.n_neurons + 1, dtype=torch.bool)
    readout = Readout(graph.output, torch.arange(graph.output.shape[0]))
    with evaluating(model), preserved_randomness():
        expected = model(example.clone())
        (found,) = frozen_slice(graph, everything, [readout]).module(*Front(graph)(example.clone()))
    for head in model.modules():
        if is_incremental_head(head):
            expected = torch.where(expected == head.mask_value, found, expected)
    if (found - expected).abs().max() > 0.02 * expected.abs().max() + 1e-5:
        raise UnsupportedModelError(
            "The model does something that torch.fx does not see, such as a hook that changes a result "
            "or random numbers in eval mode, so NICE cannot keep its old outputs fixed."
        )
    return graph
