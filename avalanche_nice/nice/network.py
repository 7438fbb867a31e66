"""A user's model together with the episode that owns each of its neurons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.neurons.catalogue import UnsupportedModelError, UntraceableError, is_incremental_head
from avalanche_nice.neurons.graph import OUTPUT, NeuronGraph, Role
from avalanche_nice.neurons.parts import INPUT
from avalanche_nice.neurons.slicing import ColumnSlices, Readout, channels_last, frozen_slice
from avalanche_nice.neurons.watching import cuts_of
from avalanche_nice.nice import ages as rule
from avalanche_nice.nice.steps.statistics import KeptStatistics
from avalanche_nice.training.batches import dtype_of
from avalanche_nice.training.checks import check_not_compiled, count_outputs, evaluating
from avalanche_nice.training.frozen import frozen_modules
from avalanche_nice.training.inputs import kind_of_input, logits_of, made_up, output_of, tensors_in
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
    is_text: bool = False  # Its positions are those of tokens, with any amount of padding.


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
    """The model's front. Its modules are the model's own, so it sets their mode for each call."""

    def __init__(self, graph: NeuronGraph) -> None:
        super().__init__()
        self.body = graph.front

    def forward(self, x: Tensor) -> list[Tensor]:
        with evaluating(self.body):
            return [channels_last(inlet) for inlet in self.body(x)]


class AgedNetwork:
    """Owners live here and not in the model, whose state dict stays the user's own. Ages follow from them."""

    analyses = 0
    has_trained_front = False
    has_columns = False  # Whether each episode reads only the inputs and its own neurons.

    def __init__(self, model: nn.Module, example: Tensor, owners: dict[str, Tensor] | None = None) -> None:
        self.model = model
        self.input_shape = tuple(example.shape[1:])
        self.input_dtype = kind_of_input(example)
        self._frozen = _frozen_weights(model)
        self.analyse(owners)

    def __getstate__(self) -> dict[str, Any]:
        # The graph's linked nodes are too deep to copy, and can be found again.
        kept = ("model", "input_shape", "input_dtype", "has_trained_front", "has_columns", "_frozen")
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
        if must_be_cut and not (rule.is_cut(graph, ages) and self._keeps_front(graph)):
            raise ValueError(
                "A layer was added or unfrozen after NICE trained the model, and would change old neurons."
            )
        self.analyses += 1
        self.graph, self.owners, self.ages = graph, owners, ages
        self._layout, self._statistics = _layout(self.model), KeptStatistics(self.model)
        self._other_graphs: dict[tuple[int, ...], NeuronGraph] = {}

    @property
    def shared(self) -> Tensor | None:
        """The neurons that later episodes may read, if not all. An input's own norm counts as the input."""
        return self.graph.pinned | (self.ages == rule.INPUT_AGE) if self.has_columns else None

    @property
    def readable(self) -> Tensor:
        """The mature neurons that learners read."""
        is_mature, shared = self.ages >= rule.MATURE, self.shared
        return is_mature if shared is None else is_mature & shared

    @property
    def is_front_fixed(self) -> bool:
        """From the first class record on, whether or not a neuron has been trained."""
        return bool((self.owners[:INPUT] < LEARNER).any())

    @property
    def front_learns(self) -> bool:
        return bool(self.graph.front_weights) and not self.is_front_fixed

    def held_modules(self) -> list[nn.Module]:
        """The modules of the front that stay in eval mode in this episode."""
        frozen = set(frozen_modules(self.model)) if self.front_learns else None
        return [module for module in self.graph.front_modules if frozen is None or module in frozen]

    def held_weights(self) -> list[Tensor]:
        """The weights that this episode leaves alone, even if somebody unfreezes them in the middle of it."""
        return [] if self.front_learns else [*self.graph.front_weights, *self._frozen]

    def _keeps_front(self, graph: NeuronGraph) -> bool:
        is_open = not (self.is_front_fixed and graph.has_opaque_front)
        return is_open or len(graph.front_weights) <= len(self.graph.front_weights)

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
        # Freezing a front that is fixed already changes nothing.
        fixed = set(self.graph.front_weights if self.is_front_fixed else ())
        before = self._frozen
        self._frozen = [weight for weight in _frozen_weights(self.model) if weight not in fixed]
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
        x = made_up(shape or self.input_shape, self.input_dtype)
        x = x.to(next(self.model.parameters()).device)
        return x.to(dtype_of(self.model)) if x.is_floating_point() else x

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

    def front_state(self) -> dict[str, Any]:
        return {"is_trained": self.has_trained_front, "results": [inlet.name for inlet in self.graph.inlets]}

    def resume(self, front: dict[str, Any] | None) -> None:
        """Check that the model is cut as the saved one was. Format 1 has no `front_state`."""
        is_same_front = front is None or front["results"] == self.front_state()["results"]
        if not (is_same_front and rule.is_cut(self.graph, self.ages)):
            raise ValueError("it was saved from a model with other layers frozen")
        if self.has_columns and not rule.is_cut(self.graph, self.ages, self.shared):
            raise ValueError("it was trained without columns")
        self.has_trained_front = front is not None and front["is_trained"]

    def set_ages(self, ages: Tensor) -> None:
        """Change which neurons learn and which are spare, and cut the weights that the age rule forbids."""
        unowned = torch.where(ages == rule.LEARNING, LEARNER, NEVER)
        self.owners, self.ages = torch.where(ages >= rule.MATURE, self.owners, unowned), ages
        rule.cut(self.graph, ages, self.shared)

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
        has_tokens = not all(each.is_floating_point() for each in tensors_in(self.example()))
        is_text = has_tokens and not _flattens_positions(self.graph)
        ends = {name: (each.role, each.operation) for name, each in self.graph.recordings.items()}
        return [
            Layer(name, role, end.shape, episodes[end.labels], is_text and len(end.shape) == 2)
            for name, (role, end) in ends.items()
        ]

    def reader(self, taps: Sequence[Tap], graph: NeuronGraph | None = None) -> nn.Module:
        """A copy of as much of the network as the taps need: the front's results in, one tensor a tap out."""
        graph = graph or self.graph
        readouts = []
        for tap in taps:
            recording = graph.recordings[tap.layer]
            reduce = nn.Sequential(nn.ReLU(), tap.reduce) if recording.needs_relu else tap.reduce
            readouts.append(Readout(recording.operation, tap.channels, reduce))
        # A neuron reads only neurons that are at least as old, and a spare one is in no column yet.
        youngest = min(int(self.ages[each.operation.labels[each.channels]].min()) for each in readouts)
        if (shared := self.shared) is not None and youngest > rule.SPARE:
            return ColumnSlices(graph, self.ages, shared, readouts).to(self.example().device)
        return frozen_slice(graph, self.ages >= youngest, readouts).module.to(self.example().device)


