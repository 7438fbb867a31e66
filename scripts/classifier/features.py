"""`NICEClassifier` on the feature sets of `scripts/small_data/sets.py`, with and without hidden neurons.

Classes come in five calls. Accuracy is a mean over classes. `kept` and `let in` are the shares of known and
of unknown inputs above the threshold, before the last call. All are in percent.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score

from avalanche_nice import NICEClassifier

MOST_CLASSES = 20


def row_of(path: Path, part: str, per_class: int, seed: int) -> dict[str, object]:
    arrays, generator = np.load(path), np.random.default_rng(seed)
    x, y, queries, answers = (arrays[f"{name}_{each}"] for each in ("train", part) for name in "xy")
    classes = generator.permutation(np.unique(y))[:MOST_CLASSES]
    rows = {label: generator.permutation(np.flatnonzero(y == label))[:per_class] for label in classes}
    queries, answers = queries[np.isin(answers, classes)], answers[np.isin(answers, classes)]
    calls = [
        np.concatenate([rows[each] for each in own]) for own in np.array_split(classes, min(5, len(classes)))
    ]
    found: dict[str, object] = {"set": path.stem, "samples": per_class}
    for name, hidden, own in (
        ("default", None, calls),
        ("reversed", None, calls[::-1]),
        ("one call", None, [np.concatenate(calls)]),
        ("hidden=[512]", [512], calls),
    ):
        classifier, start = NICEClassifier(hidden=hidden), time.perf_counter()
        for call in own:
            if name == "default" and call is own[-1]:
                is_kept = classifier.score_samples(queries) >= classifier.known_threshold_
                is_known = np.isin(answers, classifier.classes_)
                found |= {"kept": 100 * is_kept[is_known].mean(), "let in": 100 * is_kept[~is_known].mean()}
            classifier.partial_fit(x[call], y[call])
        if own is calls:
            found[f"{name}, s"] = time.perf_counter() - start
        found[name] = 100 * balanced_accuracy_score(answers, classifier.predict(queries))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--part", choices=["val", "test"], default="val")
    parser.add_argument("--samples", nargs="+", type=int, default=[20])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rows = [
        row_of(path, arguments.part, n, arguments.seed) for path in arguments.sets for n in arguments.samples
    ]
    table = pd.DataFrame(rows)
    print(table.round(1).to_string(index=False))
    print(table.groupby("samples").mean(numeric_only=True).round(1).to_string())


if __name__ == "__main__":
    main()
