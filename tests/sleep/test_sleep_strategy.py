import copy
import itertools
from pathlib import Path

import pytest
import torch
from avalanche.benchmarks import split_online_stream
from avalanche.logging import TensorboardLogger
from avalanche.models import IncrementalClassifier
from avalanche.training import AGEM, DER, EWC, GDumb, ICaRL, JointTraining, Naive, Replay
from avalanche.training.plugins import EvaluationPlugin
from five_strategies import build
from helpers import accuracy, benchmark_of, blob_benchmark, blobs, dataset_of, same_weights, tensors_of
from sklearn.datasets import load_digits
from sleep_helpers import mlp, observed, sleep_for
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from avalanche_nice import SleepPlugin, baselines, load_checkpoint, save_checkpoint
from avalanche_nice.sleep import SleepSettings
from avalanche_nice.sleep.guessing import guessed_statistics
from avalanche_nice.sleep.layer import Layer
from avalanche_nice.sleep.stimulus import InputStatistics


def stock(kind, model, plugins, lr=0.05, **options):
    common = {"optimizer": torch.optim.SGD(model.parameters(), lr=lr), "evaluator": None, "plugins": plugins}
    common |= {"train_mb_size": 16, "eval_mb_size": 64}
    if kind is ICaRL:
        parts = {"feature_extractor": model[:-1], "classifier": model[-1], "buffer_transform": None}
        return ICaRL(**parts, memory_size=12, fixed_memory=True, **common)
    return kind(model=model, criterion=nn.CrossEntropyLoss(), **common, **options)


def class_means(benchmark):
    x, y = tensors_of(*benchmark.train_stream)
    return torch.stack([x[y == label].mean(0) for label in y.unique()])


def principal_components(x):
    centred = x - x.mean(0)
    return centred @ torch.linalg.svd(centred, full_matrices=False).Vh.T


def with_an_outlier(x):
    x[0, 20] = -100
    return x


@pytest.mark.parametrize("features", [torch.clone, principal_components, with_an_outlier])
def test_default_sleep_recovers_forgotten_digits(features):
    digits = load_digits()
    x, y = features(torch.tensor(digits.data / 16).float()), torch.tensor(digits.target)
    episodes = [(label, label + 1) for label in range(0, 10, 2)]
    benchmark = benchmark_of(dataset_of(x[:1400], y[:1400]), dataset_of(x[1400:], y[1400:]), episodes)
    scores = []
    for options in ({}, {"depression": 0}):
        strategy = sleep_for(mlp(64, 200, 10), lr=0.1, train_epochs=4, **options)
        strategy.train(benchmark.train_stream)
        scores.append(accuracy(strategy, benchmark.test_stream))
    assert scores[0] > 0.7 > 0.4 > scores[1]


def test_sleep_without_plasticity_is_naive_training():
    benchmark = blob_benchmark()
    ours = sleep_for(mlp(12, 20, 6), thresholds=0.1, increase=0, decrease=0)
    ours.optimizer.param_groups[0]["momentum"] = 0
    theirs = stock(Naive, mlp(12, 20, 6), [])
    for strategy in (ours, theirs):
        torch.manual_seed(1)
        strategy.train(benchmark.train_stream)
    assert same_weights(ours.model, theirs.model)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Naive, {}),
        (Replay, {"mem_size": 12}),
        (GDumb, {"mem_size": 12}),
        (DER, {"mem_size": 24}),
        (AGEM, {"patterns_per_exp": 8}),
        (EWC, {"ewc_lambda": 0.1}),
    ],
)
def test_plugin_joins_avalanches_strategies_and_averages_only_the_stream(kind, options):
    benchmark, plugin = blob_benchmark(((0, 1, 2), (3, 4)), per_class=16), SleepPlugin(steps=100)
    stock(kind, mlp(12, 20, 5), [plugin], **options).train(benchmark.train_stream)
    assert [report.spikes > 0 for report in plugin.reports] == [True, True]
    torch.testing.assert_close(plugin.statistics.means, class_means(benchmark))


