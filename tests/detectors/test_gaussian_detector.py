import pytest
import torch
from detector_helpers import answer, layer, teach
from helpers import blobs
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from avalanche_nice.nice.detectors import GaussianDetector


def fitted(episodes, width=40, per_class=40, **options):
    detector = GaussianDetector()
    for number, classes in enumerate(episodes, 1):
        x, y = blobs(classes, (width,), per_class)
        teach(detector, number, y, {"x": x}, **options)
    return detector


def guesses(detector, episodes, **values):
    labels = torch.tensor([label for classes in episodes for label in classes])
    return labels[answer(detector, episodes, **values)[0].argmax(1)]


def class_accuracy(detector, episodes, width=40):
    x, y = blobs([label for classes in episodes for label in classes], (width,), 20, seed=1)
    return (guesses(detector, episodes, x=x) == y).float().mean()


def test_classes_with_one_mean_are_told_apart_by_their_directions():
    def along(axis):
        return torch.randn(400, 10) * torch.where(torch.arange(10) // 5 == axis, 3.0, 0.1)

    detector = GaussianDetector()
    for axis in (0, 1):
        teach(detector, axis + 1, [axis] * 400, {"x": along(axis)}, memory_per_class=200)
    assert all(
        (guesses(detector, [[0], [1]], x=along(axis)) == axis).float().mean() > 0.97 for axis in (0, 1)
    )


@settings(max_examples=25)
@given(
    memory_per_class=st.integers(6, 200),
    width=st.integers(100, 300),
    sizes=st.lists(st.integers(1, 3), min_size=2, max_size=3),
    per_class=st.sampled_from([1, 2, 3, 30, 200]),
)
def test_memory_is_within_budget_after_every_episode(memory_per_class, width, sizes, per_class):
    detector, episodes = GaussianDetector(), [part.tolist() for part in torch.arange(sum(sizes)).split(sizes)]
    for number, classes in enumerate(episodes, 1):
        x, y = blobs(classes, (width,), per_class)
        teach(detector, number, y, {"x": x}, memory_per_class=memory_per_class)
        assert detector.memory_bytes <= (classes[-1] + 1) * memory_per_class * width / 8
    assert answer(detector, episodes, x=x)[0].isfinite().all()


def test_unequal_and_one_class_episodes_are_detected():
    episodes = [[4], [0, 1, 2, 3, 9], [7], [5, 6]]
    assert class_accuracy(fitted(episodes), episodes) == 1


@pytest.mark.parametrize("per_class", [1, 2, 3])
def test_tiny_classes_are_detected(per_class):
    episodes = [[0, 1], [2, 3], [4]]
    assert class_accuracy(fitted(episodes, per_class=per_class), episodes) == 1


def test_tiny_class_is_detected_beside_large_ones():
    detector = fitted([[0, 1], [2, 3]])
    x, y = blobs([4], (40,), 3)
    teach(detector, 3, y, {"x": x})
    assert class_accuracy(detector, [[0, 1], [2, 3], [4]]) == 1


def test_budget_without_room_for_directions_still_detects():
    episodes = [[0, 1], [2, 3], [4, 5]]
    detector = fitted(episodes, memory_per_class=6)
    assert not any(len(record.directions) for record in detector.records.restore()[0])
    assert detector.memory_bytes <= 6 * 30
    assert class_accuracy(detector, episodes) == 1


def test_budget_below_a_single_mean_is_reported():
    with pytest.warns(UserWarning, match="raise memory_per_class"):
        detector = fitted([[0], [1]], memory_per_class=1)
    assert answer(detector, [[0], [1]], x=torch.randn(4, 40))[0].isfinite().all()


@pytest.mark.parametrize("value", [0.0, 5.0])
def test_constant_features_give_probabilities(value):
    detector, x = GaussianDetector(), torch.full((20, 30), value)
    for number in (1, 2):
        teach(detector, number, [number] * 20, {"x": x})
    probabilities = answer(detector, [[1], [2]], x=x)[0].exp()
    assert torch.allclose(probabilities.sum(1), torch.tensor(1.0))
    # Any other input is blurred before it is kept, and each class gets noise of its own.
    assert value or torch.allclose(probabilities, torch.tensor(0.5))


def test_features_that_first_vary_in_a_later_episode_are_used():
    detector = GaussianDetector()
    teach(detector, 1, [0] * 20, {"x": torch.zeros(20, 40)})
    for label in (1, 2):
        x, y = blobs([label], (40,))
        teach(detector, label + 1, y, {"x": x})
    x = torch.cat([torch.zeros(1, 40), blobs([1, 2], (40,), 1, seed=1)[0]])
    assert guesses(detector, [[0], [1], [2]], x=x).tolist() == [0, 1, 2]


def test_a_later_episodes_neurons_tell_its_classes_from_all_that_follow():
    """Classes 1 and 2 differ only in a neuron of episode 2."""

    def values(label, n=400):
        first = torch.randn(n, 8) + 4 * (label > 0)
        return {
            "x": torch.randn(n, 2),
            "fc": torch.cat([first, torch.randn(n, 1) + 9 * (label == 1)], 1).abs(),
        }

    layers = [layer("x", "input", 2), layer("fc", "hidden", 9, episodes=[1] * 8 + [2])]
    chain, control = GaussianDetector(), GaussianDetector(first_episode_only=True)
    for detector in (chain, control):
        for label in range(3):
            teach(detector, label + 1, [label] * 400, values(label), layers, memory_per_class=400)
    hits = [
        [(guesses(each, [[0], [1], [2]], **values(label)) == label).float().mean() for label in range(3)]
        for each in (chain, control)
    ]
    assert min(hits[0]) > 0.97
    assert sum(hits[1][1:]) / 2 < 0.6


@pytest.mark.parametrize(("is_telling", "least", "most"), [(True, 0.5, 1), (False, 0, 0)])
def test_logits_get_the_weight_that_they_earn(is_telling, least, most):
    y = torch.arange(400) % 2
    logits = 5 * torch.eye(10)[y] if is_telling else 20 * torch.randn(400, 10)
    detector = GaussianDetector()
    teach(
        detector, 1, y, {"x": torch.randn(400, 10) + 0.5 * y[:, None], "output": logits}, memory_per_class=200
    )
    assert least <= detector.logit_weights[0] <= most


def test_a_given_logit_weight_multiplies_the_odds_across_episodes():
    found = []
    for weight in (0, 0.5):
        torch.manual_seed(0)
        detector = GaussianDetector(logit_weight=weight)
        for number in (1, 2):
            values = {"x": torch.randn(20, 4), "output": torch.randn(20, 10)}
            teach(detector, number, [number - 1] * 20, values, memory_per_class=500)
        scores = answer(detector, [[0], [1]], x=torch.zeros(1, 4), output=torch.tensor([[1.0, 7]]))[0]
        found.append(float(scores[0, 1] - scores[0, 0]))
    assert found[1] - found[0] == pytest.approx(3, abs=1e-4)


def test_probabilities_match_the_share_of_right_answers():
    detector, episodes = GaussianDetector(), [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    for number, classes in enumerate(episodes, 1):
        x, y = blobs(classes, (30,), 100, noise=3, seed=number)
        teach(detector, number, y, {"x": x}, memory_per_class=300)
    x, y = blobs(range(9), (30,), 300, noise=3, seed=9)
    confidences, answers = answer(detector, episodes, x=x)[0].exp().max(1)
    for rows in confidences.argsort().chunk(3):
        assert abs(confidences[rows].mean() - (answers == y)[rows].float().mean()) < 0.07
    assert confidences.min() < 0.4 < 0.9 < confidences.max()


def test_unknown_classes_are_less_familiar():
    episodes, (x, y) = [[0, 1], [2, 3]], blobs(range(8), (40,), 20, seed=1)
    assert roc_auc_score(y < 4, answer(fitted(episodes), episodes, x=x)[1]) > 0.99


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_column_in_other_units_changes_no_answer(scale):
    detector, units = GaussianDetector(), torch.where(torch.arange(40) == 3, scale, 1)
    for number, classes in enumerate([[0, 1], [2, 3]], 1):
        x, y = blobs(classes, (40,))
        teach(detector, number, y, {"x": x * units})
    x, y = blobs(range(4), (40,), 20, seed=1)
    assert torch.equal(guesses(detector, [[0, 1], [2, 3]], x=x * units), y)


def test_pixels_inside_a_border_that_is_blank_at_first_are_read():
    """Classes 2 and 3 differ in the middle, and have noise where episode 1 had nothing."""

    def images(labels):
        x = torch.zeros(len(labels), 1, 12, 12)
        x[:, :, 4:8, 4:8] = labels.view(-1, 1, 1, 1) + 0.3 * torch.randn(len(labels), 1, 4, 4)
        x[labels > 1, :, :2] = 0.3 * torch.randn(int((labels > 1).sum()), 1, 2, 12)
        return x - 0.4

    detector, labels = GaussianDetector(), torch.arange(400) // 100
    for number, own in enumerate(labels.split(200), 1):
        teach(detector, number, own, {"x": images(own)}, memory_per_class=16000)
    assert (answer(detector, [[0, 1], [2, 3]], x=images(labels))[0].argmax(1) == labels).float().mean() > 0.95


def test_a_dead_layer_is_not_read():
    detector, (x, y) = GaussianDetector(), blobs([0, 1], (1, 6, 6))
    layers = [layer("x", "input", 1, 6, 6), layer("conv", "hidden", 4, 6, 6)]
    teach(detector, 1, y, {"x": x, "conv": torch.zeros(80, 4, 6, 6)}, layers, memory_per_class=500)
    assert torch.equal(guesses(detector, [[0, 1]], x=x), y)
