import random

import numpy as np
import pytest
import torch
from avalanche.benchmarks import class_incremental_benchmark
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.training import Naive
from helpers import blob_benchmark, blobs, dataset_of, same_weights
from torch import nn

from avalanche_nice.strategies.base import Strategy
from avalanche_nice.strategies.datasets import bulk_reader
from avalanche_nice.strategies.metrics import average_forgetting
from avalanche_nice.training.batches import Batches
from avalanche_nice.training.reading import read_items
from avalanche_nice.training.samples import Samples


def incremental_benchmark():
    data = as_classification_dataset(dataset_of(*blobs(range(6))))
    return class_incremental_benchmark({"train": data, "test": data}, num_experiences=3, seed=0)


def build(kind, **options):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 6))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return kind(model=model, optimizer=optimizer, train_mb_size=32, train_epochs=2, evaluator=None, **options)


@pytest.mark.parametrize("make", [blob_benchmark, incremental_benchmark])
def test_cached_batches_train_exactly_like_avalanches_loader(make):
    stream, models = make().train_stream, []
    for kind in (Naive, Strategy):
        strategy = build(kind)
        strategy.train(stream)
        models.append(strategy.model)
    assert same_weights(*models)


def test_evaluating_more_often_changes_nothing():
    models = []
    for eval_every in (-1, 1):
        strategy = build(Strategy, eval_every=eval_every)
        strategy.train(blob_benchmark().train_stream)
        models.append(strategy.model)
    assert same_weights(*models)


def test_bulk_reading_equals_item_reading_through_subsets_concatenation_and_label_maps():
    first = blob_benchmark(((5, 1), (3, 0)), class_ids_from_zero_from_first_exp=True).train_stream
    second = blob_benchmark(((2, 4),)).train_stream
    dataset = first[1].dataset.concat(second[0].dataset).subset(torch.randperm(160)[:90].tolist())
    rows = torch.randperm(90)
    for bulk, items in zip(bulk_reader(dataset)(rows), read_items(dataset, rows), strict=True):
        assert torch.equal(bulk, items)


OWN_GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x + torch.rand(()),
        lambda x: x + np.random.rand(),
        lambda x: x + random.random(),
        lambda x: x + OWN_GENERATOR.random(),
    ],
)
def test_augmentation_is_never_frozen(transform):
    samples = Samples(blob_benchmark(train_transform=transform).train_stream[0].dataset.train())
    rows = torch.arange(4)
    assert samples.is_random
    assert not torch.equal(samples.take(rows), samples.take(rows))


def test_a_rare_augmentation_is_noticed_before_it_ever_fires():
    benchmark = blob_benchmark(train_transform=lambda x: -x if torch.rand(()) < 1e-9 else x)
    assert Samples(benchmark.train_stream[0].dataset.train()).is_random


def test_data_over_the_limit_is_streamed_and_gives_the_same_rows():
    dataset = blob_benchmark(train_transform=torch.tanh).train_stream[0].dataset.train()
    cached, streamed = Samples(dataset), Samples(dataset, cache_bytes=100)
    assert (cached.cached_bytes, streamed.cached_bytes) == (80 * 12 * 4, 0)
    assert torch.equal(cached.take(torch.arange(80)), streamed.take(torch.arange(80)))
    assert torch.equal(cached.labels, streamed.labels)


def test_dropping_the_last_batch_keeps_an_episode_smaller_than_one():
    samples = Samples(dataset_of(*blobs([0], per_class=5)))
    assert [len(y) for _, y in Batches(samples, 32, drop_last=True)] == [5]
    assert [len(y) for _, y in Batches(samples, 2, drop_last=True)] == [2, 2]


def test_changing_an_eval_transform_is_seen_by_the_next_evaluation():
    scale, seen = [1.0], []
    benchmark = blob_benchmark(eval_transform=lambda x: x * scale[0])
    strategy = build(Strategy)
    strategy.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    strategy.eval(benchmark.test_stream[0])
    scale[0] = 2.0
    strategy.eval(benchmark.test_stream[0])
    assert torch.equal(seen[1], 2 * seen[0])


def test_forgetting_is_the_mean_drop_from_each_episodes_best():
    # Episode 1 falls from 95 to 60 and episode 2 from 80 to 75.
    assert average_forgetting([[90, 0, 0], [95, 80, 0], [60, 75, 99]]) == 20
    assert average_forgetting([[90]]) == 0