def count_neurons(model: nn.Module, example: Tensor) -> int:
    """The paper's count, inputs and outputs included, by which its memory is sized."""
    return sum(each.operation.shape[0] for each in _checked_graph(model, example).recordings.values())


def logits_tap(classes: Sequence[int]) -> Tap:
    return Tap(OUTPUT, torch.tensor(list(classes)), nn.Identity())


def positions_of(shape: tuple[int, ...]) -> int:
    return math.prod(shape[1:])


def _flattens_positions(graph: NeuronGraph) -> bool:
    """Then the model takes inputs of one length only."""
    flat = [each for each in graph.operations if len(each.shape) == 1 and each.inputs]
    return any(len(each.inputs[0].shape) > 1 and each.shape[0] > each.inputs[0].shape[0] for each in flat)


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
    """Trace the model if that can be done, and otherwise watch which layers end it."""
    count_outputs(model, example)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UnsupportedModelError("The model has no trainable parameter; leave at least its head unfrozen.")
    if not any(model.children()) or is_incremental_head(model):
        raise UnsupportedModelError("The model is a single layer; wrap it in torch.nn.Sequential.")
    check_not_compiled(model)
    errors: list[UnsupportedModelError] = []
    with evaluating(model), preserved_randomness():
        output = output_of(model, example.clone())
    # Code that takes dicts or returns objects asks for types, and under torch.fx would get wrong answers.
    if isinstance(example, Tensor) and isinstance(output, Tensor):
        try:
            return _proved(NeuronGraph(model, example), model, example)
        except UnsupportedModelError as error:
            errors.append(error)
    try:
        for cut in cuts_of(model, example):
            try:
                return _proved(NeuronGraph(model, example, cut), model, example)
            except UnsupportedModelError as error:
                errors.append(error)
    except UnsupportedModelError as error:
        errors.append(error)
    raise next((error for error in errors if not isinstance(error, UntraceableError)), errors[-1])


def _proved(graph: NeuronGraph, model: nn.Module, example: Tensor) -> NeuronGraph:
    """Prove on one input that the analysis computes what the model does."""
    everything = torch.ones(graph.n_neurons + 1, dtype=torch.bool)
    readout = Readout(graph.output, torch.arange(graph.output.shape[0]))
    with evaluating(model), preserved_randomness():
        expected = logits_of(model, example.clone())
        (found,) = frozen_slice(graph, everything, [readout]).module(*Front(graph)(example.clone()))
    for head in model.modules():
        if is_incremental_head(head):
            expected = torch.where(expected.eq(head.mask_value), found, expected)  # type: ignore[arg-type]
    if (found - expected).abs().max() > 0.02 * expected.abs().max() + 1e-5:
        raise UnsupportedModelError(
            "The model does something that torch.fx does not see, such as a hook that changes a result "
            "or random numbers in eval mode, so NICE cannot keep its old outputs fixed."
        )
    if graph.front_weights and _mixes_samples(Front(graph), example):
        raise UnsupportedModelError(
            "The model's result for one sample depends on the rest of the batch, even in eval mode. Look for "
            "a batch norm with track_running_stats=False, or a layer that lacks batch_first=True."
        )
    return graph


def _mixes_samples(front: Front, example: Tensor) -> bool:
    """The last sample is compared, since a layer that takes the batch for time reads the earlier ones."""
    with preserved_randomness():
        pairs = zip(
            front(example.clone()), front(example[-1:].repeat_interleave(len(example), 0)), strict=True
        )
    return any((a[-1].float() - b[-1].float()).abs().max() > 1e-3 * a.float().abs().max() for a, b in pairs)
