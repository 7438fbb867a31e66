"""A saved run as a file that goes from raw inputs to class probabilities, without this package."""

import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.experiments.running.saved import SavedRun
from avalanche_nice.training.files import new_path


class _Classifier(nn.Module):
    def __init__(self, saved: SavedRun) -> None:
        super().__init__()
        strategy = saved.strategy
        self.scaling, self.n_classes = saved.scaling, len(saved.class_names)
        self.scores: Any = strategy.export() if hasattr(strategy, "export") else strategy.scores
        if not isinstance(self.scores, nn.Module):
            # The exporter must know the modules that `scores` calls.
            self.parts = nn.ModuleList(
                part for part in vars(strategy).values() if isinstance(part, nn.Module)
            )

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(self.scaling(x))[:, : self.n_classes].softmax(1)


def export(saved: SavedRun, path: Path) -> list[Path]:
    """Write a torch.export program or an ONNX model, with the class names and input form inside it.

    Returns the further files that `path` needs.
    """
    if path.suffix not in _WRITERS:
        raise ValueError(f"Cannot export to {path}; end the name in {' or '.join(_WRITERS)}.")
    module = _Classifier(saved).eval().requires_grad_(False)
    notes = {"class_names": json.dumps(saved.class_names), "columns": json.dumps(saved.input_format.columns)}
    with new_path(path) as draft:
        _WRITERS[path.suffix](module, torch.zeros(3, *saved.input_format.shape), notes, draft)
        return [path.with_name(each.name) for each in draft.parent.iterdir() if each != draft]


def _write_program(module: nn.Module, example: Tensor, notes: dict[str, str], path: Path) -> None:
    program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    # Loading unpickles the example inputs, so the file is better without them.
    program.example_inputs = None
    # PyTorch's own writer would not say why a write failed.
    with io.BytesIO() as buffer:
        torch.export.save(program, buffer, extra_files=notes)
        path.write_bytes(buffer.getvalue())


def _write_onnx(module: nn.Module, example: Tensor, notes: dict[str, str], path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        converted = torch.onnx.export(
            module, (example,), dynamic_shapes=({0: "batch"},), output_names=["probabilities"], verbose=False
        )
    assert converted is not None
    converted.model.metadata_props.update(notes)
    # An ONNX file holds 2 GB at most. From 1.5 GB on, this puts the weights into NAME.data beside it.
    converted.save(path)


_WRITERS = {".pt2": _write_program, ".onnx": _write_onnx}
