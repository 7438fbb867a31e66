"""Table 6 of the NICE supplement, with the Gaussian detector and its controls.

For each seed, one run of `nice` serves the Gaussians, and one of `nice-logistic` all other detectors.
"""

import argparse
import csv
import dataclasses
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from avalanche_nice.cli import options
from avalanche_nice.experiments.config.plan import Run, plan_runs
from avalanche_nice.experiments.running.learning import start
from avalanche_nice.experiments.stream import Stream
from avalanche_nice.nice.detectors import DETECTORS, DecisionRule, Episode, make_detector
from avalanche_nice.nice.network import Front, Tap, logits_tap

CONTROLS = {
    "gaussian on episode 1": {"first_episode_only": True},
    "gaussian on inputs": {"inputs_only": True},
}
ACCURACIES = ["context_accuracy", "accuracy"]
COLUMNS = [
    *("dataset", "seed", "detector", "budget", *ACCURACIES),
    *("memory_bytes", "budget_bytes", "fit_seconds", "train_seconds"),
]
BATCH_SIZE = 256


@dataclasses.dataclass
class Entry:
    name: str
    budget: float
    detector: DecisionRule
    budget_bytes: int = 0
    fit_seconds: float = 0.0


class Panel(DecisionRule):
    """Hands each episode to several detectors, each with its own budget. The first one answers."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.is_papers_kind = entries[0].detector.is_papers_kind
        self.least_episodes = entries[0].detector.least_episodes

    def fit(self, episode: Episode) -> None:
        for entry in self.entries:
            own = dataclasses.replace(
                episode,
                memory_per_class=max(1, round(entry.budget * episode.memory_per_class)),
                generator=episode.generator.clone_state(),
            )
            began = _now()
            entry.detector.fit(own)
            entry.fit_seconds += _now() - began
            entry.budget_bytes += own.bytes_per_class * len(own.classes)

    def taps(self) -> list[Tap]:
        return self.entries[0].detector.taps()

    def answerer(self, episodes: Sequence[Sequence[int]]) -> nn.Module:
        return self.entries[0].detector.answerer(episodes)

    @property
    def memory_bytes(self) -> int:
        return self.entries[0].detector.memory_bytes

    def state_dict(self) -> dict[str, Any]:
        return {"entries": [entry.detector.state_dict() for entry in self.entries]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for entry, own in zip(self.entries, state["entries"], strict=True):
            entry.detector.load_state_dict(own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_config_options(parser)
    parser.epilog = "--methods chooses among the detectors; --budgets applies to gaussian and logistic."
    arguments = parser.parse_args()
    names = arguments.methods or list(DETECTORS)
    arguments.methods = sorted({_method_for(name) for name in names})
    budgets, arguments.budgets = arguments.budgets or [1, 2, 4], [1]
    try:
        path = compare(arguments, names, budgets)
    except (ValueError, FileNotFoundError) as error:
        sys.exit(f"error: {error}")
    # The file grows with each call, and a repeated run replaces the earlier one in the table.
    rows = pd.read_csv(path).drop_duplicates(["dataset", "seed", "detector", "budget"], keep="last")
    table = rows.groupby(["dataset", "detector", "budget"], sort=False)[ACCURACIES].agg(["mean", "std"])
    print(f"\n{table.round(1).to_string(na_rep='')}\n\nRows: {path}")


def compare(arguments: argparse.Namespace, names: list[str], budgets: list[float]) -> Path:
    device = options.device_of(arguments)
    runs = plan_runs(options.config_of(arguments), device)
    if len(runs[0].stream().episodes) < 2:
        raise ValueError("A context detector needs at least two episodes; raise data.episodes.")
    panels = [panel_for(run, names, budgets) for run in runs]
    path = options.out_of(arguments) / "context-detectors.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    is_new = not path.exists()
    with path.open("a", newline="", encoding="utf-8", buffering=1) as file:
        writer = csv.DictWriter(file, COLUMNS)
        if is_new:
            writer.writeheader()
        for run, panel in zip(runs, panels, strict=True):
            for row in rows_of(run, panel, device):
                writer.writerow(row)
                print(*row.values(), sep="  ", flush=True)
    return path


def panel_for(run: Run, names: list[str], budgets: list[float]) -> Panel:
    entries = []
    for name in (name for name in names if _method_for(name) == run.method):
        settings = run.keywords.get("detector_options") if name == "logistic" else None
        scales = budgets if name in ("gaussian", "logistic") else [1]
        entries += [Entry(name, budget, make_detector(name, settings)) for budget in scales]
        if name == "gaussian":
            entries += [Entry(title, 1, make_detector(name, control)) for title, control in CONTROLS.items()]
    return Panel(entries)


def rows_of(run: Run, panel: Panel, device: str) -> Iterator[dict[str, Any]]:
    stream = run.stream()
    keywords = run.keywords | {"detector": panel, "detector_options": None}
    strategy = start(run.model_copy(update={"keywords": keywords}), stream, device)
    began = _now()
    for experience in stream.benchmark().train_stream:
        strategy.train(experience)
    entries = strategy.context.detector.entries
    train_seconds = _now() - began - sum(entry.fit_seconds for entry in entries)

    # Labels are numbered in the order in which they are learned.
    sizes = [len(classes) for classes in stream.episodes]
    episode_of = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(device)
    labels = stream.test.labels.to(device)
    logits, *features = read_test_set(strategy, stream, entries, device)

    def row(name: str, budget: float, answers: Tensor) -> dict[str, Any]:
        hits = (episode_of[answers] == episode_of[labels], answers == labels)
        scores = {
            key: round(100 * hit.float().mean().item(), 2) for key, hit in zip(ACCURACIES, hits, strict=True)
        }
        return {"dataset": run.dataset, "seed": run.seed, "detector": name, "budget": budget, **scores}

    given = logits.masked_fill(episode_of != episode_of[labels, None], -torch.inf)
    yield row(f"{run.method}, episode given", 0, given.argmax(1))
    for entry in entries:
        own = [features.pop(0) for _ in entry.detector.taps()]
        began = _now()
        answerer = entry.detector.answerer(stream.episodes).to(device, logits.dtype).eval()
        costs = {
            "memory_bytes": entry.detector.memory_bytes,
            "budget_bytes": entry.budget_bytes,
            "fit_seconds": round(entry.fit_seconds + _now() - began, 2),
            "train_seconds": round(train_seconds, 2),
        }
        yield row(entry.name, entry.budget, _answers(answerer, logits, own)) | costs


@torch.no_grad()
def read_test_set(strategy: Any, stream: Stream, entries: list[Entry], device: str) -> list[Tensor]:
    """The logits and then every detector's features, from one pass."""
    network = strategy.learner.network
    taps = [tap for entry in entries for tap in entry.detector.taps()]
    reader, front = network.reader([logits_tap(range(len(stream.class_names))), *taps]), Front(network.graph)
    batches = (stream.test.read_batch(rows)[0] for rows in torch.arange(len(stream.test)).split(BATCH_SIZE))
    return [torch.cat(parts) for parts in zip(*(reader(*front(x.to(device))) for x in batches), strict=True)]


@torch.no_grad()
def _answers(answerer: nn.Module, logits: Tensor, features: list[Tensor]) -> Tensor:
    batches = zip(*(each.split(8 * BATCH_SIZE) for each in (logits, *features)), strict=True)
    return torch.cat([answerer(batch[0], list(batch[1:]))[0].argmax(1) for batch in batches])


def _method_for(detector: str) -> str:
    return "nice" if detector == "gaussian" else "nice-logistic"


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


if __name__ == "__main__":
    main()
