"""Each way in which Avalanche's defaults would weaken a baseline or give it more memory."""

import copy
import gc

import avalanche.training as stock
import numpy as np
import pytest
import torch
from avalanche.training.losses import ICaRLLossPlugin
from avalanche.training.plugins import EarlyStoppingPlugin
from helpers import blob_benchmark, same_weights, tensors_of
from replay_helpers import STOCK, Watch, build, held, inputs_seen_by, mlp, stream_accuracy, stream_of, trained
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize

from avalanche_nice import save_checkpoint
from avalanche_nice.baselines import AGEM, DER, ER, GDumb, ICaRL, Naive
from avalanche_nice.baselines.stock.agem import project
from avalanche_nice.baselines.stock.gdumb import cutmix, restarting_rate
from avalanche_nice.baselines.stock.icarl import herd


def with_avalanche(method, model, **settings):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    settings |= {"criterion": nn.CrossEntropyLoss(), "train_mb_size": 16, "train_epochs": 2}
    return method(model=model, optimizer=optimizer, evaluator=None, **settings)


def test_naive_learns_the_same_weights_as_avalanche():
    stream, ours = blob_benchmark().train_stream, build(Naive)
    theirs = with_avalanche(stock.Naive, copy.deepcopy(ours.model))
    for strategy in (ours, theirs):
        torch.manual_seed(1)
        trained(strategy, stream)
    assert same_weights(ours.model, theirs.model)


@pytest.mark.parametrize(
    ("method", "original", "settings"),
    [
        (ER, stock.Replay, {"mem_size": 48}),
        (DER, stock.DER, {"mem_size": 48, "batch_size_mem": 16, "alpha": 0.2, "beta": 0}),
        (AGEM, stock.AGEM, {"patterns_per_exp": 16, "sample_size": 16}),
    ],
)
def test_where_chance_plays_no_part_replay_learns_the_same_weights_as_avalanche(method, original, settings):
    # An episode is one batch and the memory holds all of it, so each draw is the whole first episode.
    stream, ours = blob_benchmark(per_class=8).train_stream[:2], build(method, mem_size=48)
    theirs = trained(with_avalanche(original, copy.deepcopy(ours.model), **settings), stream)
    torch.testing.assert_close(trained(ours, stream).model.state_dict(), theirs.model.state_dict())


@pytest.mark.parametrize("method", STOCK)
def test_the_callers_plugin_list_is_left_alone(method):
    plugins = [Watch("after_update", id)]
    build(method, plugins=plugins)
    assert len(plugins) == 1


@pytest.mark.parametrize(("mem_size", "replayed"), [(10, 10), (20, 16)])
@pytest.mark.parametrize("method", [ER, DER])
def test_every_step_replays_a_full_draw_even_from_less_than_a_batch(method, mem_size, replayed):
    watch = Watch("after_forward", lambda strategy: int((strategy.mb_y < 2).sum()))
    trained(build(method, mem_size=mem_size, plugins=[watch]), blob_benchmark().train_stream[:2])
    assert watch.seen[10:] == [replayed] * 10


@pytest.mark.parametrize("settings", [{}, {"criterion": nn.CrossEntropyLoss(label_smoothing=0.3)}])
def test_der_replays_the_stored_logits_and_no_labels(settings):
    stream, criterion = blob_benchmark().train_stream, settings.get("criterion", cross_entropy)
    strategy = trained(build(DER, mem_size=10, **settings), stream[:1])
    teacher = copy.deepcopy(strategy.model)

    def loss_error(s):
        replay = mse_loss(s.mb_output[:10], teacher(s.mb_x[:10]))
        return (s.loss - criterion(s.mb_output[10:], s.mb_y[10:]) - 0.2 * replay).abs().item()

    strategy.plugins.append(watch := Watch("before_backward", loss_error))
    strategy.train(stream[1])
    assert max(watch.seen) < 1e-5


def test_der_keeps_the_logits_of_its_entries_alone():
    strategy = trained(build(DER, mlp(37), mem_size=6), blob_benchmark().train_stream)
    gc.collect()
    rows = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (37,)]
    # Beside the six entries, only the gradient and the momentum of the head's bias have this shape.
    assert held(strategy) == 6 <= sum(row.untyped_storage().nbytes() for row in rows) / (4 * 37) <= 8


