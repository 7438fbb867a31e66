import copy
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import avalanche.training
import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.plugins import (
    EWCPlugin,
    LRSchedulerPlugin,
    LwFPlugin,
    ReplayPlugin,
    SynapticIntelligencePlugin,
)
from five_strategies import SETTINGS, build
from helpers import blob_benchmark, nice_for, same_weights, tensors_of
from torch import nn

from avalanche_nice import AgingPlugin, ContextPlugin, load_checkpoint, save_checkpoint
from avalanche_nice.models.chains import FastCNN
from avalanche_nice.strategies.state import capture_state

TESTS = Path(__file__).parents[1]

RESUME = """
import torch
from five_strategies import SETTINGS, build
from helpers import blob_benchmark
from avalanche_nice.models.chains import FastCNN
from helpers import nice_for
from avalanche_nice import load_checkpoint, save_checkpoint

stream = blob_benchmark().train_stream
for name in SETTINGS:
    strategy = build(name, seed=99)
    load_checkpoint(strategy, f"{name}.pt")
    strategy.train(stream[2])
    save_checkpoint(strategy, f"{name}-resumed.pt")
"""


def assert_same(first, second):
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        first, second = list(first.values()), [second[key] for key in first]
    if isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    else:
        assert torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def test_going_on_in_a_new_process_equals_an_unbroken_run(tmp_path):
    stream, unbroken = blob_benchmark().train_stream, {}
    for name in SETTINGS:
        unbroken[name] = strategy = build(name)
        strategy.train(stream[:2])
        save_checkpoint(strategy, tmp_path / f"{name}.pt")
        strategy.train(stream[2])
    paths = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    subprocess.run(
        [sys.executable, "-c", RESUME], cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, check=True
    )
    for name, strategy in unbroken.items():
        resumed, expected = torch.load(tmp_path / f"{name}-resumed.pt"), capture_state(strategy)
        assert_same({key: resumed[key] for key in expected}, expected)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("episodes", [0, 1, 3])
def test_saving_and_loading_changes_nothing(name, episodes, tmp_path):
    benchmark, strategy, loaded = blob_benchmark(noise=1.5), build(name), build(name, seed=1)
    for experience in benchmark.train_stream[:episodes]:
        strategy.train(experience)
    save_checkpoint(strategy, tmp_path / "new" / "folder.pt", {"note": [1, "two"]})
    assert load_checkpoint(loaded, tmp_path / "new" / "folder.pt") == {"note": [1, "two"]}
    x = tensors_of(*benchmark.test_stream)[0]
    assert_same(capture_state(loaded), capture_state(strategy))
    assert not episodes or torch.equal(loaded.predict(x), strategy.predict(x))
    assert loaded.memory_bytes == strategy.memory_bytes


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_opens_predicts_as_it_did_and_goes_on(name, version):
    strategy = build(name, seed=5)
    recorded = load_checkpoint(strategy, TESTS / "stored" / f"format-{version}" / f"{name}.pt")
    assert torch.equal(strategy.predict(recorded["inputs"]), recorded["predictions"])
    assert strategy.episode_classes == [[0, 1], [2, 3]]
    # Format 1's records gain their counts, and the covariance that they share gains a diagonal.
    # Its Sleep has a vector of floors, which no rule reads.
    low, high = {("NICE", 1): (0, 80), ("Sleep", 1): (-48, -48)}.get((name, version), (0, 0))
    assert low <= strategy.memory_bytes - recorded["memory_bytes"] <= high
    strategy.train(blob_benchmark().train_stream[2])
    assert strategy.clock.train_exp_counter == 3


def test_a_stored_nice_keeps_its_second_domain_its_small_class_and_what_it_forgot():
    strategy = build("NICE", seed=5)
    recorded = load_checkpoint(strategy, TESTS / "stored" / "format-2" / "NICE-streams.pt")
    assert strategy.episode_classes == [[0, 1], [0, 1], [3]]
    assert torch.allclose(strategy.predict_proba(recorded["inputs"]), recorded["probabilities"], atol=1e-3)


def test_a_stored_nice_keeps_its_columns_and_mixed_channels():
    strategy = nice_for(FastCNN((3, 8, 8), 4, width=4), columns=2, turns=True)
    recorded = load_checkpoint(strategy, TESTS / "stored" / "format-2" / "NICE-columns.pt")
    assert torch.allclose(strategy.predict_proba(recorded["inputs"]), recorded["probabilities"], atol=1e-3)


def test_plugins_and_a_running_schedule_resume_on_avalanches_own_strategy(tmp_path):
    def naive(seed):
        parts = build("FDR", seed=seed)
        schedule = torch.optim.lr_scheduler.StepLR(parts.optimizer, 3, 0.5)
        plugins = [
            AgingPlugin(),
            ContextPlugin(),
            LRSchedulerPlugin(schedule, reset_scheduler=False, reset_lr=False),
        ]
        return Naive(
            model=parts.model,
            optimizer=parts.optimizer,
            train_mb_size=16,
            train_epochs=4,
            plugins=plugins,
            evaluator=None,
        )

    stream, unbroken, resumed = blob_benchmark().train_stream, naive(0), naive(1)
    unbroken.train(stream[0])
    save_checkpoint(unbroken, tmp_path / "naive.pt")
    unbroken.train(stream[1])
    load_checkpoint(resumed, tmp_path / "naive.pt")
    resumed.train(stream[1])
    assert same_weights(unbroken.model, resumed.model)


