"""Schedules span one episode, in every method."""

import math

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import LRSchedulerPlugin
from five_strategies import EVERY_METHOD, build
from helpers import blob_benchmark
from torch.optim import SGD, lr_scheduler

from avalanche_nice.training.schedule import SCHEDULERS, Schedule, as_factory


class Rates(SupervisedPlugin):
    def __init__(self, fails_at=None):
        super().__init__()
        self.by_episode, self.fails_at = [], fails_at

    def before_training_exp(self, strategy, **kwargs):
        self.by_episode.append([])

    def after_training_iteration(self, strategy, **kwargs):
        self.by_episode[-1].append(strategy.optimizer.param_groups[0]["lr"])
        if sum(map(len, self.by_episode)) == self.fails_at:
            raise KeyboardInterrupt


def half_cosine(peak, steps):
    return pytest.approx([peak * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)])


def rates_of(scheduler, steps):
    optimizer, rates = SGD([torch.zeros(())], lr=1, momentum=0.5), []
    before = dict(optimizer.param_groups[0])
    schedule = Schedule(as_factory(scheduler), optimizer, steps)
    for _ in range(steps):
        schedule.before_step()
        optimizer.step()
        rates.append(optimizer.param_groups[0]["lr"])
        assert optimizer.param_groups[0]["momentum"] == 0.5
    schedule.close()
    assert optimizer.param_groups == [before]
    return rates


def test_the_named_schedules_by_hand():
    assert rates_of("linear", 4) == pytest.approx([1, 0.75, 0.5, 0.25])
    assert rates_of("step", 8) == pytest.approx([1, 1, 1, 1, 0.1, 0.1, 0.01, 0.01])
    rates = rates_of("one-cycle", 10)
    assert [rates[0], rates[2], rates[9]] == pytest.approx([1 / 25, 1, 1 / 25e4])


@pytest.mark.parametrize("scheduler", [*SCHEDULERS, {"name": "one-cycle", "pct_start": 0.25}], ids=str)
def test_an_episode_of_any_length_trains_within_the_optimizers_rate(scheduler):
    for steps in range(1, 12):
        assert all(0 < rate < 1 + 1e-9 for rate in rates_of(scheduler, steps))


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_the_schedule_spans_each_episode(name):
    strategy = build(name, scheduler="cosine", plugins=[rates := Rates()])
    strategy.train(blob_benchmark(per_class=16).train_stream[:2])
    assert len(rates.by_episode) == 2
    for found in rates.by_episode:
        assert len(found) >= 8 and found == half_cosine(0.03, len(found))
    assert strategy.optimizer.param_groups[0]["lr"] == 0.03


def test_it_spans_the_epochs_that_nice_adds_to_a_small_episode():
    strategy = build("NICE", scheduler="cosine", least_steps=20, plugins=[rates := Rates()])
    strategy.train(blob_benchmark(per_class=16).train_stream[0])
    assert rates.by_episode == [half_cosine(0.03, 20)] and strategy.masked_step_reason is None


@pytest.mark.parametrize("name", ["NICE", "ER"])
def test_after_a_failed_episode_it_starts_from_the_rate_that_the_user_sets(name):
    strategy = build(name, scheduler="cosine", plugins=[rates := Rates(fails_at=5)])
    episode = blob_benchmark(per_class=16).train_stream[0]
    with pytest.raises(KeyboardInterrupt):
        strategy.train(episode)
    assert strategy.optimizer.param_groups[0]["lr"] == 0.03
    strategy.optimizer.param_groups[0]["lr"] = 0.01
    strategy.train(episode)
    assert rates.by_episode[1] == half_cosine(0.01, 8)


def test_bad_schedulers_are_refused():
    built = lr_scheduler.StepLR(SGD([torch.zeros(())], lr=1), 1)
    for options, cause in [
        ({"scheduler": "cos"}, "use one of one-cycle"),
        ({"scheduler": {"name": "step", "at": [30, 60]}}, "shares of the episode"),
        ({"scheduler": {"name": "cosine", "T_max": 3}}, "T_max"),
        ({"scheduler": built}, "function of"),
        ({"scheduler": "cosine", "plugins": [LRSchedulerPlugin(built)]}, "remove one"),
    ]:
        with pytest.raises(ValueError, match=cause):
            build("NICE", **options)
