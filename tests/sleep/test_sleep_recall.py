"""The default rule: what it keeps, its neurons and their plasticity, and its guard."""

import copy

import numpy as np
import pytest
import torch
from helpers import accuracy, blob_benchmark, blobs, same_weights, tensors_of
from hypothesis import given, settings
from hypothesis import strategies as st
from sleep_helpers import mlp, observed, sleep_for
from torch import nn

from avalanche_nice import sleep_once
from avalanche_nice.sleep.dreams import ClassStatistics
from avalanche_nice.sleep.guard import Estimate, share_to_keep
from avalanche_nice.sleep.layer import Layer
from avalanche_nice.sleep.recall import Neurons, _compete, settle


def kept_of(*episodes, n_modes=16):
    statistics = ClassStatistics(n_modes)
    for episode in episodes:
        statistics.update(observed(*episode))
    return statistics


def kept_share(awake, slept, *episodes):
    """For linear heads with these weights, at the end of the last episode."""
    estimate = Estimate(kept_of(*episodes), observed(*episodes[-1]), torch.Generator().manual_seed(0))
    return share_to_keep([Layer(torch.tensor(awake).float())], [Layer(torch.tensor(slept).float())], estimate)


def corners(*counts):
    """Class k is the k-th unit vector."""
    y = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return torch.eye(len(counts))[y], y


@settings(max_examples=15)
@given(n_modes=st.sampled_from([0, 2, 16]), seed=st.integers(0, 99))
def test_statistics_are_those_of_all_samples_even_when_classes_return(n_modes, seed):
    torch.manual_seed(seed)
    x, y = (
        torch.randn(90, 5) @ torch.randn(5, 5) + torch.arange(90)[:, None] / 30,
        3 * torch.randint(4, (90,)),
    )
    kept = kept_of(*zip(x.split(30), y.split(30), strict=True), n_modes=n_modes)
    means = torch.stack([x[y == label].mean(0) for label in y.unique()])
    residuals = x - means[y // 3]
    expected, found = residuals.T @ residuals / 90, kept.modes.T @ kept.modes + kept.variance.diag()
    torch.testing.assert_close(kept.means, means)
    torch.testing.assert_close(found.diag(), expected.diag(), atol=1e-4, rtol=1e-4)
    assert n_modes < 5 or torch.allclose(found, expected, atol=1e-4)


def test_dreams_have_the_mean_and_the_covariance_that_are_kept():
    kept = kept_of((torch.randn(100, 3) @ torch.rand(3, 3), torch.arange(100) % 2), n_modes=1)
    dreams = kept.dream(torch.ones(50_000, dtype=torch.int64), torch.Generator().manual_seed(0))
    torch.testing.assert_close(dreams.mean(0), kept.means[1], atol=0.05, rtol=0)
    expected = kept.modes.T @ kept.modes + kept.variance.diag()
    torch.testing.assert_close(dreams.T.cov(), expected, atol=0.05, rtol=0)


def test_class_means_follow_a_backbone_that_trains():
    model, benchmark = (
        nn.Sequential(nn.Linear(12, 12), mlp(12, 20, 4)),
        blob_benchmark([(0, 1), (2, 3)], noise=1),
    )
    # A random square matrix would all but hide some directions from the regression.
    nn.init.orthogonal_(model[0].weight)
    strategy = sleep_for(model, layers=["1.1", "1.3"], train_epochs=4)
    strategy.train(benchmark.train_stream[0])
    stale = strategy.sleep_plugin.statistics.means
    strategy.train(benchmark.train_stream[1])
    x, y = tensors_of(benchmark.train_stream[0])
    true = torch.stack([model[0](x[y == label]).mean(0) for label in (0, 1)])
    assert torch.dist(strategy.sleep_plugin.statistics.means[:2], true) < 0.2 * torch.dist(stale, true)


def test_spikes_are_whole_and_carry_the_charge_on_average():
    charges = torch.tensor([[3.0, -0.5, 0.0]]).expand(10_000, 3)
    neurons = Neurons.tuned_to(charges, typical_spikes=2.5)
    passed = neurons.transmit(charges, torch.Generator().manual_seed(0))
    assert passed[:, 0].unique().tolist() == pytest.approx([2.4, 3.6])
    assert passed.mean(0).tolist() == pytest.approx([3, -0.5, 0], abs=0.03)
    assert neurons.spike_counts[0] == pytest.approx(25_000, rel=0.01)


@pytest.mark.parametrize(("bias", "tolerance"), [(torch.full((9,), -50.0), 0.01), (None, 0.15)])
def test_homeostasis_wakes_silent_neurons(bias, tolerance):
    x = 1 + torch.rand(400, 50)
    layer = Layer(torch.randn(9, 50) - 1, bias)
    assert not layer.output(x).any()
    shares = (settle(layer, x, activity=0.6, depression=1, potentiation=1) > 0).float().mean(0)
    assert shares.tolist() == pytest.approx([0.6] * 9, abs=tolerance)


def test_synaptic_scaling_goes_halfway_to_the_median():
    layer = Layer(torch.tensor([[1.0], [4.0], [64.0]]), torch.zeros(3))
    settle(layer, torch.randn(50, 1), activity=0.6, depression=1, potentiation=1)
    assert layer.weights[:, 0].tolist() == pytest.approx([2, 4, 16])


def test_competition_by_hand():
    weights, inputs = np.array([[1, 0], [0, 1], [0, 0]], np.float32), np.array([[2, 1]] * 2, np.float32)
    wins, noise = np.zeros(3, np.int64), np.zeros((2, 3), np.float32)
    _compete(weights, inputs, inputs / 2, noise, np.array([1, 1]), wins, np.float32(0.5), np.float32(0.25))
    # Neuron 0 wins the first dream by 2 to 1. The cued neuron wins the second, which changes nothing.
    assert weights.tolist() == [[0.75, -0.125], [0.5, 1.25], [0, 0]] and wins.tolist() == [1, 1, 0]


@pytest.mark.parametrize(("bias", "shift"), [(True, 0), (True, 100), (False, 0), (False, 3)])
def test_a_phase_teaches_the_classes_wherever_the_inputs_lie(bias, shift):
    (x, y), (unseen, labels) = blobs(range(6)), blobs(range(6), seed=1)
    sleep_once(model := mlp(12, 40, 6, bias=bias), x + shift, y, seed=0)
    assert (model(unseen + shift).argmax(1) == labels).float().mean() > 0.9


def test_a_phase_does_not_depend_on_the_units_of_the_inputs():
    (x, y), model = blobs(range(4)), mlp(12, 40, 4)
    rescaled = copy.deepcopy(model)
    rescaled[1].weight.data /= 64
    assert sleep_once(model, x, y, seed=0)[0].kept_share
    sleep_once(rescaled, 64 * x, y, seed=0)
    torch.testing.assert_close(rescaled(64 * x), model(x))


def test_a_long_phase_dreams_in_stretches(monkeypatch):
    monkeypatch.setattr("avalanche_nice.sleep.layer.STRETCH_CELLS", 40 * 600)
    sizes, dream = [], ClassStatistics.dream
    monkeypatch.setattr(ClassStatistics, "dream", lambda *args: sizes.append(len(args[1])) or dream(*args))
    reports = sleep_once(mlp(12, 40, 4), *blobs(range(4)), steps=1000)
    assert max(sizes) == 600 and reports[-1].spikes == 4000


def test_well_separated_signed_classes_all_survive_ten_episodes():
    benchmark = blob_benchmark([(k, k + 1) for k in range(0, 20, 2)], shape=(128,), per_class=16, noise=1)
    scores = []
    for options in ({}, {"depression": 0}):
        strategy = sleep_for(mlp(128, 64, 20), **options)
        strategy.train(benchmark.train_stream)
        scores.append(
            torch.tensor([accuracy(strategy, [experience]) for experience in benchmark.test_stream])
        )
    assert scores[0].min() > 0.5 and scores[0].mean() > scores[1].mean()


def test_a_phase_that_would_harm_is_undone():
    # The classes of XOR have the same mean, so their dreams are alike.
    x, model = torch.randn(300, 2), mlp(2, 4, 2, bias=False)
    model[1].weight.data = torch.tensor([[1.0, 1], [-1, -1], [1, -1], [-1, 1]])
    model[3].weight.data = torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]])
    before = copy.deepcopy(model)
    reports = sleep_once(model, x, x.prod(1) < 0)
    assert all(report.spikes and not report.kept_share for report in reports) and same_weights(model, before)


