"""The manual's examples, the scripts and the layout."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import avalanche
import pytest
from timings.common import Options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LEVELS = [
    {"training"},
    {"neurons"},
    {"models"},
    {"data"},
    {"nice", "sleep"},
    {"serving"},
    {"strategies"},
    {"baselines"},
    {"experiments"},
    {"cli"},
]
LOWER_HALF = set().union(*LEVELS[: LEVELS.index({"strategies"})])
PACKAGE = ROOT / "avalanche_nice"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}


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


def nodes_in(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def imports_of(module):
    """Every module named in an import, be it inside a function or under TYPE_CHECKING."""
    for node in nodes_in(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


def folder_of(module):
    return module.partition(".")[2].partition(".")[0]


def test_imports_point_down_the_layout():
    level = {folder: index for index, folders in enumerate(LEVELS) for folder in folders}
    for module in filter(folder_of, MODULES):
        for other in imports_of(module):
            if other in MODULES and folder_of(other) not in ("", folder_of(module)):
                assert level[folder_of(other)] < level[folder_of(module)], f"{module} imports {other}"


def test_the_lower_half_imports_no_avalanche():
    lower = [module for module in MODULES if folder_of(module) in LOWER_HALF]
    assert "avalanche_nice.nice.learner" in lower
    for module in lower:
        assert not [other for other in imports_of(module) if other.split(".")[0] == "avalanche"], module
    script = f"import sys; sys.modules['avalanche'] = None; import {', '.join(lower)}"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_no_files_import_each_other_in_a_circle():
    imports = {module: set(imports_of(module)) & MODULES.keys() for module in MODULES}
    # The package's root imports its public names on first use only.
    imports["avalanche_nice"] = set()
    TopologicalSorter(imports).prepare()


def test_no_folder_holds_much_more_than_a_dozen_files():
    for folder in {path.parent for path in MODULES.values()}:
        files = [path for path in folder.iterdir() if path.is_file() and path.name != "__init__.py"]
        assert len(files) <= 14, folder


def private_names_defined_in(nodes):
    """Private functions and classes, and the private attributes that are set on `self`."""
    definitions = ast.FunctionDef | ast.ClassDef
    names = {node.name for node in nodes if isinstance(node, definitions)} | {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_on_self(node)
    }
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def is_on_self(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id == "self"


def test_private_names_of_avalanche_occur_in_one_file():
    home = Path(avalanche.__file__).parent
    templates, others = (
        private_names_defined_in([node for path in folder.rglob("*.py") for node in nodes_in(path)])
        for folder in (home / "training" / "templates", home)
    )
    # A subclass of a template may override and call its hooks.
    hooks = {name for name in templates if name.startswith(("_before_", "_after_"))}
    private = others - hooks
    assert {"_stop_training", "_criterion", "_flat_data", "_ICaRLPlugin"} <= private
    for module, path in MODULES.items():
        if folder_of(module) in LOWER_HALF or module == "avalanche_nice.strategies.internals":
            continue
        nodes = nodes_in(path)
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        used |= {node.name for node in nodes if isinstance(node, ast.alias)}
        used |= {
            node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
        }
        # A file's own attribute may happen to share a name with one of a class that it does not extend.
        own = private_names_defined_in(nodes) - templates
        overridden = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        assert not (used & private) - own - overridden, module


@pytest.mark.parametrize("section", ["nice", "replay"])
def test_a_benchmark_section_runs(section):
    rows = list(import_module(f"timings.{section}").run(Options("cpu", None, quick=True)))
    assert rows and all(row.seconds > 0 and row.baseline_seconds > 0 for row in rows)
