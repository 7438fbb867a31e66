"""What NICE keeps about past data, and the predictor that it builds from that and the network."""

import copy
from collections.abc import Sequence
from typing import Any

from avalanche_nice.nice.classes import ClassTable
from avalanche_nice.nice.detectors import DEFAULT_DETECTOR, Detector, Episode, make_detector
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

    def learn(self, data: EpisodeData, classes: ClassTable) -> None:
        """Add the current episode, whose neurons are final. An error changes nothing."""
        before = copy.deepcopy(self.state_dict())
        try:
            self._fit(self.detector, data, classes)
        except BaseException:
            self.load_state_dict(before)
            raise
        self.forget_predictor()

    def predictor(
        self, network: AgedNetwork, classes: ClassTable, phases: Phases | None, shape: Sequence[int]
    ) -> Predictor:
        """For inputs of this shape. In mid-episode its detector is a provisional copy."""
        # Optimizers and .data can change weights without a trace, so the steps are counted too.
        versions = [tensor._version for tensor in (*network.model.parameters(), *network.model.buffers())]
        built_from = (network.analyses, tuple(shape), versions, phases and phases.n_steps)
        if self._predictor is None or built_from != self._built_from:
            detector, episodes = self.detector, classes.episodes if phases else classes.finished
            if phases and classes.finished:
                detector = copy.deepcopy(detector)
                self._fit(detector, phases.data, classes)
            with preserved_randomness():
                self._predictor, self._built_from = Predictor(network, detector, episodes, shape), built_from
        return self._predictor

    def forget_predictor(self) -> None:
        self._predictor = None

    def state_dict(self) -> dict[str, Any]:
        return {"kind": type(self.detector).__name__, "detector": self.detector.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["kind"] != type(self.detector).__name__:
            raise ValueError(f"its detector is a {state['kind']}, not a {type(self.detector).__name__}")
        self.detector.load_state_dict(state["detector"])
        self.forget_predictor()

    def _fit(self, detector: Detector, data: EpisodeData, classes: ClassTable) -> None:
        with preserved_randomness():
            data = data.as_at_test_time()
            episode = Episode(
                number=classes.number,
                classes=classes.current,
                labels=data.samples.labels,
                layers=data.network.layers(len(classes.finished)),
                memory_per_class=self.memory_per_class,
                generator=derived_generator(),
                read=data.reader(),
            )
            detector.fit(episode)
