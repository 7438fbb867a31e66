"""What the peers share: a network that learns in episode 1 alone, and a head on its features."""

from typing import Any

import torch
from torch import Tensor

from avalanche_nice.baselines.peers.head import Head
from avalanche_nice.baselines.shared.network import intercepting, output_layer_name
from avalanche_nice.strategies.base import Strategy
from avalanche_nice.strategies.datasets import unaugmented
from avalanche_nice.training import checks
from avalanche_nice.training.inputs import logits_of

# How far an unseen class scores below the last of the learned ones.
_UNSEEN_MARGIN = 100.0


class Peer(Strategy):
    """The features are the input of the model's last linear layer, and `head` answers in that layer's place.

    If any other layer has trainable weights, episode 1 trains the model first. Nothing changes it later.
    """

    def __init__(self, *, head: Head, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.head = head
        self._output_layer = ""

    @property
    def memory_bytes(self) -> int:
        return super().memory_bytes + self.head.memory_bytes

    @property
    def needs_whole_episodes(self) -> bool:
        """In an online stream, the network would be frozen after its first batch."""
        trained = [name for name, weight in self.model.named_parameters() if weight.requires_grad]
        return len({name.rpartition(".")[0] for name in trained}) > 1

    def scores(self, x: Tensor) -> Tensor:
        if not self.head.labels:
            # Early stopping, for one, asks while the network trains.
            return super().scores(x)
        features, logits = self._features_and_logits(x)
        known = self.head.scores(features).to(logits.dtype)
        unseen = (known.amin(1, keepdim=True) - _UNSEEN_MARGIN).expand_as(logits)
        return unseen.index_copy(1, torch.tensor(self.head.labels, device=known.device), known)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"head": self.head.state_dict(), "output_layer": self._output_layer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.head.load_state_dict(state["head"], self.device)
        self._output_layer = state["output_layer"]

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        super().check_model_and_optimizer(**kwargs)
        assert self.samples is not None
        self._output_layer = output_layer_name(self.model, self.samples.example)

    def _before_training_epoch(self, **kwargs: Any) -> None:
        outputs = set(self.model.get_submodule(self._output_layer).parameters())
        if self.head.labels or not any(each.requires_grad for each in set(self.model.parameters()) - outputs):
            self.stop_training()
        else:
            super()._before_training_epoch(**kwargs)

    def _after_training_exp(self, **kwargs: Any) -> None:
        assert self.samples is not None
        samples = unaugmented(self.samples) if self.samples.is_random else self.samples
        with checks.evaluating(self.model):
            parts = [(self._features_and_logits(x)[0], y) for x, y in samples.chunks(self.eval_mb_size)]
        features, labels = (torch.cat(column) for column in zip(*parts, strict=True))
        if not checks.all_finite([features]):
            raise self._non_finite("The features hold a NaN or an infinity")
        self.head.learn(features, labels)
        super()._after_training_exp(**kwargs)

    def _features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features: list[Tensor] = []
        with intercepting(self.model.get_submodule(self._output_layer), features.append):
            logits = logits_of(self.model, x)
        return features[-1], logits
