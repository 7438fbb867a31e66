"""The five strategies, and Avalanche's baselines, on a small model, for tests that apply to all of them."""

import torch
from torch import nn

import avalanche_nice
from avalanche_nice import baselines

SETTINGS = {
    "NICE": {"activation_fraction": 0.8},
    "Sleep": {"steps": 300},
    "XDER": {"mem_size": 30},
    "FDR": {"mem_size": 30},
    "TAMiL": {"mem_size": 30},
}
STOCK_SETTINGS = {
    "Naive": {},
    "ER": {"mem_size": 30},
    "DER": {"mem_size": 30},
    "GDumb": {"mem_size": 30},
    "AGEM": {"mem_size": 30, "n_experiences": 3},
    "ICaRL": {"mem_size": 30},
}
EVERY_METHOD = SETTINGS | STOCK_SETTINGS


def build(name, outputs=6, width=32, seed=0, model=None, optimizer=None, **options):
    torch.manual_seed(seed)
    if model is None:
        model = nn.Sequential(
            nn.Flatten(), nn.Linear(12, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, outputs)
        )
    optimizer = optimizer or (lambda weights: torch.optim.SGD(weights, lr=0.03, momentum=0.9))
    settings = {"train_epochs": 4, "train_mb_size": 16, "evaluator": None, **EVERY_METHOD[name], **options}
    kind = getattr(avalanche_nice if name in SETTINGS else baselines, name)
    return kind(model=model, optimizer=optimizer(model.parameters()), **settings)
