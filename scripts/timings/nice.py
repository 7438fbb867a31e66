"""All of NICE's `train` against a plain PyTorch loop that takes as many steps on the dense network."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchvision.datasets import FashionMNIST

from avalanche_nice import NICE
from avalanche_nice.models.chains import SlimVGG11, SmallCNN
from timings.common import Options, Row, seconds_of

BATCH = 32
EPISODES = 5
DENSE_LOOP = "plain dense loop"


def run(options: Options) -> Iterator[Row]:
    is_gpu = options.device != "cpu"
    torch.manual_seed(0)
    x, y, name = fashion(options)
    yield from race(f"small CNN, {name}", SmallCNN(), x, y, options, epochs=25, lr=0.005)
    x, y, name = cifar(options, 50_000 if is_gpu else 6400)
    yield from race(f"slim VGG11, {name}", SlimVGG11(), x, y, options, epochs=5, lr=0.01)


def race(
    case: str, model: nn.Module, x: Tensor, y: Tensor, options: Options, *, epochs: int, lr: float
) -> Iterator[Row]:
    """NICE's training, then its detector's share of it and its `predict`."""
    epochs, device = 2 if options.quick else epochs, options.device
    stream = stream_of(x, y)
    model, dense = model.to(device), copy.deepcopy(model).to(device)
    x, y = x.to(device), y.to(device)
    train_dense(copy.deepcopy(dense), x[: 5 * BATCH], y[: 5 * BATCH], 1, lr)  # Loads the kernels.

    strategy = NICE(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9),
        train_mb_size=BATCH,
        train_epochs=epochs,
        last_episode=EPISODES,
        device=device,
        evaluator=None,
    )
    fit_seconds = time_calls(strategy.learner.context, "learn")
    ours = seconds_of(lambda: strategy.train(stream))
    episodes = [torch.isin(y, torch.tensor(classes, device=device)) for classes in strategy.episode_classes]
    tensors = [(x[rows], y[rows]) for rows in episodes]
    theirs = seconds_of(lambda: [train_dense(dense, *pair, epochs, lr) for pair in tensors])
    steps = epochs * sum(math.ceil(len(labels) / BATCH) for _, labels in tensors)
    assert steps == strategy.clock.train_iterations
    yield Row(f"NICE train, {case}, {steps:,} steps", DENSE_LOOP, theirs, ours)
    yield Row("  fitting the detector", "all of NICE's train", ours, sum(fit_seconds))

    batch = x[:256]
    with torch.no_grad():
        bare = seconds_of(lambda: model.eval()(batch), repeats=7)
    yield Row("  predict on 256", "model(x)", bare, seconds_of(lambda: strategy.predict(batch), repeats=7))


def train_dense(model: nn.Module, x: Tensor, y: Tensor, epochs: int, lr: float) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    for _ in range(epochs):
        for rows in torch.randperm(len(x), device=x.device).split(BATCH):
            train_step(model, optimizer, x[rows], y[rows])


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> None:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()


def stream_of(x: Tensor, y: Tensor, episodes: int = EPISODES) -> Any:
    dataset: Any = TensorDataset(x, y)
    dataset.targets = y.tolist()
    return nc_benchmark(dataset, dataset, episodes, task_labels=False, shuffle=False).train_stream


def time_calls(owner: object, method: str) -> list[float]:
    original, times = getattr(owner, method), []
    setattr(owner, method, lambda *args: times.append(seconds_of(lambda: original(*args))))
    return times


def fashion(options: Options) -> tuple[Tensor, Tensor, str]:
    if options.data_root is None or options.quick:
        return generated((1, 28, 28), 100 if options.quick else 60_000)
    data = FashionMNIST(options.data_root)
    return standardised(data.data.unsqueeze(1)), data.targets, "Fashion-MNIST"


def cifar(options: Options, count: int) -> tuple[Tensor, Tensor, str]:
    """Read from the first cifar10*.npz file under the data root, other than CIFAR-100's."""
    files = sorted(options.data_root.glob("cifar10[-.]*npz")) if options.data_root else []
    if not files or options.quick:
        return generated((3, 32, 32), 100 if options.quick else count)
    arrays = np.load(files[0])
    x = torch.from_numpy(arrays["x_train"][:count]).permute(0, 3, 1, 2).contiguous()
    return standardised(x), torch.from_numpy(arrays["y_train"][:count]), "CIFAR-10"


def generated(shape: tuple[int, ...], count: int, classes: int = 10) -> tuple[Tensor, Tensor, str]:
    y = torch.arange(count) % classes
    return 0.5 * torch.randn(classes, *shape)[y] + torch.randn(count, *shape), y, "generated data"


def standardised(images: Tensor) -> Tensor:
    images = images.float()
    return (images - images.mean()) / images.std()
