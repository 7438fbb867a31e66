import shutil
from pathlib import Path

import pytest
from commands import results, run, write_table

import avalanche_nice

pytestmark = pytest.mark.usefixtures("project")


def notes(capsys):
    """The printed notes, each of which must stand in all three files too."""
    printed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Note: ")]
    for name in ("tables.md", "tables.tex", "report.html"):
        assert Path("out", name).read_text().count("Note: ") == len(printed)
    return printed


def test_rows_with_different_models_and_memories_are_named(capsys):
    run("compare small.yaml --out out --methods er der --set epochs=1")
    assert notes(capsys) == []
    run("compare small.yaml --out out --methods der --set epochs=1 model.hidden=[6]")
    models, memories = notes(capsys)
    assert "mlp(hidden=[6], init=default, outputs=6) for der x1; mlp(hidden=[48]" in models
    # 40 patterns of 6 classes over 12 + 6 + 6 neurons are 15 inputs of 48 bytes.
    assert "15 inputs for der x1; 41 inputs for er x1" in memories


def test_runs_hidden_by_other_data_of_the_same_name_are_counted(capsys):
    run("compare small.yaml --out out --methods naive --seeds 0 1 --set epochs=1 name=<i>")
    write_table("animals.csv", seed=1)
    run("compare small.yaml --out out --methods naive --set epochs=1 name=<i>")
    (note,) = notes(capsys)
    assert "<i>: 2 earlier run(s)" in note
    assert "<i>" not in Path("out/report.html").read_text() + Path("out/tables.md").read_text()


def test_a_mean_that_lacks_a_seed_says_so(capsys):
    run("compare small.yaml --out out --methods own_methods:FailsOnSeedOne --seeds 0 1 2 --set epochs=1")
    (note,) = notes(capsys)
    assert "no result for 1 of 3 seed(s)" in note
    assert Path("out/tables.tex").read_text().count("(2 of 3 seeds)") == 3


def test_runs_of_an_older_release_are_never_hidden_or_mixed_in_silence(capsys):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1" / "results", "out")
    assert run("compare quickstart --out out --methods er --seeds 1") == 0
    printed, shown = " ".join(notes(capsys)), set(results("out")["method"])
    assert "er x1, seed 0" in printed and "they come from version 0.1.0" in printed
    assert ("0.1.0 for nice x1" if "nice" in shown else "nice x1, seed 0") in printed


def test_rows_from_two_releases_are_named(capsys, monkeypatch):
    for version, method in (("7.0", "naive"), ("7.1", "joint")):
        monkeypatch.setattr(avalanche_nice, "__version__", version)
        capsys.readouterr()
        run(f"compare small.yaml --out out --methods {method} --set epochs=1")
    (note,) = notes(capsys)
    assert "7.1 for joint; 7.0 for naive" in note


def test_seeds_hidden_by_other_settings_are_named(capsys):
    run("compare small.yaml --out out --methods naive --seeds 0 1 2 --set epochs=1")
    run("compare small.yaml --out out --methods naive --seeds 1 --set epochs=2")
    (note,) = notes(capsys)
    assert "2 earlier run(s) are not shown (naive, seed 0 2): they used other settings" in note


def test_a_memory_of_less_than_one_input_a_class_is_named(capsys):
    # At x1 the budget holds 41.25 inputs, for 6 classes.
    with pytest.warns(UserWarning, match="holds 4 input"):
        run("compare small.yaml --out out --methods er --budgets 0.1 0.15 --set epochs=1")
    (note,) = notes(capsys)
    assert "animals: er x0.1 can store fewer inputs" in note
