import copy

import pytest
import torch
from architectures import IMAGE, ZOO, cnn, mlp
from avalanche.training import Naive
from helpers import (
    accuracy_given_episode,
    blob_benchmark,
    logits_of,
    nice_for,
    same_weights,
    tensors_of,
    train_checking_old_logits,
)

from avalanche_nice import AgingPlugin, ContextPlugin

OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.03, momentum=0.9, weight_decay=1e-2, nesterov=True),
    "adam": lambda weights: torch.optim.Adam(weights, lr=3e-3, weight_decay=1e-3),
    "adamw": lambda weights: torch.optim.AdamW(weights, lr=3e-3, amsgrad=True),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, lr=1e-3, momentum=0.5),
}


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("name", ZOO)
def test_old_logits_never_move_and_new_classes_are_learned(name, fast):
    build, shape = ZOO[name]
    benchmark, strategy = blob_benchmark(shape=shape), nice_for(build(), fast=fast, activation_fraction=0.8)
    train_checking_old_logits(strategy, benchmark)
    assert (strategy.masked_step_reason is None) == fast
    assert accuracy_given_episode(strategy, benchmark) >= 0.9


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [*((name, "sgd") for name in ZOO), *(("cnn", name) for name in list(OPTIMIZERS)[1:])],
)
def test_compact_and_masked_steps_agree(name, optimizer):
    build, shape = ZOO[name]
    model, results = build().double(), []
    for fast in (True, False):
        torch.manual_seed(1)
        twin = copy.deepcopy(model)
        strategy = nice_for(
            twin, OPTIMIZERS[optimizer](twin.parameters()), fast=fast, activation_fraction=0.8
        )
        train_checking_old_logits(strategy, blob_benchmark(shape=shape))
        results.append(dict(twin.state_dict()))
    for key, weight in results[0].items():
        if "num_batches" not in key:
            torch.testing.assert_close(weight, results[1][key], atol=1e-6, rtol=1e-6, msg=key)


@pytest.mark.parametrize("cache_bytes", [0, 70_000, 100_000])
def test_the_cache_limit_changes_nothing(cache_bytes):
    model, twins = cnn().double(), []
    for limit in (cache_bytes * 2, 2**30):
        torch.manual_seed(1)
        twins.append(copy.deepcopy(model))
        nice_for(twins[-1], cache_bytes=limit).train(blob_benchmark(shape=IMAGE).train_stream)
    torch.testing.assert_close(twins[0].state_dict(), twins[1].state_dict())


@pytest.mark.parametrize("order", [1, -1])
def test_the_two_plugins_on_naive_equal_the_masked_strategy(order):
    benchmark, results = blob_benchmark(noise=1.0), []
    for on_naive in (False, True):
        torch.manual_seed(1)
        strategy = nice_for(mlp(dropout=0.2), fast=False, eval_mb_size=16)
        if on_naive:
            strategy = Naive(
                model=strategy.model,
                optimizer=strategy.optimizer,
                train_mb_size=16,
                train_epochs=6,
                eval_mb_size=16,
                evaluator=None,
                plugins=[AgingPlugin(phase_epochs=2), ContextPlugin()][::order],
            )
        metrics = []
        for experience in benchmark.train_stream:
            strategy.train(experience)
            metrics.append(strategy.eval(benchmark.test_stream))
        results.append((strategy.model, metrics))
    assert same_weights(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]
    assert "NICE/context_accuracy/test_stream" in results[1][1][-1]


def test_the_state_dict_stays_the_users_own():
    benchmark, strategy = blob_benchmark(shape=IMAGE), nice_for(cnn())
    strategy.train(benchmark.train_stream)
    fresh, x = cnn(), tensors_of(*benchmark.test_stream)[0]
    fresh.load_state_dict(strategy.model.state_dict(), strict=True)
    assert torch.equal(logits_of(fresh, x), logits_of(strategy.model, x))
