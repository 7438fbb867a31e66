"""The two settings for training from scratch: a column for each episode, and turned images as classes."""

import pytest
import torch
from avalanche.models import IncrementalClassifier
from helpers import (
    accuracy,
    benchmark_of,
    blob_benchmark,
    blobs,
    dataset_of,
    from_datasets,
    logits_of,
    nice_for,
    tensors_of,
    train_checking_old_logits,
)
from torch import nn

from avalanche_nice import load_checkpoint, save_checkpoint
from avalanche_nice.models.chains import FastCNN
from avalanche_nice.models.resnet import ResNet18
from avalanche_nice.nice.network import MeanActivation, Tap
from avalanche_nice.nice.steps.turns import own_turn_first, turned

SHAPE = (3, 8, 8)
MODELS = {
    "chain": lambda: FastCNN(SHAPE, 6, width=12),
    "residual": lambda: ResNet18(SHAPE, 6, width=12),
    "input norm": lambda: nn.Sequential(
        nn.Flatten(), nn.BatchNorm1d(192), nn.Linear(192, 48), nn.ReLU(), nn.Linear(48, 6)
    ),
}


def images():
    return blob_benchmark(shape=SHAPE, per_class=16)


def trained(model=MODELS["chain"], episodes=3, **options):
    torch.manual_seed(0)
    strategy = nice_for(model(), **{"train_epochs": 4, "columns": 3} | options)
    strategy.train(images().train_stream[:episodes])
    return strategy


