"""TAMiL's task-specific attention modules, their routing and their discrepancy."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from avalanche_nice.baselines.shared.network import Passes, intercepting


class Attention(nn.Module):
    """One module for each episode: linear to `code_dim`, ReLU, linear back to the features, sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        self.encoders = nn.ModuleList()
        self.decoders = nn.ModuleList()

    def __len__(self) -> int:
        return len(self.encoders)

    def add_episode(self, encoder: nn.Linear, decoder: nn.Linear) -> None:
        self.encoders.append(encoder)
        self.decoders.append(decoder)

    def forward(self, features: Tensor) -> Tensor:
        """Every module's gates for every sample, as (episodes, samples, features)."""
        codes = _all_at_once(self.encoders, features.expand(len(self), -1, -1)).relu_()
        return _all_at_once(self.decoders, codes).sigmoid_()


class GatedModel(nn.Module):
    """A model whose last linear layer reads features gated by an attention module."""

    def __init__(self, model: nn.Module, head_name: str) -> None:
        super().__init__()
        self.model = model
        self.attention = Attention()
        self.head_name = head_name
        self._passes = Passes(model)

    @property
    def head(self) -> nn.Linear:
        return cast(nn.Linear, self.model.get_submodule(self.head_name))

    def forward(self, x: Tensor, episodes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The logits and all gates. `episodes` names the first samples' modules; the rest are routed."""
        seen = []

        def gate(features: Tensor) -> Tensor:
            gates = self.attention(features)
            seen.append(gates)
            if episodes is None:
                return features * gates_of(gates, route(gates, features))
            chosen, given = episodes, len(episodes)
            if given < len(features):
                chosen = torch.cat([episodes, route(gates[:, given:], features[given:])])
            return features * gates_of(gates, chosen)

        with intercepting(self.head, gate):
            return self._passes(x), seen[-1]

    def run_batches(self, batches: list[Tensor], episodes: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each batch's logits and the first one's gates. The first uses `episodes`; the others are routed."""
        if self._passes.norms:
            logits, gates = self(batches[0], episodes)
            return [logits, *(self(batch)[0] for batch in batches[1:])], gates
        logits, gates = self(torch.cat(batches), episodes)
        return list(logits.split([len(batch) for batch in batches])), gates[:, : len(episodes)]


def route(gates: Tensor, features: Tensor) -> Tensor:
    """For each sample, the module whose gates lie nearest to its features; the first of equals."""
    return torch.linalg.vector_norm(gates.detach() - features.detach(), dim=2).argmin(0)


def gates_of(gates: Tensor, episodes: Tensor) -> Tensor:
    """Each sample's gates from the module that `episodes` names for it."""
    return gates.gather(0, episodes.view(1, -1, 1).expand(1, -1, gates.shape[2])).squeeze(0)


def discrepancy(gates: Tensor) -> Tensor:
    """The L1 distance from the newest module's softmaxed gates, summed over the earlier modules."""
    shares = gates.softmax(2)
    return (shares[:-1].detach() - shares[-1]).abs().sum() / gates.shape[1]


def _all_at_once(layers: Iterable[Any], inputs: Tensor) -> Tensor:
    weights = torch.stack([layer.weight for layer in layers])
    biases = torch.stack([layer.bias for layer in layers])
    return torch.baddbmm(biases.unsqueeze(1), inputs, weights.mT)
