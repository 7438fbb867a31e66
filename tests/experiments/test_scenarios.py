"""Streams, training keys and Avalanche's models, from a config."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from avalanche.training.plugins import EWCPlugin
from helpers import blobs, tensors_of

from avalanche_nice.experiments.config.files import load_config
from avalanche_nice.experiments.config.plan import Run, plan_runs
from avalanche_nice.experiments.running.learning import perform, start
from avalanche_nice.models.recipe import AVALANCHE_MODELS, ModelRecipe
from avalanche_nice.training.checks import count_outputs

CONFIG = """
data: {source: images.npz, episodes: 3, test_fraction: 0.25}
model: {name: mlp, hidden: [48]}
methods: [naive]
epochs: 2
batch_size: 16
"""


@pytest.fixture
def plan(tmp_path):
    """Six classes of 24 training and 8 test images."""
    x, y = blobs(range(6), (1, 6, 6), per_class=32)
    np.savez(tmp_path / "images.npz", x=(128 + 30 * x).clamp(0, 255).byte().numpy(), y=y.numpy())
    (tmp_path / "small.yaml").write_text(CONFIG)
    return lambda *changes: plan_runs(load_config(tmp_path / "small.yaml", changes), show_data=False)


def contents(experiences):
    return sorted(map(tuple, tensors_of(*experiences)[0].flatten(1).tolist()))


def test_a_large_first_episode(plan):
    (run,) = plan("stream.first_classes=4", "data.class_order=shuffled")
    assert run.stream().episodes == [[0, 1, 2, 3], [4], [5]] and run.dataset == "images-first4"


@pytest.mark.parametrize("seed", range(3))
def test_under_repetition_each_sample_comes_once_and_each_class_in_several_episodes(plan, seed):
    changes = "data.normalize=unit", f"seeds={seed}"
    stream = plan("stream=repetition", "stream.visits=3", "data.episodes=9", *changes)[0].stream()
    assert [len(classes) for classes in stream.episodes] == [2] * 9
    labels = [label for classes in stream.episodes for label in classes]
    assert sorted(labels) == sorted([*range(6)] * 3) and list(dict.fromkeys(labels)) == [*range(6)]
    ours, plain = stream.benchmark(), plan(*changes)[0].stream().benchmark()
    assert contents(ours.train_stream) == contents(plain.train_stream)
    for count in range(1, 10):
        tested = tensors_of(*ours.test_stream[: stream.count_tests(count)])[1]
        assert sorted(tested.tolist()) == sorted([*set(labels[: 2 * count])] * 8)


def test_online_batches_hold_their_episodes_samples_once_and_mix_its_classes(plan):
    online, plain = (plan(*changes)[0].stream() for changes in (["stream.online_batch=10"], []))
    for batches, whole in zip(*(each.lessons(each.benchmark()) for each in (online, plain)), strict=True):
        assert [len(each.dataset) for each in batches] == [10, 10, 10, 9, 9]
        assert contents(batches) == contents(whole) and len(tensors_of(batches[0])[1].unique()) == 2


def test_domains_change_training_and_test_inputs_alike(plan):
    rotated = plan("stream={name: rotated, degrees: 270}")[0].stream().benchmark()
    permuted = plan("stream=permuted")[0].stream().benchmark()
    for stream in (rotated.train_stream, rotated.test_stream):
        first, *later = (tensors_of(each)[0] for each in stream)
        torch.testing.assert_close(later, [first.rot90(k, (2, 3)) for k in (1, 2)], atol=1e-4, rtol=0)
    first, second, third = (
        tensors_of(*pair)[0].flatten(1)
        for pair in zip(permuted.train_stream, permuted.test_stream, strict=True)
    )
    assert sorted(first.T.tolist()) == sorted(second.T.tolist()) == sorted(third.T.tolist())
    assert not first.equal(second) and not second.equal(third)


def test_each_domain_has_its_own_score(plan):
    (run,) = plan("stream=permuted", "epochs=1")
    strategy, expected = start(run, stream := run.stream(), "cpu"), []
    for index, episode in enumerate(stream.benchmark().train_stream):
        strategy.train(episode)
        tests = map(tensors_of, stream.benchmark().test_stream[: index + 1])
        expected.append([100 * (strategy.model(x).argmax(1) == y).sum().item() / len(y) for x, y in tests])
    result = perform(run)
    assert result["accuracy_matrix"] == expected and len(set(expected[-1])) > 1
    assert result["history"][-1]["accuracy"] == pytest.approx(np.mean(expected[-1]))


def test_nice_and_joint_training_learn_all_domains(plan):
    nice, joint = map(perform, plan("stream=permuted", "methods=[nice, joint]", "lr=0.03"))
    assert len(nice["history"]) == 3 and len(joint["history"]) == 1
    assert min(nice["accuracy_matrix"][-1]) > 80 and min(joint["accuracy_matrix"][-1]) > 80


@pytest.mark.parametrize("stream", ["repetition", "{online_batch: 8}"])
def test_methods_learn_streams_whose_classes_return(plan, stream):
    runs = plan(f"stream={stream}", "methods=[nice, er]", "settings.er.mem_size=12", "lr=0.03")
    for result in map(perform, runs):
        assert len(result["history"]) == 3 and result["history"][-1]["accuracy"] > 60


def test_an_interrupted_online_run_goes_on_to_the_same_result(plan, tmp_path):
    def interrupt(history):
        if len(history) == 2:
            raise KeyboardInterrupt

    (run,) = plan("stream={name: permuted, online_batch: 48}", "methods=fdr", "augment=flip", "epochs=1")
    with pytest.raises(KeyboardInterrupt):
        perform(run, checkpoint=tmp_path / "saved.pt", on_episode=interrupt)
    assert (
        perform(run, checkpoint=tmp_path / "saved.pt")["accuracy_matrix"] == perform(run)["accuracy_matrix"]
    )


def test_online_replay_keeps_samples_of_late_batches_too(plan):
    (run,) = plan("stream.online_batch=4", "methods=er", "settings.er.mem_size=12", "epochs=1")
    strategy = start(run, stream := run.stream(), "cpu")
    strategy.train(stream.benchmark().train_stream[:24])
    assert {label // 2 for label in strategy.buffer.targets} == {0, 1}


def test_each_key_gives_a_run_its_own_name_and_an_unused_one_does_not(plan):
    used = "augment=flip scheduler=step plugins=lwf precision=bfloat16 stream=rotated stream.online_batch=9"
    (plain,) = plan()
    assert len({plain.name, *(plan(change)[0].name for change in used.split())}) == 7
    assert plan("augment=[]", "scheduler=null", "plugins=[]", "precision=float32", "stream=classes") == [
        plain
    ]
    for folder in (Path(__file__).parents[1] / "stored/format-1/results/runs").iterdir():
        stored = json.loads((folder / "run.json").read_text())
        assert Run(**stored).training.model_dump() == stored["training"]


@pytest.mark.parametrize("method", ["nice", "er", "avalanche.training:Naive"])
def test_the_training_keys_reach_a_method(plan, method, tmp_path):
    keys = "augment=[crop, colour]", "scheduler=step", "scheduler.gamma=0.5", "precision=bfloat16"
    (run,) = plan(f"methods={method}", "plugins={name: ewc, ewc_lambda: 3}", *keys)
    strategy = start(run, stream := run.stream(), "cpu")
    assert [each.ewc_lambda for each in strategy.plugins if isinstance(each, EWCPlugin)] == [3]
    assert (strategy.precision, strategy.scheduler.keywords) == ("bfloat16", {"gamma": 0.5})
    assert strategy.augment.mean == stream.scaling.offset / 255
    result = perform(run, checkpoint=tmp_path / "checkpoint.pt")
    assert result["history"][-1]["memory_bytes"] is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ("plugins=os:system", "not in avalanche.training.plugins"),
        ("plugins=ewc", "ewc_lambda"),
        ("plugins=EarlyStoppingPlugin", "validation stream"),
        ("plugins={name: GEM, patterns_per_experience: 2, memory_strength: 1}|augment=flip", "cannot reach"),
        ("methods=avalanche.training:DER|augment=flip", "cannot reach"),
        ("augment={name: crop, size: 3}", "keep a batch's shape"),
        ("scheduler=onecycle", "Unknown scheduler"),
        ("stream.online_batch=8|scheduler=step", "each online batch"),
        ("stream.online_batch=8|methods=tamil", "where episodes end"),
        *(
            (f"stream=permuted|methods={name}", "a class twice")
            for name in ("xder", "icarl", "nice-logistic")
        ),
        ("stream.first_classes=5", "does not fit 3 episode"),
        ("stream.visits=3", "belongs to the stream repetition"),
        ("stream.visit=3", "did you mean 'visits'"),
        ("stream={name: repetition, visits: 4}", "cannot visit 4 of 3"),
        ("stream=repetition|data.episodes=13", "cannot fill 13"),
    ],
)
def test_what_cannot_run_is_refused_before_training(plan, changes, cause):
    with pytest.raises(ValueError, match=cause):
        plan(*changes.split("|"))


@pytest.mark.parametrize("name", AVALANCHE_MODELS)
def test_avalanches_models_take_the_sizes_of_the_data(name):
    shape = (3, 32, 32) if name in ("SimpleCNN", "SlimResNet18") else (1, 32, 32)
    recipe = ModelRecipe(name=name).resolved(shape, 7)
    assert recipe.is_built_in and count_outputs(recipe.build(shape), torch.zeros(2, *shape)) == 7
