"""A replayed step must do what the same step does in Python."""

import warnings

import pytest
import torch
from architectures import mlp
from avalanche.core import SupervisedPlugin
from helpers import blob_benchmark, nice_for
from simulated_device import state
from simulation import SIM, also_on_a_gpu, simulated
from torch import nn

from avalanche_nice.training.graphs import GraphedStep


class Counted:
    """The step of loss = weight . x, with `extra` in it. A replay does not add to `calls`."""

    def __init__(self, model, extra=None):
        self.weight, self.extra, self.calls = model.weight, extra, 0
        self.step = GraphedStep(self.gradients, [self.weight], model)

    def gradients(self, x):
        self.calls += 1
        loss = (self.weight * x).sum()
        if self.extra:
            self.extra(loss)
        loss.backward()
        return (loss.detach(),)

    def check(self, lengths=(3,) * 6):
        losses = []
        for value, length in enumerate(lengths):
            losses += self.step(torch.full((length,), float(value), device=self.weight.device))
            assert self.weight.grad.tolist() == [value] * 3
        assert [loss.item() for loss in losses] == [3 * value for value in range(len(lengths))]


def three_ones(device):
    return nn.RMSNorm(3, device=device)


@also_on_a_gpu
@simulated
def test_replays_give_results_that_can_be_kept_and_other_shapes_run_between_them(device):
    counted = Counted(three_ones(device))
    counted.check([3, 3, 3, 3, 1, 3, 3])
    # Two to warm up, the capture, and the other shape.
    assert counted.calls == 4


@also_on_a_gpu
@simulated
def test_a_step_that_waits_for_the_device_is_reported_and_tried_once_for_a_model(device):
    model = three_ones(device)
    phases = [Counted(model, extra=torch.Tensor.item) for _ in range(3)]
    with pytest.warns(UserWarning, match="without a CUDA graph") as caught:
        for phase in phases:
            phase.check()
    assert len(caught) == 1 and state.broken_captures == 0
    assert [phase.calls for phase in phases] == [7, 6, 6]
    other = Counted(three_ones(device))
    other.check()
    assert other.calls == 3


@also_on_a_gpu
@simulated
def test_a_capture_that_is_given_up_names_the_first_cause_and_leaves_the_device_usable(device):
    def unannounced_copy(loss):
        torch.ones(1).to(loss.device, non_blocking=True)

    with pytest.warns(UserWarning, match="without a CUDA graph(?!.*previous error)"):
        Counted(three_ones(device), extra=unannounced_copy).check()
    assert device != SIM or state.broken_captures == 1
    assert torch.rand(1, device=device).item() < 1


class Meddler(SupervisedPlugin):
    """Keeps each epoch's results, and calls `change` with the number of the step that has ended."""

    def __init__(self, change):
        super().__init__()
        self.kept, self.steps = [], 0
        if change:
            self.change, self.after_training_iteration = change, self.after_step

    def after_step(self, strategy, **kwargs):
        self.steps += 1
        self.change(self.steps)

    def after_training_epoch(self, strategy, **kwargs):
        self.kept += [strategy.loss, strategy.mb_output]


def assert_nice_learns_as_on_the_cpu(device, meddling):
    """`meddling(device)` gives a criterion, and what changes it after each step."""
    outcomes = []
    for place in ("cpu", device):
        torch.manual_seed(0)
        criterion, change = meddling(place)
        plugin = Meddler(change)
        strategy = nice_for(mlp(), device=place, criterion=criterion, plugins=[plugin], train_mb_size=8)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*CUDA graph")
            strategy.train(blob_benchmark().train_stream[0])
        outcomes.append([*plugin.kept, *strategy.model.parameters()])
    torch.testing.assert_close(outcomes[1], outcomes[0], check_device=False, atol=1e-4, rtol=1e-4)


@also_on_a_gpu
@simulated
def test_a_plugin_can_keep_the_loss_and_the_output_of_each_epoch(device):
    assert_nice_learns_as_on_the_cpu(device, lambda _: (None, None))
    assert device != SIM or state.replays > 0


@pytest.mark.parametrize(
    ("name", "value"),
    [("ignore_index", 1), ("label_smoothing", 0.5), ("reduction", "sum"), ("weight", torch.arange(1.0, 7))],
)
@also_on_a_gpu
@simulated
def test_a_change_to_the_criterion_holds_from_the_next_step(device, name, value):
    def meddling(place):
        criterion = nn.CrossEntropyLoss()

        def change(step):
            if step == 15:
                setattr(criterion, name, value.to(place) if name == "weight" else value)

        return criterion, change

    assert_nice_learns_as_on_the_cpu(device, meddling)
    assert device != SIM or state.replays > 0


@also_on_a_gpu
@simulated
def test_a_criterion_of_ones_own_is_called_at_every_step(device):
    def meddling(place):
        calls = []

        def fading(output, labels):
            calls.append(None)
            return nn.functional.cross_entropy(output, labels) / len(calls)

        return fading, None

    assert_nice_learns_as_on_the_cpu(device, meddling)
