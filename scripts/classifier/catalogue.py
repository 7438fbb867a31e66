"""A catalogue that changes, with the default backbones, beside a logistic regression refitted on all data.

Twelve classes come first, then three new ones, then more samples of one, and then one is forgotten. Photos
are 15 random CIFAR-100 classes as JPEG files. The sentences of intents.csv are model-written. Each input is
embedded once, and each seed draws its own training samples and scores on the others.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression

from avalanche_nice import NICEClassifier
from avalanche_nice.data.embedding import IMAGES_PER_BATCH
from avalanche_nice.data.examples import Examples
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.sources import load_source
from avalanche_nice.models.backbones import Backbone

PHOTOS_PER_CLASS = 55
# A draw scores only about 100 sentences, so the lead over a rival varies by 2 to 3 points between draws.
PHOTO_SEEDS, INTENT_SEEDS = 5, 25


def write_photos(cifar100: Path, folder: Path) -> None:
    arrays = np.load(cifar100)
    x, y = arrays["x_train"], arrays["y_train"]
    for label in np.random.default_rng(0).permutation(100)[:15]:
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        for index, pixels in enumerate(x[y == label][:PHOTOS_PER_CLASS]):
            Image.fromarray(pixels).save(folder / str(label) / f"{index}.jpg", quality=95)


def read(path: Path, backbone: str = "auto") -> Examples:
    return load_source(DataSettings(source=str(path), backbone=backbone, episodes=1)).train


def bare_seconds_per_photo() -> float:
    encoder = Backbone.find("auto", "images").encoder()
    batch = torch.rand(IMAGES_PER_BATCH, 3, encoder.resize.height, encoder.resize.width)
    with torch.no_grad():
        encoder.network(batch)
        start = time.process_time()
        for _ in range(4):
            encoder.network(batch)
    return (time.process_time() - start) / 4 / len(batch)


def steps(x: np.ndarray, y: np.ndarray, fewest: int, most: int, seed: int) -> list[dict[str, object]]:
    generator = np.random.default_rng(seed)
    classes = generator.permutation(np.unique(y))
    pool = {name: generator.permutation(np.flatnonzero(y == name)) for name in classes}
    own = [
        pool[name][: generator.integers(fewest, most + 1) if at else fewest]
        for at, name in enumerate(classes)
    ]
    calls = [np.concatenate(own[:12]), np.concatenate(own[12:]), pool[classes[0]][fewest:most]]
    test = np.setdiff1d(np.arange(len(y)), np.concatenate(calls))
    classifier, seen, rows = NICEClassifier(), np.array([], int), []

    def score(step: str, classifier: NICEClassifier) -> None:
        is_known = np.isin(y[test], classifier.classes_)
        is_kept = classifier.score_samples(x[test]) >= classifier.known_threshold_
        asked, rival = test[is_known], LogisticRegression(max_iter=1000).fit(x[seen], y[seen])
        # The default penalty is too strong for vectors of length 1.
        weak = LogisticRegression(C=100, max_iter=1000).fit(x[seen], y[seen])
        found = {"nice": classifier, "logistic": rival, "logistic, C=100": weak}
        shares = {name: each.score(x[asked], y[asked]) for name, each in found.items()}
        shares |= {"kept": is_kept[is_known].mean(), "let in": pd.Series(is_kept[~is_known]).mean()}
        rows.append({"step": step} | {name: 100 * share for name, share in shares.items()})

    for step, call in zip(("12 classes", "3 new classes", "more of one"), calls, strict=True):
        seen = np.concatenate([seen, call])
        score(step, classifier.partial_fit(x[call], y[call]))
    in_turn = NICEClassifier()
    for name in classes[::-1]:
        in_turn.partial_fit(x[seen[y[seen] == name]], y[seen[y[seen] == name]])
    score("the same, class by class in reverse", in_turn)
    score("the same, in one call", NICEClassifier().fit(x[seen], y[seen]))
    seen = seen[y[seen] != classes[1]]
    score("one forgotten", classifier.forget([classes[1]]))
    return rows


def report(title: str, examples: Examples, fewest: int, most: int, seeds: int) -> None:
    x, y = examples.inputs, examples.labels
    table = pd.DataFrame([row for seed in range(seeds) for row in steps(x, y, fewest, most, seed)])
    by_step = table.assign(lead=table["nice"] - table["logistic, C=100"]).groupby("step", sort=False)
    means = by_step.mean().assign(error=by_step["lead"].sem())
    print(title, means.round(1).to_string(), sep="\n", flush=True)


def report_without_backbone(photos: Examples) -> None:
    """Twelve classes and then three, with 30 photos each, on seed 0."""
    images = pd.Series([Image.fromarray(each.transpose(1, 2, 0)) for each in photos.inputs], dtype=object)
    flat, y = photos.inputs.reshape(len(images), -1) / 255, photos.labels
    is_train = pd.Series(y).groupby(y).cumcount().to_numpy() < 30
    classifier, classes = NICEClassifier(), np.unique(y)
    for first, count in ((0, 12), (12, 15)):
        is_seen = np.isin(y, classes[:count])
        train, test = is_train & is_seen, ~is_train & is_seen
        new = train & np.isin(y, classes[first:count])
        ours = classifier.partial_fit(images[new], y[new]).score(images[test], y[test])
        rival = LogisticRegression(max_iter=1000).fit(flat[train], y[train]).score(flat[test], y[test])
        print(f"No backbone, {count} classes: {ours:.1%}; a logistic regression on the pixels: {rival:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar100", type=Path, help="an .npz file with x_train and y_train")
    parser.add_argument("folder", type=Path, help="receives the photos")
    arguments = parser.parse_args()
    write_photos(arguments.cifar100, arguments.folder)
    bare, start = bare_seconds_per_photo(), time.process_time()
    photos = read(arguments.folder)
    ours = (time.process_time() - start) / len(photos.labels)
    print(
        f"Photos for each second of CPU time: {1 / ours:.1f} from files, {1 / bare:.1f} for the bare backbone"
    )
    report("Photos", photos, 15, 40, PHOTO_SEEDS)
    report("Intents", read(Path(__file__).with_name("intents.csv")), 6, 12, INTENT_SEEDS)
    report_without_backbone(read(arguments.folder, "none"))


if __name__ == "__main__":
    main()
