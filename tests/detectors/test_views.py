import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avalanche_nice.nice.detectors.mixing import WHITENING, mixtures
from avalanche_nice.nice.detectors.views import Features, GridMeans, View


def test_soft_cells_fade_to_their_neighbours_centres():
    # Of four positions in two cells, the first cell weighs 3/4, 3/4, 1/4 and 0.
    x = torch.tensor([[[7.0, 0, 14, 70]]])
    assert GridMeans([2], has_soft_cells=True)(x)[0].tolist() == pytest.approx([5, 36], abs=1e-3)
    assert GridMeans([2])(x).tolist() == [[3.5, 42]]


@given(sizes=st.lists(st.integers(1, 6), min_size=1, max_size=3), cells=st.integers(1, 4))
def test_soft_cells_keep_each_channels_level(sizes, cells):
    x = torch.tensor([2.0, 5]).view(1, 2, *[1] * len(sizes)).expand(1, 2, *sizes)
    found = GridMeans([cells] * len(sizes), has_soft_cells=True)(x).view(2, -1)
    assert torch.allclose(found, torch.tensor([[2.0], [5]]).expand(2, cells ** len(sizes)))


def test_mixtures_are_uncorrelated_and_nearer_in_variance():
    cells = torch.linalg.qr(torch.randn(2, 2)).Q @ (torch.tensor([[4.0], [1]]) * torch.randn(5000, 2, 4))
    mixed = (mixtures(cells, torch.zeros(2).bool(), 2) @ cells).transpose(0, 1).flatten(1)
    assert mixed.corrcoef()[0, 1].abs() < 1e-2
    assert mixed[0].var() / mixed[1].var() == pytest.approx(16 ** (1 - WHITENING), rel=0.05)


def test_a_later_view_holds_what_the_given_channels_do_not_explain():
    old, new = torch.rand(2, 2000, 1)
    result = torch.cat([old, 3 * old + new], 1).square()
    view = View("conv", torch.ones(2).bool(), [1], n_mixtures=1, given=torch.tensor([True, False]))
    found = Features([view.store(result, False, 0)])([result])
    assert torch.cat([found, new], 1).T.corrcoef()[0, 1].abs() > 0.99


@pytest.mark.parametrize("n_samples", [1, 2, 50])
def test_dead_and_equal_channels_give_finite_mixtures(n_samples):
    cells = torch.rand(n_samples, 1, 1) * torch.tensor([0.0, 1, 1, 0]).view(1, 4, 1)
    for is_given in ([False] * 4, [True, False, False, False], [True, True, True, False]):
        assert mixtures(cells, torch.tensor(is_given), 1).isfinite().all()
