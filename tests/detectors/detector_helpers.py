"""Episodes whose layers' activations are given directly, with no network behind them."""

import torch

from avalanche_nice.nice.detectors import Episode
from avalanche_nice.nice.network import Layer, logits_tap

N_OUTPUTS = 10


def layer(name, role, *shape, episodes=None):
    default = torch.full(shape[:1], 0 if role == "input" else 1)
    return Layer(name, role, shape, default if episodes is None else torch.tensor(episodes))


def read(taps, values):
    """Logits that are not given are all equal."""
    values = {"output": torch.zeros(len(values["x"]), N_OUTPUTS), **values}
    return [tap.reduce(values[tap.layer][:, tap.channels]) for tap in taps]


def teach(detector, number, labels, values, layers=None, memory_per_class=50):
    labels = torch.as_tensor(labels)
    episode = Episode(
        number=number,
        classes=labels.unique().tolist(),
        labels=labels,
        layers=layers or [layer("x", "input", *values["x"].shape[1:])],
        memory_per_class=memory_per_class,
        generator=torch.Generator().manual_seed(number),
        read=lambda taps, rows: read(taps, {name: value[rows] for name, value in values.items()}),
    )
    detector.fit(episode)
    return episode


def context(detector, **values):
    return detector.scorer().float()(read(detector.taps(), values))


def answer(detector, episodes, **values):
    """Log-probabilities of the classes in the order of `episodes`, and familiarities."""
    logits = read([logits_tap([label for classes in episodes for label in classes])], values)[0]
    scores, familiarity = detector.answerer(episodes)(logits, read(detector.taps(), values))
    return scores.log_softmax(1), familiarity
