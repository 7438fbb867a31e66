import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avalanche_nice.baselines.shared.memory import Memory, draws, rank_in_group, reservoir_slots

CPU = torch.device("cpu")


@given(st.integers(1, 40), st.integers(1, 40))
def test_a_draw_is_a_batch_or_the_whole_memory_without_repeats(held, size):
    for slots in itertools.islice(draws(held, size, np.random.default_rng(0), CPU), 5):
        assert len(slots) == len(slots.unique()) == min(held, size)
        assert slots.min() >= 0 and slots.max() < held


def test_draws_are_uniform():
    slots = torch.cat(list(itertools.islice(draws(10, 3, np.random.default_rng(0), CPU), 3000)))
    assert (slots.bincount() / 3000).tolist() == pytest.approx([0.3] * 10, abs=0.03)


@given(st.integers(1, 12), st.lists(st.integers(1, 20), min_size=1, max_size=8))
def test_offering_batches_equals_offering_samples_one_at_a_time(capacity, sizes):
    memory, rng, offered = Memory(capacity), np.random.default_rng(0), 0
    for size in sizes:
        rows, slots = reservoir_slots(offered, size, capacity, rng)
        memory.write(torch.from_numpy(slots), x=torch.from_numpy(rows + offered))
        offered += size

    expected = []
    for offer, chance in enumerate(np.random.default_rng(0).random(offered)):
        if offer < capacity:
            expected.append(offer)
        elif (slot := int(chance * (offer + 1))) < capacity:
            expected[slot] = offer
    assert memory["x"].tolist() == expected


@given(st.lists(st.integers(0, 4), min_size=1, max_size=30))
def test_ranks_count_the_earlier_members_of_a_group(groups):
    expected = [groups[:index].count(group) for index, group in enumerate(groups)]
    assert rank_in_group(torch.tensor(groups)).tolist() == expected


def test_a_huge_capacity_reserves_nothing_and_a_full_memory_takes_no_more():
    memory = Memory(10**12)
    memory.append(x=torch.zeros(3, 100))
    assert memory.nbytes() == 1200
    with pytest.raises(IndexError, match="cannot hold 3"):
        Memory(2).append(x=torch.zeros(3, 100))
