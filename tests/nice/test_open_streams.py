"""Classes that return, arrive a few samples at a time, change their look, or were a mistake."""

import copy
import warnings
from functools import partial

import helpers
import pytest
import torch
from architectures import ZOO, mlp
from avalanche.benchmarks import nc_benchmark, ni_benchmark
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.core import SupervisedPlugin
from avalanche.models import IncrementalClassifier
from avalanche.training import Naive
from helpers import (
    accuracy,
    blob_benchmark,
    blobs,
    dataset_of,
    from_datasets,
    logits_of,
    same_weights,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from avalanche_nice import AgingPlugin, ContextPlugin, load_checkpoint, save_checkpoint
from avalanche_nice.nice.learner import LEAST_SAMPLES
from avalanche_nice.nice.network import count_neurons
from avalanche_nice.strategies.nice.plugins import learner_of

nice_for = partial(helpers.nice_for, least_samples=LEAST_SAMPLES)


def teach(strategy, labels, per_class=40, seed=0, shape=(12,), change=lambda x: x):
    x, y = blobs(labels, shape, per_class, seed=seed)
    strategy.train(from_datasets(dataset_of(change(x), y)).train_stream[0])


def worst_class(strategy, labels, shape=(12,), change=lambda x: x):
    x, y = blobs(labels, shape, 20, seed=99)
    return (strategy.predict(change(x)) == y).view(-1, 20).float().mean(1).min()


def hidden_in_use(strategy):
    return sum(layer.mature for layer in learner_of(strategy).summary().layers[:-1])


def permuted(x):
    return x.roll(5, 1)


def test_a_class_that_returns_joins_its_record_and_moves_no_weight():
    strategy = nice_for(mlp())
    teach(strategy, [0, 1])
    teach(strategy, [2, 3])
    before = copy.deepcopy(strategy.model)
    teach(strategy, [1, 2], 30, seed=1)
    assert same_weights(strategy.model, before)
    assert strategy.episode_classes == [[0, 1], [2, 3]]
    assert strategy.context.detector.records.moments[:, 0].tolist() == [40, 70, 70, 40]
    assert worst_class(strategy, range(4)) == 1


@pytest.mark.parametrize("fast", [True, False])
def test_a_class_in_another_domain_is_learned_again_and_keeps_both(fast, tmp_path):
    strategy = nice_for(mlp(), fast=fast)
    teach(strategy, [0, 1, 2])
    x = blobs(range(4))[0]
    before = logits_of(strategy.model, x)[:, :3]
    teach(strategy, [0, 1, 2, 3], change=permuted)
    assert strategy.episode_classes == [[0, 1, 2], [3, 0, 1, 2]]
    assert torch.allclose(logits_of(strategy.model, x)[:, :3], before, atol=1e-6)
    assert worst_class(strategy, range(3)) == worst_class(strategy, range(4), change=permuted) == 1
    assert strategy.predict_proba(x).shape == (160, 6)
    assert strategy.predict_episode(torch.stack([x[0], permuted(x)[0]])).tolist() == [0, 1]
    # The new outputs were trained on their labels.
    assert logits_of(strategy.model, permuted(x))[:, [6, 7, 8, 3]].argmax(1).eq(blobs(range(4))[1]).all()

    teach(strategy, [1], 5, seed=1, change=permuted)
    assert [strategy.context.detector.records.count(output) for output in (1, 7)] == [40, 45]
    save_checkpoint(strategy, tmp_path / "nice.pt")
    load_checkpoint(resumed := nice_for(mlp()), tmp_path / "nice.pt")
    assert torch.equal(resumed.predict_proba(x), strategy.predict_proba(x))
    assert torch.allclose(strategy.export()(x).exp(), strategy.predict_proba(x), atol=1e-5)


def test_a_head_that_cannot_gain_outputs_merges_the_domains():
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), IncrementalClassifier(32))
    strategy = nice_for(model, memory_per_class=200)
    teach(strategy, [0, 1])
    teach(strategy, [0, 1], change=permuted)
    assert strategy.episode_classes == [[0, 1]]
    assert worst_class(strategy, [0, 1]) == worst_class(strategy, [0, 1], change=permuted) == 1


