import pytest
import torch
from detector_helpers import context, layer, read, teach
from helpers import blobs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal

from avalanche_nice.nice.detectors import GaussianDetector, likelihood
from avalanche_nice.nice.detectors.likelihood import Gaussian, GaussianScorer
from avalanche_nice.nice.detectors.packing import restored


def fitted(episodes, width=40, per_class=40, **options):
    detector = GaussianDetector()
    for number, classes in enumerate(episodes, 1):
        x, y = blobs(classes, (width,), per_class)
        teach(detector, number, y, {"x": x}, **options)
    return detector


def context_accuracy(detector, episodes, width=40):
    hits = [
        context(detector, x=blobs(classes, (width,), 20, seed=1)[0]).argmax(1) == index
        for index, classes in enumerate(episodes)
    ]
    return torch.cat(hits).float().mean()


@pytest.mark.parametrize("sharing", [0, 0.75, 1])
def test_scores_are_the_log_densities_of_the_stated_covariances(sharing):
    # With nine features the temperature is 1.
    gaussians = [Gaussian(torch.randn(9), torch.randn(rank, 9), 0.4) for rank in (3, 0, 2)]
    scorer = GaussianScorer(
        [gaussians[:1], gaussians[1:]], torch.tensor(False), torch.full((9,), 2.0), sharing
    )
    own = torch.stack([each.loadings.T @ each.loadings for each in gaussians])
    diagonal = likelihood.RESIDUAL_SHARE * 0.4 + likelihood.RIDGE * (own.mean(0).trace() / 9 + 0.4)
    covariances = sharing * own.mean(0) + (1 - sharing) * own + diagonal * torch.eye(9)
    x, logits = torch.randn(6, 9), torch.randn(6, 3)
    densities = MultivariateNormal(torch.stack([each.mean for each in gaussians]), covariances)
    expected = densities.log_prob(x[:, None] / 2)
    assert torch.allclose(
        scorer.class_scores([x, logits]).log_softmax(1), expected.log_softmax(1), 0.01, 0.01
    )
    second = (expected[:, 1:] + logits[:, 1:].log_softmax(1)).logsumexp(1)
    episodes = torch.stack([expected[:, 0], second], 1).log_softmax(1)
    assert torch.allclose(scorer([x, logits]), episodes, 0.01, 0.01)


def test_classes_with_one_mean_are_told_apart_by_their_directions():
    def along(axis):
        return torch.randn(400, 10) * torch.where(torch.arange(10) // 5 == axis, 3.0, 0.1)

    detector = GaussianDetector()
    for axis in (0, 1):
        teach(detector, axis + 1, [axis] * 400, {"x": along(axis)}, memory_per_class=200)
    assert all((context(detector, x=along(axis)).argmax(1) == axis).float().mean() > 0.97 for axis in (0, 1))


@settings(max_examples=25)
@given(
    memory_per_class=st.integers(2, 200),
    width=st.integers(100, 300),
    sizes=st.lists(st.integers(1, 3), min_size=2, max_size=3),
    per_class=st.sampled_from([1, 2, 3, 30, 200]),
)
def test_memory_is_within_budget_after_every_episode(memory_per_class, width, sizes, per_class):
    detector = GaussianDetector()
    for number, classes in enumerate(torch.arange(sum(sizes)).split(sizes), 1):
        x, y = blobs(classes.tolist(), (width,), per_class)
        teach(detector, number, y, {"x": x}, memory_per_class=memory_per_class)
        assert detector.memory_bytes <= (int(classes[-1]) + 1) * memory_per_class * width / 8
    assert context(detector, x=x).isfinite().all()


def test_unequal_and_one_class_episodes_are_detected():
    episodes = [[4], [0, 1, 2, 3, 9], [7], [5, 6]]
    assert context_accuracy(fitted(episodes), episodes) == 1


@pytest.mark.parametrize("per_class", [1, 2, 3])
def test_tiny_classes_are_detected(per_class):
    episodes = [[0, 1], [2, 3], [4]]
    assert context_accuracy(fitted(episodes, per_class=per_class), episodes) == 1


def test_tiny_class_is_detected_beside_large_ones():
    detector = fitted([[0, 1], [2, 3]])
    x, y = blobs([4], (40,), 3)
    teach(detector, 3, y, {"x": x})
    assert context_accuracy(detector, [[0, 1], [2, 3], [4]]) == 1


@pytest.mark.parametrize("count", [1, 2, 3, 7, 20])
def test_no_sample_can_be_read_back(count):
    x, detector = torch.randn(count, 400), GaussianDetector()
    teach(detector, 1, [0] * count, {"x": x}, memory_per_class=2000)
    ((stored,),) = detector.state_dict()["episodes"]
    kept = torch.cat([restored(stored["mean"], 400), restored(stored["loadings"], 400), torch.ones(1, 400)])
    # Even the best combination of all that is kept, found by knowing the sample, is far from it.
    nearest = (kept.T @ torch.linalg.lstsq(kept.T, x.T).solution).T
    assert ((nearest - x).norm(dim=1) / x.norm(dim=1)).min() > 0.5


def test_budget_without_room_for_loadings_still_detects():
    episodes = [[0, 1], [2, 3], [4, 5]]
    detector = fitted(episodes, memory_per_class=6)
    classes = [stored for own in detector.state_dict()["episodes"] for stored in own]
    assert not any(len(stored["loadings"]["levels"]) for stored in classes)
    assert detector.memory_bytes <= 6 * 30
    assert context_accuracy(detector, episodes) == 1


def test_budget_below_a_single_mean_is_reported():
    with pytest.warns(UserWarning, match="raise memory_per_class"):
        detector = fitted([[0], [1]], memory_per_class=1)
    assert context(detector, x=torch.randn(4, 40)).isfinite().all()


@pytest.mark.parametrize("value", [0.0, 5.0])
def test_constant_features_give_even_odds(value):
    detector, x = GaussianDetector(), torch.full((20, 30), value)
    for number in (1, 2):
        teach(detector, number, [number] * 20, {"x": x})
    assert torch.allclose(context(detector, x=x).exp(), torch.tensor(0.5))


def test_features_that_first_vary_in_a_later_episode_are_used():
    detector = GaussianDetector()
    teach(detector, 1, [0] * 20, {"x": torch.zeros(20, 40)})
    for label in (1, 2):
        x, y = blobs([label], (40,))
        teach(detector, label + 1, y, {"x": x})
    x = torch.cat([torch.zeros(1, 40), blobs([1, 2], (40,), 1, seed=1)[0]])
    assert context(detector, x=x).argmax(1).tolist() == [0, 1, 2]


def test_neurons_younger_than_episode_one_are_never_read():
    detector, x = GaussianDetector(), torch.randn(20, 4)
    for number in (1, 2):
        layers = [layer("x", "input", 4), layer("fc", "hidden", 4, episodes=[1, 2, 1, 2])]
        teach(detector, number, [number] * 20, {"x": x, "fc": torch.rand(20, 4)}, layers)
    assert {tap.layer: tap.channels.tolist() for tap in detector.taps()}["fc"] == [0, 2]


def test_class_scores_ignore_the_networks_outputs():
    detector, (x, y) = fitted([[0, 1], [2, 3]]), blobs([0, 1, 2, 3], (40,), 5, seed=1)
    features = read(detector.taps(), {"x": x, "output": 1e4 * torch.randn(20, 10)})
    assert torch.equal(detector.scorer().class_scores(features).argmax(1), y)
