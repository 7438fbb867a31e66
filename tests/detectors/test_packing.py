import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avalanche_nice.nice.detectors.packing import (
    pack,
    quantised,
    quantised_bytes,
    restored,
    tensor_bytes,
    unpack,
)


@given(bits=st.integers(1, 8), count=st.integers(0, 70))
def test_codes_come_back_from_the_fewest_bytes(bits, count):
    codes = torch.randint(2**bits, (count,))
    packed = pack(codes, bits)
    assert packed.nbytes == math.ceil(count * bits / 8)
    assert unpack(packed, bits, count).tolist() == codes.tolist()


@pytest.mark.parametrize("bits", [1, 3, 6, 8])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e9])
def test_rounding_error_is_that_of_an_even_grid(bits, size):
    vectors = size * torch.rand(3, 2000)
    stored = quantised(vectors, bits)
    error = (restored(stored, 2000) - vectors).double().square().mean().sqrt()
    assert error < 1.25 * size / 2**bits / math.sqrt(12)
    assert tensor_bytes(stored) == 3 * quantised_bytes(2000, bits)


def test_constant_rows_are_restored():
    vectors = torch.tensor([[0.0] * 5, [-1.5] * 5])
    assert torch.equal(restored(quantised(vectors, 6), 5), vectors)
