"""`NICEClassifier`: scikit-learn's interface to a NICE model."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from avalanche_nice.data.examples import Examples
from avalanche_nice.data.formats import InputFormat
from avalanche_nice.data.images import IMAGE_SUFFIXES
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.sources import read_data_frame, read_pictures
from avalanche_nice.data.splits import Rows, Split
from avalanche_nice.data.tables.layout import joined_frames
from avalanche_nice.serving.files import FilePath, read_contents
from avalanche_nice.serving.nice_model import NICEModel, as_classifier
from avalanche_nice.serving.settings import Settings
from avalanche_nice.training.devices import check_device

# Fewer rows than this cannot show the units of a table's columns.
FIRST_ROWS = 32
_DATA_KEYS = ("ignore_columns", "text_columns", "date_order", "image_size", "memory_limit_mb")
# The network's inputs and layers follow from these.
_FIXED = {"model": "hidden"} | {
    key: f"data[{key!r}]" for key in ("ignore_columns", "text_columns", "image_size")
}


class NICEClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that goes on learning and forgetting classes, without their old samples.

    `X` is an array or a data frame of features, a list of images or their paths, or a list of texts.

    :param backbone: a pretrained encoder for images or text: a name on the Hugging Face hub, a folder, or
        "auto" for the default of each.
    :param data: how to read `X`, with the commands' `data` keys, such as `{"date_order": "day-first"}`.
    :param hidden: widths of hidden layers that NICE trains on the features, beside the class records.
    :param memory_per_class: a class may take this many bits for each feature and neuron.
    :param epochs: passes over each call's samples, if any neurons train. By default 10, or 200 steps.
    :param augment, scheduler: as in a config, and by name only, since the file carries them.
    """

    def __init__(
        self,
        backbone: str | os.PathLike[str] | None = None,
        *,
        data: Mapping[str, Any] | None = None,
        hidden: Sequence[int] | None = None,
        memory_per_class: int | None = None,
        epochs: int | None = None,
        learning_rate: float = 1e-3,
        batch_size: int = 32,
        augment: Any = None,
        scheduler: Any = None,
        device: str = "cpu",
        random_state: Any = 0,
    ) -> None:
        self.backbone = backbone
        self.data = data
        self.hidden = hidden
        self.memory_per_class = memory_per_class
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.augment = augment
        self.scheduler = scheduler
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> "NICEClassifier":
        """Start afresh."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> "NICEClassifier":
        """Learn new classes, more of known ones, or both. `classes` is accepted and not needed."""
        if y is None:
            raise ValueError("NICEClassifier requires y to be passed, but the target y is None.")
        model = getattr(self, "model_", None)
        X, y = self._checked(X, is_first=model is None), self._checked_labels(y)
        check_consistent_length(X, y)
        names, kind = _names_of(y), y.dtype
        if model and _kind_of(y) != "text":
            kind = np.promote_types(kind, self.classes_.dtype)
        first = getattr(self, "first_rows_", None)
        if first and type(first[0]) is type(X):
            # The new rows lead, so that an error gives their own numbers.
            X = joined_frames(first[0], X) if isinstance(X, pd.DataFrame) else np.concatenate([X, first[0]])
            names, model = np.concatenate([names, first[1]]), None
        model = model and self._with_changed_parameters(model)
        examples = self._examples(X, names, model)
        split = Split([sorted(set(names))], Rows.whole(examples), None)
        is_young = model is None and len(X) < FIRST_ROWS and not isinstance(X, list)
        if model is None:
            model = NICEModel.trained(split, self._settings(), self._data(), str(check_device(self.device)))
        else:
            model.learn(split)
        model.label_type = kind.name if kind.kind in "biufO" else "str"
        self.first_rows_, self.asked_ = (X.copy(), names) if is_young else None, self._asked()
        return self._take(model)

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """One column for each of `classes_`."""
        return self._answer(X)[0][:, self.columns_]

    def score_samples(self, X: Any) -> np.ndarray:
        """One number for each input; higher is more like a learned class. See `known_threshold_`."""
        return self._answer(X)[1]

    @property
    def known_threshold_(self) -> float | None:
        """About 95% of the learned classes' inputs get at least this from `score_samples`."""
        return self.model_.known_threshold

    def forget(self, labels: Iterable[Any]) -> "NICEClassifier":
        """These labels are never answered again, unless they are learned anew."""
        check_is_fitted(self)
        self.model_.forget(
            _names_of(np.array([labels] if isinstance(labels, str) else list(labels))).tolist()
        )
        self.first_rows_ = None
        return self._take(self.model_)

    def save(self, path: FilePath) -> None:
        """Write the file that the commands use. It holds no sample, and no weight of the backbone."""
        check_is_fitted(self)
        self.model_.save(path)

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        backbone: FilePath | None = None,
        device: str = "cpu",
        trust: Sequence[str] = (),
    ) -> "NICEClassifier":
        """Open a file of `save`, of the commands, or of a NICE run of `compare`.

        :param backbone: the folder of a local backbone that this machine has not seen.
        :param trust: the `package.module:name` of your own model, if the file needs one.
        """
        if (contents := as_classifier(read_contents(path), path)) is None:
            raise ValueError(f"{path} is the run of a method other than NICE; the commands can use it.")
        model = NICEModel.restore(contents, path, str(check_device(device)), trust)
        settings, form = model.settings, model.about.input_format
        if backbone is not None:
            model.use_backbone(os.fspath(backbone))
        elif own := form.conventions.backbone:
            backbone = own.folder() if own.is_local else own.name
        classifier = cls(
            backbone,
            hidden=tuple((settings.model.model_extra or {}).get("hidden", ())) or None,
            memory_per_class=settings.memory_per_class,
            epochs=None if settings.least_steps else settings.epochs,
            learning_rate=settings.lr,
            batch_size=settings.batch_size,
            augment=settings.augment or None,
            scheduler=settings.scheduler,
            device=device,
            random_state=settings.seed,
        )
        if form.columns or (len(form.shape) == 1 and not form.conventions.backbone):
            classifier.n_features_in_ = len(form.columns) if form.columns else form.shape[0]
        classifier.asked_ = classifier._asked()
        return classifier._take(model)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = self.backbone is not None
        return tags

    def _take(self, model: NICEModel) -> "NICEClassifier":
        labels = _labels_of(model.class_names, model.label_type)
        self.model_, self.columns_ = model, np.argsort(labels)
        self.classes_ = labels[self.columns_]
        return self

    def _asked(self) -> dict[str, Any]:
        """The parameters, by the keys of the settings that they stand for."""
        is_drawn = not isinstance(self.random_state, Integral)
        return dict(self._settings()) | dict(self._data()) | ({"seed": 0} if is_drawn else {})

    def _with_changed_parameters(self, model: NICEModel) -> NICEModel:
        """Only the changes apply, since a loaded model may have settings that no parameter can express."""
        changes = {key: value for key, value in self._asked().items() if value != self.asked_[key]}
        if fixed := [name for key, name in _FIXED.items() if key in changes]:
            raise ValueError(f"{fixed[0]} cannot change once the classifier has learned; call fit instead.")
        if "backbone" in changes:
            model.use_backbone(changes["backbone"] or "none")
        settings = model.settings.model_copy(
            update={key: value for key, value in changes.items() if key in Settings.model_fields}
        ).resolved(model.about.input_format.shape, len(model.labels))
        if settings == model.settings and "device" not in changes:
            return model
        return model.reconfigured(settings, str(check_device(self.device)))

    def _answer(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self)
        return self.model_.answer(self._examples(self._checked(X, is_first=False), None, self.model_))

    def _checked(self, X: Any, is_first: bool) -> np.ndarray | pd.DataFrame | list[Any]:
        """A table, an array of numbers, or a list of images or texts."""
        form = None if is_first else self.model_.about.input_format
        if isinstance(X, str | os.PathLike | Image.Image):
            raise ValueError("X must hold several inputs; for a single one, pass [X].")
        if isinstance(X, pd.DataFrame) and X.size and (form is None or form.columns):
            if is_first:
                validate_data(self, X, skip_check_array=True)
            return X
        if items := _as_items(X, self.backbone is not None or bool(form and form.is_image)):
            return items
        if form and form.columns:
            X = check_array(X, dtype=None, ensure_all_finite=False)
            validate_data(self, X, reset=False, skip_check_array=True)
            return pd.DataFrame(
                X, columns=getattr(self, "feature_names_in_", list(form.columns))
            ).infer_objects()
        allows_nd = bool(form and len(form.shape) > 1)
        return validate_data(self, X, reset=is_first, dtype=np.float32, allow_nd=allows_nd)

    def _checked_labels(self, y: Any) -> np.ndarray:
        y = column_or_1d(y, warn=True)
        if pd.isna(y).any():
            raise ValueError(f"Input y contains NaN, at position {pd.isna(y).argmax()}; label or remove it.")
        with warnings.catch_warnings():
            # A sample or two a class are usual here.
            warnings.filterwarnings("ignore", "The number of unique classes")
            check_classification_targets(y)
        # A file's labels were text before they looked like numbers.
        if not hasattr(self, "model_") or (self.model_.label_type is None and _kind_of(y) == "text"):
            return y
        if (new := _kind_of(y)) != (old := _kind_of(self.classes_)):
            raise ValueError(
                f"Labels such as {y[0]} and {self.classes_[0]} mix {new} and {old}; use one kind."
            )
        return y

    def _examples(self, X: Any, names: np.ndarray | None, model: NICEModel | None) -> Examples:
        data, like = self._data(), model.about.input_format if model else None
        blank = Examples(np.array([]), np.array([]) if names is None else names, name="X")
        if isinstance(X, list) and _are_texts(X, like, data):
            (column, *_) = like.columns if like and like.columns else ["text"]
            X, data = pd.DataFrame({column: X}), data.model_copy(update={"text_columns": [column]})
        with _keys_as_parameters():
            if isinstance(X, pd.DataFrame):
                examples = read_data_frame(X, names, data, like)
            elif isinstance(X, list):
                examples = read_pictures(X, blank, data, like)
            else:
                examples = replace(blank, inputs=X)
        if like:
            like.check(examples, "X", check_range=False)
        elif data.has_backbone and data.backbone != "auto" and not examples.conventions.backbone:
            raise ValueError(f"X holds no images or free text for the backbone {data.backbone}.")
        for note in examples.notes:
            warnings.warn(note, stacklevel=4)
        return examples

    def _data(self) -> DataSettings:
        backbone = None if self.backbone is None else os.fspath(self.backbone)
        if unknown := set(self.data or ()).difference(_DATA_KEYS):
            raise ValueError(f"data has no key {min(unknown)!r}; use {', '.join(_DATA_KEYS)}.")
        return DataSettings(
            source="X", episodes=1, backbone=backbone, device=str(self.device), **self.data or {}
        )

    def _settings(self) -> Settings:
        seed = self.random_state
        return Settings.model_validate(
            {
                "model": {} if self.hidden is None else {"hidden": [int(width) for width in self.hidden]},
                "memory_per_class": self.memory_per_class,
                "lr": self.learning_rate,
                "batch_size": self.batch_size,
                "augment": self.augment,
                "scheduler": self.scheduler,
                "seed": seed if isinstance(seed, int) else check_random_state(seed).randint(2**31),
            }
            | ({} if self.epochs is None else {"epochs": self.epochs, "least_steps": 0})
        )


