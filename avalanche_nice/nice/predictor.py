"""A trained network and its context detector as one module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from avalanche_nice.nice.detectors import Detector
from avalanche_nice.nice.network import AgedNetwork, Front, logits_tap

# Classes that cannot be the answer get this log-probability, which keeps a loss finite.
LOG_FLOOR = -50.0
_LEAD = 1e-3


class Predictor(nn.Module):
    """Inputs in, log-probabilities of all classes out. It holds only the neurons in use."""

    slots: Tensor
    padding: Tensor
    places: Tensor

    def __init__(
        self,
        network: AgedNetwork,
        detector: Detector,
        episodes: Sequence[Sequence[int]],
        shape: Sequence[int],
    ) -> None:
        super().__init__()
        graph, example = network.graph_for(shape), network.example()
        seen = sorted(label for classes in episodes for label in classes)
        has_choice = len(episodes) > 1
        self.front: nn.Module = Front(graph)
        self.reader = network.reader([logits_tap(seen), *(detector.taps() if has_choice else [])], graph)
        dtype = graph.weighted[0].module.weight.dtype
        self.scorer = detector.scorer().to(example.device, dtype).eval() if has_choice else None

        # Logits are laid out in a table with one row for each episode, padded to the longest.
        longest = max(map(len, episodes))
        slots = torch.zeros(len(episodes), longest, dtype=torch.long)
        padding = torch.full(slots.shape, -1e30, dtype=dtype)
        places = torch.full(graph.output.shape, slots.numel())
        for row, classes in enumerate(map(torch.tensor, episodes)):
            slots[row, : len(classes)] = torch.searchsorted(torch.tensor(seen), classes)
            padding[row, : len(classes)] = 0
            places[classes] = row * longest + torch.arange(len(classes))
        for name, table in (("slots", slots), ("padding", padding), ("places", places)):
            self.register_buffer(name, table.to(example.device))

    def forward(self, x: Tensor) -> Tensor:
        return self.join(*self.observe(x))

    def observe(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each class within its episode, and that of each episode."""
        logits, *features = self.reader(*self.front(x))
        table = logits.index_select(1, self.slots.flatten()).unflatten(1, self.slots.shape) + self.padding
        context = torch.zeros_like(logits[:, :1]) if self.scorer is None else self.scorer(features)
        return table.log_softmax(2), context

    def join(self, within: Tensor, context: Tensor) -> Tensor:
        """The product of the two, with the best class of the likeliest episode put just in the lead."""
        joint = (within + context.unsqueeze(2)).flatten(1).clamp(min=LOG_FLOOR)
        episode = context.argmax(1, keepdim=True)
        answer = episode * self.slots.shape[1] + within.argmax(2).gather(1, episode)
        joint = joint.scatter(1, answer, joint.amax(1, keepdim=True) + _LEAD)
        return nn.functional.pad(joint, (0, 1), value=LOG_FLOOR).index_select(1, self.places).log_softmax(1)

    def certain(self, episodes: Tensor, like: Tensor) -> Tensor:
        """Context log-probabilities for known episodes."""
        return torch.full_like(like, LOG_FLOOR).scatter(1, episodes.unsqueeze(1), 0.0)
