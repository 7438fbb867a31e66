"""What NICE keeps about past data, and the predictor that it builds from that and the network."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from avalanche_nice.nice.classes import ClassTable
from avalanche_nice.nice.detectors import DEFAULT_DETECTOR, DecisionRule, Episode, make_detector
from avalanche_nice.nice.detectors.base import bytes_per_class
from avalanche_nice.nice.episode import EpisodeData
from avalanche_nice.nice.network import AgedNetwork
from avalanche_nice.nice.phases import Phases
from avalanche_nice.nice.predictor import Predictor
from avalanche_nice.training.checks import require_at_least
from avalanche_nice.training.randomness import derived_generator, preserved_randomness


class Context:
    """A detector with its budget. The arguments are those of `ContextPlugin`."""

    def __init__(
        self,
        detector: Any = DEFAULT_DETECTOR,
        detector_options: dict[str, Any] | None = None,
        memory_per_class: int = 50,
    ) -> None:
        require_at_least(1, memory_per_class=memory_per_class)
        self.detector = make_detector(detector, detector_options)
        self.memory_per_class = memory_per_class
        self._predictor: Predictor | None = None
        self._built_from: tuple[Any, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_predictor": None}

    def learn(self, data: EpisodeData, classes: ClassTable, is_trained: bool) -> None:
        """Add the open experience, whose neurons are final. An error changes nothing."""
        before = self.detector.snapshot()
        try:
            self._fit(self.detector, data, classes, is_trained)
        except BaseException:
            self.detector.load_state_dict(before)
            raise
        self.forget_predictor()

    def match(
        self, data: EpisodeData, classes: ClassTable, homes: Mapping[int, list[int]]
    ) -> tuple[dict[int, int], bool]:
        """See `DecisionRule.match`."""
        with preserved_randomness():
            episode = self._episode(data, classes, {label: label for label in homes})
            return self.detector.match(episode, homes)

    def forget(self, outputs: Sequence[int], network: AgedNetwork, n_labels_left: int) -> None:
        budget = n_labels_left * bytes_per_class(self.memory_per_class, network.layers(0))
        self.detector.forget(outputs, budget)
        self.forget_predictor()

    def predictor(
        self, network: AgedNetwork, classes: ClassTable, phases: Phases | None, shape: Sequence[int]
    ) -> Predictor:
        """For inputs of this shape. In mid-episode its detector is a provisional copy."""
        # Optimizers and .data can change weights without a trace, so the steps are counted too.
        versions = [tensor._version for tensor in (*network.model.parameters(), *network.model.buffers())]
        built_from = (
            network.analyses,
            tuple(shape),
            versions,
            phases and phases.n_steps,
            self.detector.settings,
        )
        if self._predictor is None or built_from != self._built_from:
            detector = self.detector
            if phases and len(classes.episodes) >= detector.least_episodes:
                detector = copy.deepcopy(detector)
                self._fit(detector, phases.data, classes, True)
            with preserved_randomness():
                self._predictor, self._built_from = Predictor(network, detector, classes, shape), built_from
        return self._predictor

    def forget_predictor(self) -> None:
        self._predictor = None

    def state_dict(self) -> dict[str, Any]:
        detector = self.detector
        return {
            "kind": type(detector).__name__,
            "settings": detector.settings,
            "detector": detector.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["kind"] != type(self.detector).__name__:
            raise ValueError(f"its detector is a {state['kind']}, not a {type(self.detector).__name__}")
        # Format 1 did not record them.
        if (saved := state.get("settings", self.detector.settings)) != self.detector.settings:
            raise ValueError(
                f"its detector has the settings {saved}, and this one {self.detector.settings}; "
                "pass the detector and detector_options that it was trained with"
            )
        self.detector.load_state_dict(state["detector"])
        self.forget_predictor()

    def _fit(self, detector: DecisionRule, data: EpisodeData, classes: ClassTable, is_trained: bool) -> None:
        with preserved_randomness():
            detector.fit(replace(self._episode(data, classes, classes.routes), is_trained=is_trained))

    def _episode(self, data: EpisodeData, classes: ClassTable, routes: Mapping[int, int]) -> Episode:
        data = data.as_at_test_time()
        labels, places = data.samples.labels.unique(return_inverse=True)
        return Episode(
            number=classes.number,
            classes=sorted(routes.values()),
            labels=torch.tensor([routes.get(label, label) for label in labels.tolist()])[places],
            layers=data.network.layers(len(classes.finished)),
            memory_per_class=self.memory_per_class,
            generator=derived_generator(),
            read=data.reader(),
            n_labels=len(classes.outputs_by_label().keys() | routes.keys()),
        )
