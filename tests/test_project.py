"""The manual's examples, the scripts and the layout."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest
from timings.common import Options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LEVELS = [
    {"training"},
    {"neurons"},
    {"data", "models"},
    {"nice", "sleep"},
    {"serving"},
    {"strategies"},
    {"baselines"},
    {"experiments"},
    {"cli"},
]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples_in(page)], ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples_in(page):
        exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


def test_imports_point_down_the_layout_and_methods_do_not_import_each_other():
    level = {folder: index for index, folders in enumerate(LEVELS) for folder in folders}
    for folder in level:
        for path in (ROOT / "avalanche_nice" / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("avalanche_nice."):
                    other = node.module.split(".")[1]
                    assert other == folder or level[other] < level[folder], f"{path.name} imports {other}"


@pytest.mark.parametrize("section", ["nice", "replay"])
def test_a_benchmark_section_runs(section):
    rows = list(import_module(f"timings.{section}").run(Options("cpu", None, quick=True)))
    assert rows and all(row.seconds > 0 and row.baseline_seconds > 0 for row in rows)