@pytest.mark.parametrize("method", [baselines.Naive, baselines.ER])
def test_plugin_joins_this_packages_baselines_and_is_counted(method):
    sizes, plugin = [], SleepPlugin(steps=100)
    for plugins in ([], [plugin]):
        model, memory = mlp(12, 20, 6), {} if method is baselines.Naive else {"mem_size": 12}
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        strategy = method(model=model, optimizer=optimizer, plugins=plugins, evaluator=None, **memory)
        strategy.train(blob_benchmark().train_stream)
        sizes.append(strategy.memory_bytes)
    assert plugin.reports[0].weight_change > 0
    # Six means, twelve modes and the variance; and a label and a count for each class.
    assert sizes[1] - sizes[0] == (6 + 12 + 1) * 12 * 4 + 6 * 16


@pytest.mark.parametrize("kind", [ICaRL, baselines.ICaRL])
def test_icarl_is_refused_unless_the_authors_rule_is_asked_for(kind):
    def trained(*plugins):
        model = mlp(12, 20, 6)
        if kind is ICaRL:
            strategy = stock(kind, model, [*plugins])
        else:
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            strategy = kind(model=model, optimizer=optimizer, plugins=[*plugins], evaluator=None, mem_size=12)
        strategy.train(blob_benchmark(per_class=16).train_stream[:2])
        return model

    with pytest.raises(ValueError, match="Remove the SleepPlugin"):
        trained(SleepPlugin())
    assert not same_weights(trained(SleepPlugin(thresholds=0.2)), trained())


def test_joint_training_sleeps_on_all_its_data():
    benchmark, plugin = blob_benchmark(), SleepPlugin(when="end", steps=100)
    stock(JointTraining, mlp(12, 20, 6), [plugin]).train(benchmark.train_stream)
    assert plugin.reports
    torch.testing.assert_close(plugin.statistics.means, class_means(benchmark))


@pytest.mark.filterwarnings("error:when='end'")
def test_a_stream_that_is_joined_late_sleeps_at_its_end():
    strategy = sleep_for(mlp(12, 20, 6), when="end")
    for experience, is_last in zip(blob_benchmark().train_stream[1:], (False, True), strict=True):
        strategy.train(experience)
        assert bool(strategy.sleep_plugin.reports) == is_last


def test_an_end_that_may_still_come_is_reported_and_waited_for():
    strategy, episodes = sleep_for(mlp(12, 20, 6), when="end"), blob_benchmark().train_stream
    with pytest.warns(UserWarning, match="has not slept.*only 2 of its 3"):
        strategy.train([episodes[1], episodes[2]])
    strategy.train(episodes[0])
    assert strategy.sleep_plugin.reports


def test_an_online_stream_is_refused_before_training():
    strategy = stock(Naive, mlp(12, 20, 6), [SleepPlugin()])
    with pytest.raises(ValueError, match="online stream"):
        strategy.train(split_online_stream(blob_benchmark().train_stream, 10))
    assert strategy.clock.train_iterations == 0


def test_growing_head_sleeps():
    strategy = sleep_for(nn.Sequential(nn.Linear(12, 20), nn.ReLU(), IncrementalClassifier(20)))
    strategy.train(blob_benchmark().train_stream)
    assert [report.name for report in strategy.sleep_plugin.reports] == ["0", "2.classifier"]


@pytest.mark.parametrize(("when", "expected"), [("each", [True, True, True]), ("end", [False, False, True])])
def test_schedule(when, expected):
    strategy, slept = sleep_for(mlp(12, 20, 6), when=when), []
    for experience in blob_benchmark().train_stream:
        strategy.sleep_plugin.reports = []
        strategy.train(experience)
        slept.append(bool(strategy.sleep_plugin.reports))
    assert slept == expected


def test_end_means_the_end_of_the_whole_stream_when_it_is_learned_in_slices():
    strategy, episodes = sleep_for(mlp(12, 20, 6), when="end"), blob_benchmark().train_stream
    strategy.train(episodes[:2])
    assert not strategy.sleep_plugin.reports
    strategy.train(episodes[2:])
    assert strategy.sleep_plugin.reports


