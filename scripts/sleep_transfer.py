"""A random search for constants of the authors' rule that give forward transfer.

`tune` scores a run after its last episode, when no class is unseen. This scores the first phase instead,
as `sleep-paper transfer` does. Trial 0 has the config's own constants.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
import torch

from avalanche_nice.experiments.config.files import load_config
from avalanche_nice.experiments.papers.sleep import EXPERIMENTS, Study

VARIED = ("thresholds", "increase", "decrease")
# A trial multiplies each constant by a factor between the inverse of this and this.
LARGEST_FACTOR = 4.0
# A phase that gives up the learned classes for the unseen ones transfers nothing.
LEAST_LEARNED = 80


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--seeds", nargs="+", type=int, default=[100])
    parser.add_argument("--set", nargs="+", default=[], help="such as data.validation_fraction=0.1")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "No neuron fired")
    given, rng, rows = (
        load_config(arguments.config, arguments.set).settings["sleep"],
        np.random.default_rng(0),
        [],
    )
    for trial in range(arguments.trials):
        constants = {
            name: (given[name] * LARGEST_FACTOR ** (bool(trial) * rng.uniform(-1, 1, np.shape(given[name]))))
            .round(6)
            .tolist()
            for name in VARIED
        }
        overrides = [f"settings.sleep.{name}={value}" for name, value in constants.items()]
        study = Study(arguments.config, [*arguments.set, *overrides, f"seeds={arguments.seeds}"])
        rows.append(constants | EXPERIMENTS["transfer"](study).summary["after sleep"].round(1).to_dict())
    table = pd.DataFrame(rows).sort_values("unseen", ascending=False, kind="stable")
    print(table.to_string(), "Best:", table[table["learned"] >= LEAST_LEARNED].head(1).to_string(), sep="\n")


if __name__ == "__main__":
    main()