class KeepsInputs(SupervisedPlugin):
    def after_training_iteration(self, strategy, **kwargs):
        self.kept = {"inputs": [strategy.mb_x.numpy()]}


class KnowsTheModel(SupervisedPlugin):
    def before_training(self, strategy, **kwargs):
        self.strategy, self.weights, self.limit = strategy, list(strategy.model.parameters()), 1.0


def stock(kind, **options):
    parts = build("Naive")
    return kind(model=parts.model, optimizer=parts.optimizer, train_mb_size=16, evaluator=None, **options)


UNSAVED = {
    "DER": lambda: stock(avalanche.training.DER, mem_size=10),
    "Cumulative": lambda: stock(avalanche.training.Cumulative, criterion=nn.CrossEntropyLoss()),
    "ReplayPlugin": lambda: build("Sleep", plugins=[ReplayPlugin(10)]),
    "EWCPlugin": lambda: stock(Naive, plugins=[EWCPlugin(1.0)]),
    "LwFPlugin": lambda: stock(Naive, plugins=[LwFPlugin()]),
    "SynapticIntelligencePlugin": lambda: stock(Naive, plugins=[SynapticIntelligencePlugin(1.0)]),
    "KeepsInputs": lambda: build("FDR", plugins=[KeepsInputs()]),
}


@pytest.mark.parametrize("holder", UNSAVED)
def test_a_memory_that_cannot_be_saved_is_refused(holder, tmp_path):
    strategy = UNSAVED[holder]()
    strategy.train(blob_benchmark().train_stream[0])
    with pytest.raises(ValueError, match=rf"what {holder} remembers in .* would be lost"):
        save_checkpoint(strategy, tmp_path / "saved.pt")
    assert not list(tmp_path.iterdir())


class Temperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, logits, labels):
        return nn.functional.cross_entropy(self.scale * logits, labels)


def test_a_plugin_without_data_of_its_own_is_accepted_and_a_learned_loss_is_saved(tmp_path):
    def naive():
        loss = Temperature()
        strategy = stock(Naive, criterion=loss, plugins=[KnowsTheModel()])
        strategy.optimizer.add_param_group({"params": [loss.scale]})
        return strategy, loss

    (strategy, learned), (loaded, loss) = naive(), naive()
    strategy.train(blob_benchmark().train_stream[0])
    save_checkpoint(strategy, tmp_path / "saved.pt")
    load_checkpoint(loaded, tmp_path / "saved.pt")
    assert loss.scale.item() == learned.scale.item() != 1


def die_while_saving(path):
    def half_written(contents, file):
        file.write(b"half")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    torch.save = half_written
    save_checkpoint(build("NICE"), path)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_or_an_error_during_a_save_leaves_the_previous_file(tmp_path):
    path = tmp_path / "nice.pt"
    save_checkpoint(build("NICE"), path)
    before = path.read_bytes()
    process = multiprocessing.get_context("fork").Process(target=die_while_saving, args=(path,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with pytest.raises(ValueError, match="plain values only"):
        save_checkpoint(build("NICE"), path, {"where": tmp_path})
    assert path.read_bytes() == before


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def flip_a_weight(path, name):
    data, weight = path.read_bytes(), torch.load(path)["model"]["1.weight"].numpy().tobytes()
    path.write_bytes(data.replace(weight, weight[::-1]))


BAD_FILES = {
    "truncated": (lambda path, name: path.write_bytes(path.read_bytes()[:2000]), "truncated"),
    "damaged": (flip_a_weight, "checksum"),
    "newer": (lambda path, name: torch.save(torch.load(path) | {"version": 99}, path), "version 99"),
    "weights only": (lambda path, name: torch.save(torch.load(path)["model"], path), "not written by"),
    "code": (lambda path, name: torch.save(RunsCode(path.with_name("ran")), path), "Python objects"),
    "other model": (
        lambda path, name: save_checkpoint(build(name, width=20), path),
        r"1.weight is \(20, 12\)",
    ),
    "other optimizer": (
        lambda path, name: save_checkpoint(build(name, optimizer=torch.optim.Adam), path),
        "Adam",
    ),
    "other strategy": (
        lambda path, name: save_checkpoint(build("FDR" if name == "NICE" else "NICE"), path),
        "it holds a",
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_bad_file_is_refused_and_leaves_the_strategy_untouched(name, tmp_path):
    strategy, path = build(name), tmp_path / "saved.pt"
    strategy.train(blob_benchmark().train_stream[0])
    before = copy.deepcopy(capture_state(strategy))
    for spoil, message in BAD_FILES.values():
        save_checkpoint(build(name, seed=1), path)
        spoil(path, name)
        with pytest.raises(ValueError, match=message):
            load_checkpoint(strategy, path)
        assert_same(capture_state(strategy), before)
    assert not (tmp_path / "ran").exists()
