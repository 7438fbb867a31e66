import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_t

from avalanche_nice.nice.detectors import likelihood
from avalanche_nice.nice.detectors.calibration import trials
from avalanche_nice.nice.detectors.likelihood import Chain, Link
from avalanche_nice.nice.detectors.packing import tensor_bytes
from avalanche_nice.nice.detectors.records import Record, Records, pooled
from avalanche_nice.nice.detectors.shared import Shared, principal_rows

GENERATOR = torch.Generator()


def recorded(*batches, share=20_000):
    records = Records()
    for batch in batches:
        records.update(batch, share, GENERATOR.manual_seed(0))
    return records


def covariance_of(shared):
    return shared.rows.T @ shared.rows + shared.rest.diag()


@settings(max_examples=20)
@given(sizes=st.lists(st.integers(3, 30), min_size=1, max_size=6))
def test_samples_in_any_batches_give_their_count_mean_and_covariance(sizes):
    x = torch.randn(sum(sizes), 6) @ torch.randn(6, 6) + 3
    (record,), shared = recorded(*({7: part} for part in x.split(sizes))).restore()
    assert record.count == len(x)
    assert torch.allclose(record.mean, x.mean(0), atol=1e-3)
    assert record.spread == pytest.approx(float(x.var(0).mean()), rel=1e-3)
    # Each batch's leftover is scaled by the spread that was known then, so only one batch is exact.
    found = record.spread * covariance_of(pooled([record], shared, 6))
    assert (found - x.T.cov()).norm() < (1e-2 if len(sizes) == 1 else 0.5) * x.T.cov().norm()


def test_a_mean_follows_small_updates():
    batches = [torch.randn(600, 256), *(torch.randn(1200, 256) + 0.4 * torch.randn(256)).split(16)]
    (record,), _ = recorded(*({0: batch} for batch in batches), share=1800).restore()
    assert (record.mean - torch.cat(batches).mean(0)).square().mean().sqrt() < 0.02


def test_hundreds_of_small_updates_do_not_wear_out_a_coarse_covariance():
    mixing = torch.randn(40, 40) * 0.8 ** torch.arange(40)[:, None]
    records = recorded(*({0: torch.randn(4, 40) @ mixing} for _ in range(300)), share=600)
    (record,), shared = records.restore()
    found, true = record.spread * covariance_of(pooled([record], shared, 40)), mixing.T @ mixing
    assert (found - true).norm() < 0.2 * true.norm()


@settings(max_examples=25)
@given(
    share=st.integers(60, 3000),
    steps=st.lists(
        st.dictionaries(st.integers(0, 5), st.integers(1, 40), min_size=1), min_size=1, max_size=5
    ),
)
def test_any_stream_and_removal_keep_to_the_budget(share, steps):
    records = Records()
    for step in steps:
        records.update({label: torch.randn(n, 30) for label, n in step.items()}, share, GENERATOR)
        assert tensor_bytes(records.state_dict()) <= share * len(records.classes)
    gone, *others = records.classes
    kept = [records.classes[label] for label in others]
    records.remove([gone], share * len(others))
    assert list(records.classes.values()) == kept
    assert tensor_bytes(records.state_dict()) <= max(share * len(others), tensor_bytes(kept))


@pytest.mark.parametrize("copies", [1, 5])
def test_the_record_of_a_lone_binary_input_is_not_that_input(copies):
    others, x = torch.rand(3, 50, 400).round(), torch.rand(400).round()
    records = recorded(dict(enumerate(others)), {3: x.expand(copies, -1)})
    mean = Record.restore(records.classes[3]).mean
    assert (mean - x).square().mean().sqrt() > 0.05


def test_nothing_kept_of_a_pair_tells_its_samples_apart():
    x, gap = torch.randn(100), torch.randn(100)
    first, second = (recorded({0: torch.stack([x + each, x - each])}) for each in (gap, gap.flip(0)))
    assert first.shared is None
    (one,), (other,) = first.restore()[0], second.restore()[0]
    assert torch.allclose(one.mean, other.mean, atol=1e-3) and not len(one.directions)


