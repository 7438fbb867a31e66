"""Avalanche's forgetting metrics are right, or refused."""

import pytest
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.evaluation.metrics import bwt_metrics, forgetting_metrics, forward_transfer_metrics
from avalanche.training.plugins import EvaluationPlugin
from five_strategies import EVERY_METHOD, build
from helpers import accuracy, blobs, dataset_of

from avalanche_nice import load_checkpoint, save_checkpoint

EPISODES = ((0, 1), (2, 3), (4, 5))


def stream(episodes=EPISODES, **options):
    return [AvalancheDataset([dataset_of(*blobs(classes, per_class=20, **options))]) for classes in episodes]


def measuring(name, metrics=forgetting_metrics):
    return build(name, evaluator=EvaluationPlugin(metrics(stream=True)))


def assert_refused(strategy, tests):
    benchmark = benchmark_from_datasets(train=stream(), test=stream(tests))
    with pytest.raises(ValueError, match="Forgetting and transfer are undefined"):
        for experience in benchmark.train_stream:
            strategy.train(experience)
            strategy.eval(benchmark.test_stream)


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_a_test_stream_in_another_order_is_refused(name):
    assert_refused(measuring(name), EPISODES[::-1])


@pytest.mark.parametrize(
    ("metrics", "tests"),
    [
        (forgetting_metrics, [range(6)]),
        (bwt_metrics, [[0], [1], [2]]),
        (forward_transfer_metrics, [range(6)]),
    ],
)
def test_a_test_stream_that_is_cut_otherwise_is_refused(metrics, tests):
    assert_refused(measuring("Naive", metrics), tests)


def test_each_stream_has_its_own_forgetting_even_across_a_checkpoint(tmp_path):
    benchmark = benchmark_from_datasets(train=stream(), valid=stream(noise=3, seed=1), test=stream(seed=2))
    strategy, streams = measuring("FDR"), (benchmark.valid_stream, benchmark.test_stream)
    fresh = {each.name: [] for each in streams}
    for index, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        save_checkpoint(strategy, tmp_path / "saved.pt")
        strategy = measuring("FDR")
        load_checkpoint(strategy, tmp_path / "saved.pt")
        for each in streams:
            results = strategy.eval(each)
            fresh[each.name].append(accuracy(strategy, [each[index]]))
    assert fresh["valid"] != fresh["test"]
    for each in streams:
        drops = [fresh[each.name][index] - accuracy(strategy, [each[index]]) for index in (0, 1)]
        assert results[f"StreamForgetting/eval_phase/{each.name}_stream"] == pytest.approx(
            sum(drops) / 2, abs=1e-6
        )
