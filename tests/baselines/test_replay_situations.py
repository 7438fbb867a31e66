"""What users bring to a replay method's memory; what every method meets is in training/test_situations.py."""

import pytest
import torch
from avalanche.benchmarks import benchmark_with_validation_stream, class_incremental_benchmark
from avalanche.benchmarks.classic import SplitMNIST
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.models import IncrementalClassifier, SimpleMLP
from helpers import benchmark_of, blob_benchmark, blobs, dataset_of, tensors_of, write_mnist
from hypothesis import given, settings
from hypothesis import strategies as st
from replay_helpers import OURS, STOCK, Watch, build, held, mlp, stream_accuracy, trained
from torch import nn

from avalanche_nice import load_checkpoint, save_checkpoint
from avalanche_nice.baselines import AGEM, DER, ER, FDR, XDER, GDumb, ICaRL, Naive, TAMiL

ALL = (*OURS, *STOCK)
# A-GEM only keeps a step from raising the old loss, which does little to tell episodes apart.
REMEMBERING = [method for method in ALL if method is not AGEM]


@pytest.mark.parametrize("method", REMEMBERING)
def test_unequal_episodes_of_sparse_labels_are_remembered_better_than_without_replay(method):
    benchmark = blob_benchmark(((9, 3, 7), (0, 12), (5, 1)))
    replaying, naive = (
        trained(build(each, mlp(14), train_epochs=10), benchmark.train_stream) for each in (method, Naive)
    )
    floor = stream_accuracy(naive, benchmark.test_stream[0])
    # FDR's gradient vanishes on a confidently wrong output, so it can lose one of the three classes for good.
    least = 0.6 if method is FDR else 0.9
    assert stream_accuracy(replaying, benchmark.test_stream[0]) > max(least, floor + 0.3)


@pytest.mark.parametrize("method", ALL)
@settings(max_examples=8)
@given(
    sizes=st.lists(st.integers(1, 3), min_size=1, max_size=4),
    per_class=st.integers(1, 9),
    mem_size=st.integers(1, 40),
    batch=st.integers(1, 12),
)
def test_no_memory_ever_exceeds_its_budget(method, sizes, per_class, mem_size, batch):
    episodes = [part.tolist() for part in torch.arange(sum(sizes)).split(sizes)]
    mem_size = max(mem_size, {ICaRL: sum(sizes), AGEM: len(sizes)}.get(method, 1))
    watches = [Watch("after_training_iteration", held)]
    extra = {"n_experiences": len(sizes)} if method is AGEM else {}
    strategy = build(
        method, mlp(12), mem_size=mem_size, train_mb_size=batch, plugins=watches, lr=0.01, **extra
    )
    for experience in blob_benchmark(episodes, per_class=per_class).train_stream:
        strategy.train(experience)
        assert 0 < held(strategy) <= mem_size
    assert max(watches[0].seen) <= mem_size


MODEL_BYTES = 4 * (12 * 24 + 24 + 24 * 6 + 6)
MODULE_BYTES = 4 * (2 * 24 * 4 + 24 + 4)


@pytest.mark.parametrize(("sample_bytes", "counted"), [(None, 48), (12, 12)])
@pytest.mark.parametrize(
    ("method", "per_entry", "besides"),
    [
        (XDER, 8 + 24, 0),
        (FDR, 8 + 24, 0),
        (TAMiL, 8 + 8, MODEL_BYTES + 2 * 3 * MODULE_BYTES),
        (ER, 8, 0),
        (DER, 8 + 24, 0),
        (GDumb, 8, 0),
        (AGEM, 8, 0),
        (ICaRL, 8, MODEL_BYTES + 6 * 24 * 4),
    ],
)
def test_memory_bytes_count_all_that_is_kept(method, per_entry, besides, sample_bytes, counted):
    strategy = build(method, mem_size=18, sample_bytes=sample_bytes, train_epochs=1)
    assert strategy.memory_bytes == 0
    trained(strategy, blob_benchmark(per_class=8).train_stream)
    assert strategy.memory_bytes == 18 * (counted + per_entry) + besides


