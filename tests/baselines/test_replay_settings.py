import numpy as np
import pytest
import torch
from replay_helpers import build

from avalanche_nice.baselines import ER, FDR, XDER


@pytest.mark.parametrize(
    ("method", "name", "value", "allowed"),
    [
        (ER, "mem_size", 0, "greater than or equal to 1"),
        (ER, "mem_size", True, "a valid integer"),
        (ER, "sample_bytes", 0.5, "a valid integer"),
        (FDR, "alpha", float("inf"), "a finite number"),
        (XDER, "gamma", 0, "greater than 0"),
        (XDER, "past_margin", "maybe", "a valid boolean"),
    ],
)
def test_a_refusal_gives_the_setting_its_value_and_what_is_allowed(method, name, value, allowed):
    with pytest.raises(ValueError, match=f"^{name}={value!r}: Input should be {allowed}"):
        build(method, **{name: value})


def test_numbers_of_numpy_and_torch_become_plain_ones():
    strategy = build(FDR, mem_size=np.int64(7), batch_size_mem=torch.tensor(3), alpha=np.float32(0.5))
    found = strategy.mem_size, strategy.batch_size_mem, strategy.alpha
    assert found == (7, 3, 0.5) and [type(each) for each in found] == [int, int, float]