@contextmanager
def _keys_as_parameters() -> Iterator[None]:
    """The readers name their remedies as the commands spell them."""
    try:
        yield
    except ValueError as error:
        message = re.sub(rf"\bdata\.({'|'.join(_DATA_KEYS)})\b", r"the parameter data['\1']", str(error))
        error.args = (message.replace("a --backbone", "a backbone"),)
        raise


def _as_items(X: Any, takes_pixels: bool) -> list[Any]:
    """The inputs one by one, if they are texts, paths, images or arrays of pixels; otherwise none."""
    if not isinstance(X, list | tuple | pd.Series) and not (isinstance(X, np.ndarray) and X.ndim):
        return []
    first = next((each for each in X if each is not None and each is not np.nan), None)
    is_pixels = takes_pixels and isinstance(first, np.ndarray) and first.ndim > 1 and first.dtype == np.uint8
    return list(X) if is_pixels or isinstance(first, str | os.PathLike | Image.Image) else []


def _are_texts(items: list[Any], like: InputFormat | None, data: DataSettings) -> bool:
    if like:
        return like.columns is not None and any(isinstance(each, str) for each in items)
    texts = [each for each in items if isinstance(each, str)]
    # A stray file among photos must be refused as an image, and not turn all the paths into sentences.
    n_files = sum(
        os.path.splitext(each)[1].lower() in IMAGE_SUFFIXES or os.path.isfile(each) for each in texts
    )
    if not texts or n_files > len(texts) / 2:
        return False
    if not data.has_backbone:
        raise ValueError('Texts need a backbone, such as NICEClassifier(backbone="auto").')
    return True


def _kind_of(labels: np.ndarray) -> str:
    return "booleans" if labels.dtype.kind == "b" else "numbers" if labels.dtype.kind in "iuf" else "text"


def _names_of(labels: np.ndarray) -> np.ndarray:
    """3 and 3.0 are one class."""
    distinct, places = np.unique(labels, return_inverse=True)
    names = [
        str(int(each) if isinstance(each, float) and each.is_integer() else each)
        for each in distinct.tolist()
    ]
    return np.array(names, dtype=object)[places]


def _labels_of(names: list[str], kind: str | None) -> np.ndarray:
    """In their first type, or for a file's labels the plainest, if that type holds every name."""
    texts = np.array(names)
    for each in [kind] if kind else ["bool", "int64"]:
        with suppress(ValueError, OverflowError):
            labels = texts == "True" if each == "bool" else texts.astype(each)
            if _names_of(labels).tolist() == names:
                return labels
    return texts
