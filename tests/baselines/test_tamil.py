import copy
import pickle

import pytest
import torch
from avalanche.training.plugins import EarlyStoppingPlugin
from helpers import blob_benchmark, tensors_of
from replay_helpers import Watch, build, identity, mlp, stream_of, trained
from torch import nn

from avalanche_nice.baselines import TAMiL
from avalanche_nice.baselines.ours import tamil
from avalanche_nice.baselines.ours.attention import discrepancy, route

ENTRIES = torch.tensor([[2.0, 0], [0.5, 1]])


def set_worked_example(strategy):
    for network, scale in ((strategy.student, 1), (strategy.teacher, 0.5)):
        state = {name: torch.zeros_like(weight) for name, weight in network.state_dict().items()}
        state["model.weight"] = scale * torch.eye(2)
        for episode, sign in enumerate([1, -1][: len(network.attention)]):
            state[f"attention.encoders.{episode}.weight"] = torch.ones(1, 2)
            state[f"attention.decoders.{episode}.weight"] = sign * torch.tensor([[1.0], [-1]])
        network.load_state_dict(state)
    zeros = torch.zeros(2, dtype=torch.long)
    strategy.memory.load_state_dict({"x": ENTRIES, "y": zeros, "episode": zeros})


def worked_step(**settings):
    """One step of the example that the authors' code computed."""
    watch = Watch("before_backward", lambda strategy: strategy.loss.item())
    plugins = [Watch("before_training_exp", set_worked_example), watch]
    settings = {"beta": 0.5} | settings
    strategy = build(TAMiL, identity(2), lr=0, code_dim=1, train_epochs=1, plugins=plugins, **settings)
    strategy._offer_batch = strategy._move_teacher = lambda *_: None
    trained(strategy, stream_of([[2, 0], [1, 2]], [0, 1], [(0,), (1,)]))
    return strategy, watch.seen[-1]


@pytest.mark.parametrize(
    ("settings", "total"),
    [
        ({}, 0.412941),
        ({"discrepancy_weight": 0}, 0.412941 + 0.084803),
        ({"alpha": 0}, 0.412941 - 0.032905),
        ({"beta": 0}, 0.412941 - 0.319848),
    ],
)
def test_a_step_gives_the_reference_loss(settings, total):
    assert worked_step(**settings)[1] == pytest.approx(total, abs=1e-5)


@pytest.mark.parametrize(("use_teacher", "scale"), [(False, 1), (True, 0.5)])
def test_scores_are_routed_without_an_episode_label(use_teacher, scale):
    strategy, _ = worked_step(use_teacher=use_teacher)
    expected = scale * torch.tensor([[1.761594, 0], [0.091213, 0.817574]])
    torch.testing.assert_close(strategy.scores(ENTRIES), expected)


def test_a_tie_goes_to_the_earlier_module():
    assert route(torch.ones(3, 2, 4), torch.zeros(2, 4)).tolist() == [0, 0]


def test_the_discrepancy_moves_only_the_newest_module():
    gates = torch.rand(3, 5, 4, requires_grad=True)
    discrepancy(gates).backward()
    assert (gates.grad[:2] == 0).all() and (gates.grad[2] != 0).any()


def test_the_teacher_is_a_running_mean_of_the_student(monkeypatch):
    monkeypatch.setattr(tamil, "TEACHER_UPDATE_RATE", 1)
    watch = Watch("after_update", lambda strategy: strategy.model[1].weight.detach().clone())
    strategy = build(TAMiL, plugins=[watch])
    start = strategy.model[1].weight.detach().clone()
    strategy.train(blob_benchmark().train_stream[0])
    torch.testing.assert_close(strategy.teacher.model[1].weight, torch.stack([start, *watch.seen]).mean(0))


def test_the_teacher_moves_in_one_step_of_twenty_and_gathers_its_own_statistics():
    watch = Watch("after_update", lambda strategy: strategy.teacher.model[1].weight.sum().item())
    strategy = build(TAMiL, mlp(6, 12, nn.BatchNorm1d(24)), train_epochs=80, plugins=[watch])
    strategy.train(blob_benchmark().train_stream[0])
    assert len(set(watch.seen)) == pytest.approx(400 / 20, abs=10)
    assert strategy.teacher.model[2].num_batches_tracked == 399


@pytest.mark.filterwarnings("ignore:Metric Top1_Acc_Stream")
@pytest.mark.parametrize("use_teacher", [False, True])
def test_early_stopping_takes_the_modules_and_the_teacher_back_too(use_teacher, monkeypatch):
    monkeypatch.setattr(tamil, "TEACHER_UPDATE_RATE", 1)
    benchmark, stopper = blob_benchmark(), EarlyStoppingPlugin(3, "test_stream")
    x, _ = tensors_of(benchmark.test_stream[0])
    watch = Watch("before_training_epoch", lambda strategy: strategy.scores(x))
    strategy = build(TAMiL, train_epochs=20, eval_every=1, use_teacher=use_teacher, plugins=[watch, stopper])
    strategy.train(benchmark.train_stream[0], eval_streams=[benchmark.test_stream[:1]])
    assert not torch.equal(watch.seen[-1], watch.seen[stopper.best_step])
    assert torch.equal(strategy.scores(x), watch.seen[stopper.best_step])


def test_any_plugin_that_restores_weights_takes_the_modules_back_and_a_copy_of_the_model_does_not():
    stream = blob_benchmark().train_stream
    x, _ = tensors_of(stream[1])
    saved = Watch("after_training_epoch", lambda s: (copy.deepcopy(s.model.state_dict()), s.scores(x)))

    def go_back(strategy):
        now, (weights, _) = strategy.scores(x), saved.seen[2]
        pickle.loads(pickle.dumps(strategy.model)).load_state_dict(weights)
        copy.deepcopy(strategy.model).load_state_dict(weights)
        assert torch.equal(strategy.scores(x), now)
        strategy.model.load_state_dict(saved.seen[0][0])  # Episode 1 had one module fewer.
        strategy.model.load_state_dict(weights)

    strategy = trained(build(TAMiL, plugins=[saved]), stream[:1])
    strategy.plugins.append(Watch("after_training_exp", go_back))
    strategy.train(stream[1])
    assert torch.equal(strategy.scores(x), saved.seen[2][1])
    assert b"avalanche_nice" not in pickle.dumps(strategy.model)


def test_replay_begins_at_the_second_step_and_earlier_modules_keep_learning():
    stream, watch = blob_benchmark().train_stream, Watch("before_forward", lambda s: len(s.memory))
    strategy = trained(build(TAMiL, plugins=[watch]), stream[:1])
    assert watch.seen[:3] == [0, 16, 20]
    before = copy.deepcopy(strategy.student.attention.decoders[0].bias)
    strategy.train(stream[1])
    assert not torch.equal(before, strategy.student.attention.decoders[0].bias)


def test_the_model_is_left_an_ordinary_one():
    benchmark = blob_benchmark()
    strategy, fresh = trained(build(TAMiL), benchmark.train_stream), mlp()
    fresh.load_state_dict(strategy.model.state_dict())
    x, _ = tensors_of(*benchmark.test_stream)
    assert torch.equal(fresh(x), strategy.model(x))


def test_the_head_is_the_last_layer_run_not_the_last_defined():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = nn.Linear(7, 6), nn.Linear(12, 7)

        def forward(self, x):
            return self.head(self.body(x).relu())

    strategy = trained(build(TAMiL, HeadFirst()), blob_benchmark().train_stream[:1])
    assert strategy.student.head is strategy.model.head
