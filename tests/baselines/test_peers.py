import copy
import pickle

import pytest
import torch
from avalanche.models import FeCAMClassifier
from avalanche.models.fecam import compute_covariance, compute_means
from helpers import accuracy, blob_benchmark, blobs, dataset_of, from_datasets, same_weights, tensors_of
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from torch import nn

from avalanche_nice import load_checkpoint, save_checkpoint
from avalanche_nice.baselines import NCM, SLDA, FeCAM, RanPAC
from avalanche_nice.baselines.peers.ranpac import RanPACHead

PEERS = [NCM, SLDA, FeCAM, RanPAC]


def build(kind, model=None, **options):
    model = model or nn.Linear(12, 6)
    options = ({"width": 300} if kind is RanPAC else {}) | options
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-3)
    return kind(model=model, optimizer=optimizer, evaluator=None, **options)


def network():
    return nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 6))


def fitted(kind, x, y, sizes=(7, 1, 100), **options):
    """From uneven pieces in which classes return. The result must be that of seeing all at once."""
    strategy, order = build(kind, **options), torch.randperm(len(y))
    pieces = order.split([*sizes, len(y) - sum(sizes)])
    strategy.train(from_datasets(*(dataset_of(x[rows], y[rows]) for rows in pieces)).train_stream)
    return strategy


@pytest.fixture
def data():
    return *blobs(range(6), noise=1.5), blobs(range(6), noise=1.5, seed=1)[0]


def test_ncm_answers_by_the_distance_or_the_angle_to_each_mean(data):
    x, y, queries = data
    means, unit = x.view(6, 40, 12).mean(1), nn.functional.normalize
    plain = fitted(NCM, x + 1000, y, normalize=False).scores(queries + 1000)
    torch.testing.assert_close(plain, -torch.cdist(queries, means), atol=1e-2, rtol=0)
    cosines = unit(queries) @ unit(unit(x).view(6, 40, 12).mean(1)).T
    assert torch.equal(fitted(NCM, x, y).predict(queries), cosines.argmax(1))


@pytest.mark.parametrize("scale", [1e-3, 50])
def test_slda_is_scikit_learns_shrunk_lda_at_any_scale(data, scale):
    x, y, queries = data
    expected = LinearDiscriminantAnalysis("lsqr", shrinkage=0.3).fit(x, y).predict_proba(queries)
    found = fitted(SLDA, scale * x, y, shrinkage=0.3, normalize=False).scores(scale * queries).softmax(1)
    assert found.numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("tukey", [False, True])
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_fecam_gives_the_scores_of_avalanches(data, tukey):
    x, y, queries = (each.abs() if tukey else each for each in data)
    options = {"tukey": tukey, "shrink1": 0.5, "shrink2": 0.2}
    theirs = FeCAMClassifier(**options)
    features = theirs.apply_transforms(x)
    theirs.update_class_means_dict(compute_means(features, y))
    theirs.update_class_cov_dict(theirs.apply_cov_transforms(compute_covariance(features, y)))
    torch.testing.assert_close(fitted(FeCAM, x, y, **options).scores(queries), theirs(queries))


def test_fecams_square_roots_take_negative_features():
    benchmark, strategy = blob_benchmark(), build(FeCAM, tukey=True)
    strategy.train(benchmark.train_stream)
    assert accuracy(strategy, benchmark.test_stream) == 1


def test_ranpac_is_scikit_learns_ridge_regression_on_its_projections(data):
    x, y, queries = data
    strategy = fitted(RanPAC, x, y, ridge=0.2)
    seen, asked = ((each @ strategy.head.projection).relu() for each in (x, queries))
    ridge = Ridge(0.2 * float(seen.square().sum(1).mean()), fit_intercept=False).fit(seen, torch.eye(6)[y])
    assert strategy.scores(queries).numpy() == pytest.approx(ridge.predict(asked), abs=1e-3)


def test_ranpac_chooses_a_larger_ridge_for_noisier_data_and_then_learns_from_all_of_it():
    powers = []
    for noise in (0.05, 10):
        x, y = blobs(range(6), noise=noise)
        searched = RanPACHead(100, None)
        searched.learn(x, y)
        fixed = RanPACHead(100, 10.0**searched.power)
        fixed.learn(x, y)
        torch.testing.assert_close(searched.scores(x), fixed.scores(x), atol=1e-2, rtol=0)
        powers.append(searched.power)
    assert powers[0] < 0 < powers[1]


