"""How long the classifier takes to add a class to a large model, and `predict` to start. In CPU seconds."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from avalanche_nice import NICEClassifier

WIDTH, PER_CLASS = 384, 20


def classes(labels: range) -> tuple[np.ndarray, np.ndarray]:
    generator, y = np.random.default_rng(labels.start), np.repeat(labels, PER_CLASS)
    means = generator.normal(size=(len(labels), WIDTH)).repeat(PER_CLASS, 0)
    return means + generator.normal(size=means.shape), y


def seconds_of(*arguments: object) -> float:
    times = []
    for _ in range(2):
        before = os.times()
        subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
        times.append(sum(os.times()[2:4]) - sum(before[2:4]))
    return min(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        saved, table = Path(folder, "saved.pt"), Path(folder, "table.csv")
        x, y = classes(range(12))
        pd.DataFrame(x).add_prefix("f").to_csv(table, index=False)
        NICEClassifier().fit(pd.read_csv(table), y).save(saved)
        predict = seconds_of("-m", "avalanche_nice.cli", "predict", saved, table, "--device", "cpu")
        print(
            f"predict on {len(x)} rows: {predict:.2f}; import torch: {seconds_of('-c', 'import torch'):.2f}"
        )
    classifier, times = NICEClassifier().fit(*classes(range(1000))), []
    for label in range(1000, 1005):
        lesson, start = classes(range(label, label + 1)), time.process_time()
        classifier.partial_fit(*lesson)
        times.append(time.process_time() - start)
    print("Adding a class to 1,000, five times:", ", ".join(f"{each:.2f}" for each in times))


if __name__ == "__main__":
    main()
