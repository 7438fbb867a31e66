"""What to do with an experience: which output each of its labels gets, and whether neurons train."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from avalanche_nice.neurons.catalogue import UnsupportedModelError
from avalanche_nice.nice.ages import SPARE
from avalanche_nice.nice.classes import ClassTable
from avalanche_nice.nice.context import Context
from avalanche_nice.nice.episode import EpisodeData
from avalanche_nice.nice.growth import Growth, has_incremental_head
from avalanche_nice.nice.network import AgedNetwork
from avalanche_nice.nice.steps.turns import TURNS
from avalanche_nice.training.checks import check_classes_are_new, check_labels


@dataclass(frozen=True)
class Plan:
    routes: dict[int, int]  # From label to output.
    trains: bool
    turned: dict[int, int] = field(default_factory=dict)  # From output to label.


def plan_experience(
    data: EpisodeData, table: ClassTable, context: Context | None, growth: Growth, least_samples: int
) -> Plan:
    """A known class joins its record, unless it now looks so unlike it that it is learned again.

    Frozen outputs cannot learn, so the head may gain some.
    """
    network, known = data.network, table.outputs_by_label()
    labels, sizes = data.samples.labels.unique(return_counts=True)
    counts = dict(zip(labels.tolist(), sizes.tolist(), strict=True))
    if growth.is_automatic:
        growth.grow_outputs(network, max(counts) + 1)
    n_outputs = network.graph.output.shape[0]
    check_labels(list(counts), n_outputs if growth.is_automatic else table.count_columns(n_outputs))
    if context is None or context.detector.is_papers_kind:
        check_classes_are_new(list(counts), table.finished)
        if taken := counts.keys() & table.aliases.keys():
            raise ValueError(
                f"Output {min(taken)} has learned turned images, and only the gaussian detector can give its "
                "label another one. With turns, build the model with an output for every label."
            )
        return Plan({label: label for label in counts}, trains=True)

    homes = {label: known[label] for label in counts if label in known}
    could_relearn = sum(counts[label] for label in homes) >= least_samples
    joining, has_shifted = {label: outputs[0] for label, outputs in homes.items()}, False
    if could_relearn or any(len(outputs) > 1 for outputs in homes.values()):
        joining, has_shifted = context.match(data, table, homes)
    new = [label for label in counts if label not in known]
    # A head that cannot grow still has its spare outputs, and the records, to answer with.
    wishes = [list(counts)] if has_shifted and could_relearn else []
    for taught in (*wishes, new, [label for label in new if _is_spare(network, label)]):
        if sum(counts[label] for label in taught) >= least_samples:
            with suppress(UnsupportedModelError):
                frozen = [label for label in taught if not _is_spare(network, label)]
                own = {label: label for label in (*new, *taught)}
                return Plan(joining | own | _added_outputs(network, growth, frozen), trains=True)
    moved = [label for label in new if label in table.aliases]
    return Plan(joining | {label: label for label in new} | _added_outputs(network, growth, moved), False)


def with_turns(plan: Plan, network: AgedNetwork, growth: Growth) -> Plan:
    """The head gains a block of outputs for each turn, in the order of the upright ones."""
    if has_incremental_head(network.model):
        raise UnsupportedModelError(
            "turns cannot add outputs to an IncrementalClassifier; use a linear head."
        )
    labels = {output: label for label, output in plan.routes.items() if _is_spare(network, output)}
    taught = [labels[output] for output in sorted(labels)] * (TURNS - 1)
    return replace(plan, turned=dict(zip(_grow_head(network, growth, len(taught)), taught, strict=True)))


def _is_spare(network: AgedNetwork, output: int) -> bool:
    return bool(network.ages[network.graph.output.labels[output]] == SPARE)


def _added_outputs(network: AgedNetwork, growth: Growth, labels: list[int]) -> dict[int, int]:
    return dict(zip(labels, _grow_head(network, growth, len(labels)), strict=True))


def _grow_head(network: AgedNetwork, growth: Growth, count: int) -> range:
    first = network.graph.output.shape[0]
    growth.grow_outputs(network, first + count)
    if network.graph.output.shape[0] < first + count:
        raise UnsupportedModelError("An IncrementalClassifier gains outputs only for new labels.")
    return range(first, first + count)
