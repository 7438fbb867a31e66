"""Our decision rule: a small density for each class, joined with the logits as far as those have earned."""

import math
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.nice.detectors import calibration, features
from avalanche_nice.nice.detectors.base import IMPOSSIBLE, ByEpisode, DecisionRule, Episode
from avalanche_nice.nice.detectors.calibration import Belief
from avalanche_nice.nice.detectors.features import (
    LATER_BYTES,
    LATER_FEATURES,
    MIXING_SHARE,
    SAMPLES_PER_LATER_FEATURE,
)
from avalanche_nice.nice.detectors.likelihood import Chain, tempered
from avalanche_nice.nice.detectors.migration import from_format_1
from avalanche_nice.nice.detectors.packing import floats, tensor_bytes
from avalanche_nice.nice.detectors.records import Record, Records, shift_from
from avalanche_nice.nice.detectors.views import Features, View
from avalanche_nice.nice.network import NEVER, Layer, MeanActivation, Tap
from avalanche_nice.training.checks import NonFiniteError

# A class whose mean has moved by this share of its variance is in another domain.
FAR = 0.25
_LEAST_EVIDENCE = 16
_LARGEST = 1e12  # Of a scaled feature; sums of squares must stay finite.
_LEAST_SAMPLE_LIMIT = 1500
_VALUES_PER_READ = 2**26
_PROBE_SAMPLES = 64
# In place of the weight of an episode whose logits know nothing of its classes.
_NO_LOGITS = -1


