"""A trained network and its decision rule as one module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from avalanche_nice.nice.classes import ClassTable
from avalanche_nice.nice.detectors.base import IMPOSSIBLE, DecisionRule, LargestLogit
from avalanche_nice.nice.network import AgedNetwork, Front, logits_tap

# Classes that cannot be the answer get this log-probability, which keeps a loss finite.
LOG_FLOOR = -50.0


class Predictor(nn.Module):
    """Inputs in, log-probabilities of all labels out. It holds only the neurons in use."""

    labels: Tensor
    episodes: Tensor
    columns: Tensor

    def __init__(
        self,
        network: AgedNetwork,
        rule: DecisionRule,
        table: ClassTable,
        shape: Sequence[int],
    ) -> None:
        super().__init__()
        graph, device = network.graph_for(shape), network.example().device
        episodes = table.episodes
        outputs = [output for row in episodes for output in row]
        labels = [table.label_of(output) for output in outputs]
        has_say = len(episodes) >= rule.least_episodes
        self.front: nn.Module = Front(graph)
        self.reader = network.reader([logits_tap(outputs), *(rule.taps() if has_say else [])], graph)
        answerer = rule.answerer(episodes) if has_say else LargestLogit(episodes, None)
        self.answerer = answerer.to(device, graph.weighted[0].module.weight.dtype).eval()

        # A column of scores has a label and an episode. Each label lists its columns, padded with a last one.
        listed: list[list[int]] = [[] for _ in range(table.count_columns(graph.output.shape[0]))]
        for column, label in enumerate(labels):
            listed[label].append(column)
        most = max(map(len, listed))
        columns = [own + [len(labels)] * (most - len(own)) for own in listed]
        self.register_buffer("columns", torch.tensor(columns, device=device))
        self.register_buffer("labels", torch.tensor(labels, device=device))
        owners = [index for index, classes in enumerate(episodes) for _ in classes]
        self.register_buffer("episodes", torch.tensor(owners, device=device))

    @property
    def nbytes(self) -> int:
        """What it holds beside the model, whose frozen front it shares."""
        parts = (self.reader, self.answerer)
        return sum(each.nbytes for part in parts for each in (*part.parameters(), *part.buffers()))

    def forward(self, x: Tensor) -> Tensor:
        return self.log_probabilities(self.observe(x)[0])

    def observe(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A score for each output in use, and each input's familiarity."""
        logits, *features = self.reader(*self.front(x))
        return self.answerer(logits, features)

    def log_probabilities(self, scores: Tensor) -> Tensor:
        padded = nn.functional.pad(scores.log_softmax(1), (0, 1), value=IMPOSSIBLE)
        return padded[:, self.columns].logsumexp(2).clamp(min=LOG_FLOOR)

    def best_columns(self, scores: Tensor, labels: Tensor | None = None) -> Tensor:
        """The likeliest column of each input's answer, or of its given label."""
        labels = self.log_probabilities(scores).argmax(1) if labels is None else labels
        return scores.masked_fill(self.labels != labels.unsqueeze(1), IMPOSSIBLE).argmax(1)

    def within(self, scores: Tensor, episodes: Tensor) -> Tensor:
        """The scores with only the classes of each input's known episode left."""
        return scores.masked_fill(self.episodes != episodes.unsqueeze(1), IMPOSSIBLE)
