"""NICE on a long stream with and without growth: accuracy with the episode given, and weight counts."""

import argparse

import torch

from avalanche_nice.cli import options
from avalanche_nice.experiments.config.plan import plan_runs
from avalanche_nice.experiments.running.learning import start

LAST_EPISODES = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_config_options(parser)
    parser.add_argument("--max-growth", type=float, nargs="+", default=[1, 3])
    arguments = parser.parse_args()
    arguments.methods, device = ["nice"], options.device_of(arguments)
    for run in plan_runs(options.config_of(arguments), device):
        stream = run.stream()
        x, y = stream.test.read_batch(torch.arange(len(stream.test)))
        episode_of = torch.tensor([index for index, classes in enumerate(stream.episodes) for _ in classes])
        is_late = episode_of[y] >= len(stream.episodes) - LAST_EPISODES
        for cap in arguments.max_growth:
            # An open-ended stream has no known last episode.
            keywords = run.keywords | {"max_growth": cap, "last_episode": None}
            strategy = start(run.model_copy(update={"keywords": keywords}), stream, device)
            strategy.train(stream.benchmark().train_stream)
            given, summary = (strategy.predict(x, episode_of[y]) == y).float(), strategy.summary()
            print(
                f"seed {run.seed}, max_growth {cap:g}: episode given {given.mean():.1%}, "
                f"in the last {LAST_EPISODES} episodes {given[is_late].mean():.1%}; "
                f"episode detected {(strategy.predict(x) == y).float().mean():.1%}\n{summary}\n",
                flush=True,
            )


if __name__ == "__main__":
    main()
