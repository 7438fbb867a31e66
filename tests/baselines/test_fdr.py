import pytest
import torch
from helpers import blob_benchmark
from replay_helpers import build, identity, stream_of, trained
from torch.nn.functional import cross_entropy

from avalanche_nice.baselines import FDR
from avalanche_nice.baselines.ours.fdr import function_distance

OUTPUTS = torch.tensor([[1.0, 0, 1], [0, 2, 0]])
STORED = torch.tensor([[2.0, 0, -1], [0, 1, 0]])


def test_the_distance_is_the_reference_one():
    assert function_distance(OUTPUTS, STORED).item() == pytest.approx(0.413723, abs=1e-5)


def test_an_output_equal_to_its_target_has_no_gradient():
    outputs = STORED.clone().requires_grad_()
    function_distance(outputs, STORED).backward()
    assert (outputs.grad == 0).all()


@pytest.mark.parametrize("alpha", [1, 0.2])
def test_a_step_is_two_updates_that_share_their_momentum(alpha):
    strategy = build(FDR, identity(3), lr=0.5, alpha=alpha, train_epochs=1)
    strategy.memory.append(x=OUTPUTS, logits=STORED, episode=torch.zeros(2, dtype=torch.long))
    strategy.train(stream_of([[0, 1, 2]], [2], [(2,)])[0])

    model = identity(3)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    first = cross_entropy(model(torch.tensor([[0.0, 1, 2]])), torch.tensor([2]))
    assert first.item() == pytest.approx(0.407606, abs=1e-5)
    first.backward()
    optimizer.step()
    optimizer.zero_grad()
    (alpha * function_distance(model(OUTPUTS), STORED)).backward()
    optimizer.step()
    torch.testing.assert_close(strategy.model.weight, model.weight)


def test_episodes_get_equal_room_and_their_logits_never_change():
    stream = blob_benchmark().train_stream
    strategy = trained(build(FDR), stream[:1])
    first = strategy.memory.state_dict()
    torch.testing.assert_close(first["logits"], strategy.model(first["x"]))
    trained(strategy, stream[1:])
    assert strategy.memory["episode"].tolist() == [0] * 6 + [1] * 6 + [2] * 6
    assert torch.equal(strategy.memory["logits"][:6], first["logits"][:6])


def test_more_episodes_than_slots_leave_the_memory_full():
    strategy = trained(build(FDR, mem_size=2), blob_benchmark().train_stream)
    assert len(strategy.memory["episode"].unique()) == 2