@pytest.mark.parametrize("host", ["NICE", "Naive"])
def test_an_online_stream_takes_no_neuron_and_no_more_memory(host):
    benchmark, model = blob_benchmark(), mlp()
    strategy = nice_for(model)
    if host == "Naive":
        plugins = [AgingPlugin(), ContextPlugin()]
        strategy = Naive(model=model, optimizer=strategy.optimizer, plugins=plugins, evaluator=None)
    for experience in split_online_stream(benchmark.train_stream, 10):
        strategy.train(experience)
    learner, (x, y) = learner_of(strategy), blobs(range(6), seed=9)
    assert hidden_in_use(strategy) == 0
    assert learner.context.detector.records.count() == 240
    assert learner.summary().memory_bytes <= 6 * 50 * count_neurons(model, x[:2]) / 8
    assert torch.equal(learner.scores(x).argmax(1), y)


def test_neurons_that_first_train_after_a_tiny_experience_are_read():
    build, shape = ZOO["cnn"]
    strategy = nice_for(build())
    teach(strategy, [0], 1, shape=shape)
    assert hidden_in_use(strategy) == 0
    teach(strategy, [0, 1, 2], shape=shape, seed=1)
    assert len({tap.layer for tap in strategy.context.detector.taps()}) > 1
    assert worst_class(strategy, range(3), shape) > 0.9


def test_new_instances_of_the_same_classes_are_learned():
    data = [dataset_of(*blobs(range(4), seed=seed)) for seed in (0, 1)]
    benchmark, strategy = ni_benchmark(*data, 4, seed=0), nice_for(mlp())
    strategy.train(benchmark.train_stream)
    assert strategy.episode_classes == [[0, 1, 2, 3]]
    assert accuracy(strategy, benchmark.test_stream) == 1


def test_avalanches_permuted_benchmarks_are_learned_without_task_labels():
    x, y = blobs(range(3))
    data = [dataset_of(x, y), dataset_of(permuted(x), y)]
    options = {"class_ids_from_zero_in_each_exp": True, "one_dataset_per_exp": True, "shuffle": False}
    benchmark, strategy = nc_benchmark(data, data, 2, task_labels=False, **options), nice_for(mlp())
    strategy.train(benchmark.train_stream)
    assert accuracy(strategy, benchmark.test_stream) == 1


@pytest.mark.parametrize("per_class", [5, 40])
def test_a_forgotten_label_is_never_answered_until_it_is_learned_anew(per_class):
    strategy = nice_for(mlp())
    teach(strategy, [0, 1])
    teach(strategy, [2, 3])
    strategy.forget([0, 1, 3])
    x, y = blobs(range(4))
    assert strategy.predict(x).eq(2).all()
    assert list(strategy.context.detector.records.classes) == [2]
    assert strategy.memory_bytes <= 50 * count_neurons(strategy.model, x[:2]) / 8
    # The label now stands for what was class 1.
    strategy.train(
        from_datasets(dataset_of(x[y == 1][:per_class], torch.full((per_class,), 3))).train_stream[0]
    )
    assert strategy.predict(x[y == 1]).eq(3).all() and strategy.predict(x[y == 2]).eq(2).all()


def test_forgetting_is_refused_whole_where_it_cannot_work():
    strategy, published = nice_for(mlp()), nice_for(mlp(), detector="logistic")
    for each in (strategy, published):
        teach(each, [0, 1])
    with pytest.raises(ValueError, match="Class 4 has not been learned"):
        strategy.forget([0, 4])
    with pytest.raises(ValueError, match="cannot forget a class; the gaussian detector can"):
        published.forget([0])
    with pytest.raises(ValueError, match=r"cannot learn a class twice\. NICE with its default detector can"):
        teach(published, [1, 2])
    assert strategy.episode_classes == published.episode_classes == [[0, 1]]
    strategy.forget([0, 1])
    with pytest.raises(ValueError, match="not learned anything"):
        strategy.predict(torch.zeros(1, 12))


@pytest.mark.parametrize("value", [float("nan"), 1e20])
def test_a_small_experience_with_a_bad_value_leaves_no_trace(value):
    strategy, x = nice_for(mlp(), cache_bytes=0), blobs(range(3))[0]
    teach(strategy, [0, 1])
    before = strategy.predict_proba(x)
    with pytest.raises(ValueError, match="NaN or an infinity"):
        teach(strategy, [2], 1, change=lambda x: x.index_fill(1, torch.tensor(0), value))
    assert torch.equal(strategy.predict_proba(x), before)
    assert strategy.predict_proba(1e20 * x).isfinite().all()


@pytest.mark.parametrize("label", [0, 4])
def test_one_wild_sample_costs_no_class(label):
    strategy = nice_for(mlp())
    teach(strategy, [0, 1, 2, 3])
    teach(strategy, [label], 1, change=lambda x: x.index_fill(1, torch.tensor(0), -99999))
    assert worst_class(strategy, range(4)) == 1