class GaussianDetector(DecisionRule):
    """Keeps a record of each class's activations, and a covariance that all classes share.

    :param sharing: fixes the weight of a class's own directions at 1 - sharing. By default it grows with
        the class's samples.
    :param logit_weight: adds this multiple of each logit to its class's score, across episodes. That suits
        logits trained with `turns`. By default they count only within an episode, as far as they have earned.
    :param inputs_only: a control that reads the model's inputs and no neuron.
    :param first_episode_only: a control that reads the inputs and episode 1's hidden neurons, and no logit.
    """

    def __init__(
        self,
        *,
        sharing: float | None = None,
        logit_weight: float | None = None,
        inputs_only: bool = False,
        first_episode_only: bool = False,
    ) -> None:
        self.sharing, self.inputs_only, self.first_episode_only = sharing, inputs_only, first_episode_only
        self.logit_weight = logit_weight
        self._check_settings()
        self.views: list[list[dict[str, Any]]] = []  # Those that each episode added.
        self.records = Records()
        self.belief = Belief.first(0)
        self.logit_weights = torch.zeros(0, dtype=torch.bfloat16)  # One for each episode.

    def fit(self, episode: Episode) -> None:
        is_new = not self.records.classes.keys() >= set(episode.classes)
        n_records = len(self.records.classes.keys() | set(episode.classes))
        budget = episode.bytes_per_class * (episode.n_labels or n_records)
        added = self._choose_views(episode, int(MIXING_SHARE * budget) - self._overhead)
        views = [*map(View.restore, self._stored_views()), *added]
        taps, width = [view.tap() for view in views], sum(view.width for view in views)
        weight = 0 if episode.is_trained else _NO_LOGITS
        self.logit_weights = nn.functional.pad(self.logit_weights, (0, int(is_new)), value=weight)
        for index, rows in enumerate(_groups(episode, width)):
            parts = [floats(part).cpu() for part in episode.read(taps, torch.cat(list(rows.values())))]
            if added and not index:
                self._add_views(added, parts[-len(added) :], episode)
            scaled = _checked(self.scaler()(parts)).split(list(map(len, rows.values())))
            samples, share = dict(zip(rows, scaled, strict=True)), self._room(budget) / n_records
            is_due = episode.is_trained or calibration.is_due(self.records.count(), sum(map(len, scaled)))
            if is_due and not index:
                self._calibrate(episode, rows, samples, share)
            self.records.update(samples, share, episode.generator)
        self._warn_if_over(budget)

    def match(self, episode: Episode, homes: Mapping[int, list[int]]) -> tuple[dict[int, int], bool]:
        """The nearest record of each label; and whether the classes have moved, and new records fit."""
        taps, scale = self.taps(), self.scaler()
        nearest, moves = {}, []
        for label, rows in zip(episode.classes, episode.rows_by_class(_PROBE_SAMPLES), strict=True):
            x = scale([floats(part).cpu() for part in episode.read(taps, rows)])
            records = {output: Record.restore(self.records.classes[output]) for output in homes[label]}
            shifts = {output: shift_from(record, x) for output, record in records.items()}
            nearest[label] = min(shifts, key=shifts.__getitem__)
            moves += [shifts[nearest[label]]] * (len(rows) - 1)
        share = episode.bytes_per_class * episode.n_labels / (len(self.records.classes) + len(homes))
        has_room = share - self._overhead / len(self.records.classes) > x.shape[1] * 3 / 4
        return nearest, has_room and len(moves) >= _LEAST_EVIDENCE and statistics.mean(moves) > FAR

    def forget(self, classes: Sequence[int], budget: int) -> None:
        self.records.remove(classes, self._room(budget))
        self._warn_if_over(budget)

    def snapshot(self) -> dict[str, Any]:
        return self.state_dict()  # Nothing in it is ever changed in place.

    def taps(self) -> list[Tap]:
        return [View.restore(stored).tap() for stored in self._stored_views()]

    def scaler(self) -> Features:
        """From the results of the taps to the features that the records hold."""
        return Features(self._stored_views())

    def answerer(self, episodes: Sequence[Sequence[int]]) -> nn.Module:
        self._check_settings()
        chain = Chain(*self.records.restore(), self.belief.ridge, self.belief.temperature, self.sharing)
        order = self.records.columns([label for classes in episodes for label in classes])
        return _Answer(self.scaler(), chain, order, episodes, self.logit_weights.float(), self.logit_weight)

    @property
    def settings(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("sharing", "logit_weight", "inputs_only", "first_episode_only")
        }

    @property
    def memory_bytes(self) -> int:
        return tensor_bytes(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {
            "views": list(self.views),
            "records": self.records.state_dict(),
            "belief": self.belief.table,
            "logit_weights": self.logit_weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = state if "records" in state else from_format_1(state)
        self.views, self.records = list(state["views"]), Records(**state["records"])
        self.belief, self.logit_weights = Belief(state["belief"]), state["logit_weights"]

    def _check_settings(self) -> None:
        if self.sharing is not None and not 0 <= self.sharing <= 1:
            raise ValueError(f"sharing={self.sharing} is out of range; use a value in [0, 1].")
        if self.logit_weight and (self.inputs_only or self.first_episode_only):
            raise ValueError("The controls read no logit, so leave logit_weight out.")
        if self.logit_weight is not None and not 0 <= self.logit_weight < math.inf:
            raise ValueError(f"logit_weight={self.logit_weight} is out of range; use a number of at least 0.")

    def _stored_views(self) -> list[dict[str, Any]]:
        return [stored for added in self.views for stored in added]

    @property
    def _overhead(self) -> int:
        return tensor_bytes([self.views, self.belief.table, self.logit_weights])

    def _room(self, budget: int) -> int:
        """For the records. Mixing weights cannot shrink after `forget`, and must not crowd them out."""
        mixing = tensor_bytes([stored.get("mixtures") for stored in self._stored_views()])
        return budget - self._overhead + max(mixing - budget // 2, 0)

    def _warn_if_over(self, budget: int) -> None:
        if (n_records := len(self.records.classes)) and self.memory_bytes > budget:
            warnings.warn(
                f"{budget // n_records} bytes a class are too few for the Gaussians, which take "
                f"{math.ceil(self.memory_bytes / n_records)}; raise memory_per_class.",
                stacklevel=3,
            )

    def _smallest_new_class(self, episode: Episode) -> int:
        new = [label for label in episode.classes if label not in self.records.classes]
        return min((int((episode.labels == label).sum()) for label in new), default=0)

    def _choose_views(self, episode: Episode, spare_bytes: int) -> list[View]:
        inputs = [layer for layer in episode.layers if layer.role == "input"]
        hidden = [layer for layer in episode.layers if layer.role == "hidden"]
        is_first = not any((layer.episodes < episode.number).any() for layer in hidden)
        reads_neurons = episode.is_trained and not self.inputs_only
        views = list(map(View.restore, self._stored_views()))
        smallest = self._smallest_new_class(episode)
        if not views or (reads_neurons and is_first):
            layers = inputs + (_living_layers(episode, hidden) if reads_neurons else [])
            chosen = features.choose_views(layers, episode.bytes_per_class, smallest)
            features.mix_first_views(chosen, layers, spare_bytes)
            return [view for view in chosen if not views or view.layer not in {each.name for each in inputs}]
        if not reads_neurons or self.first_episode_only:
            return []
        first = [view for view in views if view is next(each for each in views if each.layer == view.layer)]
        most = min(
            (1 + LATER_FEATURES) * sum(view.width for view in first), episode.bytes_per_class / LATER_BYTES
        )
        room = min(int(most) - sum(view.width for view in views), smallest // SAMPLES_PER_LATER_FEATURE)
        return features.later_views(first, episode.layers, episode.number, room, spare_bytes)

    def _add_views(self, views: list[View], parts: list[Tensor], episode: Episode) -> None:
        inputs = {layer.name for layer in episode.layers if layer.role == "input"}
        room = episode.bytes_per_class * len(episode.classes) // 3 // max(len(inputs), 1)
        stored = [
            view.store(part, view.layer in inputs, room) for view, part in zip(views, parts, strict=True)
        ]
        if not self.views:
            self.belief = Belief.first(sum(view.width for view in views))
        self.views = [*self.views, stored]

    def _calibrate(
        self, episode: Episode, rows: dict[int, Tensor], samples: dict[int, Tensor], share: float
    ) -> None:
        """Set the ridge, the temperature, and the weight of this episode's logits."""
        held_out = calibration.cross_validate(self.records, samples, share, self.sharing, episode.generator)
        if held_out is None:
            return
        old_count = self.records.count()
        self.belief = self.belief.updated(held_out, old_count / (old_count + sum(map(len, samples.values()))))
        new = [label for label in samples if label not in self.records.classes]
        columns = torch.tensor([held_out.classes.index(label) for label in new], dtype=torch.long)
        which, answers = (held_out.answers[:, None] == columns).nonzero().T
        if len(which) and episode.is_trained and not (self.inputs_only or self.first_episode_only):
            asked = torch.cat(list(rows.values()))[held_out.positions[which]]
            densities = held_out.densities[self.belief.weights.argmax(), which]
            scores = tempered(densities, self.belief.temperature)[:, columns]
            logits, smallest = floats(episode.logits(new, asked)).cpu(), self._smallest_new_class(episode)
            width = sum(View.restore(stored).width for stored in self.views[0])
            weight = calibration.logit_weight(scores, logits, answers, smallest, width)
            # Beyond the last column, outputs have no neuron to read.
            self.logit_weights[-1] = _NO_LOGITS if (logits == logits[0]).all() else weight


class _Answer(nn.Module):
    """The chain gives each episode its probability, and the logits move that among the episode's classes."""

    order: Tensor
    logit_weights: Tensor
    has_logits: Tensor

    def __init__(
        self,
        features: Features,
        chain: Chain,
        order: Tensor,
        episodes: Sequence[Sequence[int]],
        logit_weights: Tensor,
        weight_across: float | None,
    ) -> None:
        super().__init__()
        earned = logit_weights.repeat_interleave(torch.tensor(list(map(len, episodes))))
        self.weight_across = weight_across if (earned != _NO_LOGITS).any() else None
        self.features, self.chain, self.by_episode = features, chain, ByEpisode(episodes)
        self.register_buffer("order", order)
        self.register_buffer("has_logits", earned != _NO_LOGITS)
        self.register_buffer("logit_weights", earned.clamp(min=0) * (weight_across is None))

    def forward(self, logits: Tensor, parts: list[Tensor]) -> tuple[Tensor, Tensor]:
        scores, familiarity = self.chain(self.features(parts).clamp(-_LARGEST, _LARGEST))
        scores = scores.index_select(1, self.order)
        if self.weight_across:
            # The classes that have logits keep their joint probability, or they would outbid the others.
            own = scores.masked_fill(~self.has_logits, IMPOSSIBLE)
            moved = (own + self.weight_across * logits).log_softmax(1) + own.logsumexp(1, keepdim=True)
            scores = torch.where(self.has_logits, moved, scores)
        within = self.by_episode(scores + self.logit_weights * logits).log_softmax(2)
        return self.by_episode.undo(self.by_episode(scores).logsumexp(2, keepdim=True) + within), familiarity


def _checked(scaled: Tensor) -> Tensor:
    if not (scaled.abs() <= _LARGEST).all():
        raise NonFiniteError(
            "A sample holds a NaN or an infinity, or a value too far from all others to compute with. "
            "Correct or remove it; nothing of this experience was learned."
        )
    return scaled


def _groups(episode: Episode, width: int) -> Iterator[dict[int, Tensor]]:
    """Each class's rows, for as many classes at a time as memory comfortably holds."""
    group: dict[int, Tensor] = {}
    n_values = 0
    for label, rows in zip(
        episode.classes, episode.rows_by_class(max(_LEAST_SAMPLE_LIMIT, 2 * width)), strict=True
    ):
        if group and n_values + len(rows) * width > _VALUES_PER_READ:
            yield group
            group, n_values = {}, 0
        group[int(label)], n_values = rows, n_values + len(rows) * width
    yield group


def _living_layers(episode: Episode, hidden: list[Layer]) -> list[Layer]:
    """With the episode's neurons as episode 1's. A layer that treats all samples alike says nothing."""
    own = {layer: layer.episodes == episode.number for layer in hidden}
    layers = [
        replace(layer, episodes=torch.where(mask, 1, NEVER)) for layer, mask in own.items() if mask.any()
    ]
    taps = [
        Tap(each.name, (each.episodes == 1).nonzero()[:, 0], MeanActivation(by_size=True)) for each in layers
    ]
    rows = torch.randperm(len(episode.labels), generator=episode.generator)[:_PROBE_SAMPLES]
    results = episode.read(taps, rows) if taps else []
    return [layer for layer, each in zip(layers, results, strict=True) if not torch.allclose(each, each[:1])]
