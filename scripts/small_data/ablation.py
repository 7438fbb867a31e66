"""What each part of the Gaussians' rule is worth, on the validation parts and with no neuron trained."""

import argparse
import math
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import torch
from study import draw, load, nice_scores

CELLS = ["3", "20", "100", "30/3"]
CHANGES = {
    "the rule as it is": ("likelihood.TAILS", 4.0),
    "Gaussian tails": ("likelihood.TAILS", 1e3),
    "no weight on a class's own directions": ("likelihood.OWN_PRIOR", 1e9),
    "full weight on them": ("likelihood.OWN_PRIOR", 1e-9),
    "no limit on large log-odds": ("likelihood.DOUBT", 1e4),
    "means not shrunk": ("likelihood._reliability", lambda lengths, errors: torch.ones_like(errors)),
    "each class's own spread": ("records.SPREAD_PRIOR", 1e-3),
    "one spread for all": ("records.SPREAD_PRIOR", 1e9),
    "all bytes for the shared covariance": ("records.DIRECTIONS_SHARE", 0.0),
    "a prior that ignores the features' variances": ("shared._VARIANCE_PRIOR", math.inf),
    "one scale for all columns": ("views._scales", lambda features: features.std()),
    "no cross-validation": ("calibration.is_due", lambda old_count, new_count: False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path)
    parts = [(load(path, "train"), load(path, "val")) for path in parser.parse_args().sets]
    tasks = [(*drawn, scored) for pool, scored in parts for cell in CELLS if (drawn := draw(pool, cell, 0))]
    tables = {}
    for title, (name, value) in CHANGES.items():
        with patch(f"avalanche_nice.nice.detectors.{name}", value):
            tables[title] = pd.DataFrame([nice_scores(*task, 0, least_samples=10**9) for task in tasks])
    whole = next(iter(tables.values()))["nice"]
    rows = {
        title: {
            "accuracy": table["nice"].mean(),
            "largest loss": (whole - table["nice"]).max(),
            "calibration error": table["calibration error"].mean(),
        }
        for title, table in tables.items()
    }
    print(pd.DataFrame(rows).T.round(1).to_string())


if __name__ == "__main__":
    main()
