"""Growing NICE's network between episodes, on request or when spare neurons run short."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.neurons import enlarging
from avalanche_nice.neurons.catalogue import UnsupportedModelError, is_incremental_head
from avalanche_nice.neurons.operations import Weighted
from avalanche_nice.nice.ages import LEARNING, MATURE, SPARE
from avalanche_nice.nice.episode import EpisodeData
from avalanche_nice.nice.network import AgedNetwork
from avalanche_nice.nice.selection import PROBE_SAMPLES, activation_scores
from avalanche_nice.training.checks import evaluating, require_at_least
from avalanche_nice.training.inputs import logits_of
from avalanche_nice.training.randomness import preserved_randomness

# Each episode starts with at least this share of a layer's built width spare and active.
SPARE_SHARE = 0.25
GROWTH_AFTER_ADOPTION = 2.0


class Growth:
    """Grows a network and logs each step, so that a newly built model can be given the same shape."""

    def __init__(self, max_growth: float | None) -> None:
        if max_growth is not None and not (isinstance(max_growth, int | float) and max_growth >= 1):
            raise ValueError(f"max_growth={max_growth!r} is out of range; use a multiple of at least 1.")
        self.max_growth = max_growth
        self.has_adopted = False
        self.steps: list[dict[str, Any]] = []

    @property
    def cap(self) -> float:
        return self.max_growth or (GROWTH_AFTER_ADOPTION if self.has_adopted else 1.0)

    @property
    def is_automatic(self) -> bool:
        return self.cap > 1

    def check_possible(self, network: AgedNetwork) -> None:
        check_can_widen(network, {layer.name: 1 for layer in _one_layer_per_family(network)})

    def can_add_neurons(self, network: AgedNetwork) -> bool:
        return all(self._headroom(layer) > 0 for layer in _one_layer_per_family(network))

    def make_room(self, data: EpisodeData) -> None:
        network, extra = data.network, {}
        # Selection passes over dead neurons, so they pile up among the spare ones. They never learn.
        is_usable = activation_scores(data, SPARE, PROBE_SAMPLES) > 0
        for layer in _one_layer_per_family(network):
            missing = math.ceil(SPARE_SHARE * self._built_width(layer)) - int(is_usable[layer.labels].sum())
            count = min(missing, self._headroom(layer))
            if count > 0:
                extra[layer.name] = count
        if extra:
            self.widen(network, extra)

    def grow_outputs(self, network: AgedNetwork, n_outputs: int) -> None:
        missing = n_outputs - network.graph.output.shape[0]
        if missing > 0 and not has_incremental_head(network.model):
            self.widen(network, {enlarging.head_of(network.graph).name: missing})

    def widen(self, network: AgedNetwork, extra: dict[str, int]) -> None:
        graph = network.graph
        by_name = {layer.name: enlarging.family_of(graph, layer) for layer in graph.weighted}
        if unknown := extra.keys() - by_name.keys():
            raise ValueError(
                f"No trainable layer is named {min(unknown)!r}; choose from {', '.join(by_name)}."
            )
        require_at_least(1, **{f"extra[{name!r}]": count for name, count in extra.items()})
        counts = {by_name[name]: count for name, count in extra.items()}
        extra = {name: counts[family] for name, family in by_name.items() if family in counts}
        _require_no_learners(network)
        check_can_widen(network, extra)
        owners = network.owners_by_layer()
        enlarging.widen(graph, extra, network.ages >= MATURE)
        self._record(network, {"widen": extra}, owners)

    def deepen(self, network: AgedNetwork, units: int) -> None:
        require_at_least(1, units=units)
        _require_no_learners(network)
        if has_incremental_head(network.model):
            raise UnsupportedModelError("An IncrementalClassifier cannot be deepened; use a linear head.")
        owners, head = network.owners_by_layer(), enlarging.head_of(network.graph).name
        enlarging.deepen(network.model, network.graph, units, network.ages >= MATURE)
        step = {"deepen": units, "owners": dict(owners)}
        owners[f"{head}.output"] = owners.pop(head)
        self._record(network, step, owners)

    def replay(self, state: dict[str, Any], model: nn.Module, example: Tensor) -> None:
        """Give `model` the saved shape. Its weights are about to be replaced."""
        done = len(self.steps)
        if [_outline(step) for step in self.steps] != [_outline(step) for step in state["steps"][:done]]:
            raise ValueError("this strategy's model has grown otherwise; load into a newly built strategy")
        for step in state["steps"][done:]:
            network = AgedNetwork(model, example, step.get("owners"))
            if "deepen" in step:
                enlarging.deepen(model, network.graph, step["deepen"], network.ages >= MATURE)
            else:
                enlarging.widen(network.graph, step["widen"], network.ages >= MATURE)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "has_adopted": self.has_adopted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.has_adopted = list(state["steps"]), state["has_adopted"]

    def _built_width(self, layer: Weighted) -> int:
        return layer.shape[0] - sum(step.get("widen", {}).get(layer.name, 0) for step in self.steps)

    def _headroom(self, layer: Weighted) -> int:
        return math.floor(min(self.cap * self._built_width(layer), 1e9)) - layer.shape[0]

    def _record(self, network: AgedNetwork, step: dict[str, Any], owners: dict[str, Tensor]) -> None:
        self.steps = [*self.steps, step]
        network.analyse(owners)


def has_incremental_head(model: nn.Module) -> bool:
    return any(is_incremental_head(module) for module in model.modules())


def check_can_widen(network: AgedNetwork, extra: dict[str, int]) -> None:
    """Widen a copy of the model and compare its outputs, since a forward can hide a fixed size anywhere."""
    front = set(network.graph.front_modules)
    shared = {id(module): module for module in front if front.issuperset(module.modules())}
    example = network.example()
    with evaluating(network.model), preserved_randomness():
        trial = AgedNetwork(copy.deepcopy(network.model, shared), example)
        before = logits_of(trial.model, example.clone())
        try:
            enlarging.widen(trial.graph, extra, torch.ones_like(trial.ages, dtype=torch.bool))
            after = logits_of(trial.model, example.clone())[:, : before.shape[1]]
            if after.shape != before.shape or (after - before).abs().max() > 0.02 * before.abs().max() + 1e-5:
                raise RuntimeError("its outputs change")
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"This model cannot grow. {error} Leave max_growth at 1.") from error
        except RuntimeError as error:
            raise UnsupportedModelError(
                f"This model cannot grow: its forward has a fixed size, slice or shuffle ({error}). "
                "Use flatten(1) in place of a view with a fixed size, or leave max_growth at 1."
            ) from error


def _one_layer_per_family(network: AgedNetwork) -> list[Weighted]:
    graph = network.graph
    hidden = [layer for layer in graph.weighted if graph.hidden[layer.labels].all()]
    return list({enlarging.family_of(graph, layer): layer for layer in hidden}.values())


def _require_no_learners(network: AgedNetwork) -> None:
    if (network.ages == LEARNING).any():
        raise ValueError("NICE is in the middle of an episode; grow it between episodes.")


def _outline(step: dict[str, Any]) -> dict[str, Any]:
    return {kind: size for kind, size in step.items() if kind != "owners"}
