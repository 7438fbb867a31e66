"""From a torch model to spiking neurons and back."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from avalanche_nice.sleep.head import Head, find_head
from avalanche_nice.sleep.layer import LayerArrays
from avalanche_nice.sleep.phase import run_phase
from avalanche_nice.sleep.settings import SleepSettings
from avalanche_nice.sleep.stimulus import InputStatistics, Stimulus
from avalanche_nice.training.batches import dtype_of
from avalanche_nice.training.checks import NonFiniteError, all_finite, require_at_least
from avalanche_nice.training.devices import check_device
from avalanche_nice.training.randomness import preserved_randomness
from avalanche_nice.training.samples import Samples

PROBE_SIZE = 128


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


class Observation(NamedTuple):
    """What a sleep phase needs from the latest data. It is dropped after the phase."""

    probe: np.ndarray
    peaks: list[float]


def sleep_once(
    model: nn.Module,
    data: Tensor | np.ndarray | Dataset,
    *,
    seed: int | None = None,
    batch_size: int = 256,
    **settings: Any,
) -> list[LayerReport]:
    """Let a trained network sleep once, in place.

    `data` gives the stimulus: a tensor or array of inputs, or a dataset of (input, label) pairs. `settings`
    are those of `SleepSettings`. Without a `seed`, one is drawn from torch's global generator.
    """
    checked = SleepSettings(**settings)
    require_at_least(1, batch_size=batch_size)
    if isinstance(data, Tensor | np.ndarray):
        data = torch.utils.data.TensorDataset(
            torch.as_tensor(data).detach(), torch.zeros(len(data), dtype=torch.int64)
        )
    elif not hasattr(data, "__getitem__"):
        raise ValueError(
            f"data is a {type(data).__name__}; give a tensor, an array or a dataset, such as the "
            ".dataset of a loader or an experience."
        )
    device = check_device(next(model.parameters(), torch.empty(0)).device)
    samples = Samples(data, device, dtype=dtype_of(model), cache_bytes=0)
    head = find_head(model, samples.example, checked.layers)
    statistics = InputStatistics(tracks_peak=checked.stimulus == "active")
    observation = observe(head, samples, batch_size, statistics, measures_peaks=not checked.is_calibrated)
    rng = np.random.default_rng(int(torch.randint(2**62, ())) if seed is None else seed)
    return sleep_head(head, statistics, observation, checked, checked.steps, rng)


def observe(
    head: Head, samples: Samples, batch_size: int, statistics: InputStatistics, measures_peaks: bool
) -> Observation:
    """Pass `samples` through the model in eval mode, and add the head's inputs to `statistics`."""
    stride = -(-len(samples) // PROBE_SIZE)
    probe, peaks, done = [], torch.zeros(len(head.layers)), 0
    # An augmentation draws random numbers, which must not change how the next episode is learned.
    with preserved_randomness():
        for x, _ in samples.chunks(batch_size):
            features = head.features(x)
            if not all_finite([features]):
                raise NonFiniteError("The head's input holds a NaN or an infinity; check the data")
            statistics.update(features)
            probe.append(_copy_of(features[-done % stride :: stride]))
            done += len(features)
            if measures_peaks:
                latest = torch.stack([activations.max() for activations in head.activations(features)])
                peaks = torch.maximum(peaks, latest.cpu())
    observation = Observation(np.concatenate(probe), peaks.tolist())
    statistics.lower_floor(observation.probe)
    return observation


def sleep_head(
    head: Head,
    statistics: InputStatistics,
    observation: Observation,
    settings: SleepSettings,
    steps: int,
    rng: np.random.Generator,
) -> list[LayerReport]:
    """Run one phase on a CPU copy of the head, and write it back only if all of it is finite."""
    modules = list(head.layers.values())
    before = [weight for module in modules for weight in module.parameters()]
    if not all_finite(before):
        raise NonFiniteError("Awake training diverged: a weight is NaN or infinite; lower the learning rate")
    layers = [
        LayerArrays(_copy_of(module.weight), None if module.bias is None else _copy_of(module.bias), gain)
        for module, gain in zip(modules, head.gains, strict=True)
    ]
    stimulus = Stimulus(statistics, head.image_size, settings)
    spike_counts = run_phase(
        layers,
        stimulus,
        settings,
        steps=steps,
        rng=rng,
        threads=torch.get_num_threads(),
        **observation._asdict(),
    )
    if not all_finite(_tensors(array for layer in layers for array in (layer.weights, layer.bias))):
        raise NonFiniteError("Sleep made a weight NaN or infinite and was undone; use weaker plasticity")

    reports = []
    for (name, module), layer, counts in zip(head.layers.items(), layers, spike_counts, strict=True):
        size = float(module.weight.detach().norm())
        change = _write_back(module.weight, layer.weights)
        if layer.bias is not None:
            _write_back(module.bias, layer.bias)
        rate, share = float(counts.mean() / steps), float((counts > 0).mean())
        reports.append(LayerReport(name, int(counts.sum()), rate, share, change / size if size else 0.0))
    if silent := [report.name for report in reports if not report.spikes]:
        remedy = "check that the inputs vary" if settings.is_calibrated else "lower the thresholds"
        warnings.warn(
            f"No neuron fired during sleep in {', '.join(map(repr, silent))}, so nothing changed there; "
            f"raise input_rate or steps, or {remedy}.",
            stacklevel=2,
        )
    return reports


def _copy_of(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format).numpy()


def _tensors(arrays: Iterable[np.ndarray | None]) -> list[Tensor]:
    return [torch.from_numpy(array) for array in arrays if array is not None]


@torch.no_grad()
def _write_back(parameter: Tensor, values: np.ndarray) -> float:
    """Return the norm of the change. A float64 weight that sleep left alone keeps all its digits."""
    new, old = torch.from_numpy(values).to(parameter.device), parameter.float()
    change = float(torch.dist(new, old))
    parameter.copy_(new if new.dtype == parameter.dtype else torch.where(new == old, parameter, new))
    return change
