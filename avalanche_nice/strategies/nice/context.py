"""Context detection: lines 9 and 10 of NICE's Algorithm 1, and prediction, as a plugin."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_utils import stream_type
from torch import Tensor, nn

from avalanche_nice.nice.detectors import DEFAULT_DETECTOR, Detector, Episode, make_detector
from avalanche_nice.nice.episode import EpisodeData
from avalanche_nice.nice.growth import has_incremental_head
from avalanche_nice.nice.predictor import LOG_FLOOR, Predictor
from avalanche_nice.strategies.datasets import unaugmented
from avalanche_nice.strategies.metrics import publish
from avalanche_nice.strategies.nice.aging import AgingPlugin
from avalanche_nice.training.checks import require_at_least
from avalanche_nice.training.randomness import (
    derived_generator,
    preserved_randomness,
    random_state,
    set_random_state,
)


class ContextPlugin(SupervisedPlugin):
    """Learns to tell episodes apart, and in eval answers with a class of the episode that it detects.

    It needs an `AgingPlugin` on the same strategy.

    :param detector: a detector's name, a scikit-learn classifier for the published chain, or a `Detector`.
    :param detector_options: keyword arguments for a detector that is given by name.
    :param memory_per_class: the paper's m. A class may take m x neurons / 8 bytes.
    """

    _predictor: Predictor | None
    _key: tuple[Any, ...]  # What the predictor was built from.
    _observed: tuple[Tensor, Predictor, Tensor, Tensor] | None  # The latest output, and how it came about.

    def __init__(
        self,
        *,
        detector: Any = DEFAULT_DETECTOR,
        detector_options: dict[str, Any] | None = None,
        memory_per_class: int = 50,
    ) -> None:
        super().__init__()
        require_at_least(1, memory_per_class=memory_per_class)
        self.detector = make_detector(detector, detector_options)
        self.memory_per_class = memory_per_class
        self._forget_predictor()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_predictor": None, "_observed": None}

    @property
    def memory_bytes(self) -> int:
        return self.detector.memory_bytes

    def learn_context(self, strategy: Any) -> None:
        """Called by the `AgingPlugin` once an episode's neurons are final."""
        aging = aging_of(strategy)
        self._fit(self.detector, aging)
        self._forget_predictor()
        publish(strategy, "NICE/memory_bytes", self.memory_bytes, len(aging.episode_classes))

    def predictor(self, strategy: Any, shape: Sequence[int]) -> Predictor:
        """In mid-episode its detector is a provisional copy."""
        aging = aging_of(strategy)
        if not aging.episode_classes:
            raise ValueError("NICE has not learned anything yet; train on an experience first.")
        if aging.classes:
            aging.follow_changes(strategy)
        network = aging.require_network()
        # Optimizers and .data can change weights without a trace, so the step count is part of the key.
        versions = [tensor._version for tensor in (*network.model.parameters(), *network.model.buffers())]
        key = (network.analyses, tuple(shape), versions, aging.classes, strategy.clock.train_iterations)
        if self._predictor is None or key != self._key:
            detector = self.detector
            if aging.classes and aging.finished:
                detector = copy.deepcopy(detector)
                self._fit(detector, aging)
            with preserved_randomness():
                self._predictor, self._key = Predictor(network, detector, aging.episode_classes, shape), key
        return self._predictor

    def log_probabilities(self, strategy: Any, x: Tensor) -> Tensor:
        if not aging_of(strategy).episode_classes:
            return torch.zeros_like(strategy.model(x)).log_softmax(1)
        predictor = self.predictor(strategy, x.shape[1:])
        within, context = predictor.observe(x)
        output = predictor.join(within, context)
        self._observed = (output, predictor, within, context)
        return output

    def before_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        aging_of(strategy)

    def before_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._random_state = random_state()
        self._counts = torch.zeros(3, dtype=torch.long, device=strategy.device)

    def before_eval_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._stream = stream_type(strategy.experience)

    def after_eval_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        output, labels = strategy.mb_output, strategy.mb_y
        if self._observed is None or self._observed[0] is not output:
            output = self.log_probabilities(strategy, strategy.mb_x)
        # A head that grows may not have reached these labels yet.
        can_grow = aging_of(strategy).growth.is_automatic or has_incremental_head(strategy.model)
        missing = max(int(labels.max()) + 1 - output.shape[1], 0) if can_grow else 0
        strategy.mb_output = nn.functional.pad(output, (0, missing), value=LOG_FLOOR)
        if self._observed is not None:
            self._counts += _count_hits(*self._observed[1:], labels)
        self._observed = None

    def after_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        set_random_state(self._random_state)
        total, *hits = self._counts.tolist()
        for name, count in zip(("context_accuracy", "accuracy_given_episode"), hits, strict=True):
            if total:
                step = len(aging_of(strategy).episode_classes)
                publish(strategy, f"NICE/{name}/{self._stream}_stream", count / total, step)

    def state_dict(self) -> dict[str, Any]:
        return {"kind": type(self.detector).__name__, "detector": self.detector.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["kind"] != type(self.detector).__name__:
            raise ValueError(f"its detector is a {state['kind']}, not a {type(self.detector).__name__}")
        self.detector.load_state_dict(state["detector"])
        self._forget_predictor()

    def _forget_predictor(self) -> None:
        self._predictor, self._key, self._observed = None, (), None

    def _fit(self, detector: Detector, aging: AgingPlugin) -> None:
        assert aging.data is not None and aging.network is not None
        with preserved_randomness():
            data = _without_augmentation(aging.data)
            episode = Episode(
                number=len(aging.finished) + 1,
                classes=aging.classes,
                labels=data.samples.labels,
                layers=aging.network.layers(len(aging.finished)),
                memory_per_class=self.memory_per_class,
                generator=derived_generator(),
                read=data.read,
            )
            detector.fit(episode)


def aging_of(strategy: Any) -> AgingPlugin:
    for plugin in strategy.plugins:
        if isinstance(plugin, AgingPlugin):
            return plugin
    raise ValueError("ContextPlugin needs an AgingPlugin on the same strategy.")


def _without_augmentation(data: EpisodeData) -> EpisodeData:
    """The detector should know the inputs as they will come at test time."""
    samples = data.samples
    if not samples.is_random:
        return data
    try:
        plain = unaugmented(samples)
    except ValueError:
        # The training set has no usable eval transform.
        return data
    return EpisodeData(data.network, plain, 0) if plain.example.shape == samples.example.shape else data


def _count_hits(predictor: Predictor, within: Tensor, context: Tensor, labels: Tensor) -> Tensor:
    """Counts of samples of learned classes, of right episodes, and of right classes within the true one."""
    n_outputs, longest = len(predictor.places), predictor.slots.shape[1]
    places = predictor.places[labels.clamp(0, n_outputs - 1)]
    is_learned = (labels < n_outputs) & (places < predictor.slots.numel())
    episodes = (places // longest).clamp(max=len(predictor.slots) - 1)
    best_within = within.argmax(2).gather(1, episodes.unsqueeze(1)).squeeze(1)
    hits = torch.stack([is_learned, context.argmax(1) == episodes, best_within == places % longest])
    return (hits & is_learned).sum(1)
