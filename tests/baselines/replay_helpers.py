"""Small replay strategies, and a plugin that watches them."""

import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training.plugins import EvaluationPlugin
from helpers import benchmark_of, dataset_of
from torch import nn

from avalanche_nice.baselines import AGEM, DER, ER, FDR, XDER, GDumb, ICaRL, Naive, TAMiL

OURS = (XDER, FDR, TAMiL)
STOCK = (ER, DER, GDumb, AGEM, ICaRL)


def mlp(n_outputs=6, n_inputs=12, *between):
    return nn.Sequential(nn.Flatten(), nn.Linear(n_inputs, 24), *between, nn.ReLU(), nn.Linear(24, n_outputs))


def identity(width):
    model = nn.Linear(width, width, bias=False)
    nn.init.eye_(model.weight)
    return model


def build(method, model=None, *, lr=0.05, optimizer=None, **settings):
    model = mlp() if model is None else model
    defaults = {
        "optimizer": optimizer or torch.optim.SGD(model.parameters(), lr, momentum=0.9),
        "train_mb_size": 16,
        "train_epochs": 2,
        "evaluator": EvaluationPlugin(accuracy_metrics(stream=True)),
    }
    defaults |= {} if method is Naive else {"mem_size": 20}
    defaults |= {"n_experiences": 3} if method is AGEM else {}
    defaults |= {"code_dim": 4} if method is TAMiL else {}
    return method(model=model, **defaults | settings)


def trained(strategy, experiences, **options):
    for experience in experiences:
        strategy.train(experience, **options)
    return strategy


def stream_accuracy(strategy, stream):
    (accuracy,) = strategy.eval(stream).values()
    return accuracy


def stream_of(rows, labels, episodes):
    data = dataset_of(torch.tensor(rows, dtype=torch.float), torch.tensor(labels))
    return benchmark_of(data, data, episodes).train_stream


def held(strategy):
    return len(strategy.memory if isinstance(strategy, OURS) else strategy.buffer)


class Watch(SupervisedPlugin):
    """Records `look(strategy)` at one hook."""

    def __init__(self, hook, look):
        super().__init__()
        self.seen = []
        setattr(self, hook, lambda strategy, **_: self.seen.append(look(strategy)))


def inputs_seen_by(model):
    """A list that gains the input of each training pass."""
    seen = []
    model.register_forward_pre_hook(lambda module, x: seen.append(x[0].clone()) if module.training else None)
    return seen