@pytest.mark.parametrize(
    ("method", "setting", "sizes"), [(DER, "batch_size_mem", [20]), (AGEM, "sample_size", [4, 16])]
)
def test_avalanches_keyword_for_the_size_of_a_draw_takes_effect(method, setting, sizes):
    stream, strategy = blob_benchmark().train_stream, build(method, **{setting: 4})
    seen = inputs_seen_by(trained(strategy, stream[:1]).model)
    strategy.train(stream[1])
    assert [len(x) for x in seen] == sizes * 10


@pytest.mark.parametrize("method", STOCK)
def test_a_checkpoint_that_would_lose_the_memory_is_refused(method, tmp_path):
    with pytest.raises(ValueError, match=r"remembers in .* would be lost"):
        save_checkpoint(trained(build(method), blob_benchmark().train_stream[:1]), tmp_path / "saved.pt")
    assert not list(tmp_path.iterdir())


def test_agem_shares_the_total_memory_and_refuses_an_extra_episode():
    stream = blob_benchmark().train_stream
    strategy = trained(build(AGEM, mem_size=11, n_experiences=2), stream[:2])
    assert held(strategy) == 10
    with pytest.raises(ValueError, match="n_experiences=2"):
        strategy.train(stream[2])


def test_agem_replays_with_a_batch_smaller_than_the_number_of_episodes():
    strategy = build(AGEM, train_mb_size=1, train_epochs=1)
    seen = inputs_seen_by(strategy.model)
    trained(strategy, blob_benchmark(per_class=2).train_stream)
    assert len(seen) == 4 + 8 + 8


@pytest.mark.parametrize(("reference", "expected"), [([-2, 0], [0, 3]), ([2, 0], [1, 3]), ([0, 0], [1, 3])])
def test_agem_removes_only_the_opposing_part_of_a_gradient(reference, expected):
    assert project(torch.tensor([1.0, 3]), torch.tensor(reference).float()).tolist() == expected


def test_gdumb_follows_the_schedule_in_every_episode():
    watch = Watch("before_training_epoch", lambda strategy: strategy.optimizer.param_groups[0]["lr"])
    trained(build(GDumb, train_epochs=8, min_lr=0.005, plugins=[watch]), blob_benchmark().train_stream[:2])
    rates = [0.005, 0.05, 0.05, 0.0275, 0.05, 0.043410, 0.0275, 0.011590]
    assert watch.seen == pytest.approx(rates * 2, abs=1e-6)
    assert restarting_rate(499, 0.05, 0.005) == pytest.approx(0.005, abs=3e-4)


def test_gdumb_restarts_the_users_model_without_momentum_on_the_memory_alone():
    model = mlp()
    start = copy.deepcopy(model)
    watch = Watch(
        "before_training_exp",
        lambda s: (same_weights(model, start), len(s.optimizer.state), len(s.adapted_dataset)),
    )
    strategy = trained(build(GDumb, model, plugins=[watch]), blob_benchmark().train_stream)
    assert watch.seen == [(True, 0, 20)] * 3
    assert strategy.model is model and not same_weights(model, start)


def test_each_group_of_gdumb_keeps_a_range_of_its_own():
    model, watch = mlp(), Watch("before_forward", lambda s: [each["lr"] for each in s.optimizer.param_groups])
    rates = {model[1].weight: 0, model[1].bias: 0.001, model[3].weight: 0.05, model[3].bias: 0.05}
    optimizer = torch.optim.SGD([{"params": [weight], "lr": lr} for weight, lr in rates.items()])
    strategy = build(GDumb, model, optimizer=optimizer, train_epochs=4, min_lr=0.005, plugins=[watch])
    strategy.train(blob_benchmark().train_stream[0])
    assert watch.seen[-1] == pytest.approx([0, 0.001, 0.0275, 0.0275])


