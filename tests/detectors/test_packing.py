import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avalanche_nice.nice.detectors.packing import (
    pack,
    quantised,
    quantised_bytes,
    quantised_rows,
    restored,
    restored_rows,
    tensor_bytes,
    unpack,
)


@given(bits=st.integers(1, 16), count=st.integers(0, 70))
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


@given(room=st.integers(0, 3000))
def test_rows_fit_their_room_and_a_longer_row_is_as_exact_as_a_shorter(room):
    rows = torch.randn(12, 200) * 2.0 ** -torch.arange(12)[:, None].div(2)
    groups = quantised_rows(rows, room, 4)
    kept = restored_rows(groups, 200)
    assert tensor_bytes(groups) <= room
    assert len(kept) > 0 or room < quantised_bytes(200, 4)
    if len(kept):
        assert (kept - rows[: len(kept)]).norm(dim=1).max() < 0.2 * rows[len(kept) - 1].norm()


def test_constant_rows_are_restored():
    vectors = torch.tensor([[0.0] * 5, [-1.5] * 5])
    assert torch.equal(restored(quantised(vectors, 6), 5), vectors)