def test_ranpac_survives_a_ridge_that_rounding_would_swallow():
    x, y = blobs(range(6), per_class=3)
    head = RanPACHead(300, 1e-12)
    head.learn(x, y)
    assert torch.equal(head.scores(x).argmax(1), y)


# Six classes have a count of 8 bytes and 12 floats each, and a triangle has 78 floats.
@pytest.mark.parametrize(
    ("kind", "size"),
    [(NCM, 336), (SLDA, 336 + 312), (FeCAM, 336 + 6 * 312), (RanPAC, 48 + 4 * (6 * 300 + 250**2 + 50 * 300))],
)
def test_a_peer_on_features_takes_no_step_and_counts_its_statistics(kind, size):
    benchmark, strategy = blob_benchmark(), build(kind, train_epochs=3)
    assert strategy.memory_bytes == 0
    strategy.train(benchmark.train_stream)
    assert (strategy.clock.train_iterations, strategy.memory_bytes) == (0, size)
    assert accuracy(strategy, benchmark.test_stream) == 1


@pytest.mark.parametrize("kind", PEERS)
def test_a_network_learns_in_episode_1_alone_and_unseen_classes_are_never_answered(kind):
    benchmark, model = blob_benchmark(((4, 1), (0, 3), (2, 5))), network()
    untrained, strategy = copy.deepcopy(model), build(kind, model, train_epochs=2, eval_every=1)
    strategy.train(benchmark.train_stream[0])
    assert set(strategy.predict(tensors_of(*benchmark.test_stream)[0]).tolist()) == {1, 4}
    trained = copy.deepcopy(model)
    strategy.train(benchmark.train_stream[1:])
    assert same_weights(model, trained) and not same_weights(model, untrained)
    assert accuracy(strategy, benchmark.test_stream) > 0.9


@pytest.mark.parametrize("kind", PEERS)
def test_one_sample_a_class_and_features_of_zero_give_finite_scores(kind):
    x, y = blobs(range(6), per_class=1)
    strategy = fitted(kind, x, y, sizes=(1, 2))
    assert torch.equal(strategy.predict(x), y) and strategy.scores(torch.zeros(1, 12)).isfinite().all()


@pytest.mark.parametrize("kind", PEERS)
def test_a_checkpoint_and_a_failed_episode_leave_the_result_as_it_was(kind, tmp_path):
    class Fails:
        def after_training_exp(self, strategy):
            raise KeyboardInterrupt

    benchmark, straight = blob_benchmark(noise=1), build(kind, network())
    x, _ = tensors_of(*benchmark.test_stream)
    straight.train(benchmark.train_stream[0])
    straight.predict(x)
    assert torch.equal(
        pickle.loads(pickle.dumps(straight.head)).scores(torch.eye(32)), straight.head.scores(torch.eye(32))
    )
    save_checkpoint(straight, tmp_path / "saved.pt")
    straight.train(benchmark.train_stream[1:])
    resumed = build(kind, network())
    load_checkpoint(resumed, tmp_path / "saved.pt")
    resumed.plugins.append(Fails())
    with pytest.raises(KeyboardInterrupt):
        resumed.train(benchmark.train_stream[1])
    resumed.plugins.pop()
    resumed.train(benchmark.train_stream[1:])
    assert torch.equal(resumed.model.eval()(x), straight.model.eval()(x))
    assert torch.equal(resumed.scores(x), straight.scores(x))


def test_statistics_come_from_samples_without_augmentation():
    strategy = build(NCM, normalize=False)
    benchmark = blob_benchmark(((0, 1),), train_transform=lambda x: x + 5 + torch.rand(()))
    strategy.train(benchmark.train_stream)
    means = blobs(range(2))[0].view(2, 40, 12).mean(1)
    torch.testing.assert_close(strategy.head.statistics["means"], means)


@pytest.mark.parametrize(
    ("kind", "name", "value"), [(SLDA, "shrinkage", 1.5), (FeCAM, "shrink1", 0), (RanPAC, "width", 0)]
)
def test_a_setting_out_of_range_is_named(kind, name, value):
    with pytest.raises(ValueError, match=f"{name}={value}"):
        build(kind, **{name: value})
