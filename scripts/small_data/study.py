"""NICE with default settings on small and unbalanced feature sets, beside the simplest rivals.

The sets are those of `sets.py`. A cell is a set with a number of training samples a class; "100/10" gives
every second class a tenth. Each figure is a mean over classes and then over seeds, in percent.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from rivals import Rival, class_means, logistic_regression, ranpac
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from avalanche_nice.models.chains import MLP
from avalanche_nice.nice.context import Context
from avalanche_nice.nice.learner import Learner
from avalanche_nice.training.samples import Samples

CELLS = ["3", "5", "20", "100", "500", "30/3", "100/10"]
PRETRAINED_CELLS = ["5", "20", "100"]
CALIBRATION_BINS = 10

Part = tuple[Tensor, Tensor]


def load(path: Path, part: str) -> Part:
    arrays = np.load(path)
    return torch.from_numpy(arrays[f"x_{part}"]), torch.from_numpy(arrays[f"y_{part}"])


def draw(pool: Part, cell: str, seed: int) -> tuple[Part, list[Tensor]] | None:
    """Training samples and the classes of each episode. None if the set is too small for the cell."""
    (x, y), counts, generator = pool, list(map(int, cell.split("/"))), torch.Generator().manual_seed(seed)
    if y.bincount().max() < counts[0]:
        return None
    order = torch.randperm(int(y.max()) + 1, generator=generator)
    shuffled = torch.randperm(len(y), generator=generator)
    rows = torch.cat([shuffled[y[shuffled] == c][: counts[i % len(counts)]] for i, c in enumerate(order)])
    return (x[rows], y[rows]), list(order.split(max(math.ceil(len(order) / 10), 2)))


def nice_scores(
    train: Part, episodes: list[Tensor], scored: Part, seed: int, **options: int
) -> dict[str, float]:
    """The unknown classes are those of the stream's second half, before they are learned."""
    (x, y), (queries, answers) = train, scored
    torch.manual_seed(seed)
    scale = x[torch.isin(y, episodes[0])].square().mean().sqrt()
    model = MLP(x.shape[1:], int(y.max()) + 1, hidden=[512])
    learner, optimizer = Learner(model, Context(), **options), torch.optim.Adam(model.parameters())
    scores = {}
    for number, classes in enumerate(episodes, 1):
        is_own = torch.isin(y, classes)
        learner.learn(Samples(TensorDataset(x[is_own] / scale, y[is_own])), optimizer)
        if number == len(episodes) // 2:
            known = torch.cat(episodes[:number])
            means = nn.functional.normalize(torch.stack([x[y == label].mean(0) for label in known]))
            cosines = (nn.functional.normalize(queries) @ means.T).amax(1)
            for name, values in (("auroc", learner.familiarity(queries / scale)), ("cosine auroc", cosines)):
                scores[name] = 100 * roc_auc_score(torch.isin(answers, known), values)
    probabilities = learner.scores(queries / scale).exp()
    return scores | {
        "nice": accuracy(answers, probabilities.argmax(1)),
        "calibration error": calibration_error(probabilities, answers),
        "kB": learner.summary().memory_bytes / 1000,
    }


def accuracy(answers: Tensor, guesses: Tensor) -> float:
    return 100 * balanced_accuracy_score(answers, guesses)


def calibration_error(probabilities: Tensor, answers: Tensor) -> float:
    confidences, guesses = probabilities.max(1)
    bins = (confidences * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    return 100 * float(bins.bincount(confidences - (guesses == answers).float()).abs().sum() / len(answers))


def rival_scores(rival: Rival, trains: list[Part], validation: Part, scored: Part) -> float:
    """A rival gets the variant that suits this cell best on the validation part, which NICE never sees."""
    guesses = []
    for index, train in enumerate(trains):
        torch.manual_seed(index)
        guesses.append(rival(*train, torch.cat([validation[0], scored[0]])))
    n = len(validation[1])
    best = max(guesses[0], key=lambda name: sum(accuracy(validation[1], each[name][:n]) for each in guesses))
    return float(np.mean([accuracy(scored[1], each[best][n:]) for each in guesses]))


def rows_of(path: Path, part: str, seeds: list[int]) -> Iterator[dict[str, object]]:
    pool, validation, scored = (load(path, name) for name in ("train", "val", part))
    is_pretrained = path.stem.startswith("cifar100")
    rivals = {"class means": class_means, "logistic": logistic_regression}
    for cell in PRETRAINED_CELLS if is_pretrained else CELLS:
        draws = [each for seed in seeds if (each := draw(pool, cell, seed))]
        if draws:
            ours = pd.DataFrame(
                [nice_scores(*each, scored, seed) for each, seed in zip(draws, seeds, strict=True)]
            )
            theirs = {
                name: rival_scores(rival, [train for train, _ in draws], validation, scored)
                for name, rival in ({"ranpac": ranpac} if is_pretrained else rivals).items()
            }
            yield {"set": path.stem, "cell": cell, **ours.mean(), **theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--part", choices=["val", "test"], default="test")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    rows = [row for path in arguments.sets for row in rows_of(path, arguments.part, arguments.seeds)]
    print(pd.DataFrame(rows).round(1).to_string(index=False, na_rep=""))


if __name__ == "__main__":
    main()
