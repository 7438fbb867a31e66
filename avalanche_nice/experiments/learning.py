"""One run: learning the episodes in turn, scoring after each, and going on from a checkpoint."""

import dataclasses
import platform
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.core import SupervisedPlugin
from tqdm import tqdm

from avalanche_nice.benchmarks.stream import Stream
from avalanche_nice.experiments.plan import Run, version_of
from avalanche_nice.training.checkpoint import load_checkpoint, save_checkpoint
from avalanche_nice.training.metrics import average_forgetting
from avalanche_nice.training.randomness import preserved_randomness

# What is known after one episode: plain values, since checkpoints and result files hold them.
Scores = dict[str, Any]


class Scoreboard(SupervisedPlugin):
    """Counts the right answers of an evaluation, by class."""

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self.right: Counter[int] = Counter()
        self.asked: Counter[int] = Counter()

    def after_eval_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self.asked.update(strategy.mb_y.tolist())
        self.right.update(strategy.mb_y[strategy.mb_output.argmax(1) == strategy.mb_y].tolist())

    def accuracy(self, classes: Sequence[int] | None = None) -> float:
        classes = list(self.asked) if classes is None else classes
        return 100 * sum(self.right[label] for label in classes) / sum(self.asked[label] for label in classes)


class EpochBar(SupervisedPlugin):
    def __init__(self, bar: tqdm) -> None:
        super().__init__()
        self.bar = bar

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.bar.update()


def start(run: Run, stream: Stream, device: str, plugins: tuple[Any, ...] = ()) -> Any:
    """The untrained strategy. For one seed, every method starts from the same weights."""
    random.seed(run.seed)
    np.random.seed(run.seed)
    torch.manual_seed(run.seed)
    return run.build(run.model.build(stream.input_format.shape), device, plugins)


def perform(
    run: Run,
    device: str = "cpu",
    checkpoint: Path | None = None,
    on_episode: Callable[[list[Scores]], None] = lambda history: None,
    show_progress: bool = False,
) -> dict[str, Any]:
    """Do the run, from `checkpoint` if that exists, and return its result."""
    stream = run.stream()
    benchmark = stream.benchmark()
    episodes = (stream.benchmark(joint=True) if run.strategy == "joint" else benchmark).train_stream
    scoreboard = Scoreboard()
    total = len(episodes) * run.training.epochs
    with tqdm(
        total=total, desc=run.method, unit="epoch", leave=False, disable=None if show_progress else True
    ) as bar:
        strategy = start(run, stream, device, (scoreboard, EpochBar(bar)))
        # Avalanche's own strategies cannot save their memories.
        checkpoint = checkpoint if hasattr(strategy, "state_dict") else None
        history = (
            load_checkpoint(strategy, checkpoint)["history"] if checkpoint and checkpoint.exists() else []
        )
        bar.update(len(history) * run.training.epochs)
        for index in range(len(history), len(episodes)):
            n_seen = len(stream.episodes) if run.strategy == "joint" else index + 1
            train_seconds = _seconds(device, strategy.train, episodes[index])
            with preserved_randomness():
                eval_seconds = _seconds(device, strategy.eval, benchmark.test_stream[:n_seen])
            scores = _scores(strategy, scoreboard, stream.episodes[:n_seen], history)
            history.append(scores | {"train_seconds": train_seconds, "eval_seconds": eval_seconds})
            if checkpoint:
                save_checkpoint(strategy, checkpoint, _description(run, stream) | {"history": history})
            on_episode(history)
    layers = strategy.summary().layers if hasattr(strategy, "predict_episode") else []
    return {
        "history": history,
        "accuracy_matrix": [scores["accuracy_by_episode"] for scores in history],
        "episodes": [[stream.class_names[label] for label in classes] for classes in stream.episodes],
        "neurons": [
            {"layer": each.name, "spare": each.spare, "by_episode": [*each.by_episode]} for each in layers
        ],
        "device": torch.cuda.get_device_name(device) if run.device_type == "cuda" else device,
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version()}
        | {name: version_of(name) for name in ("avalanche_nice", "avalanche", "torch", "numpy", "sklearn")},
    }


def _scores(strategy: Any, scoreboard: Scoreboard, seen: list[list[int]], earlier: list[Scores]) -> Scores:
    row = [scoreboard.accuracy(classes) for classes in seen]
    matrix = [*(scores["accuracy_by_episode"] for scores in earlier), row]
    published = strategy.evaluator.get_last_metrics()
    strategy.evaluator.reset_last_metrics()
    return {
        "accuracy": scoreboard.accuracy(),
        "accuracy_by_episode": row,
        "forgetting": average_forgetting(matrix),
        "memory_bytes": int(strategy.memory_bytes) if hasattr(strategy, "memory_bytes") else None,
        "published": {name: value for name, value in published.items() if type(value) in (int, float)},
    }


def _description(run: Run, stream: Stream) -> dict[str, Any]:
    """All that a checkpoint needs to be used by itself."""
    return {
        "run": run.model_dump(mode="json"),
        "class_names": stream.class_names,
        "input_format": dataclasses.asdict(stream.input_format),
        "scaling": dict(stream.scaling.state_dict()),
    }


def _seconds(device: str, work: Callable[[Any], object], argument: Any) -> float:
    began = time.perf_counter()
    work(argument)
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)
    return time.perf_counter() - began
