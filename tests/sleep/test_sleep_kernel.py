import gc
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import blobs, same_weights
from hypothesis import given, settings
from hypothesis import strategies as st
from sleep_helpers import as_dense, as_spikes, literal_layer, mlp, observed

from avalanche_nice.models.sleep_mlp import SleepMLP
from avalanche_nice.sleep import SleepSettings, sleep_once
from avalanche_nice.sleep.kernel import BLOCK, Rule, SpikingLayer
from avalanche_nice.sleep.stimulus import InputStatistics, Stimulus

FIXED = {"thresholds": [2.0, 1.5, 1.0], "scales": [3.0, 2.0, 4.0], "increase": 0.004, "decrease": 0.001}


def stimulus_of(x, image_size=None, **options):
    statistics = InputStatistics(tracks_peak=options.get("stimulus") == "active")
    statistics.update(observed(x))
    return Stimulus(statistics, image_size, SleepSettings(**{"thresholds": 1, **options}))


def test_one_spike_by_hand():
    weights = np.array([[0.6, 0.0, 0.0, -1.0]], np.float32)
    inputs = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 0, 0]], bool)
    spikes = SpikingLayer(weights).run(as_spikes(inputs), Rule(1.0, 0.999, 0.03, 0.01, 1000))
    # The potential goes 0.6, 1.1994 (a spike), 0.6; g is 0 at 0.6, 1 at 0, and 2 at -1.
    assert as_dense(spikes, 1).ravel().tolist() == [False, True, False]
    assert weights[0] == pytest.approx([0.6, 0.03, -0.01, -1.02])


@settings(max_examples=25)
@given(
    n_neurons=st.sampled_from([1, 7, BLOCK, BLOCK + 1, 2 * BLOCK + 30]),
    n_inputs=st.integers(1, 40),
    density=st.sampled_from([0.02, 0.3, 1.0]),
    decay=st.sampled_from([0.0, 0.9, 0.999]),
    seed=st.integers(0, 1000),
)
def test_kernel_equals_the_literal_rule(n_neurons, n_inputs, density, decay, seed):
    rng = np.random.default_rng(seed)
    weights = rng.uniform(-0.01, 0.01, (n_neurons, n_inputs)).astype(np.float32)
    inputs, current = rng.random((60, n_inputs)) < density, rng.uniform(-0.002, 0.002, n_neurons)
    rule = Rule(0.015, decay, 0.001, 0.0003, 1000)
    expected_weights, expected_spikes = literal_layer(weights, inputs, rule, current)

    layer = SpikingLayer(weights)
    layer.currents[:] = current
    # In two stretches, so that the potentials must carry over.
    spikes = [as_dense(layer.run(as_spikes(part), rule), n_neurons) for part in (inputs[:23], inputs[23:])]
    assert np.array_equal(np.concatenate(spikes), expected_spikes)
    assert np.array_equal(layer.spike_counts, expected_spikes.sum(0))
    np.testing.assert_allclose(weights, expected_weights, atol=1e-6)


def test_published_phase_equals_the_literal_rule_with_the_authors_scales():
    model, x = SleepMLP((20,), 4, hidden=[30, 25], dropout=0.25, init_range=0.3), torch.rand(50, 20)
    before = [weights.detach().numpy().copy() for weights in model.parameters()]
    reports = sleep_once(model, x, seed=3, steps=300, **FIXED)

    spikes = as_dense(stimulus_of(x, **FIXED).draw(300, np.random.default_rng(3)), 20)
    activations, factor = x.numpy(), 1.0
    for k, weights in enumerate(before):
        activations = np.maximum(activations @ weights.T, 0) * (0.75 if k < 2 else 1)
        factor = max(weights.max(), activations.max()) / factor
        rule = Rule(FIXED["thresholds"][k], 0.999, 0.004, 0.001, 1000)
        expected, spikes = literal_layer(weights, spikes, rule, scale=FIXED["scales"][k] / factor)
        assert reports[k].spikes == spikes.sum() > 0
        assert reports[k].firing_rate == pytest.approx(spikes.mean())
        change = np.linalg.norm(expected - weights) / np.linalg.norm(weights)
        assert reports[k].weight_change == pytest.approx(change, rel=1e-3)
        np.testing.assert_allclose(model.layers[k].weight.detach(), expected, atol=1e-5)


def test_thread_count_does_not_change_the_authors_rule():
    (x, y), models = blobs(range(4), (30,)), [mlp(30, 3 * BLOCK, 2 * BLOCK + 5, 4) for _ in range(2)]
    try:
        for threads, model in zip((1, 3), models, strict=True):
            torch.set_num_threads(threads)
            assert all(report.weight_change for report in sleep_once(model, x, y, seed=0, steps=200, **FIXED))
    finally:
        torch.set_num_threads(1)
    assert same_weights(*models)


def test_memory_does_not_grow_with_the_steps(monkeypatch):
    monkeypatch.setattr("avalanche_nice.sleep.layer.STRETCH_CELLS", 200_000)
    x, peaks = torch.rand(16, 100), []
    for steps in (10, 4000, 40_000):
        model = mlp(100, 50, 4)
        gc.collect()
        tracemalloc.start()
        sleep_once(model, x, seed=0, steps=steps, thresholds=0.2, decrease=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


@pytest.mark.parametrize("bias", [True, False])
def test_an_input_and_its_weights_may_change_sign_together(bias):
    x, signs = torch.rand(64, 30), torch.tensor([1, -1]).repeat(15)
    model, mirrored = mlp(30, 40, 4, bias=bias), mlp(30, 40, 4, bias=bias)
    mirrored[1].weight.data *= signs
    assert sleep_once(model, x, seed=0, thresholds=0.5)[0].weight_change > 0.01
    sleep_once(mirrored, x * signs, seed=0, thresholds=0.5)
    torch.testing.assert_close(mirrored(x * signs), model(x))


def test_mean_stimulus_spikes_at_the_published_probability():
    x = torch.tensor([[0.0, 0.2, 1.0], [0.0, 0.6, 1.0]])
    spikes = stimulus_of(x, thresholds=1, input_rate=250).draw(20_000, np.random.default_rng(0))
    assert as_dense(spikes, 3).mean(0) == pytest.approx([0, 0.2, 0.5], abs=0.01)


def test_active_stimulus_shows_whatever_was_ever_on():
    x = torch.tensor([[0.0, 0.0, 5.0], [0.0, 0.1, 0.0]])
    spikes = stimulus_of(x, stimulus="active", input_rate=500).draw(50, np.random.default_rng(0))
    assert as_dense(spikes, 3).mean(0).tolist() == [0, 1, 1]


def test_window_is_one_square_at_a_new_place_each_step():
    stimulus = stimulus_of(
        torch.ones(1, 2, 28, 28), (28, 28), stimulus="window", window=0.393, input_rate=500
    )
    frames = as_dense(stimulus.draw(500, np.random.default_rng(0)), 2 * 784).reshape(500, 2, 28, 28)
    assert (frames.sum((2, 3)) == 121).all()
    assert (frames.any((1, 2)).sum(1) == 11).all() and (frames.any((1, 3)).sum(1) == 11).all()
    assert frames.any((0, 1, 2)).all() and frames.any((0, 1, 3)).all()


def test_window_covers_a_feature_vector_evenly():
    stimulus = stimulus_of(torch.ones(1, 20), stimulus="window", window=0.5, input_rate=500)
    frames = as_dense(stimulus.draw(10_000, np.random.default_rng(0)), 20)
    assert (frames.sum(1) == 5).all()
    assert frames.mean(0) == pytest.approx(0.25, abs=0.02)
