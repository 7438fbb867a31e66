"""A NICE model that learns, answers and is saved without Avalanche or scikit-learn."""

import copy
import math
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from tqdm import tqdm

from avalanche_nice.data.formats import InputFormat
from avalanche_nice.data.scaling import ScaledRows, Scaling
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.splits import Rows, Split
from avalanche_nice.nice.context import Context
from avalanche_nice.nice.detectors import GaussianDetector, calibration
from avalanche_nice.nice.detectors.base import bytes_per_class
from avalanche_nice.nice.detectors.records import Records
from avalanche_nice.nice.episode import EpisodeData
from avalanche_nice.nice.growth import SPARE_SHARE
from avalanche_nice.nice.learner import Learner, enough_epochs
from avalanche_nice.serving import known
from avalanche_nice.serving.export import Observer
from avalanche_nice.serving.files import CHECKPOINT_VERSION, FilePath, check_version, write_contents
from avalanche_nice.serving.model import Description, Model, check_trusted
from avalanche_nice.serving.settings import Settings, make_augmentation, make_criterion, make_optimizer
from avalanche_nice.training.checks import evaluating
from avalanche_nice.training.randomness import preserved_randomness
from avalanche_nice.training.samples import Samples

FORMAT = "avalanche-nice classifier"
FORMAT_VERSION = 1
_LEARNER_KEYS = {"phase_epochs", "activation_fraction", "last_episode", "max_growth", "columns", "turns"}


