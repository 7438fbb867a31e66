"""`predict` of each of the five strategies."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from five_strategies import SETTINGS, build
from helpers import blob_benchmark, same_weights, tensors_of
from torch import nn

from avalanche_nice.training.checks import evaluating

each_strategy = pytest.mark.parametrize("name", SETTINGS)


def trained(name, *front):
    model = nn.Sequential(*front, nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 6))
    strategy = build(name, model=model)
    strategy.train(blob_benchmark(per_class=16).train_stream[:2])
    return strategy


@each_strategy
def test_arrays_are_read_and_bad_inputs_are_named(name):
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 6)).double()
    strategy, benchmark = build(name, model=model), blob_benchmark()
    strategy.train(benchmark.train_stream[:2])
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


@each_strategy
def test_an_untrained_strategy_gives_no_answer(name):
    with pytest.raises(ValueError, match="has not learned anything yet"):
        build(name).predict(torch.zeros(2, 12))


@each_strategy
def test_autocast_changes_no_answer(name):
    # Noise lies near the borders between classes often enough for bfloat16 to cross some.
    strategy, x = trained(name), torch.randn(5000, 12)
    with torch.autocast("cpu"):
        answers = strategy.predict(x)
    assert torch.equal(answers, strategy.predict(x))


@each_strategy
def test_a_layer_that_works_in_place_leaves_the_callers_input_alone(name):
    strategy, x = trained(name, nn.ReLU(inplace=True)), -torch.ones(3, 12)
    strategy.predict(x)
    assert (x == -1).all()


@each_strategy
def test_threads_get_the_same_answers_and_change_nothing(name):
    strategy = trained(name, nn.BatchNorm1d(12))
    batches = list((3 * torch.randn(24, 20, 12) + 1).unbind())
    expected, before = [strategy.predict(x) for x in batches], copy.deepcopy(strategy.model)
    # Each pass hands over to the other threads halfway.
    strategy.model[0].register_forward_pre_hook(lambda *_: time.sleep(0.001))
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(strategy.predict, batches))
    assert all(map(torch.equal, answers, expected))
    assert same_weights(strategy.model, before)
    assert [each.training for each in strategy.model.modules()] == [
        each.training for each in before.modules()
    ]


def test_a_shared_layer_stays_in_eval_mode_until_the_last_thread_leaves():
    shared, entered, left = nn.Dropout(), threading.Event(), threading.Event()

    def overlap():
        with evaluating(nn.Sequential(shared)):
            entered.set()
            left.wait(10)
            return shared.training

    with ThreadPoolExecutor(1) as pool:
        with evaluating(nn.Sequential(shared)):
            mode_in_thread = pool.submit(overlap)
            entered.wait(10)
        left.set()
        assert mode_in_thread.result() is False
    assert shared.training
