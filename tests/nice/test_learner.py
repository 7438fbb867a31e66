"""The learner on its own, and the undoing of an episode."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from architectures import IMAGE, cnn, mlp
from avalanche.core import SupervisedPlugin
from avalanche.models import IncrementalClassifier
from avalanche.training import Naive
from helpers import (
    benchmark_of,
    blob_benchmark,
    blobs,
    dataset_of,
    logits_of,
    nice_for,
    same_weights,
    tensors_of,
)
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_nice import AgingPlugin, ContextPlugin
from avalanche_nice.nice.context import Context
from avalanche_nice.nice.learner import Learner
from avalanche_nice.nice.network import NEVER
from avalanche_nice.training.samples import Samples


def samples_in(experience):
    return Samples(TensorDataset(*tensors_of(experience)))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)


class FailOnce(SupervisedPlugin):
    is_armed = False

    def after_training_epoch(self, strategy, **kwargs):
        if self.is_armed and strategy.clock.train_exp_epochs == 3:
            self.is_armed = False
            raise KeyboardInterrupt


@pytest.mark.parametrize(("build", "shape"), [(mlp, (12,)), (cnn, IMAGE)])
def test_the_learner_alone_ends_with_the_weights_and_answers_of_the_strategy(build, shape):
    benchmark, model = blob_benchmark(shape=shape, per_class=12), build(outputs=2)
    twin, x = copy.deepcopy(model), tensors_of(*benchmark.test_stream)[0]
    strategy, optimizer = nice_for(model, sgd(model), max_growth=2), sgd(twin)
    learner = Learner(twin, Context(), phase_epochs=2, max_growth=2)
    torch.manual_seed(1)
    strategy.train(benchmark.train_stream)
    torch.manual_seed(1)
    for experience in benchmark.train_stream:
        learner.learn(samples_in(experience), optimizer, epochs=6, batch_size=16)
    assert same_weights(twin, model)
    assert torch.equal(learner.scores(x).exp(), strategy.predict_proba(x))
    assert learner.classes.episodes == strategy.episode_classes == [[0, 1], [2, 3], [4, 5]]
    assert learner.network.owners_by_layer()[learner.network.graph.output.name].tolist() == [1, 1, 2, 2, 3, 3]


def test_the_learner_alone_undoes_a_nan_and_refuses_what_needs_the_whole_model():
    stream, model = blob_benchmark(per_class=12).train_stream, mlp()
    learner, optimizer = Learner(model, Context()), sgd(model)
    learner.learn(samples_in(stream[0]), optimizer, epochs=2)
    before, (x, y) = copy.deepcopy(model), tensors_of(stream[1])
    x[5, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinite in episode 2"):
        learner.learn(Samples(TensorDataset(x, y)), optimizer, epochs=2)
    with pytest.raises(ValueError, match="LBFGS is not known"):
        learner.learn(samples_in(stream[1]), torch.optim.LBFGS(model.parameters()))
    assert same_weights(model, before)
    assert learner.classes.episodes == [[0, 1]]
    assert learner.network.owners.unique().tolist() == [0, 1, NEVER]


def test_a_refused_episode_leaves_no_growth_behind():
    x, y = blobs(range(4))
    x[-1, 0] = torch.nan
    stream = benchmark_of(dataset_of(x, y), dataset_of(x, y), [(0, 1), (2, 3)]).train_stream
    strategy = nice_for(mlp(outputs=2), max_growth=3)
    strategy.train(stream[0])
    before, summary = copy.deepcopy(strategy.model), strategy.summary()
    for _ in range(2):
        with pytest.raises(ValueError, match="NaN"):
            strategy.train(stream[1])
    assert same_weights(strategy.model, before)
    assert (repr(strategy.model), strategy.summary()) == (repr(before), summary)


def growing_head():
    return nn.Sequential(nn.Linear(12, 16), nn.BatchNorm1d(16), nn.ReLU(), IncrementalClassifier(16))


@pytest.mark.parametrize("build", [lambda: mlp(outputs=2), growing_head])
@pytest.mark.parametrize("kind", ["fast", "masked", "plugins"])
def test_an_interrupted_episode_that_grew_is_learned_again_as_if_for_the_first_time(build, kind):
    stream, models = blob_benchmark(per_class=12).train_stream, []
    for is_interrupted in (False, True):
        torch.manual_seed(1)
        model, failure = build(), FailOnce()
        strategy = nice_for(model, max_growth=3, fast=kind == "fast", plugins=[failure])
        if kind == "plugins":
            plugins = [failure, AgingPlugin(max_growth=3), ContextPlugin()]
            strategy = Naive(
                model=model,
                optimizer=sgd(model),
                train_mb_size=16,
                train_epochs=6,
                plugins=plugins,
                evaluator=None,
            )
        strategy.train(stream[0])
        if is_interrupted:
            failure.is_armed = True
            with pytest.raises(KeyboardInterrupt):
                strategy.train(stream[1])
        torch.manual_seed(2)
        strategy.train(stream[1])
        models.append(model)
    assert same_weights(*models)


def test_an_episodes_data_is_probed_once(monkeypatch):
    probes, probe = [], Samples._probe
    monkeypatch.setattr(Samples, "_probe", lambda *arguments: probes.append(1) or probe(*arguments))
    nice_for(mlp(), max_growth=2).train(blob_benchmark(per_class=8).train_stream)
    assert len(probes) == 3


def test_the_model_is_plain_between_episodes_and_a_call_in_train_mode_costs_nothing():
    class CallsInTrainMode(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            strategy.model.train()(5 * x)

        def after_training_exp(self, strategy, **kwargs):
            copies.append(copy.deepcopy(strategy.model))
            strategy.model.train()(5 * x)

    benchmark, copies = blob_benchmark(shape=IMAGE, per_class=12), []
    strategy, x = nice_for(cnn(), plugins=[CallsInTrainMode()]), tensors_of(*benchmark.test_stream)[0]
    strategy.train(benchmark.train_stream)
    answers = strategy.predict_proba(x)
    strategy.model.train()(5 * x)
    assert torch.equal(strategy.predict_proba(x), answers)
    for model, classes in zip(copies, strategy.episode_classes, strict=True):
        assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
        assert torch.equal(logits_of(model, x)[:, classes], logits_of(strategy.model, x)[:, classes])
    torch.testing.assert_close(
        torch.jit.script(copy.deepcopy(strategy.model))(x), logits_of(strategy.model, x)
    )


def test_weights_loaded_on_purpose_keep_their_statistics():
    strategy, other = nice_for(cnn()), cnn()
    strategy.train(blob_benchmark(shape=IMAGE, per_class=8).train_stream[0])
    strategy.model.load_state_dict(other.state_dict())
    strategy.summary()
    assert same_weights(strategy.model, other)


def test_an_untrained_learner_or_strategy_gives_no_answer():
    x, strategy = torch.zeros(2, 12), nice_for(mlp())
    for ask in (Learner(mlp(), Context()).scores, strategy.scores, strategy.predict, strategy.predict_proba):
        with pytest.raises(ValueError, match="has not learned anything yet"):
            ask(x)


def test_threads_and_autocast_change_neither_the_answers_nor_the_model():
    backbone = nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Dropout(0.5)).requires_grad_(False)
    benchmark, strategy = blob_benchmark(per_class=12), nice_for(nn.Sequential(backbone, *mlp()))
    strategy.train(benchmark.train_stream)
    x, twin = tensors_of(*benchmark.test_stream)[0], copy.deepcopy(strategy)
    expected = twin.predict_proba(x)
    strategy.model.train()

    def ask(turn):
        with torch.autocast("cpu", enabled=turn % 3 == 0):
            return strategy.predict_proba(x) if turn % 2 else strategy.learner.scores(x).exp()

    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(answer, expected) for answer in pool.map(ask, range(200)))
    assert same_weights(strategy.model, twin.model)
    assert all(module.training for module in strategy.model.modules())


def test_an_episodes_data_and_caches_are_freed_when_it_ends():
    strategy, held = nice_for(mlp()), []

    class Watcher(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            held.append(weakref.ref(strategy.learner.phases.data))

    strategy.plugins.append(Watcher())
    gc.disable()
    try:
        strategy.train(blob_benchmark().train_stream[:2])
        assert held and not any(each() for each in held)
    finally:
        gc.enable()
