import numpy as np
import pytest
import torch
from avalanche.core import SupervisedPlugin
from helpers import blob_benchmark, nice_for

from avalanche_nice.models.chains import MLP
from avalanche_nice.strategies.curves import Curves
from avalanche_nice.training.batches import Batches


class EveryStep(SupervisedPlugin):
    def __init__(self):
        super().__init__()
        self.steps = []

    def after_training_iteration(self, strategy, **kwargs):
        right = (strategy.mb_output.argmax(1) == strategy.mb_y).float().mean()
        self.steps.append(
            (strategy.loss.item(), 100 * float(right), strategy.optimizer.param_groups[0]["lr"])
        )


def trained(*plugins, per_class=40, **options):
    torch.manual_seed(0)
    strategy = nice_for(MLP([12], 6, [32]), plugins=plugins, train_epochs=4, **options)
    strategy.train(blob_benchmark(per_class=per_class, noise=2, shuffle=False).train_stream[:2])
    return strategy


@pytest.mark.parametrize("options", [{}, {"fast": False}, {"scheduler": "cosine"}])
def test_a_point_holds_the_means_of_its_steps(options):
    points, watcher = [], EveryStep()
    trained(Curves(points.append), **options)
    trained(watcher, **options)
    # Two epochs of five steps make a point.
    steps = np.array(watcher.steps).reshape(4, 10, 3)
    expected = np.c_[[10, 20, 30, 40], steps[:, :, :2].mean(1), steps[:, -1, 2]]
    np.testing.assert_allclose(points, expected, rtol=1e-4)


def test_nice_keeps_its_compact_step_and_loads_no_batch(monkeypatch):
    points = []
    monkeypatch.setattr(Batches, "load", None)
    strategy = trained(Curves(points.append), per_class=105, train_mb_size=2)
    assert strategy.masked_step_reason is None
    # The last five steps of an epoch of 105 are too few, and join the next.
    assert [point.step for point in points[:5]] == [100, 200, 210, 310, 410]
