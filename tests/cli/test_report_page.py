import json
import re
from pathlib import Path

import numpy as np
import pytest
from commands import results, run
from helpers import write_mnist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.usefixtures("project")


def pictures():
    return sorted(path.stem for path in Path("out/figures").glob("*.png"))


def test_a_chart_needs_two_dots_and_no_table_stands_twice():
    command = "compare small.yaml --out out --set epochs=1"
    run(f"{command} --methods joint")
    assert pictures() == []
    run(f"{command} name=other --methods er joint")
    # Only ER has a memory.
    assert pictures() == ["2_episodes", "2_time"]
    page = Path("out/report.html").read_text()
    assert page.count("<th>accuracy %</th>") == 2 and "<th>other</th>" not in page


@pytest.mark.filterwarnings("default")
def test_a_resumed_run_keeps_its_warnings_and_its_curve(recwarn):
    command = "compare small.yaml --out out --methods own_methods:Warns --seeds 0 1"
    Path("interrupt").touch()
    assert run(command) != 0
    Path("interrupt").unlink()
    assert run(command) == 0
    page = Path("out/report.html").read_text()
    assert "<b>own_methods:Warns x1, seed 0 1:</b> &lt;b&gt;bold&lt;/b&gt; $x^$</li>" in page
    assert "soon gone" not in page
    assert {"<b>bold</b> $x^$", "soon gone"} <= {str(each.message) for each in recwarn}
    log = EventAccumulator(f"out/tensorboard/{results('out')['run'][0]}").Reload()
    # An epoch has 48 samples, or 6 steps, and a point needs 10.
    assert [event.step for event in log.Scalars("Training/loss")] == [12, 24, 36, 48, 60, 72]


@pytest.mark.parametrize("n_classes", [4, 24])
def test_classes_go_by_their_names_which_stay_text(n_classes):
    names = ["$\\frac{$", "<script>", "=a|b", "猫" * 40, *(f"z{each}" for each in range(n_classes - 4))]
    x, y = np.eye(n_classes, dtype=np.float32).repeat(8, 0), np.repeat(names, 8)
    # Two test samples of the first class look like the second.
    np.savez("odd.npz", x_train=x, y_train=y, x_test=np.r_[x[8:10], x[2:]], y_test=y)
    settings = "model.hidden=[] optimizer=adam lr=0.3 data.normalize=none"
    assert run(f"compare small.yaml --dataset odd.npz --out out --methods joint --set {settings}") == 0
    result = json.loads(Path("out/runs", results("out")["run"][0], "result.json").read_text())
    assert result["history"][-1]["answers"][names[0]] == {names[0]: 6, names[1]: 2}
    page, markdown = (Path("out", name).read_text(encoding="utf-8") for name in ("report.html", "tables.md"))
    cells = "|".join(re.findall(r"<td>(.*?)</td>", page))
    assert "|$\\frac{$|75.0|&lt;script&gt;|100.0|" in cells and "|$\\frac{$|&lt;script&gt;|2|25.0|" in cells
    assert re.search(r"\| =a\\\|b +\| +100.0 \|", markdown) and "<script>" not in page + markdown
    assert pictures() == ["1_confusions_1"] * (n_classes > 20)
    assert ("class=matrix" in page) == (n_classes <= 20)


def test_a_standard_sets_classes_get_their_names(project):
    write_mnist(project)
    (project / "MNIST").rename("FashionMNIST")
    assert (
        run("compare small.yaml --out out --methods joint --data-root . --set data.source=fashion epochs=1")
        == 0
    )
    assert "| 9 Ankle boot " in Path("out/tables.md").read_text(encoding="utf-8")
