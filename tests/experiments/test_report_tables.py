import re

import pandas as pd
import pytest

from avalanche_nice.experiments.published import has_papers_form, papers_figure
from avalanche_nice.experiments.reporting import tables
from avalanche_nice.experiments.running.folder import spreadsheet_csv
from avalanche_nice.experiments.running.sweep import Execution


def record(method, seed, accuracy, budget=1):
    scores = {"accuracy": accuracy, "forgetting": 5, "memory_bytes": 9, "train_seconds": 1, "eval_seconds": 1}
    names = {"dataset": "fashion", "paper": "fashion", "method": method, "run": "", "keywords": {}}
    return names | {"budget": budget, "seed": seed, "history": [scores | {"published": {}}]}


def test_a_table_sets_the_papers_figure_beside_our_mean_and_deviation():
    records = [record("er", seed, accuracy, 2) for seed, accuracy in enumerate((60, 62, 64))]
    table = tables.measure_table([*records, record("own", 0, 50)], "accuracy")
    assert table.columns.tolist() == ["method", "budget", "fashion", "fashion (paper)"]
    assert table.to_numpy().tolist() == [["own", "x1", "50.0", ""], ["er", "x2", "62.0 ± 2.0", "66.6 ± 1.7"]]


def test_the_papers_figures_are_those_of_tables_4_and_5():
    assert papers_figure("accuracy", "mnist", "nice-logistic", 1) == (83.4, 0.8)
    assert papers_figure("accuracy", "tiny-imagenet", "naive", 0) == (10.2, 0.4)
    assert papers_figure("forgetting", "cifar10", "tamil", 4) == (55.8, 7.5)
    assert papers_figure("forgetting", "cifar10", "er", 1) is None
    assert has_papers_form("cifar10", (3, 32, 32), [[0, 1]] * 5)
    assert not has_papers_form("cifar10", (3, 32, 32), [[0]] * 10)


def test_names_stay_text_in_every_format():
    table = pd.DataFrame({"method": ["=<b>&_$|\\x"]})
    assert "<td>=&lt;b&gt;&amp;_$|\\x</td>" in tables.as_html(table)
    assert r"=\textless{}b\textgreater{}\&\_\$\textbar{}\textbackslash{}x \\" in tables.as_latex(table)
    assert r"| =&lt;b&gt;&amp;\_\$\|\\x |" in tables.as_markdown(table)
    cells = pd.DataFrame({"label": ["=1+1", "@a", "-1", "a,b"], "change": [-1.5, 0, 1e6, 2]})
    assert spreadsheet_csv(cells) == "label,change\n'=1+1,-1.5\n'@a,0\n-1,1000000\n\"a,b\",2\n"


@pytest.mark.parametrize("layout", [tables.as_text, tables.as_markdown, tables.as_latex, tables.as_html])
def test_cells_are_neither_read_as_numbers_nor_cut(layout):
    table = pd.DataFrame(
        [["01", "50.0", "x" * 200], ["1e3", "7.10", "a\x1bb"]], columns=["method", "b", "method"]
    )
    assert {"01", "50.0", "x" * 200, "1e3", "7.10", "a b"} <= set(re.findall(r"a b|[\w.]+", layout(table)))


def test_workers_take_the_gpus_in_turn():
    assert Execution(["cuda:0", "cuda:2"]).devices_in_turn(3) == ["cuda:0", "cuda:2", "cuda:0"]
