import numpy as np

from avalanche_nice.serving.confusions import Confusions


def test_the_figures_follow_from_the_counts():
    confusions = Confusions.of("bbbbaac", "bbaxabb")
    table = confusions.by_class()
    assert table.index.tolist() == ["b", "a", "c"]
    np.testing.assert_equal(table.to_numpy(), [[4, 50, 50], [2, 50, 50], [1, 0, np.nan]])
    assert confusions.matrix().columns.tolist() == ["b", "a", "c", "x"]
    assert confusions.matrix().to_numpy().tolist() == [[2, 1, 0, 1], [1, 1, 0, 0], [1, 0, 0, 0]]


def test_the_commonest_mistake_comes_first_and_ties_go_by_name():
    mistakes = Confusions.of("cbbaa", "aaaca").mistakes()
    assert mistakes.to_numpy().tolist() == [["b", "a", 2], ["a", "c", 1], ["c", "a", 1]]
    assert Confusions.of("ab", "ab").mistakes().empty
