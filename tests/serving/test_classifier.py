import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits, load_wine
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from avalanche_nice import NICEClassifier
from avalanche_nice.nice.learner import Learner
from avalanche_nice.serving import portable

X, X_TEST, Y, Y_TEST = train_test_split(*load_digits(return_X_y=True), train_size=400, random_state=0)


def taught(calls, **settings):
    classifier = NICEClassifier(**settings)
    for rows in calls:
        classifier.partial_fit(X[rows], Y[rows])
    return classifier


@pytest.fixture(scope="module")
def whole():
    return NICEClassifier().fit(X, Y)


@parametrize_with_checks([NICEClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_classes_in_turn_do_as_well_as_a_regression_on_all_of_them(whole):
    rival = LogisticRegression(max_iter=500).fit(X / 16, Y).score(X_TEST / 16, Y_TEST)
    scores = [
        taught(label == Y for label in labels).score(X_TEST, Y_TEST)
        for labels in (range(10), range(9, -1, -1))
    ]
    scores += [taught(np.arange(400).reshape(4, 100)).score(X_TEST, Y_TEST), whole.score(X_TEST, Y_TEST)]
    assert min(scores) >= rival - 0.01 and np.ptp(scores) <= 0.01


def test_the_order_of_rows_changes_nothing(whole):
    shuffled = taught([np.random.default_rng(0).permutation(400)])
    assert np.array_equal(shuffled.predict_proba(X_TEST), whole.predict_proba(X_TEST))


def test_a_first_call_of_one_row_does_not_fix_the_units_of_the_columns():
    x, x_test, y, y_test = train_test_split(*load_wine(return_X_y=True), train_size=60, random_state=0)
    classifier = NICEClassifier()
    for rows in np.split(np.arange(60), [1, 2, 10, 40]):
        classifier.partial_fit(x[rows], y[rows])
    assert classifier.score(x_test, y_test) >= NICEClassifier().fit(x, y).score(x_test, y_test) - 0.01
    assert classifier.first_rows_ is None


@pytest.mark.parametrize("n_rows", [1, 2])
def test_a_file_of_a_row_or_two_still_finds_the_columns_in_far_larger_units(tmp_path, n_rows):
    x, x_test, y, y_test = train_test_split(*load_wine(return_X_y=True), train_size=60, random_state=0)
    NICEClassifier().fit(x[:n_rows], y[:n_rows]).save(tmp_path / "saved.pt")
    classifier = NICEClassifier.load(tmp_path / "saved.pt").partial_fit(x[n_rows:], y[n_rows:])
    assert classifier.score(x_test, y_test) > 0.9


@pytest.mark.parametrize("settings", [{}, {"hidden": [32], "epochs": 2}])
def test_a_reloaded_classifier_answers_and_goes_on_as_the_first(tmp_path, settings):
    first = taught([Y < 3, Y == 3, (Y > 1) & (Y < 8)], **settings).forget([2])
    first.save(tmp_path / "saved.pt")
    copies = [NICEClassifier.load(tmp_path / "saved.pt"), pickle.loads(pickle.dumps(first))]
    for _ in range(2):
        for copy in copies:
            assert np.array_equal(copy.predict_proba(X_TEST), first.predict_proba(X_TEST))
            assert (copy.classes_.dtype, copy.known_threshold_) == (Y.dtype, first.known_threshold_)
        for each in (first, *copies):
            each.partial_fit(X[Y > 6], Y[Y > 6])
    assert first.score(X_TEST[Y_TEST != 2], Y_TEST[Y_TEST != 2]) > 0.9


@pytest.mark.parametrize(
    "labels", [["b ", "7", "B"], [30, -1, 10**12], [2.0, 10.0, 1.0], [True, False, True]]
)
def test_labels_come_back_as_they_were_given(tmp_path, labels):
    y, rows = np.array(labels)[Y[Y < 3]], X[Y < 3]
    NICEClassifier().partial_fit(rows[y == y[0]], y[y == y[0]]).partial_fit(rows, y).save(
        tmp_path / "saved.pt"
    )
    classifier = NICEClassifier.load(tmp_path / "saved.pt")
    assert classifier.classes_.tolist() == sorted(set(labels)) and classifier.classes_.dtype == y.dtype
    assert classifier.score(rows, y) > 0.98


def test_a_forgotten_class_is_never_answered_until_it_is_learned_anew():
    classifier = taught([Y < 5]).forget([3])
    assert classifier.classes_.tolist() == [0, 1, 2, 4] and 3 not in classifier.predict(X_TEST)
    assert classifier.predict_proba(X_TEST).sum(1) == pytest.approx(1, abs=1e-5)
    for labels, message in (([3], "no class '3'"), ([0, 1, 2, 4], "all of its classes")):
        with pytest.raises(ValueError, match=message):
            classifier.forget(labels)
    assert np.mean(classifier.partial_fit(X[Y == 3], Y[Y == 3]).predict(X_TEST[Y_TEST == 3]) == 3) > 0.9


@pytest.mark.parametrize("calls", [[Y < 7], [label == Y for label in range(7)]])
def test_the_threshold_keeps_most_known_inputs_and_few_others(calls):
    classifier = taught(calls)
    is_kept = classifier.score_samples(X_TEST) >= classifier.known_threshold_
    assert 0.9 <= is_kept[Y_TEST < 7].mean() <= 0.99 and is_kept[Y_TEST >= 7].mean() < 0.5


def test_it_works_in_a_pipeline_and_leaves_the_global_randomness_alone():
    state = torch.get_rng_state()
    assert cross_val_score(make_pipeline(PCA(20, random_state=0), NICEClassifier()), X, Y, cv=3).min() > 0.9
    assert torch.equal(state, torch.get_rng_state())


def test_a_refused_call_changes_nothing():
    classifier = taught([Y < 3])
    before = classifier.predict_proba(X_TEST)
    for x, y, message in (
        (X[:2] * 1e30, [5, 5], "too far"),
        (X[:2], ["a", "b"], "mix text and numbers"),
        (X[:2], [True, False], "mix booleans and numbers"),
        (X[:2], [5, None], "contains NaN"),
        (X[:2, :5], [5, 5], "5 features"),
    ):
        with pytest.raises(ValueError, match=message):
            classifier.partial_fit(x, y)
    assert np.array_equal(classifier.predict_proba(X_TEST), before)


@pytest.mark.parametrize("settings", [{}, {"hidden": [32], "epochs": 2}])
def test_an_interrupted_call_leaves_no_trace(settings):
    classifier, twin = (taught([Y < 2], **settings) for _ in range(2))
    stop = mock.patch("avalanche_nice.serving.known.with_strays_of", side_effect=KeyboardInterrupt)
    with stop, pytest.raises(KeyboardInterrupt):
        classifier.partial_fit(X[Y < 4], np.maximum(Y[Y < 4], 1))
    for _ in range(2):
        assert np.array_equal(classifier.predict_proba(X_TEST), twin.predict_proba(X_TEST))
        assert classifier.known_threshold_ == twin.known_threshold_
        for each in (classifier, twin):
            each.partial_fit(X[Y == 4], Y[Y == 4])


@pytest.mark.parametrize(
    ("n_earlier", "n_rows", "where"),
    [(0, 1, np.s_[0, 20]), (0, 100, np.s_[-1]), (0, 100, np.s_[:, 0]), (5, 3, np.s_[-1, 20])],
)
def test_a_huge_value_is_refused_even_where_it_would_set_the_scale(n_earlier, n_rows, where):
    classifier, x = taught([slice(n_earlier)] * (n_earlier > 0)), X[:n_rows].copy()
    x[where] = 1e30
    with pytest.raises(ValueError, match=rf"Sample {1 + (x == 1e30).any(1).argmax()} .*holds 1e\+30"):
        classifier.partial_fit(x, Y[:n_rows])


def test_a_column_in_which_huge_values_are_the_rule_is_read():
    y = np.arange(40) % 4
    x = np.random.default_rng(0).normal(0, 0.05, (40, 2)) + np.stack([y % 2, 1 + y // 2], 1)
    assert NICEClassifier().fit(x * [1, 1e18], y).score(x * [1, 1e18], y) == 1


def test_changed_parameters_apply_to_later_calls_or_are_refused():
    classifier, twin = (taught([Y < 2], hidden=[32], epochs=2) for _ in range(2))
    with mock.patch.object(Learner, "learn", autospec=True, side_effect=Learner.learn) as learn:
        classifier.set_params(epochs=3, learning_rate=0.5, batch_size=7, hidden=(32,), memory_per_class=40)
        classifier.partial_fit(X[Y == 2], Y[Y == 2])
    (*_, optimizer), options = learn.call_args
    assert (options["epochs"], options["batch_size"], optimizer.defaults["lr"]) == (3, 7, 0.5)
    model = twin.model_
    assert twin.partial_fit(X[Y == 2], Y[Y == 2]).model_ is model
    assert classifier.model_.context.detector.memory_bytes < model.context.detector.memory_bytes / 2
    for change, message in (
        ({"backbone": "some/name"}, "without a backbone"),
        ({"hidden": [8]}, "hidden cannot"),
    ):
        with pytest.raises(ValueError, match=message):
            classifier.set_params(**change).partial_fit(X[Y == 3], Y[Y == 3])


def test_the_remedies_for_a_data_frame_are_parameters():
    y = np.arange(40) % 2
    frame = pd.DataFrame(
        {"who": [f"name{row}" for row in range(40)], "on": np.where(y, "01/02/2024", "02/01/2024")}
    )
    classifier = NICEClassifier(data={})
    for key, value in (("date_order", "day-first"), ("ignore_columns", ["who"])):
        with pytest.raises(ValueError, match=rf"the parameter data\['{key}'\]"):
            classifier.fit(frame, y)
        classifier.data[key] = value
    later = pd.DataFrame({"on": ["2024-01-02", "2024-02-01"]})
    assert classifier.fit(frame, y).predict(later).tolist() == [0, 1]
    with pytest.raises(ValueError, match="data has no key 'episodes'"):
        NICEClassifier(data={"episodes": 2}).fit(frame, y)


def test_the_first_rows_keep_to_the_columns_of_the_first_call():
    frame, y = pd.DataFrame(X[:20, 20:23], columns=["a", "b", "c"]), Y[:20]
    classifier = NICEClassifier().fit(frame[:10], y[:10])
    with pytest.raises(ValueError, match="no column 'a'"):
        classifier.partial_fit(frame[10:].rename(columns={"a": "other"}), y[10:])
    classifier.partial_fit(frame.assign(label=y)[10:].rename(columns=str.upper).iloc[:, ::-1], y[10:])
    assert np.array_equal(
        classifier.predict_proba(frame), NICEClassifier().fit(frame, y).predict_proba(frame)
    )


def test_a_stray_file_does_not_turn_the_paths_of_photos_into_texts(tmp_path):
    paths = [str(tmp_path / name) for name in ("0.png", "1.png", "Thumbs.db")]
    for path in paths[:2]:
        Image.new("RGB", (8, 8)).save(path)
    Path(paths[2]).write_text("no picture")
    with pytest.raises(ValueError, match=r"Thumbs\.db"):
        NICEClassifier().fit(paths, ["cat", "dog", "dog"])


def test_a_data_frame_may_hold_categories_dates_and_gaps():
    generator, y = np.random.default_rng(0), np.tile(["early", "late", "red"], 30)
    days = pd.to_timedelta(generator.integers(0, 30, 90) + 300 * (y == "late"), "D")
    frame = pd.DataFrame(
        {
            "on": pd.Timestamp("2024-01-01") + days,
            "colour": np.where(y == "red", "red", generator.choice(["blue", "green"], 90)),
            "size": pd.array(generator.integers(1, 9, 90), "Int64"),
            "code": pd.Categorical(generator.integers(0, 2, 90)),
        }
    )
    frame.loc[:1, "size"] = pd.NA
    with pytest.warns(UserWarning, match="filled with the training mean: size 2"):
        classifier = NICEClassifier().fit(frame[:60], y[:60])
    assert classifier.feature_names_in_.tolist() == list(frame)
    assert classifier.score(frame[60:].iloc[:, ::-1], y[60:]) == 1
    with pytest.raises(ValueError, match="no column 'size'"):
        classifier.predict(frame.drop(columns="size"))


@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
def test_an_export_names_no_folder_of_this_machine(tmp_path, whole, name):
    portable.export(whole.model_, tmp_path / name)
    for folder in (Path(portable.__file__).parent, Path(torch.__file__).parent, tmp_path):
        assert bytes(folder) not in (tmp_path / name).read_bytes()


def test_a_file_that_is_no_classifier_is_refused(tmp_path, whole):
    whole.save(tmp_path / "saved.pt")
    contents = torch.load(tmp_path / "saved.pt")
    planted = contents | {"settings": contents["settings"] | {"model": {"name": "planted:network"}}}
    for other, message in (
        (contents | {"version": 99}, "upgrade"),
        (planted, "needs the code"),
        (contents | {"method": PCA()}, "Python objects"),
        (torch.zeros(1), "neither train nor compare"),
    ):
        torch.save(other, tmp_path / "other.pt")
        with pytest.raises(ValueError, match=message):
            NICEClassifier.load(tmp_path / "other.pt")


def test_a_category_that_says_nothing_does_not_hide_small_differences():
    rng, sizes = np.random.default_rng(0), np.repeat([[24, 86], [300, 300], [10, 48]], 20, 0)
    birds = pd.DataFrame(sizes * rng.normal(1, 0.05, (60, 2)), columns=["mass", "wing"])
    birds["sex"], kinds = rng.choice(["m", "f"], 60), np.arange(60) // 20
    assert NICEClassifier().fit(birds, kinds).score(birds, kinds) == 1


def test_a_stored_file_of_format_1_answers_and_goes_on():
    # It learned 20 birds around each of these masses and wings, and a tit that it then forgot.
    classifier = NICEClassifier.load(Path(__file__).parents[1] / "stored" / "classifier-1" / "birds.pt")
    birds = pd.DataFrame({"mass": [24, 300, 10, 12], "wing": [86, 300, 48, 70], "sex": "f"})
    assert classifier.classes_.tolist() == ["Möwe", "finch", "wren"]
    assert (classifier.score_samples(birds[:3]) >= classifier.known_threshold_).all()
    tits = pd.DataFrame({"mass": [11.5, 12, 12.5], "wing": [71, 68, 70], "sex": ["m", "f", "f"]})
    assert classifier.partial_fit(tits, ["tit"] * 3).predict(birds).tolist() == [
        "finch",
        "Möwe",
        "wren",
        "tit",
    ]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("my card number {} is lost", "needs a backbone"), ("cats/cat{}.JPG", "pictures")],
)
def test_a_column_that_would_be_kept_word_for_word_is_refused(pattern, message):
    frame = pd.DataFrame({"note": [pattern.format(row) for row in range(40)], "size": np.arange(40) % 7})
    with pytest.raises(ValueError, match=message):
        NICEClassifier().fit(frame, np.arange(40) % 2)


def test_whole_number_categories_are_recognised_beside_a_missing_cell():
    y = np.arange(40) % 2
    classifier = NICEClassifier().fit(pd.DataFrame({"shop": pd.Categorical(y + 1)}), y)
    with pytest.warns(UserWarning):
        assert classifier.predict(pd.DataFrame({"shop": [1, 2, np.nan]}))[:2].tolist() == [0, 1]
