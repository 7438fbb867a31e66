"""Sleep where numba can write no cache, in a process that has no use for Avalanche."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import avalanche_nice

PROGRAM = """
import sys, torch
from avalanche_nice import sleep_once
from avalanche_nice.sleep import recall

(report,) = sleep_once(torch.nn.Linear(8, 3), torch.rand(3, 8), range(3), seed=0, steps=100)
print(report.spikes > 0, recall._compete.stats.cache_path, "avalanche" in sys.modules)
"""


def test_sleep_once_works_in_a_read_only_install_without_importing_avalanche(tmp_path):
    package = tmp_path / "avalanche_nice"
    shutil.copytree(
        Path(avalanche_nice.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file in the place of each cache folder stops root too, which permissions would not.
    blocked = package / "sleep" / "__pycache__"
    blocked.touch()
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=os.environ | homes, capture_output=True, text=True
    )
    assert done.stdout.split() == ["True", "None", "False"], done.stderr