@pytest.mark.parametrize("method", ALL)
def test_validation_samples_never_reach_the_memory(method):
    x, y = blobs(range(6))
    order = torch.randperm(len(y))
    data = as_classification_dataset(dataset_of(x[order], y[order]))
    whole = class_incremental_benchmark(
        {"train": data, "test": data}, class_order=range(6), num_experiences=3
    )
    benchmark = benchmark_with_validation_stream(whole, 0.5)
    strategy = trained(build(method, train_epochs=1), benchmark.train_stream)
    stored = strategy.memory["x"] if method in OURS else torch.stack([item[0] for item in strategy.buffer])
    assert torch.cdist(stored, tensors_of(*benchmark.valid_stream)[0]).min() > 0.1


@pytest.mark.parametrize("method", OURS)
def test_batch_norm_survives_a_batch_and_a_memory_of_one(method):
    benchmark = blob_benchmark(per_class=5)
    strategy = build(method, mlp(6, 12, nn.BatchNorm1d(24)), mem_size=1, train_mb_size=9)
    trained(strategy, benchmark.train_stream).model.eval()
    assert strategy.scores(torch.randn(3, 12)).isfinite().all()


@pytest.mark.parametrize(("method", "mem_size"), [(AGEM, 3), (GDumb, 1)])
def test_batch_norm_survives_a_single_stored_sample(method, mem_size):
    strategy = build(method, mlp(6, 12, nn.BatchNorm1d(24)), mem_size=mem_size)
    assert held(trained(strategy, blob_benchmark().train_stream)) == mem_size


@pytest.mark.parametrize("method", OURS)
def test_it_learns_stock_split_mnist_with_simple_mlp(method, tmp_path):
    write_mnist(tmp_path)
    benchmark = SplitMNIST(5, seed=1, dataset_root=tmp_path)
    strategy = build(method, SimpleMLP(hidden_size=64), lr=0.01, mem_size=100, train_epochs=4)
    # Without replay, only the last fifth of the classes would be left.
    assert stream_accuracy(trained(strategy, benchmark.train_stream), benchmark.test_stream) > 0.6


@pytest.mark.parametrize("method", OURS)
def test_token_inputs_stay_integers(method):
    labels = torch.arange(6).repeat(16)
    data = dataset_of(labels.view(-1, 1).expand(-1, 3), labels)
    benchmark = benchmark_of(data, data, ((0, 1), (2, 3), (4, 5)))
    strategy = trained(build(method, nn.Sequential(nn.Embedding(6, 4), mlp())), benchmark.train_stream)
    assert strategy.memory["x"].dtype == torch.long


@pytest.mark.parametrize("method", [TAMiL, ICaRL])
def test_a_model_without_a_last_linear_layer_is_refused(method):
    model = nn.Sequential(nn.Conv1d(1, 6, 12), nn.Flatten())
    with pytest.raises(ValueError, match=r"must end in a torch\.nn\.Linear"):
        build(method, model).train(blob_benchmark(shape=(1, 12)).train_stream[0])


@pytest.mark.parametrize("method", OURS)
def test_a_growing_classifier_is_refused(method):
    with pytest.raises(ValueError, match="one output for every class from the start"):
        build(method, IncrementalClassifier(12))


def test_der_refuses_a_classifier_once_it_grows():
    stream = blob_benchmark().train_stream
    assert held(trained(build(DER, IncrementalClassifier(12, 6, masking=False)), stream)) == 20
    with pytest.raises(ValueError, match="grew from 2 to 4"):
        trained(build(DER, IncrementalClassifier(12)), stream)


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        *((method, "mem_size", 0) for method in ALL),
        (FDR, "alpha", float("nan")),
        (FDR, "batch_size_mem", 0),
        (ER, "sample_bytes", 0.5),
        (ER, "train_mb_size", 0),
        (XDER, "n_views", 1),
        (XDER, "temperature", 0),
        (XDER, "future_blocks", [[2, 3], [3, 4]]),
        (TAMiL, "code_dim", 0),
        (DER, "beta", -1),
        (DER, "batch_size_mem", 0),
        (AGEM, "sample_size", 0),
        (GDumb, "cutmix_alpha", 0),
        (AGEM, "mem_size", 2),
    ],
)
def test_an_impossible_setting_is_named(method, name, value):
    with pytest.raises(ValueError, match=f"{name}="):
        build(method, **{name: value})


