"""A trained NICE as a module that needs torch alone."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from avalanche_nice.nice.predictor import Predictor
from avalanche_nice.training.checks import INPUT_ERRORS
from avalanche_nice.training.inputs import Fields


class Observer(nn.Module):
    """Inputs in; log-probabilities and familiarity out."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = _plain_copy(predictor)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, familiarity = self.predictor.observe(x)
        return self.predictor.log_probabilities(scores), familiarity


def export(predictor: Predictor, example: Any) -> nn.Module:
    """Record `predictor` as ATen operations with a free batch size, on the CPU, sharing nothing with it."""
    record = _recorded_on_fields if isinstance(example, Fields) else _recorded
    module = _without_unused_weights(record(predictor, example))
    check_batch_size_is_free(module, example.to("cpu").clone())
    return module


@torch.no_grad()
def check_batch_size_is_free(module: Callable[..., Any], *inputs: Any) -> None:
    """`inputs` are a batch of another size than `module` recorded."""
    try:
        result = module(*inputs)
        if (rows := len(result[0] if isinstance(result, tuple) else result)) != len(inputs[0]):
            raise RuntimeError(f"{len(inputs[0])} inputs gave {rows} answers")
    except INPUT_ERRORS as error:
        raise ValueError(
            f"The exported model works for one batch size only ({error}). Its forward turns that size into a "
            "plain number, as len(x) does; use x.shape[0]."
        ) from error


def _recorded(predictor: Predictor, example: Tensor) -> nn.Module:
    plain, batch = _plain_copy(predictor), example.cpu().repeat_interleave(3, 0)
    recorded = torch.export.export(plain, (batch,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module(
        check_guards=False
    )
    graph = fx.Graph()
    (result,) = graph.graph_copy(recorded.graph, {})  # type: ignore[misc]
    graph.output(result)
    return fx.GraphModule(recorded, graph).eval()


def _without_unused_weights(module: Any) -> nn.Module:
    """A front that runs the model's own code brings along the layers behind it, spare neurons and all."""
    # Dropout counts as random even in eval mode.
    module.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    return fx.GraphModule(module, module.graph).eval()


def _recorded_on_fields(predictor: Predictor, example: Fields) -> nn.Module:
    """`_recorded` takes a function of one tensor, so a dict passes through it as the columns of a table."""
    predictor = copy.deepcopy(predictor)
    predictor.front.body = nn.Sequential(_FromTable(example), predictor.front.body)  # type: ignore[arg-type]
    to_table = _ToTable(list(example.keys()))
    recorded = _recorded(predictor, to_table(example))
    graph = fx.Tracer().trace(to_table)
    *_, output = graph.nodes
    (table,) = recorded.graph.find_nodes(op="placeholder")  # type: ignore[union-attr, operator]
    with graph.inserting_before(output):
        output.args = (graph.graph_copy(recorded.graph, {table: output.args[0]}),)  # type: ignore[arg-type, dict-item]
    return fx.GraphModule(recorded, graph).eval()


class _ToTable(nn.Module):
    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names = names

    def forward(self, x):  # type: ignore[no-untyped-def]
        # Float64 holds every token number and every float32 exactly.
        return torch.cat([x[name].unsqueeze(1).flatten(1).double() for name in self.names], 1)


class _FromTable(nn.Module):
    def __init__(self, example: Fields) -> None:
        super().__init__()
        self.shapes, self.dtypes = dict(example.shape[1:]), example.dtype

    def forward(self, table: Tensor) -> Fields:
        parts = table.split([math.prod(shape) for shape in self.shapes.values()], 1)
        fields = zip(self.shapes.items(), parts, strict=True)
        return Fields(
            {name: part.reshape(-1, *shape).to(self.dtypes[name]) for (name, shape), part in fields}
        )


def _plain_copy(predictor: Predictor) -> Predictor:
    plain = copy.deepcopy(predictor)
    plain.front = plain.front.body  # type: ignore[assignment]
    plain = plain.cpu().eval().requires_grad_(False).to(memory_format=torch.contiguous_format)
    for module in plain.modules():
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()
    return plain
