import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from commands import NAMES, run, saved_run, write_project, write_table
from PIL import Image


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Runs that know four of the six classes. Their data is gone."""
    folder = tmp_path_factory.mktemp("trained")
    write_project(folder)
    settings = ["--set", "data.episodes=[[dog, ant], [bee, cat]]", "--out", folder / "out"]
    assert run("compare", folder / "small.yaml", "--methods", "nice", "tamil", "xder", *settings) == 0
    (folder / "animals.csv").unlink()
    return folder / "out"


@pytest.mark.parametrize("method", ["nice", "tamil"])
def test_a_saved_run_names_the_class_of_each_row(trained, predict, method):
    table = write_table("new.csv", range(4), seed=5)
    table[table.columns[-2::-1]].to_csv("new.csv", index=False)
    answers = predict(saved_run(trained, method), "new.csv")
    assert answers["sample"].tolist() == list(range(1, 121))
    assert (answers["label"] == table["label"]).mean() > 0.9


@pytest.mark.parametrize(
    ("method", "out"),
    [("nice", "model.onnx"), ("nice", "model.pt2"), ("tamil", "model.onnx"), ("xder", "model.pt2")],
)
def test_an_export_answers_raw_inputs_as_predict_does(trained, predict, method, out):
    x = write_table("new.csv", range(4), seed=5).drop(columns="label").to_numpy(np.float32, copy=True)
    assert run("export", saved_run(trained, method).parent, "--out", out) == 0
    if out.endswith(".onnx"):
        session = onnxruntime.InferenceSession(out)
        (probabilities,), notes = session.run(None, {"x": x}), session.get_modelmeta().custom_metadata_map
    else:
        notes = {"class_names": ""}
        probabilities = torch.export.load(out, extra_files=notes).module()(torch.from_numpy(x)).numpy()
    answers = predict(saved_run(trained, method), "new.csv")
    assert [json.loads(notes["class_names"])[label] for label in probabilities.argmax(1)] == [
        *answers["label"]
    ]
    assert probabilities.max(1) == pytest.approx(answers["probability"].to_numpy(), abs=1e-3)


def test_an_export_of_a_run_tells_known_inputs_on_request(trained, predict, output):
    x = write_table("new.csv", seed=5).drop(columns="label").to_numpy(np.float32, copy=True)
    output("export", saved_run(trained, "nice"), "--known", "--out", "model.pt2")
    notes = {"known_threshold": ""}
    _, familiarity = torch.export.load("model.pt2", extra_files=notes).module()(torch.from_numpy(x))
    known = predict(saved_run(trained, "nice"), "new.csv")["known"]
    assert (familiarity >= json.loads(notes["known_threshold"])).tolist() == known.tolist()
    assert set(known) == {True, False}
    assert "cannot tell known" in output("export", saved_run(trained, "xder"), "--known", status=1)


def test_a_model_that_fixes_the_batch_size_is_not_exported(output):
    name = "own_methods:counting_network"
    output(f"train animals.csv --out 1.pt --set model={name} epochs=2")
    assert "one batch size only" in output("export 1.pt --trust", name, status=1)
    assert not Path("1.pt2").exists()


def test_learn_adds_classes_into_a_new_file_and_reports_the_old_ones(trained, predict, capsys):
    saved = saved_run(trained, "nice")
    before, test = saved.read_bytes(), write_table("test.csv", seed=5)
    for label, (old, new) in zip((4, 5), ((saved, "five.pt"), ("five.pt", "six.pt")), strict=True):
        write_table("more.csv", [label])
        assert run("learn", old, "more.csv", "--test", "test.csv", "--out", new) == 0
    *_, header, dog, _, _, _, _, fox = [line.split() for line in capsys.readouterr().out.splitlines()[:-2]]
    is_right = [predict(file, "test.csv")["label"] == test["label"] for file in ("five.pt", "six.pt")]
    was, now = (100 * each[test["label"] == "dog"].mean() for each in is_right)
    assert header == ["class", "before", "after", "change"]
    assert dog == ["dog", f"{was:.1f}", f"{now:.1f}", f"{now - was:.1f}"]
    assert fox[:2] == ["fox", "-"]
    assert is_right[1].groupby(test["label"]).mean().min() > 0.8
    assert saved.read_bytes() == before


@pytest.mark.parametrize(
    ("method", "labels", "out", "message"),
    [
        ("xder", [3, 4], "new.pt", "already learned class 'dog'"),
        ("xder", [4, 5], "new.pt", "model.outputs"),
        ("nice", [4, 5], "small.yaml", "never overwrites"),
    ],
)
def test_learn_refuses_before_training(trained, project, capsys, method, labels, out, message):
    write_table("more.csv", labels)
    assert run("learn", saved_run(trained, method), "more.csv", "--out", out) == 1
    assert message in capsys.readouterr().err


def test_a_replay_method_learns_into_its_spare_outputs(predict):
    settings = ["--set", "data.episodes=[[ant, bee], [cat, dog]]", "model.outputs=6"]
    assert run("compare small.yaml --methods fdr --out out", *settings) == 0
    write_table("more.csv", [4, 5])
    assert run("learn", saved_run("out", "fdr"), "more.csv", "--out", "new.pt") == 0
    assert set(predict("new.pt", "animals.csv")["label"]) == set(NAMES)


def test_a_file_cannot_have_code_imported_unless_the_user_names_it(predict, capsys):
    assert run("compare small.yaml --methods nice --out out --set model=own_methods:network") == 0
    saved = saved_run("out", "nice")
    assert len(predict(saved, "animals.csv", "--trust", "own_methods:network")) == 180
    Path("planted.py").write_text("open('imported', 'w').close()")
    contents = torch.load(saved)
    for change in ({"model": {"name": "planted:network"}}, {"strategy": "planted:Strategy"}):
        torch.save(
            contents | {"extra": contents["extra"] | {"run": contents["extra"]["run"] | change}}, "other.pt"
        )
        assert run("predict other.pt animals.csv --trust own_methods:network") == 1
        assert "needs the code 'planted:" in capsys.readouterr().err
    assert not Path("imported").exists()


def test_an_image_folder_goes_from_compare_to_predict(predict, capsys):
    generator = np.random.default_rng(0)
    for colour in ("red", "green", "blue", "yellow"):
        Path("photos", colour).mkdir(parents=True)
        for index in range(10):
            clean = np.asarray(Image.new("RGB", tuple(generator.integers(6, 12, 2)), colour))
            Image.fromarray(clean ^ generator.integers(0, 32, clean.shape, np.uint8)).save(
                f"photos/{colour}/{index}.png"
            )
    assert run("compare own-data --dataset photos --methods nice --out out") == 0
    Image.new("RGB", (50, 20), "blue").save("large.jpg")
    answers = predict(saved_run("out", "nice"), "large.jpg", "photos/red")
    assert answers["label"].tolist() == ["blue", *["red"] * 10]
    assert run("predict", saved_run("out", "nice"), "animals.csv") == 1
    assert "the training inputs are uint8" in capsys.readouterr().err
