"""NICE without Avalanche. Start at `learner.py`."""

import os

# oneDNN compiles a CPU convolution for each shape, and keeps 1,024. The compact step on a deep network cycles
# through more, and would compile all of them again every time. torch has no call to raise the limit, and the
# variable is read once, at the process's first convolution, which often comes before a learner is built.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "4096")
