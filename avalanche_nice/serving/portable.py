"""A model as a file that goes from raw inputs to class probabilities, without this package."""

import dataclasses
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from avalanche_nice.data.tables.kinds import DAY_ZERO
from avalanche_nice.models.backbones import ImageEncoder, Resize, TextEncoder
from avalanche_nice.serving.export import check_batch_size_is_free
from avalanche_nice.serving.model import Model
from avalanche_nice.training.files import new_path

# Of the inputs and of the outputs.
_Names = tuple[list[str], list[str]]


class Pipeline(nn.Module):
    """The backbone, the filling of missing values, the scaling and the model."""

    fills: Tensor | None
    labels: Tensor

    def __init__(self, model: Model, with_familiarity: bool) -> None:
        super().__init__()
        self.input_format, conventions = model.about.input_format, model.about.input_format.conventions
        self.backbone = conventions.backbone
        self.encoder: Any = self.backbone and self.backbone.encoder()
        self.scaling, self.observer = model.about.scaling, model.as_module()
        self.register_buffer("fills", torch.tensor(conventions.fills) if conventions.fills else None)
        self.register_buffer("labels", torch.tensor(model.labels))
        columns = (self.input_format.columns or {}).values()
        # The inputs that each column takes in `x`, where free text takes none.
        self.widths = [len(own) if isinstance(own, list) else 0 if own else 1 for own in columns]
        self.output_names = ["probabilities", "familiarity"] if with_familiarity else ["probabilities"]

    def examples(self) -> dict[str, Tensor]:
        """One batch for each input, by its name."""
        if isinstance(self.encoder, ImageEncoder):
            return {"x": torch.zeros(3, 3, self.encoder.resize.height, self.encoder.resize.width)}
        if self.encoder is None:
            return {"x": torch.zeros(3, *self.input_format.shape)}
        found = {"x": torch.zeros(3, sum(self.widths))} if any(self.widths) else {}
        for index in range(self.widths.count(0)):
            suffix = f"_{index + 1}" if index else ""
            tokens = self.encoder.tokens(["a", "a b c d", "a b c d e f g h"])
            found |= zip((f"input_ids{suffix}", f"attention_mask{suffix}"), tokens, strict=True)
        return found

    def notes(self) -> dict[str, Any]:
        """What a caller must do to the inputs."""
        form, encoder = self.input_format, self.encoder
        notes: dict[str, Any] = {"columns": form.columns}
        if isinstance(encoder, ImageEncoder) or form.is_image:
            notes["resize"] = dataclasses.asdict(
                encoder.resize if encoder else Resize(form.shape[1], form.shape[2])
            )
        if self.backbone and isinstance(encoder, TextEncoder):
            name, revision = self.backbone.name, self.backbone.revision
            notes["tokenizer"] = {"name": name, "revision": revision, "max_length": encoder.max_length}
        if form.conventions.dates:
            notes["dates"] = {"columns": list(form.conventions.dates), "days_since": DAY_ZERO}
        return notes

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if isinstance(self.encoder, TextEncoder):
            x = self._joined(list(inputs))
        else:
            x = self.encoder(inputs[0]) if self.encoder else inputs[0]
        if self.fills is not None:
            x = torch.where(x.isnan(), self.fills, x)
        scores, familiarity = self.observer(self.scaling(x))
        probabilities = scores.index_select(1, self.labels).softmax(1)
        return (probabilities, familiarity) if "familiarity" in self.output_names else probabilities

    def _joined(self, inputs: list[Tensor]) -> Tensor:
        others = (
            list(inputs.pop(0).split([each for each in self.widths if each], 1)) if any(self.widths) else []
        )
        parts = []
        for width in self.widths:
            if width:
                parts.append(others.pop(0))
            else:
                tokens, mask = inputs.pop(0), inputs.pop(0)
                parts.append(
                    torch.where(mask.sum(1, keepdim=True) > 0, self.encoder(tokens, mask), torch.nan)
                )
        return torch.cat(parts, 1)


def export(model: Model, path: Path, known: bool = False) -> tuple[Pipeline, list[Path]]:
    """Write a torch.export program or an ONNX model, with JSON notes on its classes and inputs inside it.

    A run of `compare` has a single output, unless `known` asks for the familiarity too.
    Returns what it computes, and the further files that `path` needs.
    """
    if path.suffix not in _WRITERS:
        raise ValueError(f"Cannot export to {path}; end the name in {' or '.join(_WRITERS)}.")
    can_tell = model.known_threshold is not None
    if known and not can_tell:
        raise ValueError("This model cannot tell known inputs from others; nice can. Leave out --known.")
    pipeline = Pipeline(model, can_tell and (known or not model.method)).eval().requires_grad_(False)
    notes = {"class_names": model.class_names} | pipeline.notes()
    if "familiarity" in pipeline.output_names:
        notes["known_threshold"] = model.known_threshold
    examples, free = pipeline.examples(), torch.export.Dim.AUTO
    sizes = tuple({0: free} if name == "x" else {0: free, 1: free} for name in examples)
    program = torch.export.export(pipeline, tuple(examples.values()), dynamic_shapes=(sizes,))
    check_batch_size_is_free(program.module(check_guards=False), *(each[:2] for each in examples.values()))
    with new_path(path) as draft:
        texts = {key: json.dumps(value) for key, value in notes.items()}
        _WRITERS[path.suffix](program, (list(examples), pipeline.output_names), texts, draft)
        return pipeline, [path.with_name(each.name) for each in draft.parent.iterdir() if each != draft]


def _write_program(program: ExportedProgram, names: _Names, notes: dict[str, str], path: Path) -> None:
    # Loading unpickles the example inputs, so the file is better without them.
    program.example_inputs = None
    # Stack traces name the folders of this machine.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    # PyTorch's own writer would not say why a write failed.
    with io.BytesIO() as buffer:
        torch.export.save(program, buffer, extra_files=notes)
        path.write_bytes(buffer.getvalue())


def _write_onnx(program: ExportedProgram, names: _Names, notes: dict[str, str], path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        converted = torch.onnx.export(program, input_names=names[0], output_names=names[1], verbose=False)
    assert converted is not None
    converted.model.metadata_props.update(notes)
    for node in converted.model.graph.all_nodes():
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
    # An ONNX file holds 2 GB at most. From 1.5 GB on, this puts the weights into NAME.data beside it.
    converted.save(path)


_WRITERS = {".pt2": _write_program, ".onnx": _write_onnx}
