import copy

import pytest
import torch
from architectures import IMAGE, ZOO, cnn, mlp
from helpers import accuracy, blob_benchmark, nice_for, tensors_of, train_checking_old_logits
from torch import nn

from avalanche_nice import load_checkpoint, save_checkpoint
from avalanche_nice.training.graphs import GraphedStep

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ZOO)
def test_graphed_and_masked_steps_agree_and_forget_nothing(name):
    build, shape = ZOO[name]
    model, twins = build().double(), []
    for fast in (True, False):
        torch.manual_seed(1)
        twins.append(copy.deepcopy(model))
        # 90 samples leave a short last batch, which runs outside the graph.
        benchmark = blob_benchmark(shape=shape, per_class=45)
        train_checking_old_logits(nice_for(twins[-1], fast=fast, device="cuda"), benchmark)
    torch.testing.assert_close(list(twins[0].parameters()), list(twins[1].parameters()), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("waits", [False, True])
def test_a_step_is_captured_unless_it_waits_for_the_gpu(waits):
    weight = nn.Parameter(torch.ones(3, device="cuda"))

    def gradients(x):
        loss = (weight * x).sum() * (float(x[0] > -1) if waits else 1.0)
        loss.backward()
        return (loss.detach(),)

    step = GraphedStep(gradients, [weight])
    for value in range(6):
        (loss,) = step(torch.full((3,), float(value), device="cuda"))
        assert (loss.item(), weight.grad.tolist()) == (3 * value, [value] * 3)
    assert step.is_captured != waits


def test_a_step_whose_capture_fails_runs_eagerly():
    def criterion(output, labels):
        if torch.cuda.is_current_stream_capturing():
            output.sum().item()
        return nn.functional.cross_entropy(output, labels)

    benchmark, strategy = blob_benchmark(), nice_for(mlp(dropout=0.1), device="cuda", criterion=criterion)
    train_checking_old_logits(strategy, benchmark)
    assert accuracy(strategy, benchmark.test_stream) > 0.9


def test_augmented_data_growth_and_a_checkpoint_that_moves_to_the_cpu(tmp_path):
    benchmark = blob_benchmark(shape=IMAGE, train_transform=lambda x: x + 0.1 * torch.randn_like(x))
    strategy = nice_for(cnn(), device="cuda", max_growth=2)
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.test_stream)
    save_checkpoint(strategy, tmp_path / "nice.pt")
    x, y = tensors_of(*benchmark.test_stream)
    for device in ("cpu", "cuda"):
        loaded = nice_for(cnn(), device=device, max_growth=2)
        load_checkpoint(loaded, tmp_path / "nice.pt")
        assert (loaded.predict(x) == y).float().mean() > 0.9
    assert (strategy.export()(x).argmax(1) == y).float().mean() > 0.9
