"""What users bring, for each of the five strategies."""

import math
import warnings

import numpy as np
import pytest
import torch
from avalanche.benchmarks import (
    benchmark_from_datasets,
    benchmark_with_validation_stream,
    class_incremental_benchmark,
    nc_benchmark,
)
from avalanche.benchmarks.utils import AvalancheDataset, as_classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.training.plugins import EvaluationPlugin
from five_strategies import SETTINGS, build
from helpers import accuracy, benchmark_of, blob_benchmark, blobs, dataset_of, same_weights, tensors_of
from torch import nn

pytestmark = pytest.mark.parametrize("name", SETTINGS)


def assert_learns(strategy, benchmark, **train_options):
    """The first episode is learned well, and later ones give finite scores and labels that were seen."""
    first, *rest = benchmark.train_stream
    strategy.train(first, **train_options)
    assert accuracy(strategy, [first]) > 0.9
    for experience in rest:
        strategy.train(experience, **train_options)
    strategy.eval(benchmark.test_stream)
    x, y = tensors_of(*benchmark.test_stream)
    assert (strategy.predict(x) == y).float().mean() >= 0.9 / len(benchmark.train_stream)
    assert all(weight.isfinite().all() for weight in strategy.model.parameters())


def from_datasets(*datasets):
    wrapped = [AvalancheDataset([dataset]) for dataset in datasets]
    return benchmark_from_datasets(train=wrapped, test=wrapped)


def plain_pairs():
    pairs = [list(zip(*blobs(classes), strict=True)) for classes in ((0, 1), (2, 3))]
    return from_datasets(*([(x, int(y)) for x, y in each] for each in pairs))


def class_incremental():
    data = as_classification_dataset(dataset_of(*blobs(range(6))))
    return class_incremental_benchmark({"train": data, "test": data}, num_experiences=3, seed=0)


def converted(inputs=lambda x: x, labels=lambda y: y):
    x, y = blobs(range(4))
    data = dataset_of(inputs(x), labels(y))
    data.targets = y.tolist()
    return benchmark_of(data, data, ((0, 1), (2, 3)))


def with_a_tiny_class():
    x, y = blobs(range(4))
    data = dataset_of(x[:123], y[:123])
    return benchmark_of(data, data, ((0, 1), (2, 3)))


STREAMS = {
    "pairs without targets": plain_pairs,
    "class_incremental_benchmark": class_incremental,
    "validation stream": lambda: benchmark_with_validation_stream(class_incremental(), 0.2, shuffle=True),
    "sparse labels": lambda: blob_benchmark(((3, 7), (42, 10))),
    "unequal episodes": lambda: blob_benchmark(((0, 1, 2, 3, 4), (5, 6, 7), (8, 9))),
    "one class at a time": lambda: blob_benchmark(((0, 1), (2,), (3,))),
    "a class of three": with_a_tiny_class,
    "float64 inputs": lambda: converted(inputs=torch.Tensor.double),
    "int32 labels": lambda: converted(labels=torch.Tensor.int),
    "inputs of rank 2": lambda: blob_benchmark(shape=(3, 4)),
    "inputs of rank 4": lambda: blob_benchmark(shape=(1, 2, 2, 3)),
    "augmented": lambda: blob_benchmark(train_transform=lambda x: x + 0.1 * torch.randn_like(x)),
}


@pytest.mark.parametrize("stream", STREAMS)
def test_it_learns_from(name, stream):
    assert_learns(build(name, outputs=43), STREAMS[stream]())


OPTIONS = {
    "adam": ({"optimizer": lambda weights: torch.optim.Adam(weights, 0.01, weight_decay=1e-3)}, {}),
    "adagrad": ({"optimizer": lambda weights: torch.optim.Adagrad(weights, 0.1)}, {}),
    "adafactor": ({"optimizer": lambda weights: torch.optim.Adafactor(weights, 0.1)}, {}),
    "episode smaller than a batch": ({"train_mb_size": 500, "train_epochs": 20}, {"drop_last": True}),
    "batch of one": (
        {"train_mb_size": 1, "train_epochs": 2, "optimizer": lambda w: torch.optim.SGD(w, 0.02)},
        {},
    ),
    "loader options": ({}, {"num_workers": 1, "shuffle": True, "pin_memory": False, "drop_last": True}),
    "weighted criterion": ({"criterion": nn.CrossEntropyLoss(label_smoothing=0.1)}, {}),
}


@pytest.mark.parametrize("case", OPTIONS)
def test_it_learns_with(name, case):
    settings, train_options = OPTIONS[case]
    assert_learns(build(name, **settings), blob_benchmark(per_class=20), **train_options)


def test_a_float64_model_and_numpy_inputs(name):
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 6)).double()
    strategy, benchmark = build(name, model=model), blob_benchmark()
    assert_learns(strategy, benchmark)
    x = tensors_of(*benchmark.test_stream)[0]
    assert torch.equal(strategy.predict(x.numpy().astype(np.float32)), strategy.predict(x))
    assert strategy.predict(x[:0]).shape == (0,)
    with pytest.raises(ValueError, match=r"cannot read inputs of shape \(11,\)"):
        strategy.predict(x[:, :11])
    with pytest.raises(ValueError, match="NaN"):
        strategy.predict(x / 0)
    with pytest.raises(ValueError, match="NaN"):
        strategy.eval(blob_benchmark(eval_transform=lambda each: each / 0).test_stream)
    with pytest.raises(ValueError, match="Expected a batch"):
        strategy.predict(x[0])


