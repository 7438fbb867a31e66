import math

import pytest
import torch
from helpers import blob_benchmark
from replay_helpers import Watch, build, identity, inputs_seen_by, mlp, stream_of, trained
from torch import nn
from torchvision.transforms import RandomCrop

from avalanche_nice.baselines import XDER, ColourViews
from avalanche_nice.baselines.ours import xder_losses as losses
from avalanche_nice.baselines.ours.views import random_crops

STREAM = [[0.5, 0, 2, 1, 0, -1], [1, -1, 0, 0.5, 1, 0]]
ENTRIES = [[1, 0, 2, 1, 0, 0.5], [0, 1, 0.5, 0, 1, -1]]
STORED = [[1.5, -0.5, 0, 0, 0, 0], [-1, 2, 0, 0, 0, 0]]
# The future block of two views of the two stream rows and the first entry.
VIEWS = [[0, 1], [-1, 0], [1, 0], [-1, 1], [0, -1], [1, 1]]


def worked_step(**settings):
    """The loss and stored logits of one step whose outputs are its inputs. Mammoth gave the expected ones."""
    watch = Watch("after_update", lambda s: (s.loss.item(), s.memory.state_dict().get("logits")))
    settings = {"balance_weight": 0} | settings
    strategy = build(XDER, identity(6), lr=0, train_epochs=1, n_views=2, plugins=[watch], **settings)
    stream = stream_of(ENTRIES + STREAM, [0, 1, 2, 3], [(0, 1), (2, 3)])
    strategy.train(stream[0])
    strategy.memory.load_state_dict(
        {"x": torch.tensor(ENTRIES), "y": torch.tensor([0, 1]), "logits": torch.tensor(STORED)}
    )
    strategy.views = lambda _: nn.functional.pad(torch.tensor(VIEWS, dtype=torch.float), (4, 0))
    strategy._draw = lambda size=None: torch.tensor([0] if size else [0, 1])
    strategy.train(stream[1], shuffle=False)
    return watch.seen[-1]


@pytest.mark.parametrize(
    ("settings", "total"),
    [
        ({}, 0.940715),
        ({"contrastive_weight": 0}, 0.865945),
        ({"past_margin": True}, 0.940715 + 0.048650),
        ({"alpha": 0}, 0.940715 - 0.166667),
        ({"beta": 0}, 0.940715 - 0.250609),
        ({"margin_weight": 0}, 0.940715 - 0.055),
    ],
)
def test_a_step_gives_the_reference_loss(settings, total):
    assert worked_step(**settings)[0] == pytest.approx(total, abs=1e-5)


def test_the_balanced_term_is_the_loss_over_the_four_classes_seen():
    # By hand: log-sum-exp of the first four columns, less the label's, for the stream and for the entries.
    new, old = (0.546006 + 1.246567) / 2, (1.626523 + 0.851129) / 2
    assert worked_step(balance_weight=3)[0] == pytest.approx(0.940715 + 3 * (new + old) / 2, abs=1e-5)


def test_in_the_balanced_term_the_stream_and_the_draw_weigh_as_much_as_they_have_classes():
    stream, losses = stream_of([[0] * 4] * 3 + [[0, 0, 0, math.log(3)]], [0, 1, 2, 3], [(0, 1, 2), (3,)]), []
    for weight in (0, 1):
        watch = Watch("after_update", lambda strategy: strategy.loss.item())
        trained(build(XDER, identity(4), lr=0, balance_weight=weight, plugins=[watch]), stream)
        losses.append(watch.seen[-1])
    # The new label has probability 1/2, and each old one 1/4.
    assert losses[1] - losses[0] == pytest.approx((math.log(2) + 3 * math.log(4)) / 4, abs=1e-5)


def test_a_step_edits_the_memory_as_the_reference_does():
    expected = [[1.5, -0.5, 1.275, 0.6375, 0, 0.31875], [-1, 2, 0.5, 0, 1, -1]]
    torch.testing.assert_close(worked_step()[1], torch.tensor(expected))


def test_the_nth_visit_edits_an_entry_with_probability_one_in_n():
    watch = Watch("before_forward", lambda s: s.memory["logits"].clone() if len(s.memory) else None)
    settings = {"mem_size": 400, "batch_size_mem": 400, "train_mb_size": 80, "train_epochs": 1}
    strategy = build(XDER, plugins=[watch], contrastive_weight=0, **settings)
    trained(strategy, blob_benchmark(per_class=200).train_stream[:2])
    states = torch.stack([state for state in watch.seen if state is not None])
    changed = (states[1:] != states[:-1]).any(2).float().mean(1)
    # The first visit comes before any update, so it writes what is there already.
    assert changed.tolist() == pytest.approx([0, 1 / 2, 1 / 3, 1 / 4], abs=0.07)
    assert (states[:, :, :2] == states[0, :, :2]).all()


def test_shrinking_leaves_low_rows_and_a_zero_peak_and_flips_under_a_negative_ceiling():
    rows = torch.tensor([[4.0, 2], [1, 0], [0, -1], [2, -4]])
    result = losses.shrink(rows, torch.tensor([2.0, 2, -1, -1]), gamma=0.5)
    assert result.tolist() == [[1, 0.5], [1, 0], [0, -1], [-0.5, 1]]


def test_future_columns_are_cut_like_the_present_without_a_block_of_one():
    assert losses.cut_into_blocks([3, 4, 7, 8, 9], 2) == [[3, 4], [7, 8, 9]]


