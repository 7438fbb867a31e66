"""Sleep's default rule against no sleep and a nearest-mean control, over many data sets and models.

FEATURES is the folder that `scripts/small_data/sets.py` writes. The MNIST sets come from --data-root.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from avalanche_nice import SleepPlugin
from avalanche_nice.experiments.config.files import load_config
from avalanche_nice.experiments.config.plan import Run, plan_runs
from avalanche_nice.experiments.running.learning import start
from avalanche_nice.sleep.dreams import ClassStatistics
from avalanche_nice.sleep.head import find_head


class Case(NamedTuple):
    """`source` names a file in FEATURES. The plugin is added to `method`."""

    config: str
    source: str | None = None
    overrides: Sequence[str] = ()
    method: str = "naive"


def replay(case: Case, mem_size: int, method: str = "er") -> Case:
    return case._replace(overrides=[*case.overrides, f"settings.{method}.mem_size={mem_size}"], method=method)


def features(source: str, *overrides: str) -> Case:
    return Case("sleep/features", source, overrides)


TEN = ["data.episodes=[[0,1],[2,3],[4,5],[6,7],[8,9]]", "data.class_order=shuffled-episodes"]
TABLE = ["data.normalize=standard", "model.hidden=[128,128]"]
NO_BIASES = ["model.name=sleep-mlp", "model.dropout=0", "model.init_range=0.1"]
MNIST = Case("sleep/fashion", None, ["data.source=mnist", "data.train_per_episode=5000"])
FASHION_CNN = Case(
    "sleep/fashion",
    None,
    ["model.name=small-cnn", "model.blocks=[[8],[16]]", "model.hidden=[100]", "data.train_per_episode=4000"],
)
LETTERS = features("letters", *TABLE, "data.episodes=5")
DIGITS_CNN = Case("quickstart", None, ["data.class_order=shuffled-episodes"])
CASES = {
    "MNIST, no biases (sleep/mnist-tuned)": Case("sleep/mnist-tuned"),
    "Fashion-MNIST (sleep/fashion)": Case("sleep/fashion"),
    "CIFAR-100, ten classes, DINOv2, signed": features("cifar100-dinov2", *TEN),
    "CIFAR-100, ten classes, ResNet-18": features("cifar100-resnet18", *TEN),
    "CIFAR-100, two episodes, DINOv2, signed": features("cifar100-dinov2"),
    "CIFAR-100, two episodes, ResNet-18": features("cifar100-resnet18"),
    "CIFAR-100, 20 episodes, DINOv2, no biases": features("cifar100-dinov2", "data.episodes=20", *NO_BIASES),
    "Digits, CNN (quickstart)": Case("quickstart"),
    "Fashion-MNIST, CNN": FASHION_CNN,
    "Gaussians, ten episodes, signed": features("gaussians", "data.episodes=10", "model.hidden=[64]"),
    "Sentences, signed, no hidden layer, Adam": features(
        "sentences", "data.episodes=4", "model.hidden=[]", "optimizer=adam"
    ),
    "Letters, signed": LETTERS,
    "DNA, binary, no biases": features("dna", "data.episodes=[[0,1],[2]]", *NO_BIASES),
    "MNIST, all classes at once": MNIST._replace(overrides=[*MNIST.overrides, "data.episodes=1"]),
    "MNIST, replay of 20": replay(MNIST, 20),
    "MNIST, replay of 200": replay(MNIST, 200),
    "MNIST, replay of 5,000": replay(MNIST, 5000),
    "MNIST, DER of 200": replay(MNIST, 200, "der"),
    "Letters, replay of 5,000": replay(LETTERS, 5000),
    "Fashion-MNIST, CNN, replay of 2,000": replay(FASHION_CNN, 2000),
    "Digits, CNN, replay of 500": replay(DIGITS_CNN, 500),
    "Digits, CNN, GDumb of 100": replay(DIGITS_CNN, 100, "gdumb"),
}


def write_gaussians(path: Path) -> None:
    """Twenty well separated classes in 2,048 dimensions."""
    rng, y = np.random.default_rng(0), np.arange(2000) % 20
    centres = rng.standard_normal((20, 2048), np.float32)
    x_train, x_test = centres[y] + rng.standard_normal((2, len(y), 2048), np.float32)
    np.savez(path, x_train=x_train, y_train=y, x_test=x_test, y_test=y)


def learn(run: Run, plugin: SleepPlugin | None = None) -> dict[str, float]:
    stream, began = run.stream(), time.process_time()
    strategy = start(run, stream, "cpu", [plugin] if plugin else [])
    strategy.train(stream.benchmark(joint=run.strategy == "joint").train_stream)
    found = {"seconds": time.process_time() - began}
    x, y = stream.test.read_batch(torch.arange(len(stream.test)))
    with torch.no_grad():
        answers = {"accuracy": torch.cat([strategy.model.eval()(batch).argmax(1) for batch in x.split(512)])}
    if plugin and isinstance(kept := plugin.statistics, ClassStatistics):
        head = find_head(strategy.model, x[:2])
        distances = torch.cat([torch.cdist(head.features(batch), kept.means) for batch in x.split(512)])
        answers["nearest mean"] = kept.labels[distances.argmin(1)]
        found["kB"] = plugin.memory_bytes / 1000
    return found | {name: 100 * float((each == y).double().mean()) for name, each in answers.items()}


def measure(case: Case, source: Path | None, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """One row for each seed."""
    data = {"root": arguments.data_root} | ({"source": str(source)} if source else {})
    methods = [case.method, *["joint"] * arguments.joint]
    overrides = [*case.overrides, *arguments.set, f"seeds={arguments.seeds}", f"methods={methods}"]
    rows: dict[int, dict[str, Any]] = {seed: {"seed": seed} for seed in arguments.seeds}
    for run in plan_runs(load_config(case.config, overrides, {"data": data}), show_data=False):
        if run.method == "joint":
            rows[run.seed]["joint"] = learn(run)["accuracy"]
            continue
        awake, slept = learn(run), learn(run, SleepPlugin())
        rows[run.seed] |= {
            "no sleep": awake["accuracy"],
            "sleep": slept["accuracy"],
            "nearest mean": slept["nearest mean"],
            "kB": slept["kB"],
            "time ratio": slept["seconds"] / awake["seconds"],
        }
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", metavar="FEATURES", type=Path)
    parser.add_argument("--data-root", default="data")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases whose names hold one of these")
    parser.add_argument("--joint", action="store_true", help="also train on all classes at once")
    parser.add_argument("--set", nargs="+", default=[], help="such as data.validation_fraction=0.2")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        write_gaussians(gaussians := Path(scratch, "gaussians.npz"))
        for name, case in CASES.items():
            if any(part in name for part in arguments.only):
                source = arguments.features / f"{case.source}.npz" if case.source else None
                table = pd.DataFrame(
                    measure(case, gaussians if case.source == "gaussians" else source, arguments)
                )
                table = table.set_index("seed")
                figures = [f"{key} {values.mean():.1f} ± {values.std():.1f}" for key, values in table.items()]
                least = (table["sleep"] - table["no sleep"]).min()
                print(name, *figures, f"least gain {least:+.1f}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
