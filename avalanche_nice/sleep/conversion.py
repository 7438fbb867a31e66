"""From a torch model to spiking neurons and back."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from avalanche_nice.sleep.dreams import ClassStatistics
from avalanche_nice.sleep.guard import Estimate, share_to_keep
from avalanche_nice.sleep.guessing import guessed_labels
from avalanche_nice.sleep.head import Head, find_head
from avalanche_nice.sleep.layer import cpu_copy, logits_of
from avalanche_nice.sleep.observation import Observation, features_of, observe
from avalanche_nice.sleep.published import published_phase
from avalanche_nice.sleep.recall import recall_phase
from avalanche_nice.sleep.settings import SleepSettings
from avalanche_nice.sleep.stimulus import InputStatistics, Stimulus
from avalanche_nice.training import checks
from avalanche_nice.training.batches import dtype_of
from avalanche_nice.training.checks import NonFiniteError, all_finite
from avalanche_nice.training.devices import check_device
from avalanche_nice.training.samples import Samples

Statistics = ClassStatistics | InputStatistics


@dataclass(frozen=True)
class LayerReport:
    """What one sleep phase did to one layer."""

    name: str
    spikes: int
    # Spikes for each neuron and step.
    firing_rate: float
    # The share of the neurons that fired at all.
    active_share: float
    # The norm of the change in the weights, relative to their norm before.
    weight_change: float
    # The share of the phase's change that was kept; 0 if it was undone.
    kept_share: float


def sleep_once(
    model: nn.Module,
    data: Tensor | np.ndarray | Dataset,
    labels: Tensor | np.ndarray | Sequence[int] | None = None,
    *,
    seed: int | None = None,
    batch_size: int = 256,
    **settings: Any,
) -> list[LayerReport]:
    """Let a trained network sleep once, in place.

    `data` gives the stimulus, and should hold every class: a tensor or array of inputs with their `labels`,
    or a dataset of (input, label) pairs. Without labels, the default rule guesses them from the model's
    outputs. `settings` are those of `SleepSettings`. Without a `seed`, one is drawn from torch's global
    generator.
    """
    checked = SleepSettings(**settings)
    checks.require_at_least(1, batch_size=batch_size)
    device = check_device(next(model.parameters(), torch.empty(0)).device)
    samples = Samples(_as_dataset(data, labels), device, dtype=dtype_of(model), cache_bytes=0)
    head = find_head(model, samples.example, checked.layers)
    if labels is None and isinstance(data, Tensor | np.ndarray) and not checked.is_published:
        layers = head.copied()
        logits = [logits_of(layers, cpu_copy(features_of(head, x))) for x, _ in samples.chunks(batch_size)]
        guessed = _as_dataset(data, guessed_labels(torch.cat(logits)))
        samples = Samples(guessed, device, dtype=samples.dtype, cache_bytes=0)
    statistics = new_statistics(checked)
    observation = observe(head, samples, batch_size, measures_peaks=checked.is_published)
    statistics.update(observation)
    rng = np.random.default_rng(int(torch.randint(2**62, ())) if seed is None else seed)
    return sleep_head(head, statistics, observation, checked, checked.steps_after(0), rng)


def new_statistics(settings: SleepSettings) -> Statistics:
    """An empty memory of the kind that the chosen rule reads."""
    if settings.is_published:
        return InputStatistics(tracks_peak=settings.stimulus == "active")
    return ClassStatistics(settings.noise_modes)


def sleep_head(
    head: Head,
    statistics: Statistics,
    observation: Observation,
    settings: SleepSettings,
    steps: int,
    rng: np.random.Generator,
) -> list[LayerReport]:
    """Run one phase on a CPU copy of the head, and write it back only if all of it is finite."""
    if not all_finite(weight for module in head.layers.values() for weight in module.parameters()):
        raise NonFiniteError("Awake training diverged: a weight is NaN or infinite; lower the learning rate")
    layers, share = head.copied(), 1.0
    with checks.without_autocast():
        if isinstance(statistics, InputStatistics):
            stimulus = Stimulus(statistics, head.image_size, settings)
            fired = published_phase(
                layers, stimulus, settings, steps, observation.probe, observation.peaks, rng
            )
        else:
            checks.check_labels(statistics.labels.tolist(), len(layers[-1].weights))
            steps *= len(statistics.labels)
            generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
            fired = recall_phase(layers, statistics, settings, steps, generator)
            awake, estimate = head.copied(), Estimate(statistics, observation, generator)
            kept_activity = [value["kept_activity"] for value in settings.per_layer(len(layers))]
            share = share_to_keep(awake, layers, estimate, kept_activity)
            layers = [a.towards(b, share) for a, b in zip(awake, layers, strict=True)]
    if not all_finite(tensor for layer in layers for tensor in layer.tensors):
        raise NonFiniteError("Sleep made a weight NaN or infinite and was undone; use weaker plasticity")

    reports = []
    for (name, module), layer, counts in zip(head.layers.items(), layers, fired, strict=True):
        size = float(module.weight.detach().norm())
        change = _write_back(module.weight, layer.weights) / (size or torch.inf)
        if layer.bias is not None:
            _write_back(module.bias, layer.bias)
        spikes, active = int(counts.sum()), float(counts.count_nonzero() / len(counts))
        reports.append(LayerReport(name, spikes, spikes / len(counts) / steps, active, change, share))
    if silent := [report.name for report in reports if not report.spikes]:
        remedy = "raise input_rate or steps, or lower the thresholds"
        warnings.warn(
            f"No neuron fired during sleep in {', '.join(map(repr, silent))}, so nothing was learned there; "
            f"{remedy if settings.is_published else 'check that the inputs vary'}.",
            stacklevel=2,
        )
    return reports


def _as_dataset(data: Any, labels: Any) -> Dataset:
    if isinstance(data, Tensor | np.ndarray):
        y = torch.zeros(len(data), dtype=torch.int64) if labels is None else torch.as_tensor(labels)
        if y.shape != (len(data),):
            raise ValueError(
                f"labels has shape {tuple(y.shape)}; give one for each of the {len(data)} inputs."
            )
        return TensorDataset(torch.as_tensor(data).detach(), y)
    if not hasattr(data, "__getitem__"):
        raise ValueError(
            f"data is a {type(data).__name__}; give a tensor, an array or a dataset, such as the "
            ".dataset of a loader or an experience."
        )
    if labels is not None:
        raise ValueError("A dataset has its own labels; leave labels out.")
    return data


@torch.no_grad()
def _write_back(parameter: Tensor, values: Tensor) -> float:
    """Return the norm of the change. A float64 weight that sleep left alone keeps all its digits."""
    new, old = values.to(parameter.device), parameter.float()
    change = float(torch.dist(new, old))
    parameter.copy_(new if new.dtype == parameter.dtype else torch.where(new == old, parameter, new))
    return change
