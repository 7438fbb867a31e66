"""What was understood of a user's data, to show before training and to keep with the run."""

from collections import Counter

import numpy as np
from pydantic import BaseModel

from avalanche_nice.data.examples import Examples, Source, listed
from avalanche_nice.data.splits import Rows, Split
from avalanche_nice.data.tables.categories import SPARE


class DataSummary(BaseModel):
    """`classes` counts training and test samples. `notes` name what is unused, new or repeated."""

    name: str
    label: str
    features: list[str]
    classes: dict[str, tuple[int, int]]
    split: str
    notes: list[str]

    @classmethod
    def of(cls, source: Source, split: Split) -> "DataSummary":
        trained, scored = Counter(split.train.labels), Counter(split.test.labels if split.test else ())
        return cls(
            name=source.train.name,
            label=source.train.label_origin,
            features=_features(source.train),
            classes={name: (trained[name], scored[name]) for name in [*split.class_names, *scored]},
            split=_describe_split(source, split),
            notes=[*source.notes, *_left_out(source, split), *_repeats(split)],
        )

    def lines(self) -> list[str]:
        counts = (f"{name} {trained}+{scored}" for name, (trained, scored) in self.classes.items())
        rows = [
            ("Data", self.name),
            ("Label", self.label),
            ("Features", listed(self.features)),
            ("Classes", f"{len(self.classes)}, with training+test samples: {listed(counts, 20)}"),
            ("Split", self.split),
            *(("Note", note) for note in self.notes),
        ]
        return [f"{title + ':':<10}{text}" for title, text in rows]


def _features(examples: Examples) -> list[str]:
    backbone = examples.conventions.backbone
    through = backbone and f"{backbone.reads} through {backbone.name.rpartition('/')[2]}"

    def described(name: str, own: list[str] | int | None) -> str:
        if isinstance(own, list):
            return f"{name} ({len(own) - own.count(SPARE)} categories)"
        return (
            f"{name} ({through})" if own else f"{name} (date)" if name in examples.conventions.dates else name
        )

    if examples.columns is not None:
        return [described(name, own) for name, own in examples.columns.items()]
    if through:
        return [f"{through}, {examples.inputs.shape[1]} values each"]
    shape, (low, high) = examples.inputs.shape[1:], (examples.extremes.min(), examples.extremes.max())
    form = f"{' x '.join(map(str, shape))} values"
    if len(shape) == 3 and shape[0] in (1, 3):
        form = f"{'grey' if shape[0] == 1 else 'colour'} images of {shape[1]} x {shape[2]} (height x width)"
    return [f"{form}, {examples.inputs.dtype.name} from {low:.5g} to {high:.5g}"]


def _describe_split(source: Source, split: Split) -> str:
    text = f"{len(split.train.indices)} samples to train on in {len(split.episodes)} episode(s)"
    if split.test is None:
        return f"{text}, and no test data"
    origin = "held out" if split.test.examples is source.train else f"from {split.test.examples.name}"
    purpose = " for validation, with the test data left unused" if split.is_validation else ""
    return f"{text}, and {len(split.test.indices)} to score on, {origin}{purpose}"


def _left_out(source: Source, split: Split) -> list[str]:
    notes = []
    for part in source.parts:
        used = [rows for rows in (split.train, split.test) if rows and rows.examples is part]
        if count := len(part.labels) - sum(len(rows.indices) for rows in used):
            classes = sorted(set(part.labels).difference(*(rows.labels for rows in used))) if used else []
            among = f", with all of {listed(classes)}" if classes else ""
            notes.append(f"unused samples in {part.name}: {count}{among}")
    return notes


def _repeats(split: Split) -> list[str]:
    def fingerprints(rows: Rows) -> np.ndarray:
        return rows.examples.fingerprints[rows.indices]

    count = np.isin(fingerprints(split.test), fingerprints(split.train)).sum() if split.test else 0
    return [f"{count} of the given test inputs are also training inputs"] if count else []