@pytest.mark.parametrize(("options", "steps"), [({}, 6 * 200), ({"thresholds": 0.2}, 200)])
def test_phases_lengthen_by_extra_steps(options, steps):
    strategy = sleep_for(mlp(12, 20, 6), steps=100, extra_steps=50, **options)
    strategy.train(blob_benchmark().train_stream)
    report = strategy.sleep_plugin.reports[0]
    assert report.spikes / report.firing_rate / 20 == pytest.approx(steps)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"thresholds": 0.2}, 12 * 4),
        ({"thresholds": 0.2, "stimulus": "active"}, 2 * 12 * 4),
        ({"noise_modes": 3}, (4 + 3 + 1) * 12 * 4 + 4 * 16),
        ({"noise_modes": 0}, (4 + 1) * 12 * 4 + 4 * 16),
    ],
)
def test_all_that_is_kept_is_counted(options, size):
    benchmark, strategy = blob_benchmark([(0, 1), (2, 3)]), sleep_for(mlp(12, 20, 4), **options)
    strategy.train(benchmark.train_stream)
    kept = [
        value for value in strategy.sleep_plugin.state_dict()["statistics"].values() if torch.is_tensor(value)
    ]
    assert strategy.memory_bytes == sum(value.untyped_storage().nbytes() for value in kept) == size


@pytest.mark.parametrize("options", [{}, {"when": "end"}, {"thresholds": 0.2, "stimulus": "active"}])
def test_resumed_run_equals_an_unbroken_one(options, tmp_path):
    episodes = blob_benchmark().train_stream
    unbroken = sleep_for(mlp(12, 20, 6), extra_steps=10, **options)
    unbroken.train(episodes[0])
    save_checkpoint(unbroken, tmp_path / "sleep.pt")
    unbroken.train(episodes[1:])

    model = mlp(12, 20, 6)
    torch.manual_seed(99)
    resumed = sleep_for(model, extra_steps=10, **options)
    load_checkpoint(resumed, tmp_path / "sleep.pt")
    resumed.train(episodes[1:])
    assert same_weights(resumed.model, unbroken.model)


@pytest.mark.parametrize(
    ("saved", "cause"), [({"thresholds": 0.2}, "without stimulus='active'"), ({}, "without thresholds")]
)
def test_checkpoint_without_the_statistics_for_the_stimulus_is_refused(saved, cause, tmp_path):
    strategy = sleep_for(mlp(12, 20, 6), **saved)
    strategy.train(blob_benchmark().train_stream[0])
    save_checkpoint(strategy, tmp_path / "sleep.pt")
    with pytest.raises(ValueError, match=cause):
        load_checkpoint(sleep_for(mlp(12, 20, 6), thresholds=0.2, stimulus="active"), tmp_path / "sleep.pt")


def test_a_checkpoint_of_format_1_keeps_its_classes_even_after_a_failed_episode(tmp_path):
    strategy, benchmark = build("Sleep"), blob_benchmark()
    load_checkpoint(strategy, Path(__file__).parents[1] / "stored" / "format-1" / "Sleep.pt")
    strategy.optimizer.param_groups[0]["lr"] = 1e30
    with pytest.raises(ValueError, match=r"NaN|diverged"):
        strategy.train(benchmark.train_stream[2])
    save_checkpoint(strategy, tmp_path / "again.pt")
    load_checkpoint(strategy := build("Sleep"), tmp_path / "again.pt")
    strategy.optimizer.param_groups[0]["lr"] = 0.03
    assert strategy.memory_bytes == 12 * 4
    strategy.train(benchmark.train_stream[2])
    assert strategy.sleep_plugin.statistics.labels.tolist() == [*range(6)]
    assert min(accuracy(strategy, [experience]) for experience in benchmark.test_stream) > 0.7


def test_one_mean_is_split_along_the_directions_of_the_outputs():
    pooled = InputStatistics()
    pooled.update(observed(torch.ones(10, 3)))
    # The episode's class lies 5 from the earlier mean, and the first feature tells outputs 0 and 2 apart.
    episode = observed(torch.tensor([[4.0, 5, 1]] * 2), torch.tensor([1, 1]))
    layer = Layer(torch.tensor([[1.0, 2, 0], [0, 0, 0], [-1, 2, 0]]), torch.tensor([-1.0, -99, 1]))
    for classes in ([0, 2], []):
        guessed = guessed_statistics(pooled, classes, [layer], episode, 0, torch.Generator().manual_seed(0))
        assert guessed.labels.tolist() == [0, 2] and guessed.counts.tolist() == [5, 5]
        torch.testing.assert_close(guessed.means, torch.tensor([[6.0, 1, 1], [-4, 1, 1]]), atol=0.3, rtol=0)


def test_settings_that_the_rule_does_not_read_are_named():
    with pytest.warns(UserWarning, match="does not read stimulus, decay"):
        SleepPlugin(stimulus="window", decay=0.9)