def test_an_interrupted_small_experience_is_not_counted():
    class Interrupt(SupervisedPlugin):
        def before_training_epoch(self, strategy, **kwargs):
            raise KeyboardInterrupt

    strategy = nice_for(mlp())
    teach(strategy, [0, 1])
    strategy.plugins.insert(0, Interrupt())
    with pytest.raises(KeyboardInterrupt):
        teach(strategy, [0, 2], 5)
    assert (strategy.context.detector.records.count(), strategy.episode_classes) == (80, [[0, 1]])


def test_restarting_labels_are_refused_in_an_online_stream_too():
    data = dataset_of(*blobs(range(4)))
    benchmark = nc_benchmark(data, data, 2, task_labels=False, class_ids_from_zero_in_each_exp=True)
    with pytest.raises(ValueError, match="different classes the same label"):
        nice_for(mlp()).train(next(iter(split_online_stream(benchmark.train_stream, 16))))


def test_forgetting_after_a_second_domain_keeps_the_budget_and_room_for_new_labels():
    strategy, x = nice_for(mlp()), blobs([0])[0]
    teach(strategy, [0, 1])
    teach(strategy, [2, 3, 4, 5])
    teach(strategy, [0, 1], change=permuted)
    strategy.forget([2, 3, 4, 5])
    assert strategy.memory_bytes <= 2 * 50 * count_neurons(strategy.model, x[:2]) / 8
    with pytest.raises(ValueError, match="have been forgotten"):
        strategy.predict(x, 1)
    strategy.grow_outputs(7)
    teach(strategy, [6])
    assert worst_class(strategy, [0, 1, 6]) == worst_class(strategy, [0, 1], change=permuted) == 1


def test_a_label_learned_anew_does_not_keep_the_others_of_a_growing_head_from_training():
    strategy = nice_for(nn.Sequential(nn.Linear(12, 64), nn.ReLU(), IncrementalClassifier(64)))
    teach(strategy, [0, 1])
    strategy.forget([0])
    before = hidden_in_use(strategy)
    teach(strategy, [0, 2, 3])
    assert hidden_in_use(strategy) > before
    assert worst_class(strategy, range(4)) == 1


STEPS = st.tuples(
    st.sampled_from(["teach", "teach", "shift", "forget"]),
    st.sets(st.integers(0, 7), min_size=1, max_size=3).map(sorted),
    st.sampled_from([1, 3, 25]),
)


@settings(max_examples=15)
@given(steps=st.lists(STEPS, min_size=2, max_size=6))
@pytest.mark.filterwarnings("ignore:The outputs of episode", "ignore:NICE has no spare")
def test_any_stream_keeps_old_logits_the_budget_and_the_set_of_answers(steps):
    strategy, known, frozen = nice_for(mlp(), train_epochs=4, max_growth=2), set(), []
    x = blobs(range(8), per_class=3)[0]
    for seed, (action, labels, per_class) in enumerate(steps):
        if action == "forget":
            strategy.forget(known & set(labels))
            known -= set(labels)
        else:
            teach(strategy, labels, per_class, seed, change=permuted if action == "shift" else lambda x: x)
            known |= set(labels)
            frozen.append(
                (outputs := strategy.learner.classes.finished[-1], logits_of(strategy.model, x)[:, outputs])
            )
        for outputs, old in frozen:
            assert torch.allclose(logits_of(strategy.model, x)[:, outputs], old, atol=1e-5)
        if known:
            probabilities = strategy.predict_proba(x)
            assert torch.allclose(probabilities[:, sorted(known)].sum(1), torch.ones(len(x)), atol=1e-4)
            assert strategy.memory_bytes <= len(known) * 50 * count_neurons(strategy.model, x[:2]) / 8


def test_forgetting_most_classes_does_not_let_the_mixing_weights_crowd_out_the_rest():
    shape = (3, 4, 4)
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 42))
    lessons = (dataset_of(*blobs(labels, shape, 8)) for labels in (range(40), (40, 41)))
    first, second = from_datasets(*lessons).train_stream
    strategy = nice_for(model, train_epochs=2, phase_epochs=1)
    strategy.train(first)
    with pytest.warns(UserWarning, match="bytes a class are too few"):
        strategy.forget(range(2, 40))
    records = strategy.context.detector.records.classes
    assert all(record["mean"]["bits"] >= 8 for record in records.values())
    with warnings.catch_warnings(action="ignore"):
        strategy.train(second)
    x, y = blobs((0, 1, 40, 41), shape, 10, seed=1)
    assert (strategy.predict(x) == y).float().mean() > 0.9
