"""Every method on the simulated device, which computes and draws as the CPU does: results must agree."""

import pytest
import torch
from architectures import IMAGE, cnn
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.training.plugins import EvaluationPlugin
from five_strategies import SETTINGS, build
from helpers import blob_benchmark, blobs, dataset_of, tensors_of
from simulated_device import state
from simulation import SIM, simulated
from torch import nn

from avalanche_nice import SleepPlugin, baselines, load_checkpoint, save_checkpoint, sleep_once
from avalanche_nice.training.samples import Samples

BASELINES = {
    "Naive": {},
    "ER": {"mem_size": 20},
    "DER": {"mem_size": 20},
    "GDumb": {"mem_size": 20, "cutmix_alpha": 1.0},
    "AGEM": {"mem_size": 20, "n_experiences": 3},
    "ICaRL": {"mem_size": 20},
    "NCM": {},
    "SLDA": {},
    "FeCAM": {},
    "RanPAC": {"width": 50, "ridge": 0.1},
}


def assert_agree(found, expected):
    torch.testing.assert_close(found, expected, check_device=False, atol=1e-4, rtol=1e-4)


def metrics():
    return EvaluationPlugin(accuracy_metrics(experience=True), loss_metrics(stream=True), loggers=[])


def noisy(x):
    return x + 0.1 * torch.randn_like(x)


@pytest.mark.parametrize("name", SETTINGS)
@simulated
def test_a_strategy_learns_as_on_the_cpu_and_its_checkpoints_cross_over(name, tmp_path):
    benchmark = blob_benchmark(per_class=45)
    x, _ = tensors_of(*benchmark.test_stream)

    def outcome(strategy):
        scores = strategy.eval(benchmark.test_stream)
        return strategy.model.state_dict(), scores, strategy.predict(x), strategy.memory_bytes

    def begin(device):
        strategy = build(name, device=device, evaluator=metrics(), train_epochs=2)
        strategy.train(benchmark.train_stream[:2])
        save_checkpoint(strategy, tmp_path / f"{device[:3]}.pt")
        assert strategy.predict(x).is_cpu and strategy.predict(x.to(device)).device == torch.device(device)
        return outcome(strategy)

    def finish(saved_on, device):
        strategy = build(name, device=device, evaluator=metrics(), train_epochs=2, seed=1)
        load_checkpoint(strategy, tmp_path / f"{saved_on[:3]}.pt")
        strategy.predict(x)
        strategy.train(benchmark.train_stream[2])
        assert {weight.device for weight in strategy.model.parameters()} == {torch.device(device)}
        return outcome(strategy)

    assert_agree(begin(SIM), begin("cpu"))
    assert (state.replays > 0) == (name == "NICE")
    expected = finish("cpu", "cpu")
    for route in ((SIM, SIM), (SIM, "cpu"), ("cpu", SIM)):
        assert_agree(finish(*route), expected)


@pytest.mark.parametrize("name", SETTINGS)
@simulated
def test_a_strategy_learns_augmented_images_with_adam_as_on_the_cpu(name):
    outcomes = []
    for device in ("cpu", SIM):
        torch.manual_seed(0)
        benchmark = blob_benchmark(((0, 1), (2, 3)), IMAGE, per_class=24, train_transform=noisy)
        # In float32, Adam turns the rounding of a gradient that should be zero into a step.
        strategy = build(
            name, model=cnn().double(), optimizer=torch.optim.Adam, device=device, train_epochs=2
        )
        strategy.train(benchmark.train_stream)
        outcomes.append(
            (strategy.model.state_dict(), strategy.predict(tensors_of(*benchmark.test_stream)[0]))
        )
    assert_agree(outcomes[1], outcomes[0])


@pytest.mark.parametrize("name", BASELINES)
@simulated
def test_a_wrapped_baseline_learns_as_on_the_cpu(name):
    outcomes = []
    for device in ("cpu", SIM):
        torch.manual_seed(0)
        benchmark = blob_benchmark(shape=(1, 3, 4), per_class=20)
        model = nn.Sequential(nn.Flatten(), nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 6))
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        settings = {"train_mb_size": 16, "train_epochs": 2, "evaluator": metrics(), **BASELINES[name]}
        strategy = getattr(baselines, name)(model=model, optimizer=optimizer, device=device, **settings)
        for experience in benchmark.train_stream:
            strategy.train(experience)
        outcomes.append((model.state_dict(), strategy.eval(benchmark.test_stream), strategy.memory_bytes))
    assert not next(model.parameters()).is_cpu
    assert_agree(outcomes[1], outcomes[0])


@pytest.mark.parametrize("options", [{}, {"thresholds": 0.2, "stimulus": "active"}])
@simulated
def test_sleep_once_and_the_plugin_change_a_model_as_on_the_cpu(options):
    outcomes = []
    for device in ("cpu", SIM):
        torch.manual_seed(0)
        model, benchmark = cnn(), blob_benchmark(shape=IMAGE, per_class=10)
        optimizer, plugin = torch.optim.SGD(model.parameters(), 0.01), SleepPlugin(steps=100, **options)
        naive = baselines.Naive(
            model=model, optimizer=optimizer, plugins=[plugin], device=device, evaluator=None
        )
        naive.train(benchmark.train_stream[:2])
        reports = sleep_once(model, *tensors_of(*benchmark.test_stream), seed=0, steps=100, **options)
        assert all(report.weight_change > 0 for report in (*plugin.reports, *reports))
        outcomes.append(model.state_dict())
    assert_agree(outcomes[1], outcomes[0])


@pytest.mark.parametrize(
    ("limit", "size", "is_cached"),
    [("free_bytes", 96_000, True), ("free_bytes", 95_999, False), ("largest_bytes", 47_999, False)],
)
@simulated
def test_samples_take_half_of_the_free_memory_at_most_and_do_without_it(limit, size, is_cached):
    x, y = blobs(range(2), per_class=500)  # 48,000 bytes.
    setattr(state, limit, size)
    samples = Samples(dataset_of(x, y), SIM)
    assert samples.cached_bytes == 48_000 * is_cached
    assert_agree(samples.batch(torch.tensor([999, 3])), [x[[999, 3]], y[[999, 3]]])


@pytest.mark.parametrize("name", SETTINGS)
@simulated
def test_a_strategy_learns_the_same_on_a_device_without_room_for_caches(name):
    state.free_bytes, weights = 0, []
    for device in ("cpu", SIM):
        strategy = build(name, device=device, train_epochs=2)
        strategy.train(blob_benchmark(per_class=30).train_stream[:2])
        weights.append(strategy.model.state_dict())
    assert_agree(weights[1], weights[0])