@pytest.mark.parametrize("sharing", [0, 0.75, 1])
def test_a_link_gives_the_log_densities_of_students_t(sharing):
    # So many samples that no prior counts.
    records = [
        Record(1e9, spread, torch.randn(9), torch.randn(k, 9)) for spread, k in ((1, 3), (2, 0), (0.5, 2))
    ]
    shared, x = Shared(1e12, torch.randn(4, 9), torch.rand(9) + 0.5), torch.randn(6, 9)
    shapes = []
    for each in records:
        root = torch.linalg.cholesky(each.spread * covariance_of(shared))
        whitened = each.directions @ root.inverse().T
        variances, axes = torch.linalg.eigh(whitened.T @ whitened)
        own = axes * (1 + (1 - sharing) * (variances - 1).clamp(min=0)) @ axes.T
        shapes.append(root @ own @ root.T)
    densities = [
        multivariate_t(record.mean, shape, likelihood.TAILS).logpdf(x)
        for record, shape in zip(records, shapes, strict=True)
    ]
    expected = torch.stack(list(map(torch.from_numpy, densities)), 1).float()
    found = Link(records, shared, 0, sharing)(x)[0]
    assert torch.allclose(found.log_softmax(1), expected.log_softmax(1), atol=1e-3)


def test_later_features_that_say_nothing_favour_no_episode():
    """Wider records have fewer directions. All four classes are alike, so each episode should get half."""
    records, generator = Records(), torch.Generator().manual_seed(0)
    basis = torch.randn(200, 200) * torch.arange(1, 201)[:, None] ** -0.5 / 6

    def draw(count, width):
        return torch.cat([torch.randn(count, 200) @ basis, torch.randn(count, width - 200)], 1)

    for labels, width in (((0, 1), 200), ((2, 3), 400)):
        records.update({label: draw(1000, width) for label in labels}, 8000, generator)
    scores, _ = Chain(*records.restore(), 1.0, 1.0, None)(draw(1000, 400))
    assert 0.3 < scores[:, :2].exp().sum(1).mean() < 0.7


@given(widths=st.lists(st.integers(2, 6), min_size=1, max_size=6).map(sorted))
def test_the_chains_probabilities_add_up_to_one(widths):
    records = [Record(20, 1, torch.randn(width), torch.randn(1, width)) for width in widths]
    shared = Shared(100, torch.randn(2, widths[-1]), torch.ones(widths[-1]))
    scores, _ = Chain(records, shared, 0.1, 2, None)(torch.randn(5, widths[-1]))
    assert torch.allclose(scores.exp().sum(1), torch.ones(5), atol=1e-5)


def test_principal_rows_survive_an_svd_that_fails_in_float32(monkeypatch):
    def failing(x, svd=torch.linalg.svd, **options):
        return [each * (torch.nan if x.dtype == torch.float32 else 1) for each in svd(x, **options)]

    monkeypatch.setattr(torch.linalg, "svd", failing)
    found = principal_rows(torch.diag(torch.tensor([1.0, 3.0, 2.0])), 2, GENERATOR.manual_seed(0))
    torch.testing.assert_close(found.abs(), torch.tensor([[0.0, 3, 0], [0, 0, 2]]))


@pytest.mark.parametrize(("n_known", "n_folds"), [(0, 4), (10, 4), (300, 1)])
def test_a_small_addition_to_many_classes_is_tried_once_against_few_rivals(n_known, n_folds):
    generator, known = torch.Generator().manual_seed(0), Records()
    if n_known:
        known.update({label: torch.randn(2, 4) for label in range(n_known)}, 500, generator)
    x = torch.randn(20, 4)
    folds = list(trials(known, {-1: x}, range(min(n_known, 3)), 20, 500, generator))
    assert torch.cat([positions for *_, positions in folds]).tolist() == list(range(5 * n_folds))
    for trial, asked, columns, positions in folds:
        assert torch.equal(asked, x[positions]) and trial.count(-1) == 15
        assert columns.tolist() == [min(n_known, 3)] * 5
