"""Small generated streams for the tests."""

import struct

import torch
from avalanche.benchmarks import benchmark_from_datasets, nc_benchmark
from avalanche.benchmarks.utils import AvalancheDataset
from torch.utils.data import TensorDataset

from avalanche_nice import NICE


def blobs(labels, shape=(12,), per_class=40, noise=0.3, seed=0):
    """Each class is one fixed random pattern plus noise; `seed` changes only the noise."""
    generator = torch.Generator().manual_seed(seed)
    xs = []
    for label in labels:
        own = torch.Generator().manual_seed(1000 + label)
        pattern = torch.randn(shape, generator=own)
        if len(shape) > 1:
            # An offset for each channel survives global pooling.
            pattern = pattern + torch.randn((shape[0], *[1] * (len(shape) - 1)), generator=own)
        xs.append(pattern + noise * torch.randn((per_class, *shape), generator=generator))
    return torch.cat(xs), torch.tensor(list(labels)).repeat_interleave(per_class)


def dataset_of(x, y):
    dataset = TensorDataset(x, y)
    dataset.targets = y.tolist()
    return dataset


def benchmark_of(train, test, episodes, **options):
    return nc_benchmark(
        train,
        test,
        len(episodes),
        task_labels=False,
        fixed_class_order=[label for classes in episodes for label in classes],
        per_exp_classes={index: len(classes) for index, classes in enumerate(episodes)},
        **options,
    )


def from_datasets(*datasets, **options):
    """One experience for each dataset, in both streams."""
    wrapped = [AvalancheDataset([dataset], **options) for dataset in datasets]
    return benchmark_from_datasets(train=wrapped, test=wrapped)


def blob_benchmark(episodes=((0, 1), (2, 3), (4, 5)), shape=(12,), per_class=40, noise=0.3, **options):
    labels = [label for classes in episodes for label in classes]
    train = dataset_of(*blobs(labels, shape, per_class, noise))
    test = dataset_of(*blobs(labels, shape, 10, noise, seed=1))
    return benchmark_of(train, test, episodes, **options)


def tensors_of(*experiences):
    items = [item for experience in experiences for item in experience.dataset.eval()]
    return torch.stack([item[0] for item in items]), torch.tensor([int(item[1]) for item in items])


def accuracy(strategy, experiences):
    x, y = tensors_of(*experiences)
    return (strategy.predict(x) == y).float().mean().item()


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def nice_for(model, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-3)
    # Neurons train however few the samples are, so that tests of large models can be quick.
    settings = {
        "train_epochs": 6,
        "phase_epochs": 2,
        "train_mb_size": 16,
        "least_samples": 1,
        "evaluator": None,
    }
    return NICE(model=model, optimizer=optimizer, **settings | options)


def logits_of(model, x):
    with torch.no_grad():
        weight = next(model.parameters())
        output = model.eval()(x.to(weight if x.is_floating_point() else weight.device))
    return getattr(output, "logits", output)


def train_checking_old_logits(strategy, benchmark):
    """Train on every episode; after each, all earlier classes' logits must be bit-identical."""
    x, earlier = tensors_of(*benchmark.test_stream)[0].to(strategy.device), []
    for experience in benchmark.train_stream:
        strategy.train(experience)
        logits = logits_of(strategy.model, x)
        assert logits.isfinite().all()
        for classes, old in earlier:
            assert torch.equal(logits[:, classes], old)
        earlier.append((strategy.episode_classes[-1], logits[:, strategy.episode_classes[-1]]))


def accuracy_given_episode(strategy, benchmark):
    """The worst episode's."""
    pairs = [tensors_of(experience) for experience in benchmark.test_stream]
    return min((strategy.predict(x, index) == y).float().mean().item() for index, (x, y) in enumerate(pairs))


def write_mnist(root):
    """Files in MNIST's layout; digit k is a bright band at row 2k."""
    folder = root / "MNIST" / "raw"
    folder.mkdir(parents=True)
    for prefix, count in (("train", 600), ("t10k", 100)):
        labels = torch.arange(count) % 10
        images = torch.randint(60, (count, 28, 28), dtype=torch.uint8)
        images[torch.arange(count), 2 * labels + 4] = 255
        header = struct.pack(">4i", 2051, count, 28, 28)
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(header + images.numpy().tobytes())
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + bytes(labels.tolist())
        )
