import pytest
from detector_helpers import layer
from hypothesis import given
from hypothesis import strategies as st

from avalanche_nice.nice.detectors.features import choose_views, later_views
from avalanche_nice.nice.detectors.views import View
from avalanche_nice.nice.network import NEVER


def grids(layers, budget):
    return {view.layer: (int(view.mask.sum()), view.grid) for view in choose_views(layers, budget, 10_000)}


def test_small_cnn_is_read_at_episode_ones_channels_of_its_second_convolution():
    layers = [
        layer("x", "input", 1, 28, 28),
        layer("conv1", "hidden", 32, 28, 28),
        layer("conv2", "hidden", 32, 14, 14, episodes=[1] * 20 + [NEVER] * 12),
        layer("fc", "hidden", 500),
        layer("output", "output", 10),
    ]
    # 7 x sqrt(3593) = 420 features hold 20 x 4 x 4, and not 20 x 5 x 5.
    assert grids(layers, 3593) == {"conv2": (20, [4, 4])}


def test_deep_network_is_read_at_the_end_of_each_resolution():
    sizes = [32, 32, 16, 16, 8, 8]
    layers = [layer(f"conv{index}", "hidden", 40, size, size) for index, size in enumerate(sizes)]
    views = grids([layer("x", "input", 3, 32, 32), *layers], 9_000)
    assert list(views) == ["conv1", "conv3", "conv5"]
    assert views["conv1"][1] > views["conv5"][1]
    assert list(grids(layers, 20_000)) == ["conv0", "conv1", "conv3", "conv5"]


def test_backbone_features_are_read_whole():
    assert grids([layer("x", "input", 2048), layer("fc", "hidden", 64)], 13_000) == {"x": (2048, [])}


def test_narrow_table_is_joined_by_hidden_units():
    assert grids([layer("x", "input", 8), layer("fc", "hidden", 64)], 3000) == {"x": (8, []), "fc": (64, [])}


def test_hidden_units_need_32_samples_each_in_every_class():
    views = choose_views([layer("x", "input", 8), layer("fc", "hidden", 64)], 3000, 330)
    assert [view.width for view in views] == [8, 10]


# A mixture has 9 cells, and takes 4 bytes and one for each of its 5 channels.
@pytest.mark.parametrize(("room", "spare_bytes", "count"), [(99, 99, 3), (26, 99, 2), (99, 17, 1)])
def test_later_neurons_are_mixed_with_episode_ones_as_far_as_they_fit(room, spare_bytes, count):
    layers = [layer("conv", "hidden", 6, 8, 8, episodes=[1, 2, 2, 3, 2, 1])]
    (view,) = later_views([View("conv", layers[0].episodes == 1, [4, 4])], layers, 2, room, spare_bytes)
    assert (view.mask.nonzero()[:, 0].tolist(), view.grid) == ([0, 1, 2, 4, 5], [3, 3])
    assert view.n_mixtures == count


@given(
    budget=st.integers(4, 10**6),
    channels=st.lists(st.integers(1, 600), min_size=1, max_size=5),
    size=st.lists(st.integers(1, 40), max_size=3),
)
def test_any_shape_gives_features_whose_means_fit(budget, channels, size):
    layers = [layer(str(i), "hidden" if i else "input", count, *size) for i, count in enumerate(channels)]
    views = choose_views(layers, budget, 10_000)
    assert 0 < sum(view.width for view in views) <= budget // 2
    assert all(cells <= most for view in views for cells, most in zip(view.grid, size, strict=True))
