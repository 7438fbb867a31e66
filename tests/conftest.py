import os
import random
from functools import cache

import numpy as np
import pytest
import tiny_backbones
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Test workers already fill the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    # Avalanche draws from all three, for instance for a validation split.
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """From timm, vit or bert to the folder of a tiny one."""
    root = tmp_path_factory.mktemp("backbones")
    with pytest.MonkeyPatch.context() as patch:
        # Local backbones are copied there.
        patch.setenv("TORCH_HOME", str(root / "cache"))
        yield cache(lambda kind: getattr(tiny_backbones, f"save_{kind}")(root / kind))
