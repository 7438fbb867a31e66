"""Our detector: a small Gaussian for each class, which borrows most of its covariance from all the others."""

import warnings
from typing import Any

import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor, nn

from avalanche_nice.nice.detectors.base import Detector, Episode
from avalanche_nice.nice.detectors.features import View, choose_views
from avalanche_nice.nice.detectors.likelihood import Gaussian, GaussianScorer, signed_root
from avalanche_nice.nice.detectors.packing import (
    pack,
    quantised,
    quantised_bytes,
    restored,
    tensor_bytes,
    unpack,
)
from avalanche_nice.nice.network import Tap, logits_tap

MEAN_BITS = 8
LOADING_BITS = 6
# Far fewer loadings than samples, so that they do not span the samples.
SAMPLES_PER_LOADING = 8
_LEAST_SAMPLE_LIMIT = 1500
_VALUES_PER_READ = 2**26


class GaussianDetector(Detector):
    """Keeps each class's mean and as many of its principal directions, the loadings, as its bytes hold.

    :param sharing: the part of a class's covariance that is replaced by the average over all classes.
    :param inputs_only: fit the Gaussians to the model's inputs and to no hidden neuron, as a control.
    """

    def __init__(self, *, sharing: float = 0.8, inputs_only: bool = False) -> None:
        if not 0 <= sharing <= 1:
            raise ValueError(f"sharing={sharing} is out of range; use a value in [0, 1].")
        self.sharing = sharing
        self.inputs_only = inputs_only
        self.layers: list[dict[str, Any]] = []
        self.episodes: list[list[dict[str, Any]]] = []

    def fit(self, episode: Episode) -> None:
        if self.layers:
            views = self._views()
        else:
            layers = [layer for layer in episode.layers if layer.role == "input" or not self.inputs_only]
            views = choose_views(layers, episode.bytes_per_class)
        taps, width = [view.tap() for view in views], sum(view.width for view in views)
        limit = max(_LEAST_SAMPLE_LIMIT, 2 * width)
        rows, together = episode.rows_by_class(limit), max(1, _VALUES_PER_READ // (limit * width))
        classes: list[dict[str, Any]] = []
        room = episode.bytes_per_class
        for start in range(0, len(rows), together):
            group = rows[start : start + together]
            parts = [part.float().cpu() for part in episode.read(taps, torch.cat(group))]
            if not self.layers:
                inputs = {layer.name for layer in episode.layers if layer.role == "input"}
                self.layers = [
                    _describe(v, part, v.layer in inputs) for v, part in zip(views, parts, strict=True)
                ]
                # Episode 1's classes pay for what all classes share.
                room += -tensor_bytes(self.layers) // len(rows)
            is_rooted, scale = self._scaling()
            features = signed_root(torch.cat(parts, 1), is_rooted) / scale
            classes += [
                _summarise(own, room, episode.generator) for own in features.split(list(map(len, group)))
            ]
        if tensor_bytes(classes) > room * len(classes):
            warnings.warn(
                f"{episode.bytes_per_class} bytes a class are too few for the Gaussian detector, which takes "
                "a few more; raise memory_per_class.",
                stacklevel=2,
            )
        self.episodes.append(
            [{"label": int(label), **own} for label, own in zip(episode.classes, classes, strict=True)]
        )

    def taps(self) -> list[Tap]:
        labels = [stored["label"] for classes in self.episodes for stored in classes]
        return [*(view.tap() for view in self._views()), logits_tap(labels)]

    def scorer(self) -> nn.Module:
        is_rooted, scale = self._scaling()
        episodes = [[_gaussian(stored, len(scale)) for stored in classes] for classes in self.episodes]
        return GaussianScorer(episodes, is_rooted, scale, self.sharing)

    @property
    def memory_bytes(self) -> int:
        return tensor_bytes(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {"layers": list(self.layers), "episodes": list(self.episodes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.layers, self.episodes = list(state["layers"]), list(state["episodes"])

    def _views(self) -> list[View]:
        return [
            View(layer["name"], unpack(layer["mask"], 1, 8 * len(layer["mask"])).bool(), layer["grid"])
            for layer in self.layers
        ]

    def _scaling(self) -> tuple[Tensor, Tensor]:
        """For each feature, whether its root is taken and what it is then divided by."""
        widths = torch.tensor([view.width for view in self._views()])
        is_rooted = torch.tensor([layer["is_rooted"] for layer in self.layers])
        scales = torch.stack([layer["scale"] for layer in self.layers]).float()
        return is_rooted.repeat_interleave(widths), scales.repeat_interleave(widths)


def _describe(view: View, features: Tensor, is_input: bool) -> dict[str, Any]:
    """The root of an activation is nearer to Gaussian. Each layer gets the same average spread."""
    is_rooted = not is_input or bool(features.min() >= 0)
    features = signed_root(features, torch.tensor(is_rooted))
    # The second term gives a scale to features that are constant in episode 1.
    variance = features.var(0, correction=0).mean() + 1e-3 * features.square().mean()
    return {
        "name": view.layer,
        "mask": pack(view.mask, 1),
        "grid": view.grid,
        "is_rooted": is_rooted,
        "scale": torch.where(variance > 0, variance.sqrt(), 1).bfloat16(),
    }


def _summarise(features: Tensor, room: int, generator: torch.Generator) -> dict[str, Any]:
    """One class in at most `room` bytes."""
    count, width = features.shape
    mean = features.mean(0, keepdim=True)
    centred = (features - mean) / max(count - 1, 1) ** 0.5
    room -= torch.bfloat16.itemsize
    # The mean of very few samples is close to each of them: it gets one bit a feature for each sample.
    affordable = [
        bits for bits in range(1, min(count, MEAN_BITS) + 1) if quantised_bytes(width, bits) <= room
    ]
    mean_bits = max(affordable, default=1)
    room -= quantised_bytes(width, mean_bits)
    rank = min(room // quantised_bytes(width, LOADING_BITS), count // SAMPLES_PER_LOADING, width)
    loadings = torch.zeros(0, width)
    if rank > 0:
        seed = int(torch.randint(2**31, (), generator=generator))
        _, spreads, directions = randomized_svd(centred.numpy(), rank, n_iter=3, random_state=seed)
        loadings = torch.from_numpy(spreads[:, None] * directions)
    return {
        "mean": quantised(mean, mean_bits),
        "loadings": quantised(loadings, LOADING_BITS),
        "residual": ((centred.square().sum() - loadings.square().sum()).clamp(min=0) / width).bfloat16(),
    }


def _gaussian(stored: dict[str, Any], width: int) -> Gaussian:
    return Gaussian(
        restored(stored["mean"], width)[0], restored(stored["loadings"], width), float(stored["residual"])
    )
