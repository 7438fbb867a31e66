"""Steps of x-DER, FDR and TAMiL against their bare passes, and three baselines against stock Avalanche."""

import copy
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import avalanche.training as stock
import torch
from avalanche.core import SupervisedPlugin
from torch import nn
from torch.nn.functional import cross_entropy

from avalanche_nice.baselines import AGEM, DER, ER, FDR, XDER, TAMiL
from avalanche_nice.baselines.ours.xder import CPU_PASS_SIZE
from avalanche_nice.baselines.shared.memory import Memory, draws, host_rng, reservoir_slots
from avalanche_nice.models.chains import SmallCNN
from timings.common import Options, Row, seconds_of
from timings.nice import stream_of

# Fashion-MNIST's memory at budget x1.
MEM_SIZE = 46
EPISODE = 2


def run(options: Options) -> Iterator[Row]:
    torch.manual_seed(0)
    scale = 0.1 if options.quick else 1 if options.device == "cpu" else 10
    for method, batch, steps, settings in (
        (XDER, 128, 3, {"past_margin": True}),
        (FDR, 64, 20, {}),
        (TAMiL, 32, 30, {"code_dim": 8}),
    ):
        yield race_passes(method, batch, max(1, round(scale * steps)), settings, options.device)
    yield race_memory(100 if options.quick else 5000, options.device)
    for method, original, settings in (
        (ER, stock.Replay, {"mem_size": 200}),
        (DER, stock.DER, {"mem_size": 200, "alpha": 0.2, "beta": 0.0}),
        (AGEM, stock.AGEM, {"patterns_per_exp": 40, "sample_size": 32}),
    ):
        yield race_avalanche(method, original, settings, round(scale * 20), options.device)


def race_passes(method: type, batch: int, steps: int, settings: dict[str, Any], device: str) -> Row:
    """The best epoch of the third episode, which has a past and a future. Bare epochs run in between."""
    stream, model = random_stream(batch * steps), SmallCNN().to(device)
    timer = EpochTimer(bare_step(method, copy.deepcopy(model), batch, device), steps)
    strategy = build(method, model, batch, device, mem_size=MEM_SIZE, **settings)
    strategy.train(stream[:EPISODE])
    strategy.train_epochs = 4
    strategy.plugins.insert(0, timer)
    strategy.train(stream[EPISODE])
    case = f"{method.__name__} step, small CNN, batch {batch}"
    return Row(case, "its bare passes and updates", min(timer.bare) / steps, min(timer.ours) / steps)


def bare_step(method: type, model: nn.Module, batch: int, device: str) -> Callable[[], None]:
    """The method's passes through the plain model, with cross-entropy on inputs that are at hand."""
    optimizer = sgd(model)
    drawn, views = min(batch, MEM_SIZE), 4 * (batch + MEM_SIZE)
    # The bare passes are cut for the CPU just as x-DER's are.
    view_passes = [
        len(part) for part in torch.arange(views).split(CPU_PASS_SIZE if device == "cpu" else views)
    ]
    updates = {
        XDER: [[batch, drawn, drawn, *view_passes]],
        FDR: [[batch], [drawn]],
        TAMiL: [[batch, drawn, drawn]],
    }
    x, y = torch.randn(views, 1, 28, 28, device=device), torch.randint(10, (views,), device=device)

    def step() -> None:
        if method is TAMiL:
            with torch.no_grad():
                model(x[:drawn])
        for sizes in updates[method]:
            optimizer.zero_grad()
            sum(cross_entropy(model(x[:size]), y[:size]) for size in sizes).backward()
            optimizer.step()

    return step


class EpochTimer(SupervisedPlugin):
    def __init__(self, step: Callable[[], None], steps: int) -> None:
        super().__init__()
        self.bare_epoch = lambda: [step() for _ in range(steps)]
        self.bare: list[float] = []
        self.ours: list[float] = []

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.bare.append(seconds_of(self.bare_epoch))
        self.start = time.perf_counter()

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        # The strategy has just checked its weights, which waited for the device.
        self.ours.append(time.perf_counter() - self.start)


def race_memory(steps: int, device: str) -> Row:
    x, rng = torch.randn(500, 1, 28, 28, device=device), host_rng()
    memory = Memory(len(x), device)
    memory.append(x=x)

    def use(offered: int) -> None:
        slots_drawn = draws(len(memory), 32, rng, memory.device)
        for step in range(steps):
            memory.take("x", next(slots_drawn))
            rows, slots = reservoir_slots(offered + 32 * step, 32, memory.capacity, rng)
            memory.write(torch.from_numpy(slots), x=x[: len(rows)])

    early, late = (seconds_of(lambda offered=offered: use(offered), 3) / steps for offered in (500, 10**8))
    return Row(
        "a draw and a reservoir update, after 10^8 samples", "the same early in the stream", early, late
    )


def race_avalanche(method: type, original: type, settings: dict[str, Any], steps: int, device: str) -> Row:
    stream, model = random_stream(32 * steps)[:EPISODE], SmallCNN().to(device)
    own = {"n_experiences": 5} if method is AGEM else {}
    ours = build(method, copy.deepcopy(model), 32, device, mem_size=200, train_epochs=3, **own)
    theirs = build(original, model, 32, device, criterion=nn.CrossEntropyLoss(), train_epochs=3, **settings)
    with warnings.catch_warnings(record=True):  # Avalanche calls its own deprecated methods.
        seconds = [seconds_of(lambda each=each: each.train(stream)) for each in (theirs, ours)]
    return Row(f"{method.__name__}, two episodes, small CNN", f"Avalanche's {original.__name__}", *seconds)


def random_stream(episode_size: int) -> Any:
    return stream_of(torch.randn(5 * episode_size, 1, 28, 28), torch.arange(5 * episode_size) % 10)


def build(method: type, model: nn.Module, batch: int, device: str, **settings: Any) -> Any:
    return method(
        model=model, optimizer=sgd(model), train_mb_size=batch, device=device, evaluator=None, **settings
    )


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
