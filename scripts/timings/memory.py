"""NICE's peak memory when ResNet18 starts a large episode on 3x64x64 inputs."""

from collections.abc import Iterator
from typing import Any

import torch
from avalanche.core import SupervisedPlugin

from avalanche_nice import NICE
from avalanche_nice.models.resnet import ResNet18
from timings.common import Options, Row, in_new_process
from timings.nice import stream_of


class FewSteps(SupervisedPlugin):
    """The caches are full before the first step, so more steps would only take time."""

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        if strategy.clock.train_exp_iterations == 2:
            strategy.stop_training()


def run(options: Options) -> Iterator[Row]:
    small, large = (8, 16) if options.quick else (10_000, 20_000)
    peaks = [in_new_process(learn, count, options.device)[1] for count in (small, large)]
    yield Row(f"peak memory, ResNet18 on {large:,} inputs", f"{small:,} inputs", *peaks, "GB")


def learn(count: int, device: str) -> None:
    torch.manual_seed(0)
    model = ResNet18(num_classes=4)
    strategy = NICE(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
        train_epochs=2,
        activation_fraction=0.3,
        plugins=[FewSteps()],
        device=device,
        evaluator=None,
    )
    # Episode 1 leaves mature neurons, whose activations episode 2 caches.
    y = torch.cat([torch.arange(8) % 2, 2 + torch.arange(count) % 2])
    strategy.train(stream_of(torch.randn(len(y), 3, 64, 64), y, episodes=2))
