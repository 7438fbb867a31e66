from pathlib import Path

import pytest
from commands import run, write_table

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
    assert Path("out/tables.tex").read_text().count("(2 of 3 seeds)") == 2
