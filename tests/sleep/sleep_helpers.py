"""A literal version of the sleep rule, and small networks to hold the package against it."""

from itertools import pairwise

import numpy as np
import torch
from scipy.special import expit
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_nice import Sleep
from avalanche_nice.sleep.head import find_head
from avalanche_nice.sleep.kernel import Spikes
from avalanche_nice.sleep.observation import observe
from avalanche_nice.training.samples import Samples


def literal_layer(weights, inputs, rule, current=0.0, scale=1.0):
    """The new weights and the spikes of one layer, step by step in float64. `inputs` is (step, input)."""
    weights, potentials, outputs = weights.astype(np.float64), np.zeros(len(weights)), []
    for spiked in inputs:
        potentials = rule.decay * potentials + scale * (weights @ spiked) + current
        fired = potentials >= rule.threshold
        potentials[fired] = 0
        change = np.where(spiked, rule.increase, -rule.decrease)
        weights[fired] += change * 2 * expit(-rule.steepness * weights[fired])
        outputs.append(fired)
    return weights, np.array(outputs)


def as_spikes(dense):
    return Spikes(np.append(0, dense.sum(1).cumsum()), dense.nonzero()[1].astype(np.uint32))


def as_dense(spikes, width):
    dense = np.zeros((spikes.steps, width), bool)
    dense[np.repeat(np.arange(spikes.steps), np.diff(spikes.starts)), spikes.neurons] = True
    return dense


def mlp(*sizes, bias=True):
    torch.manual_seed(0)
    layers = [module for pair in pairwise(sizes) for module in (nn.Linear(*pair, bias=bias), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def observed(x, y=None):
    """The inputs as an episode that a linear layer reads."""
    y = torch.zeros(len(x), dtype=torch.int64) if y is None else y
    head = find_head(nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 2)), x)
    return observe(head, Samples(TensorDataset(x, y)), 256, False)


def sleep_for(model, lr=0.05, **options):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=lr, momentum=0.5)
    return Sleep(model=model, optimizer=optimizer, **{"evaluator": None, "train_mb_size": 16, **options})
