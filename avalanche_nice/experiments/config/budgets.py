"""Turning a memory budget, a multiple of NICE's bytes, into each method's own setting."""

import math
import warnings
from typing import Any

from torch import nn

from avalanche_nice.experiments.config.methods import keywords_of
from avalanche_nice.experiments.stream import Stream


def equal_memory(memory_per_class: float, n_classes: int, n_neurons: int, sample_bytes: int) -> int:
    """How many raw inputs take the bytes of NICE's memory, which holds one bit a neuron."""
    return max(1, round(_exact_inputs(memory_per_class, n_classes, n_neurons, sample_bytes)))


def _exact_inputs(memory_per_class: float, n_classes: int, n_neurons: int, sample_bytes: int) -> float:
    return memory_per_class * n_classes * n_neurons / 8 / sample_bytes


def memory_keywords(
    strategy: str, own: dict[str, Any], budget: float, memory_per_class: int, model: nn.Module, stream: Stream
) -> dict[str, int]:
    """`own` are the method's own settings, which may replace its size at x1."""
    accepted, keywords = keywords_of(strategy), {}
    if "memory_per_class" in accepted:
        keywords["memory_per_class"] = _patterns(budget, own.get("memory_per_class", memory_per_class))
    if "mem_size" in own:
        keywords["mem_size"] = round(budget * own["mem_size"])
        _check_room(strategy, budget, keywords["mem_size"], own["mem_size"], stream)
    elif "mem_size" in accepted:
        keywords["mem_size"] = _inputs(strategy, budget, memory_per_class, model, stream)
    return keywords


def _patterns(budget: float, at_x1: int) -> int:
    # Down, so that NICE never gets more than its budget; 0.29 x 100 must still be 29.
    count = math.floor(round(budget * at_x1, 6))
    if count < 1:
        raise ValueError(
            f"Budget x{budget:g} of memory_per_class={at_x1} leaves NICE less than one pattern a class; "
            "raise --budgets or memory_per_class."
        )
    return count


def _inputs(strategy: str, budget: float, memory_per_class: int, model: nn.Module, stream: Stream) -> int:
    from avalanche_nice.nice.network import count_neurons

    try:
        n_neurons = count_neurons(model, stream.example)
    except ValueError as error:
        raise ValueError(f"Set mem_size for {strategy}, since NICE's memory is unknown: {error}") from error
    n_classes, sample_bytes = len(stream.class_names), stream.input_format.sample_bytes
    count = equal_memory(budget * memory_per_class, n_classes, n_neurons, sample_bytes)
    at_x1 = _exact_inputs(memory_per_class, n_classes, n_neurons, sample_bytes)
    _check_room(strategy, budget, count, at_x1, stream)
    if count < n_classes:
        warnings.warn(
            f"Budget x{budget:g} holds {count} input(s), fewer than one a class. To give replay more, raise "
            "--budgets or memory_per_class.",
            stacklevel=1,
        )
    return count


def _check_room(strategy: str, budget: float, count: int, at_x1: float, stream: Stream) -> None:
    needs = {"icarl": (len(stream.class_names), "class"), "agem": (len(stream.episodes), "episode")}
    needed, unit = needs.get(strategy, (0, ""))
    if at_x1 > 0 and count < needed:
        raise ValueError(
            f"Budget x{budget:g} holds {count} input(s), and {strategy} needs {needed}, one for each {unit}. "
            f"Use --budgets {math.ceil(10 * needed / at_x1) / 10:g} or more, or leave {strategy} out."
        )