def test_failed_sleep_names_the_episode_and_leaves_earlier_ones_intact():
    strategy, episodes = sleep_for(mlp(12, 20, 6), thresholds=0.2), blob_benchmark().train_stream
    strategy.train(episodes[0])
    model, mean = copy.deepcopy(strategy.model), strategy.sleep_plugin.statistics.mean.clone()
    strategy.sleep_plugin.settings = SleepSettings(thresholds=0.1, increase=3e38, decrease=3e38)
    with pytest.raises(ValueError, match=r"NaN or infinite.*episode 2"):
        strategy.train(episodes[1])
    assert same_weights(strategy.model, model)
    assert torch.equal(strategy.sleep_plugin.statistics.mean, mean) and strategy.sleep_plugin.episodes == 1


@pytest.mark.parametrize(
    ("value", "lr", "cause"), [(torch.nan, 0.05, "check the data"), (1.0, 1e30, "diverged")]
)
def test_plugin_stops_a_stock_strategy_that_went_non_finite(value, lr, cause):
    x, y = blobs(range(2))
    x[5, 0] = value
    benchmark, plugin = benchmark_of(dataset_of(x, y), dataset_of(x, y), [(0, 1)]), SleepPlugin()
    with pytest.raises(ValueError, match=f"{cause}.*episode 1"):
        stock(Naive, mlp(12, 20, 2), [plugin], lr=lr).train(benchmark.train_stream[0])
    assert plugin.memory_bytes == 0


def test_unsuitable_model_is_refused_before_training():
    model = nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 6))
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"layers=\['2'\]"):
        stock(Naive, model, [SleepPlugin()]).train(blob_benchmark().train_stream[0])
    assert same_weights(model, before)


def test_rates_and_weight_changes_reach_tensorboard(tmp_path):
    logger = TensorboardLogger(tmp_path)
    strategy = sleep_for(mlp(12, 20, 6), evaluator=EvaluationPlugin(loggers=[logger]))
    strategy.train(blob_benchmark().train_stream)
    logger.writer.close()
    events = EventAccumulator(str(tmp_path)).Reload()
    for report, figure in itertools.product(strategy.sleep_plugin.reports, ("firing_rate", "weight_change")):
        points = events.Scalars(f"Sleep/{figure}/{report.name}")
        assert [point.step for point in points] == [0, 1, 2]
        assert points[-1].value == pytest.approx(getattr(report, figure))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"when": "never"}, "when='never'"),
        ({"steps": 0}, "steps=0"),
        ({"stimulus": "noise"}, "'mean', 'window' or 'active'"),
        ({"window": 11}, "share of the image's side"),
        ({"input_rate": float("nan")}, "input_rate=nan"),
        ({"decay": [0.9, 1.0]}, r"decay=\[0.9, 1.0\]: .* less than 1"),
        ({"decay": 1}, "decay=1: .* less than 1"),
        ({"noise_modes": -1}, "noise_modes=-1"),
        ({"steps": True}, "steps=True"),
        ({"extra_steps": 0.5}, "extra_steps=0.5"),
        ({"layers": []}, "list of module names"),
        ({"depression": [1, float("inf")]}, "finite"),
        ({"activity": "high"}, "activity='high'"),
        ({"thresholds": []}, "thresholds="),
        ({"layers": "fc"}, "list of module names"),
        ({"increase": 0.1}, "give thresholds too"),
        ({"thresholds": 1, "depression": 2}, "leave thresholds out"),
        ({"plugins": [SleepPlugin()]}, "its own SleepPlugin"),
    ],
)
def test_bad_settings_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        sleep_for(mlp(12, 6), **options)


@pytest.mark.parametrize(
    ("n_layers", "expected"), [(1, [3]), (2, [1, 3]), (3, [1, 2, 3]), (5, [1, 2, 2, 2, 3])]
)
def test_three_values_fit_any_depth(n_layers, expected):
    layers = SleepSettings(depression=[1, 2, 3]).per_layer(n_layers)
    assert [layer["depression"] for layer in layers] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"thresholds": 0.2}])
def test_model_on_a_gpu_sleeps_in_place(options):
    strategy = sleep_for(mlp(12, 20, 6), device="cuda", **options)
    strategy.train(blob_benchmark().train_stream)
    assert all(weights.is_cuda for weights in strategy.model.parameters())
    assert all(report.weight_change > 0 for report in strategy.sleep_plugin.reports)
