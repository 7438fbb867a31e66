"""Users' files from the first command to the last."""

import io
import json
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import results, saved_run
from PIL import Image

from avalanche_nice.serving.files import read_contents
from avalanche_nice.strategies.checkpoint import read_extra

TESTS = Path(__file__).parents[1]
FILES = TESTS / "data" / "files"


@pytest.fixture
def train(output):
    def trained(data, *settings, method="nice"):
        command = f"compare own-data --methods {method} --out out --set model.name=mlp model.hidden=[64]"
        return output(command, *settings, "--dataset", data)

    return trained


def answers(printed):
    return pd.read_csv(io.StringIO(printed))


def test_a_run_prints_and_records_what_it_understood_and_no_path(train):
    printed = train(FILES / "numbered-noise.csv", "epochs=5")
    assert printed.splitlines()[:6] == [
        "Data:     numbered-noise.csv",
        "Label:    column 'label'",
        "Features: f1, f2",
        "Classes:  4, with training+test samples: 0 80+20, 1 80+20, 2 80+20, 3 80+20",
        "Split:    320 samples to train on in 2 episode(s), and 80 to score on, held out",
        "Note:     unused columns in numbered-noise.csv: sample_id",
    ]
    # On 100 random splits of these rows, quadratic discriminants score 30 ± 5. With the counter it is 82.
    assert results("out")["accuracy"].item() < 45
    saved = saved_run("out", "nice")
    for record in (json.loads(saved.with_name("run.json").read_text()), read_extra(saved)["run"]):
        assert record["data_summary"]["features"] == ["f1", "f2"]
    assert read_extra(saved)["run"]["data"]["source"] == "numbered-noise.csv"
    assert str(FILES).encode() not in saved.read_bytes()


def test_large_birds_in_a_later_episode_change_nothing_earlier(train):
    matrices = []
    for last in ("", ",[duck,goose]"):
        train(FILES / "birds-all.csv", f"data.episodes=[[finch,robin],[tit,wren]{last}]", "model.outputs=6")
        result = json.loads(saved_run("out", "nice").with_name("result.json").read_text())
        matrices.append(result["accuracy_matrix"])
    assert matrices[0] == matrices[1][:2]
    assert min(matrices[0][1]) >= 90


def test_a_test_file_may_lack_a_class(train):
    assert "tit 60+0" in train(
        FILES / "birds-all.csv", f"data.test={FILES / 'birds-without-tit.csv'}", "epochs=5"
    )
    assert results("out")["accuracy"].notna().all()


def test_a_test_folder_may_lack_a_class(train):
    for split, names in (("train", "abcd"), ("test", "acd")):
        for name, index in product(names, range(8)):
            pixels = np.full((4, 4), index + 8 * (split == "test"), np.uint8)
            pixels["abcd".index(name)] = 255
            Path("photos", split, name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"photos/{split}/{name}/{index}.png")
    assert "a 8+8, b 8+0, c 8+8, d 8+8" in train("photos", "batch_size=4", method="joint")
    assert results("out")["accuracy"].item() == 100


def test_later_files_follow_the_training_file_only_where_they_are_unclear(train, output):
    train(FILES / "german.txt", "data.decimal=,", "data.encoding=cp1252", "data.episodes=1")
    saved = saved_run("out", "nice")
    Path("dots.csv").write_text("weight,length\n370.000,20.000\n")
    printed = output("predict", saved, FILES / "german-query-1.txt", FILES / "german-query-2.txt", "dots.csv")
    assert answers(printed)["label"].tolist() == ["d_goose", "c_hen", "d_goose", "c_hen", "a_tit"]
    Path("huge.csv").write_text("weight,length\n370,20\n1e30,20\n")
    assert "Sample 2 of huge.csv holds 1e+30" in output("predict", saved, "huge.csv", status=1)


def test_a_new_category_is_named_and_learned(train, output):
    train(FILES / "habitats.csv")
    coast, saved = FILES / "habitats-coast.csv", saved_run("out", "nice")
    assert len(answers(output("predict", saved, coast))) == 40
    assert "new categories of 'habitat'" in output("predict", saved, coast, on="err")
    assert "new categories of 'habitat' in habitats-coast.csv: coast" in output(
        "learn", saved, coast, "--out", "new.pt"
    )
    assert set(answers(output("predict new.pt", coast))["label"]) <= {"gull", "tern"}
    assert "new categories" not in output("predict new.pt", coast, on="err")
    assert [*read_contents("new.pt")["extra"]["later_data"][0]["classes"]] == ["gull", "tern"]
    assert str(FILES).encode() not in Path("new.pt").read_bytes()


def test_predict_and_learn_refuse_pixels_on_another_scale(train, output):
    pixels, labels = np.random.default_rng(0).integers(0, 256, (40, 16)), np.arange(40) % 4
    np.savez("unit.npz", x=pixels / 255, y=labels)
    np.savez("raw.npz", x=pixels * 1.0, y=labels + 4)
    train("unit.npz", "epochs=5")
    for command in ("predict", "learn"):
        error = output(command, saved_run("out", "nice"), "raw.npz", status=1)
        assert "from 0 to 255, and the training inputs are float64 from 0 to 1" in error


def test_classes_far_outside_the_first_ones_range_are_learned_later(train, output):
    train(FILES / "birds-small.csv")
    output("learn", saved_run("out", "nice"), FILES / "birds-big.csv", "--out", "all.pt")
    true = pd.read_csv(FILES / "birds-all.csv").iloc[:, -1]
    found = answers(output("predict all.pt", FILES / "birds-all.csv"))["label"]
    assert true.nunique() == 6 and (found == true).groupby(true).mean().min() >= 0.9


def test_a_saved_run_of_format_1_predicts_and_learns(output):
    # It was trained on semicolons, decimal commas and cp1252, with these weights and wings as class means.
    saved = TESTS / "stored" / "format-1" / "saved-run"
    Path("old.csv").write_text("weight;wing;sex\n24,0;86;M\n30,0;60;F\n12,0;84;F\n10,0;48;M\n")
    before = answers(output("predict", saved, "old.csv"))
    assert before["label"].tolist() == ["finch", "Möwe", "tit", "wren"]
    # At least as sure of the right class as its own release was.
    assert (before["probability"] >= [0.7957, 0.7277, 0.9526, 0.9697]).all()

    noise = np.random.default_rng(0).normal(size=(40, 2)) * [0.6, 1.5]
    new = pd.DataFrame(noise + np.repeat([[20, 45], [20, 70]], 20, axis=0), columns=["weight", "wing"])
    new = new.assign(sex=["M", "F"] * 20, species=["Krähe"] * 20 + ["lark"] * 20)
    new.to_csv("new.csv", index=False, float_format="%.3f")
    output("learn", saved, "new.csv", "--out", "new.pt")
    labels = answers(output("predict new.pt old.csv new.csv"))["label"].to_numpy()
    assert labels[:4].tolist() == before["label"].tolist()
    assert (labels[4:] == new["species"]).groupby(new["species"]).mean().min() >= 0.9
