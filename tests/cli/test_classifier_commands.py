"""From `train` to an export, on a table, on photos and on text."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from commands import NAMES, results, saved_run, write_table
from helpers import blobs
from tiny_backbones import COLOURS, TOPICS, messages, write_photos

from avalanche_nice import NICEClassifier

TESTS = Path(__file__).parents[1]
FILES = TESTS / "data" / "files"


def onnx_session(path):
    session = onnxruntime.InferenceSession(path)
    return session, {
        key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()
    }


def assert_agree(probabilities, familiarity, notes, answers):
    assert np.array(notes["class_names"])[probabilities.argmax(1)].tolist() == answers["label"].tolist()
    assert probabilities.max(1) == pytest.approx(answers["probability"].to_numpy(), abs=1e-3)
    assert (familiarity >= notes["known_threshold"]).tolist() == answers["known"].tolist()


def test_classes_are_added_extended_forgotten_and_renamed(output, predict):
    write_table("first.csv", range(3))
    write_table("more.csv", range(2, 5), seed=1)
    test = write_table("test.csv", seed=5)
    assert "ant 30+0, bee 30+0, cat 30+0" in output("train first.csv --out 1.pt")
    assert "5 classes, 2 of them new" in output("learn 1.pt more.csv --out 2.pt")
    output("forget 2.pt bee --out 3.pt")
    output("rename 3.pt cat lynx --out 4.pt")
    assert b"bee" not in str(torch.load("4.pt")["extra"]).encode()
    answers, truth = predict("4.pt", "test.csv", "--top", 9), test["label"].replace("cat", "lynx")
    is_learned = ~truth.isin(["bee", "fox"])
    assert (answers["label"] == truth)[is_learned].mean() > 0.95
    assert answers["known"][is_learned].mean() > 0.85 and answers["known"][~is_learned].mean() < 0.3
    assert list(answers)[:7] == [
        "file",
        "sample",
        "label",
        "probability",
        "known",
        "label_2",
        "probability_2",
    ]
    ranked = answers.filter(like="probability").to_numpy()
    assert (
        ranked.shape[1] == 4 and (np.diff(ranked) <= 0).all() and ranked.sum(1) == pytest.approx(1, abs=1e-3)
    )
    assert NICEClassifier.load("4.pt").predict(test).tolist() == answers["label"].tolist()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("forget 1.pt cow --out 2.pt", "no class 'cow'; its classes are ant, bee"),
        ("forget 1.pt ant bee --out 2.pt", "all of its classes"),
        ("forget 1.pt ant --out 1.pt", "never overwrites"),
        ("train first.csv --out 1.pt", "never overwrites"),
        ("rename 1.pt ant bee --out 2.pt", "in use"),
        ("rename 1.pt ant Bee --out 2.pt", "look like one"),
        ("learn 1.pt upper.csv --out 2.pt", "look like one"),
        ("evaluate 1.pt upper.csv", "look like one"),
        ("learn 1.pt first.csv --out 2.pt --set model.hidden=[4]", "network is fixed"),
        ("learn 1.pt first.csv --out 2.pt --set data.backbone=some/name", "trained without a backbone"),
        ("train first.csv --out 2.pt --set epoch=3", "did you mean 'epochs'"),
        ("train first.csv --out 2.pt --set data.test_fraction=0.5", "does not apply"),
        ("train first.csv --out 2.pt --backbone some/name", "no images or free text"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(output, command, message):
    table = write_table("first.csv", range(2))
    table.assign(label=table["label"].str.upper()).to_csv("upper.csv", index=False)
    output("train first.csv --out 1.pt")
    assert message in output(command, status=1)
    assert not Path("2.pt").exists()


@pytest.mark.parametrize(
    ("labels", "classes"), [([10, 2], [2, 10]), ([True, False], [False, True]), (["07", "8"], ["07", "8"])]
)
def test_a_files_labels_reach_python_in_their_own_type(output, labels, classes):
    table = write_table("first.csv", range(2))
    y = np.array(labels)[(table.pop("label") == "bee").to_numpy(int)]
    table.assign(label=y).to_csv("first.csv", index=False)
    output("train first.csv --out 1.pt")
    classifier = NICEClassifier.load("1.pt")
    assert classifier.classes_.tolist() == classes and classifier.classes_.dtype == y.dtype
    assert classifier.partial_fit(table, y).score(table, y) > 0.95
    # Names of folders may be numbers, and still be given as text.
    assert NICEClassifier.load("1.pt").partial_fit(table, y.astype(str)).score(table, y.astype(str)) > 0.95


def test_evaluate_scores_each_class_and_lists_the_confusions(output):
    output("train animals.csv --out 1.pt --set data.episodes=[[ant,bee,cat]]")
    table = write_table("test.csv", range(2))
    table.loc[:, "label"] = table.sort_values("label").assign(new=["bee"] * 10 + ["ant"] * 20 + ["bee"] * 30)[
        "new"
    ]
    table.to_csv("test.csv", index=False)
    lines = [line.split() for line in output("evaluate 1.pt test.csv").splitlines()]
    rows = [line[:4] for line in lines]
    assert ["ant", "20", "100.0", "66.7"] in rows and ["bee", "40", "75.0", "100.0"] in rows
    assert ["Accuracy:", "83.3%", "of", "60"] in rows and lines[-2] == ["bee", "ant", "10"]
    assert "the model lacks, and that have no accuracy: 3" in output("evaluate 1.pt animals.csv")


def test_the_guards_on_users_files_hold(output, predict):
    printed = output("train", FILES / "numbered-noise.csv", "--out", "noise.pt")
    assert "unused columns in numbered-noise.csv: sample_id" in printed
    assert str(FILES).encode() not in Path("noise.pt").read_bytes()
    output("train", FILES / "birds-small.csv", "--out", "small.pt")
    output("learn small.pt", FILES / "birds-big.csv", "--out", "all.pt")
    truth = pd.read_csv(FILES / "birds-all.csv").iloc[:, -1]
    assert (predict("all.pt", FILES / "birds-all.csv")["label"] == truth).groupby(truth).mean().min() >= 0.9
    output("train", FILES / "german.txt", "--out", "german.pt", "--set", "data.encoding=cp1252")
    assert predict("german.pt", FILES / "german-query-1.txt")["label"].tolist() == ["d_goose", "c_hen"]
    pixels, labels = np.random.default_rng(0).integers(0, 256, (40, 16)), np.arange(40) % 4
    np.savez("unit.npz", x=pixels / 255, y=labels)
    np.savez("raw.npz", x=pixels * 1.0, y=labels)
    output("train unit.npz --out unit.pt")
    for command in ("predict", "learn", "evaluate"):
        assert "from 0 to 255" in output(command, "unit.pt", "raw.npz", status=1)


def test_photos_go_through_the_backbone_to_an_export(output, predict, backbone):
    write_photos("first/train", COLOURS[:3])
    write_photos("first/test", COLOURS[:3], 3, seed=1)
    write_photos("more", COLOURS[2:])
    write_photos("new", COLOURS, 3, seed=2)
    printed = output("train first --out 1.pt --backbone", backbone("timm"))
    assert "images through timm" in printed and "Accuracy: 100.0% of 9 samples" in printed
    output("learn 1.pt more --out 2.pt")
    answers = predict("2.pt", "new")
    assert answers["label"].tolist() == [Path(file).parent.name for file in answers["file"]]
    assert "holds no images" in output("predict 2.pt animals.csv", status=1)
    for other in ("some/name", "none", "no_folder"):
        assert "not the backbone" in output(f"predict 2.pt new --set data.backbone={other}", status=1)

    output("export 2.pt --out model.onnx")
    session, notes = onnx_session("model.onnx")
    (recipe,) = [
        part
        for part in (TESTS.parent / "docs/classifier.md").read_text().split("```")
        if "def pixels" in part
    ]
    names = {}
    exec(recipe.partition("\n")[2], names)
    x = np.stack([names["pixels"](file, **notes["resize"]) for file in answers["file"]])
    assert_agree(*session.run(None, {"x": x}), notes, answers)


def test_text_beside_other_columns_goes_through_the_backbone_to_an_export(output, predict, backbone):
    from transformers import AutoTokenizer

    def write(path, seed):
        table = messages([*TOPICS], seed=seed)
        table.insert(1, "length", table["message"].str.len() / 10)
        table.loc[0, "length"] = table.loc[1, "message"] = None
        table.to_csv(path, index=False)
        return table

    write("first.csv", 0)
    test = write("test.csv", 1)
    printed = output("train first.csv --out 1.pt --backbone", backbone("bert"))
    assert "column 'topic'" in printed and "message (text through bert), length" in printed
    answers = predict("1.pt", "test.csv")
    assert (answers["label"] == test["topic"]).mean() > 0.9
    assert "under the header 'message'" in output("predict 1.pt", "the bank", status=1)

    output("export 1.pt --out model.onnx")
    session, notes = onnx_session("model.onnx")
    assert notes["tokenizer"]["name"] == "bert"
    assert all(bytes(backbone("bert")) not in Path(each).read_bytes() for each in ("1.pt", "model.onnx"))
    tokenizer = AutoTokenizer.from_pretrained(backbone("bert"))
    tokens = tokenizer(test["message"].fillna("").tolist(), padding=True, return_tensors="np")
    inputs = {
        "x": test[["length"]].to_numpy(np.float32),
        "input_ids": tokens["input_ids"],
        "attention_mask": tokens["attention_mask"] * test[["message"]].notna().to_numpy(),
    }
    assert_agree(*session.run(None, inputs), notes, answers)


def test_compare_takes_a_backbone_and_its_run_predicts_from_photos(output, predict, backbone):
    write_photos("photos", COLOURS[:4])
    output("compare own-data --dataset photos --methods nice --out out --backbone", backbone("timm"))
    assert results("out")["accuracy"].item() == 100
    assert set(predict(saved_run("out", "nice"), "photos/red")["label"]) == {"red"}


def test_a_nice_file_needs_no_avalanche_and_predict_no_scikit_learn(output):
    output("compare small.yaml --methods nice --out out --set data.episodes=[[ant,bee],[cat,dog]]")
    saved = str(saved_run("out", "nice"))
    script = f"""
import sys
sys.modules["avalanche"] = None
from avalanche_nice.cli import main
assert main(["predict", {saved!r}, "animals.csv", "--device", "cpu"]) == 0
assert not {{"sklearn", "torchvision", "torch._dynamo"}} & sys.modules.keys()
assert main(["learn", {saved!r}, "animals.csv", "--out", "1.pt", "--device", "cpu"]) == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, env={"PYTHONPATH": str(TESTS.parent)})
    output("forget 1.pt ant --out 2.pt")
    assert NICEClassifier.load("2.pt").classes_.tolist() == NAMES[1:]


def test_a_network_that_learned_turns_and_may_not_widen_takes_new_classes(output, predict):
    for name, labels in (("first", (0, 1)), ("second", (2, 3))):
        x, y = blobs(labels, (1, 4, 4), 12)
        np.savez(f"{name}.npz", x=x.numpy(), y=y.numpy())
    output("train first.npz --backbone none --out a.pt --set turns=true columns=2 max_growth=1 epochs=2")
    assert "4 classes, 2 of them new" in output("learn a.pt second.npz --out b.pt")
    assert predict("b.pt", "second.npz")["label"].tolist() == y.tolist()
