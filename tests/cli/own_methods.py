"""A user's own code, as configs name it. Files in the working folder tell it when to misbehave."""

import os
import signal
import warnings
from pathlib import Path

import torch
from torch import nn

from avalanche_nice import FDR, NICE
from avalanche_nice.baselines import Naive


def network(input_shape, num_classes):
    return nn.Sequential(nn.Linear(input_shape[0], 32), nn.ReLU(), nn.Linear(32, num_classes))


class Counting(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(len(x), -1))


def counting_network(input_shape, num_classes):
    return nn.Sequential(Counting(input_shape[0], 8), nn.Linear(8, num_classes))


class Watched:
    """Logs each episode that it starts, and can stop in the middle of the second."""

    def training_epoch(self, **kwargs):
        episode, epoch = self.clock.train_exp_counter, self.clock.train_exp_epochs
        if epoch == 0:
            with Path("episodes.log").open("a") as log:
                log.write(f"{episode}")
        if (episode, epoch) == (1, 1) and Path("kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if (episode, epoch) == (1, 1) and Path("interrupt").exists():
            signal.raise_signal(signal.SIGINT)
        super().training_epoch(**kwargs)


class WatchedNICE(Watched, NICE):
    pass


class WatchedFDR(Watched, FDR):
    pass


class Warns(WatchedFDR):
    def train(self, experiences):
        if not self.episode_classes:
            warnings.warn("<b>bold</b> $x^$", stacklevel=1)
            warnings.warn("soon gone", FutureWarning, stacklevel=1)
        return super().train(experiences)


class Raises(Naive):
    def train(self, experiences):
        raise RuntimeError("out of luck")


class FailsOnSeedOne(Naive):
    def train(self, experiences):
        if torch.initial_seed() == 1:
            raise RuntimeError("out of luck")
        return super().train(experiences)


class Dies(Naive):
    def train(self, experiences):
        os.kill(os.getpid(), signal.SIGKILL)