@pytest.mark.parametrize("shape", [(8, 3, 10, 12), (8, 10, 12), (2, 2, 3, 10, 12)])
def test_cutmix_reports_the_share_of_pixels_it_left(shape):
    own, shares = torch.arange(float(shape[0])), set()
    x = own.view(-1, *[1] * (len(shape) - 1)).expand(shape)
    for _ in range(20):
        mixed, share = cutmix(x, 1.0)
        shares.add(share)
        assert mixed.shape == shape
        torch.testing.assert_close(mixed.flatten(1).mean(1), share * own + (1 - share) * own.roll(1))
    assert len(shares) > 5


def test_gdumb_mixes_half_of_the_batches_and_blends_their_losses():
    def look(s):
        donors, share = s._mix or (s.mb_y, 1)
        targets = share * torch.eye(6)[s.mb_y] + (1 - share) * torch.eye(6)[donors]
        assert s.loss.item() == pytest.approx(cross_entropy(s.mb_output, targets).item(), abs=1e-5)
        # Every pixel holds its image's label.
        torch.testing.assert_close(s.mb_x.mean((1, 2, 3)), targets[:, 1])
        return s._mix is not None

    watch = Watch("before_backward", look)
    strategy = build(GDumb, mlp(6, 36), cutmix_alpha=1.0, train_epochs=100, plugins=[watch])
    labels = [0, 1] * 20
    strategy.train(stream_of([[[[label] * 6] * 6] for label in labels], labels, [(0, 1)])[0])
    assert np.mean(watch.seen) == pytest.approx(0.5, abs=0.1)
    with pytest.raises(ValueError, match="cutmix_alpha=None"):
        build(GDumb, cutmix_alpha=1.0).train(blob_benchmark().train_stream[0])


def test_icarl_rounds_its_quota_down():
    assert held(trained(build(ICaRL, mem_size=20), blob_benchmark().train_stream)) == 18


def test_icarl_refuses_a_memory_without_room_for_every_class():
    with pytest.raises(ValueError, match="mem_size=3 is too small for the 4 classes"):
        trained(build(ICaRL, mem_size=3), blob_benchmark().train_stream)


def test_herding_is_the_papers_greedy_choice_and_fills_a_large_quota():
    features = normalize(torch.rand(1300, 8, dtype=torch.double))
    chosen = herd(features, 1200)
    assert len(chosen.unique()) == 1200
    for count in range(20):
        gaps = (features.mean(0) - (features[chosen[:count]].sum(0) + features) / (count + 1)).norm(dim=1)
        assert gaps.index_fill(0, chosen[:count], 9).argmin() == chosen[count]


def test_icarl_keeps_the_herded_rows():
    experience, model = blob_benchmark().train_stream[0], mlp()
    strategy, (x, y) = trained(build(ICaRL, model, mem_size=6), [experience]), tensors_of(experience)
    expected = [x[y == label][herd(normalize(model[:-1](x[y == label])).detach(), 3)] for label in (0, 1)]
    assert torch.equal(torch.stack([item[0] for item in strategy.buffer]), torch.cat(expected))


@pytest.mark.parametrize("peval_mode", ["epoch", "iteration"])
def test_icarl_scores_new_classes_in_mid_episode_so_that_early_stopping_can_judge(peval_mode):
    benchmark, stopper = blob_benchmark(), EarlyStoppingPlugin(2, "test_stream", peval_mode=peval_mode)
    strategy = build(ICaRL, train_epochs=6, eval_every=1, peval_mode=peval_mode, plugins=[stopper])
    for experience, validation in zip(benchmark.train_stream, benchmark.test_stream, strict=True):
        with pytest.warns(UserWarning, match="not computed yet"):
            strategy.train(experience, eval_streams=[[validation]])
        assert stopper.best_val > 0.9
    assert stream_accuracy(strategy, benchmark.test_stream) > 0.9


def test_icarl_scores_with_its_exemplars_after_an_episode_ends_or_is_refused():
    benchmark, watch = blob_benchmark(), Watch("after_eval_forward", lambda strategy: strategy.mb_output)
    strategy, first = build(ICaRL, eval_every=1, plugins=[watch]), benchmark.test_stream[0]
    strategy.train(benchmark.train_stream[0], eval_streams=[[first]])
    last_in_training = watch.seen[-1][:, :2]
    with pytest.raises(ValueError, match="Label 9"):
        strategy.train(blob_benchmark(((2, 9),)).train_stream[0], eval_streams=[[first]])
    strategy.eval(first)
    torch.testing.assert_close(watch.seen[-1][:, :2], last_in_training)
    assert (watch.seen[-1][:, 2:] < -2).all()