class NICEModel(Model):
    """`label_type` is the NumPy type that Python's labels had before they became names; None for a file's."""

    def __init__(
        self, about: Description, settings: Settings, device: str, method: str | None = None
    ) -> None:
        super().__init__(about, method)
        self.settings, self.device = settings, device
        self.label_type: str | None = None
        self.strays = torch.zeros(0)  # See `known`.
        self.context = Context(settings.detector, settings.detector_options, settings.memory_per_class or 50)
        with self._seeded():
            network = settings.model.build(about.input_format.shape).to(device)
        self.learner = _ShownLearner(
            network,
            self.context,
            precision=settings.precision,
            least_samples=settings.least_samples if settings.has_neurons else sys.maxsize,
            **settings.model_dump(include=_LEARNER_KEYS),
        )

    @classmethod
    def trained(cls, split: Split, settings: Settings, data: DataSettings, device: str) -> "NICEModel":
        examples, first = split.train.examples, split.train.of_classes(split.episodes[0])
        input_format = InputFormat.of(examples)
        # The records find columns in odd units themselves, and a scale for each would harm embeddings.
        is_common = len(input_format.shape) == 1 and "normalize" not in data.model_fields_set
        rows = _in_fixed_order(first).indices
        scaling = Scaling.fitted(examples.inputs, rows, "common" if is_common else data.normalize)
        settings = settings.resolved(input_format.shape, len(split.class_names))
        model = cls(Description([], input_format, scaling, data), settings, device)
        model.learn(split)
        return model

    @cached_property
    def known_threshold(self) -> float | None:  # type: ignore[override]
        detector = self.context.detector
        return known.threshold(detector, self.strays) if isinstance(detector, GaussianDetector) else None

    def learn(self, split: Split) -> None:
        """An error or Ctrl-C undoes all of its episodes."""
        before = self._contents()
        before["model"] = {name: tensor.clone() for name, tensor in before["model"].items()}
        before["context"] |= {"detector": self.context.detector.snapshot()}
        try:
            super().learn(split)
        except BaseException:
            fresh = NICEModel(self.about, self.settings, self.device, self.method)
            fresh._load(before)
            self.__dict__ = vars(fresh)
            raise

    def reconfigured(self, settings: Settings, device: str) -> "NICEModel":
        """A copy that goes on with these settings, which must keep the network."""
        model = NICEModel(copy.deepcopy(self.about), settings, device, self.method)
        model._load(self._contents())
        return model

    def save(self, path: FilePath) -> None:
        write_contents(self._contents() | {"extra": self.about.as_dict()}, path)

    @classmethod
    def restore(
        cls, contents: dict[str, Any], path: FilePath, device: str, trusted: Sequence[str]
    ) -> "NICEModel":
        """From what `as_classifier` returned."""
        settings = Settings(**contents["settings"])
        check_trusted(settings.model.name, settings.model.is_built_in, trusted, path)
        model = cls(Description.from_dict(contents["extra"]), settings, device, contents["method"])
        try:
            model._load(contents)
        except RuntimeError as error:
            raise ValueError(f"Cannot load {path}: it was saved from another model. {error}") from error
        # The file of an unfinished run names classes that are still to come.
        learned = model.learner.classes.outputs_by_label()
        model.about.names = [
            name if label in learned else None for label, name in enumerate(model.about.names)
        ]
        return model

    def as_module(self) -> nn.Module:
        return Observer(self.learner.predictor(self.about.input_format.shape))

    def _contents(self) -> dict[str, Any]:
        """All of the file but the description."""
        return {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "method": self.method,
            "settings": self.settings.model_dump(mode="json"),
            "label_type": self.label_type,
            "strays": self.strays,
            "model": dict(self.learner.model.state_dict()),
            "learner": self.learner.state_dict(),
            "context": self.context.state_dict(),
        }

    def _load(self, contents: dict[str, Any]) -> None:
        """Into a newly built model."""
        self.label_type, self.strays = contents["label_type"], contents["strays"]
        with self._seeded():
            self.learner.reshape_model(contents["learner"])
            self.learner.model.load_state_dict(contents["model"])
            self.learner.load_state_dict(contents["learner"])
        self.context.load_state_dict(contents["context"])

    def _observe(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with evaluating(self.learner.model):
            predictor, scores, familiarity = self.learner.observe(x.to(self.device))
        return predictor.log_probabilities(scores), familiarity

    def _learn(self, split: Split, names: list[str | None]) -> None:
        learner, settings, detector = self.learner, self.settings, self.context.detector
        if detector.is_papers_kind and (again := set(split.class_names) & set(self.class_names)):
            raise ValueError(
                f"The {settings.detector} detector has already learned class {min(again)!r} and cannot learn "
                "it twice. Remove it from the data, or list the new classes in data.episodes."
            )
        criterion = make_criterion(settings)
        for classes in split.episodes:
            rows = _in_fixed_order(split.train.of_classes(classes))
            dataset = ScaledRows(rows, names, self.about.scaling)
            samples = Samples(dataset, self.device, cache_bytes=settings.cache_bytes)
            steps = math.ceil(len(samples) / settings.batch_size)
            before = (
                Records(**detector.records.state_dict()) if isinstance(detector, GaussianDetector) else None
            )
            with self._seeded():
                self._make_room(len(names))
                learner.learn(
                    samples,
                    make_optimizer(settings, learner.model),
                    epochs=enough_epochs(settings.epochs, steps, settings.least_steps),
                    batch_size=settings.batch_size,
                    criterion=criterion,
                    augment=make_augmentation(settings, self.about.input_format, self.about.scaling),
                    scheduler=settings.scheduler,
                )
                vars(self).pop("known_threshold", None)
                if before and calibration.is_due(before.count(), len(samples)):
                    self._measure_strays(samples, before)

    def _forget(self, labels: list[int]) -> None:
        self.learner.forget(labels)
        vars(self).pop("known_threshold", None)

    def _make_room(self, n_labels: int) -> None:
        learner, settings = self.learner, self.settings
        n_episodes = 1
        if learner.network is not None:
            network = learner.require_network()
            n_episodes += network.count_trained_episodes()
            # Loading repeats each step of growth, so the steps are large and few.
            if n_labels > (room := learner.classes.count_columns(network.graph.output.shape[0])):
                learner.grow_outputs(max(n_labels, room * 3 // 2))
        # Earlier episodes may have used up a layer. A user's own model may be unable to grow.
        if settings.has_neurons and settings.model.is_built_in and settings.max_growth is None:
            learner.growth.max_growth = 1 + SPARE_SHARE * n_episodes

    def _measure_strays(self, samples: Samples, before: Records) -> None:
        detector, network = self.context.detector, self.learner.require_network()
        assert isinstance(detector, GaussianDetector)
        read, taps = EpisodeData(network, samples, 0).reader(), detector.taps()
        scale = detector.scaler()
        outputs, features = self.learner.classes.outputs_by_label(), {}
        with evaluating(network.model):
            for label in known.spaced(samples.labels.unique().tolist()):
                rows = (samples.labels == label).nonzero()[:, 0]
                rows = rows[torch.randperm(len(rows))[: known.MOST_SAMPLES]]
                features[outputs[label][-1]] = scale([part.float().cpu() for part in read(taps, rows)])
        share = bytes_per_class(self.context.memory_per_class, network.layers(0))
        self.strays = known.with_strays_of(features, before, detector, share, self.strays)

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        with preserved_randomness():
            torch.default_generator.manual_seed(self.settings.seed + len(self.about.names))
            yield


def as_classifier(contents: dict[str, Any], path: FilePath) -> dict[str, Any] | None:
    """The contents of a classifier's file, which a NICE run's are turned into. None for other runs."""
    if contents.get("format") == FORMAT:
        check_version(contents, FORMAT_VERSION, path)
        return contents
    if "run" not in contents.get("extra", ()):
        raise ValueError(
            f"{path} has no model recipe, since neither train nor compare wrote it; use load_checkpoint."
        )
    check_version(contents, CHECKPOINT_VERSION, path)
    run = contents["extra"]["run"]
    if run["strategy"] not in ("nice", "nice-logistic"):
        return None
    chosen = {"least_steps": 0, "memory_per_class": 50} | run["training"] | run["keywords"]
    settings = {
        key: value for key, value in chosen.items() if key in Settings.model_fields and value is not None
    }
    return {
        "extra": contents["extra"],
        "method": run["method"],
        "settings": settings | {"model": run["model"], "seed": run["seed"]},
        "label_type": None,
        "strays": torch.zeros(0),
        "model": contents["model"],
        "learner": contents["parts"]["AgingPlugin"],
        "context": contents["parts"]["ContextPlugin"],
    }


class _ShownLearner(Learner):
    """On a terminal, an episode that takes more than a second shows its epochs."""

    def learn(self, *arguments: Any, **options: Any) -> None:
        self._bar = tqdm(
            total=options["epochs"], desc="Training", unit="epoch", leave=False, disable=None, delay=1
        )
        try:
            super().learn(*arguments, **options)
        finally:
            vars(self).pop("_bar").close()

    def begin_epoch(self, epoch: int, epochs: int, steps_per_epoch: int) -> None:
        self._bar.update(epoch > 0)
        super().begin_epoch(epoch, epochs, steps_per_epoch)


def _in_fixed_order(rows: Rows) -> Rows:
    """Sorted by their contents, so that the order in which they came changes nothing."""
    inputs = rows.examples.inputs
    keys = np.array([zlib.crc32(inputs[row].tobytes()) for row in rows.indices])
    return Rows(rows.examples, rows.indices[np.lexsort([pd.factorize(rows.labels, sort=True)[0], keys])])
