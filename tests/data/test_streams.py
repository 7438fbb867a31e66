import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from avalanche_nice.data.examples import Examples, Source, label_names
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.summary import DataSummary
from avalanche_nice.experiments.config.plain_yaml import parse_yaml
from avalanche_nice.experiments.stream import make_stream
from avalanche_nice.strategies.datasets import bulk_reader
from avalanche_nice.training.samples import Samples


def numbered(labels, first=0):
    """Each input is its own row number."""
    return Examples(np.arange(first, first + len(labels), dtype=np.float32)[:, None], label_names(labels))


def stream_of(labels, test=None, seed=0, **options):
    return make_stream(
        Source(numbered(labels), test), DataSettings(source="", **{"normalize": "none"} | options), seed
    )


def names_of(stream):
    return [[stream.class_names[label] for label in classes] for classes in stream.episodes]


@settings(max_examples=25)
@given(st.lists(st.integers(2, 30), min_size=2, max_size=7), st.floats(0.01, 0.99), st.integers(0, 9))
def test_a_split_keeps_every_row_once_and_every_class_on_both_sides(sizes, fraction, seed):
    labels = np.repeat(np.arange(len(sizes)) * 7, sizes)
    stream = stream_of(labels, seed=seed, test_fraction=fraction, class_order="shuffled")
    assert sorted([*stream.train.rows, *stream.test.rows]) == list(range(len(labels)))
    assert np.array_equal(stream.test.rows, stream_of(labels, test_fraction=fraction).test.rows)
    for part in (stream.train, stream.test):
        assert [stream.class_names[label] for label in part.targets] == [
            str(labels[row]) for row in part.rows
        ]
    for label, name in enumerate(stream.class_names):
        size = sizes[int(name) // 7]
        assert 0 < stream.test.targets.count(label) < size
        assert abs(stream.test.targets.count(label) - fraction * size) <= 1


def test_validation_scores_come_from_training_rows_that_are_not_trained_on():
    stream = stream_of([0, 1] * 20, numbered([0, 1], first=1000), validation_fraction=0.25)
    trained, scored = (
        {int(x) for x, _ in map(part.__getitem__, range(len(part)))} for part in (stream.train, stream.test)
    )
    assert (len(scored), trained | scored, trained & scored) == (10, set(range(40)), set())


@pytest.mark.parametrize(
    ("is_standard", "joint", "mean", "variance"),
    [(False, False, 1, 1), (False, True, 1.5, 1.25), (True, False, 1.5, 1.25)],
)
def test_scaling_is_measured_on_what_may_be_known_before_training(is_standard, joint, mean, variance):
    source = Source(numbered([0, 1] * 2), numbered([0, 1], first=1000), is_standard)
    scaling = make_stream(source, DataSettings(source=""), 0, joint).scaling
    assert (scaling.offset.item(), scaling.scale.item()) == pytest.approx((mean, variance**0.5))


@settings(max_examples=25)
@given(st.integers(0, 999))
def test_later_episodes_change_no_earlier_input_and_equal_inputs_stay_on_one_side(seed):
    generator = np.random.default_rng(seed)
    labels = generator.permutation(np.arange(120) % 6)
    inputs = (generator.integers(0, 40, (120, 1)) * np.where(labels > 3, 100, 1)[:, None]).astype(np.float32)

    def stream_up_to(n_classes):
        examples = Examples(inputs[labels < n_classes], label_names(labels[labels < n_classes]))
        return make_stream(Source(examples), DataSettings(source="", episodes=n_classes // 2), 0)

    short, long = stream_up_to(4), stream_up_to(6)
    for few, many in ((short.train, long.train), (short.test, long.test)):
        x, y = many.read_batch(torch.arange(len(many)))
        assert torch.equal(x[y < 4], few.read_batch(torch.arange(len(few)))[0])
    assert not set(inputs[long.train.rows, 0]) & set(inputs[long.test.rows, 0])


def test_values_far_from_the_first_episode_grow_as_a_logarithm():
    scaling = stream_of([0, 1] * 2, numbered([0, 1]), normalize="standard").scaling
    # The first episode holds 0 and 2: mean 1, deviation 1.
    scaled = scaling(torch.tensor([[-3.0], [6], [1005], [-1003]]))
    assert scaled.flatten().tolist() == pytest.approx([-4, 5, 5 + np.log(1000), -5 - np.log(1000)])


def test_a_class_without_test_samples_is_left_out_of_the_score():
    benchmark = stream_of([0, 1, 2, 3] * 2, numbered([0, 2, 3])).benchmark()
    assert [list(each.dataset.targets) for each in benchmark.test_stream] == [[0], [2, 3]]


def test_a_value_that_no_model_could_compute_with_is_refused():
    examples = Examples(
        np.array([[1], [2], [3], [1e30]], np.float32), label_names([0, 0, 1, 1]), name="a.csv"
    )
    with pytest.raises(ValueError, match=r"Sample 4 of a\.csv holds 1e\+30"):
        make_stream(Source(examples, examples), DataSettings(source=""), 0)


def test_the_summary_counts_what_is_used_left_out_and_repeated():
    source = Source(numbered(["a", "b", "c"] * 3), numbered(["a", "a", "b", "c"], first=7))
    split = make_stream(source, DataSettings(source="", episodes=[["b"], ["a"]]), 0).split
    summary = DataSummary.of(source, split)
    assert summary.classes == {"b": (3, 1), "a": (3, 2)}
    assert [note.split(": ")[-1] for note in summary.notes] == [
        "3, with all of c",
        "1, with all of c",
        "1 of the given test inputs are also training inputs",
    ]


def test_episodes_may_name_classes_that_yaml_would_read_otherwise():
    episodes = parse_yaml("[[yes, no], [true, null, 1.10, 7]]", "episodes")
    stream = stream_of(["yes", "no", "True", "null", "1.10", "07"] * 2, episodes=episodes)
    assert names_of(stream) == [["yes", "no"], ["True", "null", "1.10", "07"]]
    assert parse_yaml("flag: [yes, no]", "search") == {"flag": [True, False]}


def test_episodes_are_a_count_or_lists_of_names():
    labels = ["c10", "c2", "b", "11", "3"] * 3
    assert names_of(stream_of(labels)) == [["3", "11", "b"], ["c2", "c10"]]
    assert names_of(stream_of(labels, episodes=3)) == [["3", "11"], ["b", "c2"], ["c10"]]
    stream = stream_of(labels, episodes=[["b"], [11, "c2"]])
    assert (names_of(stream), stream.episodes) == ([["b"], ["11", "c2"]], [[0], [1, 2]])


def test_a_shuffled_order_follows_the_seed():
    labels = list(range(8)) * 2
    first, again, other = (
        names_of(stream_of(labels, seed=seed, class_order="shuffled")) for seed in (1, 1, 2)
    )
    assert first == again != other
    pairs = names_of(stream_of(labels, seed=3, class_order="shuffled-episodes"))
    assert pairs != sorted(pairs) == [["0", "1"], ["2", "3"], ["4", "5"], ["6", "7"]]


def test_subsets_take_the_first_rows():
    labels, test = [0, 1, 2, 3] * 5, numbered([0, 1, 2, 3] * 2)
    stream = stream_of(labels, test, train_per_class=2, test_per_class=1)
    assert (stream.train.rows.tolist(), stream.test.rows.tolist()) == (list(range(8)), list(range(4)))
    assert stream_of(labels, test, train_per_episode=3).train.rows.tolist() == [0, 1, 2, 3, 4, 6]


def test_strategies_read_an_experience_in_bulk_and_get_its_items():
    dataset = stream_of([0, 1, 2, 3] * 5, normalize="standard").benchmark().train_stream[1].dataset
    samples = Samples(dataset, bulk=bulk_reader(dataset))
    assert samples.is_bulk
    assert torch.equal(samples.take(torch.arange(len(dataset))), torch.stack([item[0] for item in dataset]))


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 0, 1], {}, "Class '1' has a single sample"),
        (["cat", "Cat", "a", "A"] * 2, {}, "'Cat' and 'cat' look like one"),
        (["1", "01", "2"] * 2, {}, "'01' and '1' look like one"),
        (["1", "2"] * 2, {"test": numbered(["1.00", "2"])}, "'1' and '1.00' look like one"),
        ([0, 1] * 2, {"episodes": 3}, "cannot fill 3 episodes"),
        ([0, 1] * 2, {"episodes": [[0], [2]]}, "'2' is not among 0, 1"),
        ([0, 1] * 2, {"episodes": [[0], [0, 1]]}, "'0' is listed twice"),
        ([0, 1] * 2, {"test": numbered([0, 5])}, "'5' has test samples but no training"),
        ([0, 1] * 2, {"test": numbered([0])}, "classes 1 has no test samples"),
        ([0, 0, 0, 1, 1], {"episodes": 1, "train_per_episode": 1}, "leaves no sample of '1'"),
    ],
)
def test_a_stream_that_cannot_be_cut_names_the_class(labels, options, message):
    with pytest.raises(ValueError, match=message):
        stream_of(labels, **options)