def test_blocks_of_unequal_width_are_contrasted_each_on_its_own():
    outputs, labels, future = torch.randn(6, 7), torch.tensor([0, 1, 0, 1, 0, 0]), [[2, 5], [3, 4, 6]]
    terms = []
    for block in future:
        units = nn.functional.normalize(outputs[:, block])
        similar = units @ units.T / 5
        for view in range(6):
            others = [other for other in range(6) if other != view]
            alike = [other for other in others if labels[other] == labels[view]]
            terms.append(similar[view, others].logsumexp(0) - similar[view, alike].mean())
    result = losses.future_preparation(outputs, labels, losses.Blocks([[0, 1]], future), 5)
    torch.testing.assert_close(result, torch.stack(terms).mean())


def test_given_future_blocks_replace_the_guess():
    strategy = build(XDER, future_blocks=[[0, 1], [2, 5], [3, 4]], train_epochs=1)
    strategy.train(blob_benchmark().train_stream[0])
    assert strategy._blocks.future_blocks.tolist() == [[2, 5], [3, 4]]


def test_old_classes_are_cut_to_a_share_and_new_ones_take_the_free_slots():
    strategy = trained(build(XDER, mem_size=23, train_epochs=6), blob_benchmark().train_stream)
    counts = strategy.memory["y"].bincount().tolist()
    assert counts[:4] == [3, 3, 3, 3] and sorted(counts[4:]) == [5, 6]
    logits, labels = strategy.memory["logits"][12:], strategy.memory["y"][12:]
    own = logits.gather(1, labels.view(-1, 1)).flatten()
    assert (own > 0).all() and (logits[:, :4].amax(1) <= own).all()


def test_with_more_classes_than_slots_old_classes_keep_their_share():
    labels = trained(build(XDER, mem_size=5), blob_benchmark().train_stream).memory["y"]
    assert len(labels.unique()) == 5 and (labels < 4).sum() == 3


def test_an_episodes_end_edits_every_old_entry():
    stream, watch = (
        blob_benchmark().train_stream,
        Watch("after_training_epoch", lambda s: s.memory.state_dict()),
    )
    strategy = trained(build(XDER, mem_size=8, plugins=[watch]), stream[:2])
    x, y, stored = (strategy.memory[name][:4] for name in ("x", "y", "logits"))
    ceilings = stored.gather(1, y.view(-1, 1))
    torch.testing.assert_close(
        stored[:, 2:], losses.shrink(strategy.model(x)[:, 2:].detach(), ceilings, 0.85)
    )
    assert not (stored[:, None] == watch.seen[-1]["logits"]).all(2).any()


def test_the_pass_that_updates_batch_norm_holds_old_and_new_classes_in_proportion():
    stream, model = blob_benchmark().train_stream, mlp(6, 12, nn.BatchNorm1d(24))
    strategy = trained(build(XDER, model), stream[:2])
    seen = inputs_seen_by(model)
    strategy.train(stream[2])
    # Two old episodes and a new one: 16 entries and 8 of the batch's samples.
    assert [len(x) for x in seen[:3]] == [16, 24, 16] and torch.equal(seen[1][16:], seen[0][:8])


def test_class_weights_follow_their_columns():
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 1, 1, 0, 1, 1]))
    # Only the first stream row counts: log(1 + exp(-1)) replaces the mean of both rows.
    assert worked_step(criterion=criterion)[0] == pytest.approx(0.940715 - 0.393669 + 0.313262, abs=1e-5)


def test_training_crops_may_be_smaller_than_the_stored_images():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 6))
    benchmark = blob_benchmark(shape=(1, 6, 6), per_class=8, train_transform=RandomCrop(4))
    stored = trained(build(XDER, model), benchmark.train_stream).memory.raw_inputs
    assert torch.stack(stored).shape == (20, 1, 6, 6)


def test_log_probabilities_are_refused_before_training():
    strategy = build(XDER, nn.Sequential(mlp(), nn.LogSoftmax(1)))
    with pytest.raises(ValueError, match="remove its last log_softmax"):
        strategy.train(blob_benchmark().train_stream[0])
    assert strategy.episode_classes == []


def test_one_pass_in_each_step_updates_batch_norm():
    norm = nn.BatchNorm1d(24)
    strategy = trained(build(XDER, mlp(6, 12, norm), mem_size=5), blob_benchmark().train_stream)
    assert norm.num_batches_tracked == strategy.clock.train_iterations == 30
    assert norm.track_running_stats


def test_a_returning_class_is_refused_with_both_experiences():
    stream = blob_benchmark().train_stream
    strategy = trained(build(XDER, train_epochs=1), stream[:2])
    with pytest.raises(ValueError, match=r"Class 0 of experience 2 .* experience 0"):
        strategy.train(stream[0])


def test_crops_cover_a_fifth_to_all_of_the_image_and_never_mirror_it():
    ramp = (torch.arange(64) + 0.5) / 64
    views = random_crops(torch.stack(torch.meshgrid(ramp, ramp, indexing="ij")).expand(300, -1, -1, -1))
    heights, widths = 2 * (views[:, :, 48, 48] - views[:, :, 16, 16]).T
    # Sides are whole pixels: half a pixel of a side of 25 is 2%.
    assert 0.192 < (heights * widths).min() < 0.25 and 0.95 < (heights * widths).max() < 1.001
    assert (widths > 0).all() and (widths / heights).log().abs().max() < math.log(4 / 3) + 0.04


def test_colour_views_stay_valid_pixels_and_a_fifth_of_them_turn_grey():
    mean, std = torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1), torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)
    views = ColourViews([0.5, 0.4, 0.3], [0.2, 0.3, 0.4])
    pixels = views((torch.rand(600, 3, 4, 4) - mean) / std) * std + mean
    assert pixels.min() > -1e-5 and pixels.max() < 1 + 1e-5
    assert (pixels.std(1).amax((1, 2)) < 1e-5).float().mean() == pytest.approx(0.2, abs=0.05)
    with pytest.raises(ValueError, match="needs RGB images"):
        views(torch.rand(2, 12))
