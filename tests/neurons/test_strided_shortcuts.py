import copy

import pytest
import torch
from helpers import blob_benchmark, nice_for
from torch import nn


@pytest.mark.parametrize("width", [3, 5, 12])
@pytest.mark.parametrize(("stride", "padding"), [(2, 0), ((4, 1), "valid"), (2, 1)])
def test_a_narrow_strided_1x1_convolution_learns_as_in_the_whole_model(width, stride, padding):
    body = nn.Sequential(nn.Conv2d(3, width, 3), nn.ReLU(), nn.Conv2d(width, 16, 1, stride, padding))
    model = nn.Sequential(body, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2))
    episode, twins = blob_benchmark([(0, 1)], (3, 18, 18), per_class=16).train_stream[0], []
    for fast in (True, False):
        torch.manual_seed(1)
        twins.append(copy.deepcopy(model))
        nice_for(twins[-1], fast=fast, train_epochs=2, phase_epochs=1).train(episode)
    torch.testing.assert_close(twins[0].state_dict(), twins[1].state_dict())
