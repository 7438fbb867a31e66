"""Each of the five strategies on a small model, for tests that apply to all of them."""

import torch
from torch import nn

import avalanche_nice

SETTINGS = {
    "NICE": {"activation_fraction": 0.8},
    "Sleep": {"steps": 300},
    "XDER": {"mem_size": 30},
    "FDR": {"mem_size": 30},
    "TAMiL": {"mem_size": 30},
}


def build(name, outputs=6, width=32, seed=0, model=None, optimizer=None, **options):
    torch.manual_seed(seed)
    if model is None:
        model = nn.Sequential(
            nn.Flatten(), nn.Linear(12, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, outputs)
        )
    optimizer = optimizer or (lambda weights: torch.optim.SGD(weights, lr=0.03, momentum=0.9))
    settings = {"train_epochs": 4, "train_mb_size": 16, "evaluator": None, **SETTINGS[name], **options}
    return getattr(avalanche_nice, name)(model=model, optimizer=optimizer(model.parameters()), **settings)
