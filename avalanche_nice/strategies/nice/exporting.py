"""What export needs for a model with an opaque front, or with a dict of tensors as its input."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, fx, nn

from avalanche_nice.nice.predictor import Predictor
from avalanche_nice.serving.export import export
from avalanche_nice.training.checks import INPUT_ERRORS
from avalanche_nice.training.inputs import Fields


def export_any(predictor: Predictor, example: Any) -> nn.Module:
    """`export`, tried on a batch of another size than it recorded."""
    module = _export_fields(predictor, example) if isinstance(example, Fields) else export(predictor, example)
    module = _without_unused_weights(module)
    try:
        with torch.no_grad():
            if (rows := len(module(example.to("cpu").clone()))) != len(example):
                raise RuntimeError(f"{len(example)} inputs gave {rows} answers")
    except INPUT_ERRORS as error:
        raise ValueError(
            f"The exported model works for one batch size only ({error}). Its forward turns that size into a "
            "plain number, as len(x) does; use x.shape[0]."
        ) from error
    return module


def _without_unused_weights(module: Any) -> nn.Module:
    """A front that runs the model's own code brings along the layers behind it, spare neurons and all."""
    # Dropout counts as random even in eval mode.
    module.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    return fx.GraphModule(module, module.graph).eval()


def _export_fields(predictor: Predictor, example: Fields) -> nn.Module:
    """`export` records a function of one tensor, so a dict passes through it as the columns of a table."""
    predictor = copy.deepcopy(predictor)
    predictor.front.body = nn.Sequential(_FromTable(example), predictor.front.body)  # type: ignore[arg-type]
    to_table = _ToTable(list(example.keys()))
    recorded = export(predictor, to_table(example))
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
