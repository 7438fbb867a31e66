"""One run: learning the episodes in turn, scoring after each, and going on from a checkpoint."""

import platform
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.core import BasePlugin
from avalanche.training.templates import SupervisedTemplate
from tqdm import tqdm

from avalanche_nice.experiments.config.methods import STRATEGIES
from avalanche_nice.experiments.config.plan import Run, version_of
from avalanche_nice.experiments.running.journal import Journal
from avalanche_nice.experiments.running.saved import SavedRun
from avalanche_nice.experiments.running.scoring import DomainScores, EpochBar, Scoreboard, Tracer
from avalanche_nice.experiments.stream import Stream
from avalanche_nice.neurons.operations import overruns_onednn
from avalanche_nice.serving.model import Description
from avalanche_nice.strategies.base import Strategy
from avalanche_nice.strategies.checkpoint import load_checkpoint
from avalanche_nice.strategies.curves import Point
from avalanche_nice.strategies.metrics import average_forgetting
from avalanche_nice.training.files import check_writable

# What is known after one episode: plain values, since checkpoints and result files hold them.
Scores = dict[str, Any]

_PACKAGES = ("avalanche_nice", "avalanche", "torch", "numpy", "sklearn")


def start(run: Run, stream: Stream, device: str, plugins: Sequence[BasePlugin] = ()) -> SupervisedTemplate:
    """The untrained strategy. For one seed, every method starts from the same weights."""
    random.seed(run.seed)
    np.random.seed(run.seed)
    torch.manual_seed(run.seed)
    model = run.model.build(stream.input_format.shape)
    is_baseline = STRATEGIES.get(run.strategy, "").startswith("avalanche_nice.baselines")
    if run.model.is_built_in and is_baseline and not any(map(overruns_onednn, model.modules())):
        # Convolutions and pooling are faster in this layout, which NICE's step chooses for itself.
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return run.build(model, stream, device, plugins)


def perform(
    run: Run,
    device: str = "cpu",
    checkpoint: Path | None = None,
    on_episode: Callable[[list[Scores]], None] = lambda history: None,
    show_progress: bool = False,
    on_point: Callable[[Point], None] = lambda point: None,
) -> dict[str, Any]:
    """Do the run, from `checkpoint` if that exists, and return its result."""
    stream, is_joint = run.stream(device), run.strategy == "joint"
    benchmark = stream.benchmark()
    episodes = [[*stream.benchmark(joint=True).train_stream]] if is_joint else stream.lessons(benchmark)
    domains = [DomainScores()] if run.scenario.has_domains else []
    scoreboard, journal = Scoreboard(), Journal(on_point)
    score_first_episode = partial(scoreboard.evaluate, experiences=benchmark.test_stream[0])
    tracers = [Tracer(run.trace, score_first_episode)] if run.trace else []
    total, disable = sum(map(len, episodes)) * run.training.epochs, None if show_progress else True
    with (
        journal.listening(),
        tqdm(total=total, desc=run.method, unit="epoch", leave=False, disable=disable) as bar,
    ):
        strategy = start(run, stream, device, (scoreboard, *domains, journal.curves, EpochBar(bar), *tracers))
        about = Description([*stream.class_names], stream.input_format, stream.scaling, run.data)
        saved = SavedRun(about, run, strategy)
        # Avalanche's own strategies and plugins cannot save their memories.
        checkpoint = checkpoint if isinstance(strategy, Strategy) and not run.training.plugins else None
        history: list[Scores] = []
        if checkpoint and checkpoint.exists():
            history = load_checkpoint(strategy, checkpoint)["history"]
        if checkpoint:
            check_writable(checkpoint.parent, sum(each.nbytes for each in strategy.model.parameters()))
        bar.update(sum(map(len, episodes[: len(history)])) * run.training.epochs)
        on_episode(history)
        for index in range(len(history), len(episodes)):
            seen = stream.episodes if is_joint else stream.episodes[: index + 1]
            scores: Scores = {
                "train_seconds": _seconds(device, strategy.train, episodes[index]),
                "eval_seconds": _seconds(
                    device,
                    scoreboard.evaluate,
                    strategy,
                    benchmark.test_stream[: stream.count_tests(len(seen))],
                ),
            }
            row = domains[0].row() if domains else [*map(scoreboard.accuracy, seen)]
            if tracers:
                scores["trace"] = tracers[0].points
            if index == len(episodes) - 1:
                titles = stream.split.train.examples.titles
                scores["answers"] = scoreboard.answers(
                    [titles.get(each, each) for each in stream.class_names]
                )
            history.append(scores | journal.take() | _scores(run, strategy, scoreboard, row, history))
            if checkpoint:
                saved.save(checkpoint, history=history)
            on_episode(history)
    layers = strategy.summary().layers if hasattr(strategy, "predict_episode") else []
    return {
        "history": history,
        "accuracy_matrix": [scores["accuracy_by_episode"] for scores in history],
        "episodes": [[stream.class_names[label] for label in classes] for classes in stream.episodes],
        "neurons": [
            {"layer": each.name, "spare": each.spare, "by_episode": each.by_episode} for each in layers
        ],
        "device": torch.cuda.get_device_name(device) if run.device_type == "cuda" else device,
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version()} | {name: version_of(name) for name in _PACKAGES},
    }


def _scores(
    run: Run, strategy: SupervisedTemplate, scoreboard: Scoreboard, row: list[float], earlier: list[Scores]
) -> Scores:
    # Avalanche's plugins do not tell what they keep.
    has_size = hasattr(strategy, "memory_bytes") and not run.training.plugins
    matrix = [*(scores["accuracy_by_episode"] for scores in earlier), row]
    published = strategy.evaluator.get_last_metrics()
    strategy.evaluator.reset_last_metrics()
    return {
        "accuracy": scoreboard.accuracy(),
        "accuracy_by_episode": row,
        "forgetting": average_forgetting(matrix),
        "memory_bytes": int(strategy.memory_bytes) if has_size else None,
        "published": {name: value for name, value in published.items() if type(value) in (int, float)},
    }


def _seconds(device: str, work: Callable[..., object], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)
    return time.perf_counter() - began
