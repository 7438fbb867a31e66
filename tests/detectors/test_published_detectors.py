import numpy as np
import pytest
import torch
from detector_helpers import context, layer, teach
from sklearn.linear_model import LogisticRegression

from avalanche_nice.nice.detectors import make_detector
from avalanche_nice.nice.network import NEVER


def test_threshold_is_episode_ones_mean_plus_deviation_for_good():
    detector = make_detector("logistic")
    # After the ReLU the values are 0, 0, 2 and 6: mean 2, deviation sqrt(6), threshold 4.45.
    teach(detector, 1, [0, 0], {"x": torch.tensor([[-3.0, 0], [2, 6]])})
    teach(detector, 2, [1], {"x": torch.tensor([[4.5, 4.4]])})
    first, second = detector.patterns()[0]
    assert sorted(first.tolist()) == [[0, 0], [0, 1]]
    assert second.tolist() == [[1, 0]]


def test_memory_is_one_bit_a_neuron_for_m_samples_a_class():
    detector = make_detector("logistic")
    teach(detector, 1, [0] * 30 + [1] * 3, {"x": torch.randn(33, 64)}, memory_per_class=10)
    # 13 patterns, the mask of neurons in use, and one threshold.
    assert detector.memory_bytes == 13 * 8 + 8 + 4


def test_probabilities_follow_the_chain_over_the_neurons_of_each_episode():
    detector, ages, patterns = make_detector("logistic", {"C": 0.7}), [1] * 4 + [2] * 3 + [3] * 3, []
    for number in (1, 2, 3):
        patterns.append((torch.rand(30, 10) < 0.1 * number).float())
        known = [age if age <= number else NEVER for age in ages]
        teach(
            detector, number, [number] * 30, {"x": patterns[-1]}, [layer("x", "hidden", 10, episodes=known)]
        )
    x, rest, expected = (torch.rand(20, 10) < 0.3).float(), 1, []
    for index, width in enumerate((4, 7)):
        later = torch.cat(patterns[index:])[:, :width]
        link = LogisticRegression(C=0.7, max_iter=50).fit(later, np.arange(len(later)) < 30)
        accepts = link.predict_proba(x[:, :width])[:, 1]
        expected.append(rest * accepts)
        rest = rest * (1 - accepts)
    assert np.allclose(context(detector, x=x).exp(), np.stack([*expected, rest], 1), atol=1e-3)


@pytest.mark.parametrize(("name", "expected"), [("nearest-hamming", 0), ("average-hamming", 1)])
def test_hamming_distances_by_hand(name, expected):
    def bits(*rows):
        return torch.tensor([[float(bit) for bit in row] for row in rows])

    detector = make_detector(name)
    # The query is 0 and 5 bits from episode 1's patterns, and 1 bit from episode 2's.
    teach(detector, 1, [0, 0], {"x": bits("11000000", "00111000")})
    teach(detector, 2, [1], {"x": bits("10000000")})
    assert context(detector, x=bits("11000000")).argmax().item() == expected


def test_random_detector_picks_episodes_evenly():
    detector = make_detector("random")
    for number in (1, 2, 3):
        teach(detector, number, [number], {"x": torch.zeros(1, 2)})
    counts = context(detector, x=torch.zeros(3000, 2)).argmax(1).bincount()
    assert ((counts - 1000).abs() < 100).all()


@pytest.mark.filterwarnings("error")
def test_stopping_the_solver_early_is_silent():
    detector = make_detector("logistic", {"max_iter": 1})
    for number in (1, 2):
        teach(detector, number, [number] * 20, {"x": torch.randn(20, 30) + number})
    assert context(detector, x=torch.randn(2, 30)).shape == (2, 2)
