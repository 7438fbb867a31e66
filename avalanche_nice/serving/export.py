"""A trained NICE as a module that needs torch alone."""

import copy

import torch
from torch import Tensor, fx, nn

from avalanche_nice.nice.predictor import Predictor


class Observer(nn.Module):
    """Inputs in; log-probabilities and familiarity out."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = _plain_copy(predictor)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, familiarity = self.predictor.observe(x)
        return self.predictor.log_probabilities(scores), familiarity


def export(predictor: Predictor, example: Tensor) -> nn.Module:
    """Record `predictor` as ATen operations with a free batch size, on the CPU, sharing nothing with it."""
    plain, batch = _plain_copy(predictor), example.cpu().repeat_interleave(3, 0)
    recorded = torch.export.export(plain, (batch,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module(
        check_guards=False
    )
    graph = fx.Graph()
    (result,) = graph.graph_copy(recorded.graph, {})  # type: ignore[misc]
    graph.output(result)
    return fx.GraphModule(recorded, graph).eval()


def _plain_copy(predictor: Predictor) -> Predictor:
    plain = copy.deepcopy(predictor)
    plain.front = plain.front.body  # type: ignore[assignment]
    plain = plain.cpu().eval().requires_grad_(False).to(memory_format=torch.contiguous_format)
    for module in plain.modules():
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()
    return plain