def test_icarl_distils_from_a_teacher_in_eval_mode_with_avalanches_loss():
    stream, model = blob_benchmark().train_stream, mlp(6, 12, nn.BatchNorm1d(24), nn.Dropout())
    strategy = trained(build(ICaRL, model), stream[:1])
    original = ICaRLLossPlugin()
    original.old_model, original.old_classes = copy.deepcopy(model).eval(), [0, 1]

    def loss_error(s):
        original.before_forward(s)
        return (s.loss - original(s.mb_output, s.mb_y)).abs().item()

    strategy.plugins.append(watch := Watch("before_backward", loss_error))
    strategy.train(stream[1])
    assert max(watch.seen) < 1e-5


def test_icarl_means_come_from_unmirrored_exemplars_and_unseen_classes_never_win():
    benchmark, model = blob_benchmark(shape=(1, 3, 4)), mlp()
    watch = Watch("after_eval_forward", lambda strategy: strategy.mb_output)
    strategy = trained(build(ICaRL, model, plugins=[watch]), benchmark.train_stream[:1])
    x = torch.stack([item[0] for item in strategy.buffer])
    means = normalize(normalize(model[:-1](x)).view(2, 10, -1).mean(1))
    strategy.eval(benchmark.test_stream[2])
    distances = torch.cdist(normalize(model[:-1](tensors_of(benchmark.test_stream[2])[0])), means)
    torch.testing.assert_close(watch.seen[0][:, :2], -distances, atol=1e-4, rtol=0)
    assert (watch.seen[0][:, 2:] < -2).all()


@pytest.mark.parametrize("method", [Naive, *STOCK])
def test_a_nan_input_is_named_before_training_and_in_eval(method):
    strategy, broken = build(method), blob_benchmark(train_transform=lambda x: x / 0)
    with pytest.raises(ValueError, match=r"Sample 0 holds a NaN or an infinity in episode 1"):
        strategy.train(broken.train_stream[0])
    assert strategy.clock.train_iterations == 0
    strategy = trained(build(method), blob_benchmark().train_stream[:1])
    with pytest.raises(ValueError, match="evaluated stream holds a NaN"):
        strategy.eval(blob_benchmark(eval_transform=lambda x: x / 0).test_stream)


@pytest.mark.parametrize("method", [Naive, *STOCK])
def test_a_stop_in_the_last_epoch_does_not_skip_the_next_episode(method):
    stop = Watch("after_training_epoch", lambda strategy: strategy.stop_training())
    build(method, train_epochs=1, plugins=[stop]).train(blob_benchmark().train_stream)
    assert len(stop.seen) == 3


@pytest.mark.parametrize("method", [Naive, *STOCK])
def test_adagrad_trains_every_episode(method):
    model = mlp()
    strategy = build(method, model, optimizer=torch.optim.Adagrad(model.parameters(), 0.1))
    for experience in blob_benchmark().train_stream:
        before = copy.deepcopy(model)
        strategy.train(experience)
        assert not same_weights(model, before)


@pytest.mark.parametrize("method", [ER, DER, GDumb, AGEM, ICaRL, Naive])
def test_a_diverging_episode_is_undone_and_its_repeat_equals_an_unbroken_run(method):
    stream, models = blob_benchmark(per_class=10).train_stream, []
    poison = Watch("before_backward", lambda strategy: strategy.loss.mul_(float("nan")))
    for fails in (False, True):
        torch.manual_seed(0)
        strategy = build(method, mlp(6, 12, torch.nn.BatchNorm1d(24)), eval_every=1)
        trained(strategy, stream[:1])
        if fails:
            strategy.plugins.insert(0, poison)
            with pytest.raises(ValueError, match="episode 2"):
                strategy.train(stream[1])
            strategy.plugins.remove(poison)
        torch.manual_seed(1)
        models.append(trained(strategy, stream[1:]).model)
    assert same_weights(*models)
