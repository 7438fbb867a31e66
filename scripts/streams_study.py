"""NICE on streams with repetition, online batches and shifting domains, beside ER and joint training."""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchvision import datasets

from avalanche_nice import NICE
from avalanche_nice.baselines import ER, Naive
from avalanche_nice.models.chains import MLP, SmallCNN

Data = tuple[Tensor, Tensor]
N_PERMUTATIONS = 5


def clean(y: Tensor) -> list[Tensor]:
    """The rows of each experience: ten episodes, or pairs of classes."""
    order = torch.randperm(int(y.max()) + 1)
    return [torch.isin(y, classes).nonzero()[:, 0] for classes in order.split(max(len(order) // 10, 2))]


def repeating(y: Tensor) -> list[Tensor]:
    """Twenty experiences. Each class comes in four of them, drawn at random, with a quarter of its rows."""
    visits = torch.rand(int(y.max()) + 1, 20).argsort(1)[:, :4]
    when = visits[y, torch.randperm(len(y)) % 4]
    return [(when == each).nonzero()[:, 0] for each in when.unique()]


def online(y: Tensor) -> list[Tensor]:
    return [batch for rows in clean(y) for batch in rows[torch.randperm(len(rows))].split(16)]


def report(name: str, kind: type, model: nn.Module, parts: list[Data], test: Data, **options: Any) -> int:
    """Train, print the accuracy and the time of the stream's quarters, and return the bytes kept."""
    optimizer = torch.optim.SGD(model.parameters(), options.pop("lr", 0.01), momentum=0.9)
    strategy, seconds = kind(model=model, optimizer=optimizer, evaluator=None, **options), []
    wrapped = [AvalancheDataset([TensorDataset(*part)]) for part in parts]
    for experience in benchmark_from_datasets(train=wrapped).train_stream:
        began = time.process_time()
        strategy.train(experience)
        seconds.append(time.process_time() - began)
    with torch.no_grad():
        answers = strategy.predict(test[0]) if kind is NICE else model.eval()(test[0]).argmax(1)
    quarters = " ".join(f"{np.mean(part):.2f}" for part in np.array_split(seconds, min(len(seconds), 4)))
    accuracy = 100 * (answers == test[1]).float().mean()
    print(
        f"{name:28} {accuracy:5.1f}% {strategy.memory_bytes:9,} bytes  s an experience: {quarters}",
        flush=True,
    )
    return strategy.memory_bytes


def orders(
    build: Callable[[], nn.Module], train: Data, test: Data, streams: list[Callable], seed: int
) -> None:
    x, y = train
    for stream in streams:
        torch.manual_seed(seed)
        parts = [(x[rows], y[rows]) for rows in stream(y)]
        budget = report(f"nice, {stream.__name__}", NICE, build(), parts, test)
        for rate in (0.03, 0.01, 0.003) if stream is repeating else ():
            # Pixels are counted as bytes, and features as half-precision floats.
            size = x[0].numel() * (1 if x.ndim > 2 else 2)
            options = {"mem_size": budget // size, "sample_bytes": size, "train_epochs": 10, "lr": rate}
            report(f"er at {rate}, repeating", ER, build(), parts, test, **options)


def domains(train: Data, test: Data, seed: int) -> None:
    torch.manual_seed(seed)
    permutations = [torch.randperm(784) for _ in range(N_PERMUTATIONS)]
    parts, tests = ([(x.flatten(1)[:, each], y) for each in permutations] for x, y in (train, test))
    test, whole = (tuple(map(torch.cat, zip(*each, strict=True))) for each in (tests, parts))
    report("nice, permuted", NICE, MLP([784], 10), parts, test, train_epochs=5, train_mb_size=64)
    report("joint, permuted", Naive, MLP([784], 10), [whole], test, train_epochs=5, train_mb_size=64)


def images(name: str, root: str, part: str, per_class: int | None) -> Iterator[Data]:
    """The validation part is the last tenth of the training images."""
    sets = [getattr(datasets, name)(root, train=is_train) for is_train in (True, part == "val")]
    for each, rows in zip(sets, (slice(54_000), slice(54_000 * (part == "val"), None)), strict=True):
        x, y = (each.data[rows, None] / 255 - 0.2) / 0.3, each.targets[rows]
        kept = torch.cat([(y == label).nonzero()[:per_class, 0] for label in y.unique()])
        yield x[kept], y[kept]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["features", "fashion", "permuted"])
    parser.add_argument("path", help="a file of scripts/small_data/sets.py, or torchvision's root folder")
    parser.add_argument("--part", choices=["val", "test"], default="test")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.study == "features":
        arrays = {name: torch.from_numpy(each) for name, each in np.load(arguments.path).items()}
        scale = arrays["x_train"][:100].square().mean().sqrt()
        train, test = (
            (arrays[f"x_{part}"] / scale, arrays[f"y_{part}"]) for part in ("train", arguments.part)
        )
        shape, n_classes = train[0].shape[1:], int(train[1].max()) + 1
        orders(lambda: MLP(shape, n_classes, [512]), train, test, [clean, repeating, online], arguments.seed)
    elif arguments.study == "fashion":
        train, test = images("FashionMNIST", arguments.path, arguments.part, 600)
        orders(SmallCNN, train, test, [clean, repeating], arguments.seed)
    else:
        domains(*images("MNIST", arguments.path, arguments.part, None), arguments.seed)


if __name__ == "__main__":
    main()
