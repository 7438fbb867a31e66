"""What NICE does unasked about small and unbalanced episodes, and about long streams."""

import pytest
import torch
from architectures import mlp
from avalanche.training.plugins import LRSchedulerPlugin
from helpers import blob_benchmark, blobs, dataset_of, from_datasets, logits_of, nice_for

from avalanche_nice import NICE
from avalanche_nice.experiments.config.files import load_config
from avalanche_nice.experiments.config.methods import method_settings


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, 210), ({"train_epochs": 10}, 30), ({"least_steps": 100}, 105), ("schedule", 30)],
)
def test_a_small_episode_gets_more_epochs_unless_the_user_chose(options, steps):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if options == "schedule":
        options = {"plugins": [LRSchedulerPlugin(torch.optim.lr_scheduler.StepLR(optimizer, 3))]}
    strategy = NICE(model=model, optimizer=optimizer, evaluator=None, **options)
    strategy.train(blob_benchmark().train_stream[0])  # Three steps an epoch.
    assert (strategy.clock.train_iterations, strategy.train_epochs) == (steps, 10)


@pytest.mark.parametrize(("settings", "least"), [([], 200), (["epochs=10"], None)])
def test_a_config_without_epochs_gets_the_least_steps(settings, least):
    config = load_config("own-data", ["data.source=digits", *settings], {})
    assert method_settings(config, "nice")[2].get("least_steps") == least


def test_the_logits_do_not_favour_the_commoner_class():
    x = torch.cat([torch.randn(1000, 12), torch.randn(50, 12) + 0.5])
    strategy = nice_for(mlp(), train_mb_size=64)
    strategy.train(from_datasets(dataset_of(x, (torch.arange(1050) >= 1000).long())).train_stream[0])
    # Ideal and unbiased, 81% of the rare class are found; with the bias, 20%.
    assert logits_of(strategy.model, torch.randn(500, 12) + 0.5)[:, :2].argmax(1).float().mean() > 0.55


@pytest.mark.parametrize("last_episode", [None, 8])
def test_every_episode_finds_spare_neurons_in_every_layer(last_episode):
    # At this fraction selection releases nothing, so only the ration does.
    strategy = nice_for(mlp(16), last_episode=last_episode, activation_fraction=1)
    for experience in blob_benchmark([(2 * k, 2 * k + 1) for k in range(8)], per_class=15).train_stream[:7]:
        strategy.train(experience)
        assert min(layer.spare for layer in strategy.summary().layers) > 0


def test_probabilities_lead_with_the_answer_and_the_unknown_is_less_familiar():
    strategy, (x, y) = nice_for(mlp()), blobs(range(6), seed=3)
    strategy.train(blob_benchmark().train_stream[:2])
    probabilities, familiarity = strategy.predict_proba(x), strategy.score_samples(x)
    assert torch.equal(probabilities.argmax(1), strategy.predict(x))
    assert torch.allclose(probabilities.sum(1), torch.ones(len(x)))
    assert familiarity[y < 4].quantile(0.05) > familiarity[y >= 4].quantile(0.95)
    assert strategy.summary().prediction_bytes > strategy.memory_bytes