def test_a_phase_that_overshoots_is_scaled_back():
    x, y = corners(10, 10)
    # The earlier class 0 is right beyond a share of 0.4, and the present class 1 below 0.6.
    assert kept_share([[0, 0], [4, 6]], [[6, 4], [0, 0]], (x[:10], y[:10]), (x[10:], y[10:])) == 0.5


@pytest.mark.parametrize(("counts", "is_kept"), [((10, 10, 10), True), ((10, 10, 30), False)])
def test_two_classes_are_not_bought_with_one_that_has_more_samples(counts, is_kept):
    awake, slept = [[0, 0, 0], [0, 0, 0], [1, 1, 1]], [[9, 0, 9], [0, 9, 0], [0, 0, 0]]
    assert bool(kept_share(awake, slept, corners(*counts))) == is_kept


def test_silencing_outputs_of_which_sleep_knows_nothing_is_no_gain():
    assert kept_share([[1, 0], [0, 1], [2, 2]], [[1, 0], [0, 1], [0, 0]], corners(10, 10)) == 0


def test_a_phase_keeps_the_share_of_activity_that_is_asked_for():
    (x, y), left = blobs(range(4)), []
    for kept_activity in (0, (0.9, 0)):
        model = mlp(12, 40, 4)
        before = model[:3](x).count_nonzero()
        sleep_once(model, x, y, seed=0, activity=0.2, kept_activity=kept_activity)
        left.append(model[:3](x).count_nonzero() / before)
    assert left[0] < 0.6 and left[1] >= 0.9


@pytest.mark.parametrize("n_outputs", [6, 20])
def test_without_labels_a_model_that_favours_its_latest_classes_is_corrected(n_outputs):
    (x, y), (unseen, labels), model = blobs(range(6)), blobs(range(6), seed=1), mlp(12, 40, n_outputs)
    sleep_once(model, x, y, seed=0)
    # Two outputs that lead on every input.
    model[3].bias.data[4:6] += 20
    assert (model(unseen).argmax(1) == labels).float().mean() < 0.34
    sleep_once(model, x, seed=0)
    assert (model(unseen).argmax(1) == labels).float().mean() > 0.8


def test_without_labels_a_balanced_model_is_left_alone_and_one_class_is_refused():
    (x, y), model = blobs(range(6)), mlp(12, 40, 6)
    sleep_once(model, x, y, seed=0)
    before = copy.deepcopy(model)
    sleep_once(model, x, seed=0)
    with pytest.raises(ValueError, match=r"same answer.*sleep_once\(model, data, labels\)"):
        sleep_once(model, x[y == 0], seed=0)
    assert same_weights(model, before)


def test_a_phase_needs_no_gradient():
    with torch.inference_mode():
        assert sleep_once(mlp(12, 40, 4), *blobs(range(4)), seed=0)[0].kept_share
