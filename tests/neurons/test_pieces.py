from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from avalanche_nice.neurons import pieces

indices = st.none() | st.sets(st.integers(0, 6), min_size=1).map(lambda each: torch.tensor(sorted(each)))


@given(rows=indices, columns=indices, kernel=st.sampled_from([(), (2, 3)]), strip=st.integers(1, 1500))
def test_a_piece_reads_and_writes_its_block_alone_whatever_the_strip_size(rows, columns, kernel, strip):
    full = torch.nn.Parameter(torch.randn(7, 7, *kernel))
    kept_rows, kept_columns = (torch.arange(7) if each is None else each for each in (rows, columns))
    place, expected = (kept_rows[:, None], kept_columns), full.detach().clone()
    small = torch.nn.Parameter(torch.empty_like(expected[place]))
    piece = pieces.Piece(full, small, rows, columns)
    with mock.patch.object(pieces, "_STRIP_BYTES", strip), torch.no_grad():
        piece.read()
        assert torch.equal(small, expected[place])
        expected[place] = small.add_(1)
        version = full._version
        piece.write_back()
    # NICE notices changed weights by their version.
    assert torch.equal(full, expected) and full._version > version