@pytest.mark.parametrize("method", ALL)
def test_a_misspelt_setting_is_refused(method):
    with pytest.raises(TypeError, match="alfa"):
        build(method, alfa=1)


def state_of(strategy):
    state = strategy.state_dict()
    networks = state["networks"] if isinstance(strategy, TAMiL) else {}
    tensors = [networks.get("teacher"), networks.get("attention"), state["memory"], state["generator"]]
    return [strategy.model.state_dict(), *tensors]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("method", OURS)
def test_a_resumed_run_equals_an_unbroken_one(method, kind, tmp_path):
    def fresh():
        model = mlp(6, 12, nn.BatchNorm1d(24), nn.Dropout(0.2))
        groups = [{"params": model[-1].parameters()}, {"params": model[:-1].parameters(), "lr": 0.02}]
        options = {"momentum": 0.9} if kind is torch.optim.SGD else {}
        return build(method, model, optimizer=kind(groups, 0.01, **options))

    stream = blob_benchmark(shape=(1, 3, 4)).train_stream
    unbroken, resumed = trained(fresh(), stream[:2]), trained(fresh(), stream[:1])
    save_checkpoint(unbroken, tmp_path / "saved.pt")
    unbroken.train(stream[2])
    load_checkpoint(resumed, tmp_path / "saved.pt")
    resumed.train(stream[2])
    torch.testing.assert_close(state_of(resumed), state_of(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("method", "setting", "cause"),
    [(FDR, {"mem_size": 5}, "more than mem_size=5"), (TAMiL, {"code_dim": 9}, "code_dim=4, not 9")],
)
def test_a_checkpoint_that_does_not_fit_is_refused(method, setting, cause, tmp_path):
    save_checkpoint(trained(build(method), blob_benchmark().train_stream[:1]), tmp_path / "saved.pt")
    strategy = build(method, **setting)
    with pytest.raises(ValueError, match=cause):
        load_checkpoint(strategy, tmp_path / "saved.pt")
    assert strategy.memory_bytes == 0


@pytest.mark.parametrize("method", OURS)
def test_a_diverging_episode_is_undone_with_its_memory_and_can_be_repeated(method):
    stream = blob_benchmark().train_stream
    strategy = trained(build(method), stream[:1])
    before = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, state_of(strategy))
    strategy.plugins.insert(0, Watch("before_backward", lambda s: s.loss.mul_(float("nan"))))
    with pytest.raises(ValueError, match="episode 2"):
        strategy.train(stream[1])
    torch.testing.assert_close(state_of(strategy), before, rtol=0, atol=0)
    del strategy.plugins[0]
    assert len(trained(strategy, stream[1:]).episode_classes) == 3


@pytest.mark.parametrize("method", (*STOCK, Naive))
def test_a_diverging_baseline_stops_and_names_the_episode(method):
    poison = Watch("before_backward", lambda s: s.loss.mul_(float("nan")))
    with pytest.raises(ValueError, match="episode 1"):
        build(method, plugins=[poison]).train(blob_benchmark().train_stream[0])


@pytest.mark.gpu
@pytest.mark.parametrize("method", ALL)
def test_on_a_gpu_it_learns_and_no_step_waits_for_the_device(method):
    plugins = [
        Watch("before_training_iteration", lambda _: torch.cuda.set_sync_debug_mode("error")),
        Watch("after_training_iteration", lambda _: torch.cuda.set_sync_debug_mode("default")),
    ]
    benchmark = blob_benchmark(shape=(1, 3, 4))
    extra = {"cutmix_alpha": 1.0} if method is GDumb else {}
    strategy = build(method, device="cuda", train_epochs=10, plugins=plugins, **extra)
    strategy.eval(benchmark.test_stream)
    try:
        trained(strategy, benchmark.train_stream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stream_accuracy(strategy, benchmark.test_stream) > (0.3 if method is AGEM else 0.6)
