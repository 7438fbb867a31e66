import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ORDER = ["config", "running", "reporting", "papers"]

_IMPORT_EVERYTHING = """
import importlib, pkgutil, sys, warnings

def watched(function):
    def call(*arguments, **keywords):
        if (caller := sys._getframe(1).f_globals["__name__"]).startswith("avalanche_nice"):
            sys.exit(f"{caller} sets a warning filter.")
        return function(*arguments, **keywords)
    return call

warnings.filterwarnings = watched(warnings.filterwarnings)
warnings.simplefilter = watched(warnings.simplefilter)
import avalanche_nice
for module in pkgutil.walk_packages(avalanche_nice.__path__, "avalanche_nice."):
    importlib.import_module(module.name)
"""


def test_no_part_of_the_package_filters_warnings_when_imported():
    assert subprocess.run([sys.executable, "-c", _IMPORT_EVERYTHING], cwd=ROOT).returncode == 0


def test_the_folders_of_experiments_import_in_one_direction():
    home = ROOT / "avalanche_nice" / "experiments"
    for path in home.rglob("*.py"):
        folder = path.relative_to(home).parts[0]
        above = ORDER[ORDER.index(folder) + 1 :] if folder in ORDER else ORDER
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.module.startswith(
                    tuple(f"avalanche_nice.experiments.{each}" for each in above)
                ), path
