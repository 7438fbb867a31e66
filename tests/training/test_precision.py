import pytest
import torch
from architectures import ZOO
from five_strategies import SETTINGS, STOCK_SETTINGS, build
from helpers import (
    accuracy,
    accuracy_given_episode,
    blob_benchmark,
    nice_for,
    same_weights,
    tensors_of,
    train_checking_old_logits,
)
from torch.overrides import TorchFunctionMode


class Products(TorchFunctionMode):
    """The types of the linear layers' results, with and without gradients."""

    def __init__(self):
        super().__init__()
        self.types = {False: set(), True: set()}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.nn.functional.linear:
            self.types[result.requires_grad].add(result.dtype)
        return result


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in SETTINGS), ("NICE", {"fast": False})])
def test_training_runs_in_bfloat16_and_the_answer_in_float32(name, options):
    benchmark = blob_benchmark(((0, 1), (2, 3)), per_class=24)
    low, full = (build(name, precision=each, **options) for each in ("bfloat16", "float32"))
    with Products() as training:
        low.train(benchmark.train_stream)
    full.train(benchmark.train_stream)
    assert training.types[True] == {torch.bfloat16} and not same_weights(low.model, full.model)
    assert all(weight.dtype == torch.float32 for weight in low.model.parameters())
    with Products() as answering:
        assert accuracy(low, benchmark.test_stream) >= accuracy(full, benchmark.test_stream) - 0.1
    assert answering.types[False] == {torch.float32}
    assert low.scores(tensors_of(*benchmark.test_stream)[0]).dtype == torch.float32


@pytest.mark.parametrize("name", STOCK_SETTINGS)
def test_avalanches_methods_train_in_bfloat16_and_are_scored_in_float32(name):
    benchmark = blob_benchmark(per_class=16)
    strategy = build(name, precision="bfloat16", train_epochs=1)
    with Products() as training:
        strategy.train(benchmark.train_stream[:2])
    with Products() as scoring:
        strategy.eval(benchmark.test_stream[0])
    assert training.types[True] == {torch.bfloat16} and scoring.types[False] == {torch.float32}


@pytest.mark.parametrize("cache_bytes", [0, 2**30])
@pytest.mark.parametrize("name", ZOO)
def test_in_bfloat16_the_fast_path_learns_and_forgets_nothing(name, cache_bytes):
    make_model, shape = ZOO[name]
    strategy = nice_for(make_model(), precision="bfloat16", activation_fraction=0.8, cache_bytes=cache_bytes)
    benchmark = blob_benchmark(((0, 1), (2, 3)), shape=shape)
    train_checking_old_logits(strategy, benchmark)
    assert strategy.masked_step_reason is None
    assert accuracy_given_episode(strategy, benchmark) >= 0.9


def test_class_records_do_not_depend_on_the_precision():
    """A frozen backbone under a bare head is all that they read."""
    benchmark, results = blob_benchmark(), []
    for precision in ("float32", "bfloat16"):
        torch.manual_seed(1)
        model = torch.nn.Sequential(torch.nn.Linear(12, 16).requires_grad_(False), torch.nn.Linear(16, 6))
        strategy = nice_for(model, precision=precision)
        strategy.train(benchmark.train_stream)
        results.append(strategy.score_samples(tensors_of(*benchmark.test_stream)[0]))
    assert torch.equal(*results)


@pytest.mark.parametrize("name", SETTINGS)
def test_another_precision_is_refused(name):
    with pytest.raises(ValueError, match="precision='float16' is not supported"):
        build(name, precision="float16")
