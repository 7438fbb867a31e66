import os
import subprocess
import sys

PROGRAM = """
import os
import avalanche_nice
print(os.environ.get("{0}"))
import avalanche_nice.nice
print(os.environ.get("{0}"))
"""
VARIABLE = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"


def test_only_nice_enlarges_the_kernel_cache_and_a_users_own_size_stays():
    bare = {name: value for name, value in os.environ.items() if name != VARIABLE}
    for environment, expected in ((bare, ["None", "4096"]), (bare | {VARIABLE: "7"}, ["7", "7"])):
        command = [sys.executable, "-c", PROGRAM.format(VARIABLE)]
        assert subprocess.check_output(command, env=environment, text=True).split() == expected