def test_batch_norm_survives_a_last_batch_of_one(name):
    model = nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 6))
    assert_learns(build(name, model=model, train_mb_size=13), blob_benchmark(per_class=20))


def restarting_labels():
    data = dataset_of(*blobs(range(4)))
    return nc_benchmark(data, data, 2, task_labels=True, class_ids_from_zero_in_each_exp=True)


REFUSED = {
    "label beyond the head": (
        lambda: blob_benchmark(((0, 9),)),
        "Label 9 does not fit the model's 6 outputs",
    ),
    "restarting labels": (restarting_labels, "unique across experiences.*nc_benchmark"),
    "bytes": (lambda: converted(inputs=torch.Tensor.byte), "torch.uint8"),
    "another width": (lambda: blob_benchmark(shape=(5,)), r"shape \(5,\)"),
    "text labels": (lambda: from_datasets([(torch.zeros(12), "cat")] * 4), "Map text labels"),
    "fractional labels": (lambda: from_datasets([(torch.zeros(12), 0.5)] * 4), "0.5 is not an integer"),
    "ragged inputs": (lambda: from_datasets([(torch.zeros(n), 0) for n in (11, 12)]), "one shape"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_refuses_before_training(name, case):
    make, message = REFUSED[case]
    strategy = build(name)
    with pytest.raises(ValueError, match=message):
        strategy.train(make().train_stream[0])
    assert (strategy.clock.train_iterations, strategy.episode_classes) == (0, [])


def test_data_parallel_and_mixed_precision_are_refused(name):
    with pytest.raises(ValueError, match="DataParallel is not supported"):
        build(name, model=nn.DataParallel(build(name).model))
    with torch.autocast("cpu"), pytest.raises(ValueError, match="mixed precision"):
        build(name).train(blob_benchmark().train_stream[0])


def test_a_returning_class_trains_or_is_named_with_both_experiences(name):
    strategy, benchmark = build(name), from_datasets(dataset_of(*blobs((0, 1))), dataset_of(*blobs((1, 2))))
    if name in ("NICE", "XDER"):
        with pytest.raises(ValueError, match=r"Class 1 of experience 1 .* experience 0"):
            strategy.train(benchmark.train_stream)
        assert accuracy(strategy, benchmark.test_stream[:1]) > 0.9
    else:
        assert_learns(strategy, benchmark)


def test_evaluating_early_or_on_unseen_classes_is_finite_and_changes_nothing(name):
    benchmark, strategies = blob_benchmark(), []
    for evaluates in (True, False):
        strategy = build(
            name, evaluator=EvaluationPlugin(accuracy_metrics(stream=True), loss_metrics(stream=True))
        )
        for experience in benchmark.train_stream:
            if evaluates:
                results = strategy.eval(benchmark.test_stream)
                assert len(results) >= 2 and all(map(math.isfinite, results.values()))
            strategy.train(experience)
        strategies.append(strategy)
    assert same_weights(strategies[0].model, strategies[1].model)


def test_a_test_label_beyond_the_head_is_named(name):
    strategy = build(name)
    strategy.train(blob_benchmark().train_stream[0])
    with pytest.raises(ValueError, match="Label 9 does not fit"):
        strategy.eval(blob_benchmark(((0, 9),)).test_stream)


class Sabotage(SupervisedPlugin):
    def __init__(self, harm):
        super().__init__()
        self.harm = harm

    def before_training_epoch(self, strategy, **kwargs):
        if self.harm and (strategy.clock.train_exp_counter, strategy.clock.train_exp_epochs) == (1, 2):
            harm, self.harm = self.harm, None
            harm(strategy)


def interrupt(strategy):
    raise KeyboardInterrupt


@pytest.mark.parametrize("cause", ["nan input", "nan from a transform", "divergence", "interrupt"])
def test_a_failed_episode_is_named_and_undone_and_can_be_repeated(name, cause):
    harms = {
        "divergence": lambda each: each.optimizer.param_groups[0].update(lr=1e30),
        "interrupt": interrupt,
    }
    strategy, good = build(name, plugins=[Sabotage(harms.get(cause))]), blob_benchmark()
    strategy.train(good.train_stream[0])
    x = tensors_of(*good.test_stream)[0]
    weights, answers = [each.clone() for each in strategy.model.parameters()], strategy.predict(x)

    bad = good.train_stream[1]
    if cause == "nan input":
        inputs, labels = blobs((2, 3))
        inputs[7, 3] = math.nan
        bad = from_datasets(dataset_of(inputs, labels)).train_stream[0]
    elif cause == "nan from a transform":
        bad = blob_benchmark(train_transform=lambda x: x / 0 if torch.rand(()) < 0.05 else x).train_stream[1]
    expected = (
        pytest.raises(KeyboardInterrupt)
        if cause == "interrupt"
        else pytest.raises(ValueError, match="episode 2")
    )
    with expected, warnings.catch_warnings(action="ignore"):
        strategy.train(bad)

    assert all(map(torch.equal, weights, strategy.model.parameters()))
    assert torch.equal(strategy.predict(x), answers)
    strategy.train(good.train_stream[1])
    assert strategy.episode_classes == [[0, 1], [2, 3]]