@pytest.mark.parametrize("model", MODELS)
def test_each_episode_learns_in_an_equal_column_that_the_slices_reproduce(model):
    strategy, benchmark = nice_for(MODELS[model](), train_epochs=4, columns=3), images()
    train_checking_old_logits(strategy, benchmark)
    assert accuracy(strategy, benchmark.test_stream) > 0.9
    assert all(layer.by_episode == (layer.width // 3,) * 3 for layer in strategy.summary().layers)
    x, network = tensors_of(*benchmark.test_stream)[0], strategy.learner.network
    order = torch.tensor([5, 0, 3, 1])
    (found,) = network.reader([Tap("output", order, MeanActivation())])(*network.graph.front(x))
    assert torch.allclose(found, logits_of(strategy.model, x)[:, order].relu(), atol=1e-4)


def test_a_column_reads_no_other_and_only_its_weights_count():
    strategy = trained()
    weight = strategy.model.features[3].weight  # From 3 x 4 channels to 3 x 8.
    assert torch.equal(weight.abs().sum((2, 3)) > 0, torch.block_diag(*[torch.ones(8, 4)] * 3).bool())
    column = 3 * 4 * 16 + 9 * (4 * 8 + 8 * 8 + 8 * 16 + 16 * 16) + 16 * 2
    assert strategy.summary().live_weights == 3 * column


@pytest.mark.parametrize("options", [{"columns": 3}, {"columns": None, "turns": True}])
def test_the_compact_and_the_masked_step_agree(options):
    fast, masked = (
        trained(lambda: MODELS["chain"]().double(), 2, fast=fast, **options) for fast in (True, False)
    )
    assert fast.masked_step_reason is None
    for ours, theirs in zip(fast.model.parameters(), masked.model.parameters(), strict=True):
        assert torch.allclose(ours, theirs, atol=1e-6)


def test_episodes_beyond_the_last_column_are_still_answered():
    with pytest.warns(UserWarning):
        strategy = trained(columns=2)
    assert accuracy(strategy, images().test_stream) > 0.9


def test_the_activations_of_spare_neurons_are_the_models_own():
    strategy, x = trained(episodes=1), torch.randn(4, *SHAPE)
    assert torch.allclose(strategy.activations(x)["output"], logits_of(strategy.model, x).relu(), atol=1e-4)


@pytest.mark.parametrize(("columns", "count"), [(2, 8), (1, 16)], ids=["untrained", "beyond the last column"])
def test_weighted_logits_take_nothing_from_classes_that_have_none(columns, count):
    strategy = nice_for(MODELS["chain"](), train_epochs=4, columns=columns, least_samples=20)
    lessons = (dataset_of(*blobs(labels, SHAPE, n, noise=2)) for labels, n in (((0, 1), 16), ((2, 3), count)))
    strategy.train(from_datasets(*lessons).train_stream)
    x, answers = blobs(range(4), SHAPE, 8, noise=2, seed=1)[0], []
    for strategy.context.detector.logit_weight in (0, 5):
        answers.append(strategy.predict_proba(x))
    assert torch.allclose(answers[0][:, 2:], answers[1][:, 2:], atol=1e-5)
    assert not torch.allclose(answers[0][:, :2], answers[1][:, :2], atol=1e-4)


def test_a_checkpoint_goes_on_as_if_it_had_not_stopped(tmp_path):
    first = trained(episodes=2, turns=True)
    save_checkpoint(first, tmp_path / "saved.pt")
    second = nice_for(MODELS["chain"](), train_epochs=4, columns=3, turns=True)
    load_checkpoint(second, tmp_path / "saved.pt")
    for strategy in (first, second):
        torch.manual_seed(1)
        strategy.train(images().train_stream[2])
    x = tensors_of(*images().test_stream)[0]
    assert first.predict_proba(x).shape == (len(x), 6)
    assert torch.equal(first.predict_proba(x), second.predict_proba(x))


def test_a_network_without_columns_is_not_read_as_if_it_had_them(tmp_path):
    save_checkpoint(trained(episodes=2, columns=None), tmp_path / "saved.pt")
    with pytest.raises(ValueError, match="trained without columns"):
        load_checkpoint(nice_for(MODELS["chain"](), columns=3), tmp_path / "saved.pt")


def test_each_quarter_of_a_batch_gets_its_turn_and_that_turns_logits():
    x = torch.tensor([[1, 2], [3, 4]]).expand(4, 1, 2, 2)
    assert turned(x).flatten(1).tolist() == [[1, 2, 3, 4], [2, 4, 1, 3], [4, 3, 2, 1], [3, 1, 4, 2]]
    assert own_turn_first(torch.arange(8).expand(5, 8))[:, :2].tolist() == [
        *([[0, 1]] * 2),
        *([2, 3], [4, 5], [6, 7]),
    ]


def test_the_added_outputs_learn_the_turns():
    # Class 0 has a bright top row, and class 1 a bright top left corner.
    x, y = 0.1 * torch.randn(64, 1, 4, 4), torch.arange(64) % 2
    x[y == 0, :, 0] += 1
    x[y == 1, :, 0, 0] += 2
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2))
    strategy = nice_for(model, turns=True, train_epochs=60, phase_epochs=12)
    strategy.train(benchmark_of(dataset_of(x, y), dataset_of(x, y), ((0, 1),)).train_stream)
    for turn in range(4):
        assert torch.equal(logits_of(model, x.rot90(turn, (2, 3))).argmax(1), 2 * turn + y)
    assert torch.equal(strategy.predict(x), y)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((12,), {}, "square images"),
        ((1, 3, 4), {}, r"shape \(1, 3, 4\)"),
        ((3, 2, 2), {"criterion": nn.CrossEntropyLoss(torch.ones(6))}, "no weights for"),
    ],
)
def test_what_cannot_be_turned_is_refused_and_leaves_the_head_as_it_was(shape, options, message):
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 6))
    with pytest.raises(ValueError, match=message):
        nice_for(model, turns=True, **options).train(blob_benchmark(shape=shape).train_stream[0])
    assert len(model[3].weight) == 6


def test_a_head_whose_later_labels_turns_would_take_is_refused():
    stream = images().train_stream
    published = nice_for(FastCNN(SHAPE, 2, width=4), turns=True, max_growth=2, detector="logistic")
    published.train(stream[0])
    with pytest.raises(ValueError, match="Output 2 has learned turned images"):
        published.train(stream[1])
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.ReLU(), IncrementalClassifier(8))
    with pytest.raises(ValueError, match="turns cannot add outputs"):
        nice_for(model, turns=True).train(stream[0])
