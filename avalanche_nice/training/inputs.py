"""What a model takes and gives: a tensor or a dict of tensors in, and logits or an object with them out."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, nn


class Fields:
    """A batch that is a dict of tensors. It has as much of a tensor's interface as batching needs."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = dict(sorted(tensors.items()))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Fields":
        return Fields({name: function(each) for name, each in self.tensors.items()})

    def keys(self) -> Iterable[str]:
        return self.tensors.keys()

    def __len__(self) -> int:
        return len(self._first)

    def __getitem__(self, index: Any) -> Any:
        return self.tensors[index] if isinstance(index, str) else self.map(lambda each: each[index])

    def __setitem__(self, rows: Any, values: "Fields") -> None:
        for name, each in self.tensors.items():
            each[rows] = values[name]

    @property
    def shape(self) -> tuple[Any, ...]:
        """The batch size, and then each field's name with its shape for one sample."""
        return len(self), *((name, tuple(each.shape[1:])) for name, each in self.tensors.items())

    @property
    def dtype(self) -> dict[str, torch.dtype]:
        return {name: each.dtype for name, each in self.tensors.items()}

    @property
    def device(self) -> torch.device:
        return self._first.device

    @property
    def is_cuda(self) -> bool:
        return self._first.is_cuda

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())

    def numel(self) -> int:
        return sum(each.numel() for each in self.tensors.values())

    def is_floating_point(self) -> bool:
        return any(each.is_floating_point() for each in self.tensors.values())

    def to(self, *args: Any, **kwargs: Any) -> "Fields":
        """A dtype is meant for the float fields alone."""
        others = [each for each in args if not isinstance(each, torch.dtype)]
        return self.map(lambda each: each.to(*(args if each.is_floating_point() else others), **kwargs))

    def new_empty(self, shape: tuple[Any, ...]) -> "Fields":
        return self.map(lambda each: each.new_empty((shape[0], *each.shape[1:])))

    def copy_(self, values: "Fields") -> None:
        self[:] = values

    def split(self, size: int) -> list["Fields"]:
        return [self[start : start + size] for start in range(0, max(len(self), 1), size)]

    def _each(self, method: str, *args: Any) -> "Fields":
        return self.map(lambda each: getattr(each, method)(*args))

    clone = partialmethod(_each, "clone")
    index_select = partialmethod(_each, "index_select")
    repeat_interleave = partialmethod(_each, "repeat_interleave")

    @property
    def _first(self) -> Tensor:
        return next(iter(self.tensors.values()))


def as_inputs(x: Any) -> Any:
    """A tensor or `Fields`, from those, an array or a dict of arrays."""
    if not isinstance(x, Mapping):
        return x if isinstance(x, Fields) else torch.as_tensor(x)
    try:
        tensors = {name: torch.as_tensor(each) for name, each in x.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"Each value in a dict of inputs must be a tensor of numbers ({error}).") from error
    sizes = {each.shape[:1] for each in tensors.values()}
    if len(sizes) != 1 or sizes == {()}:
        shapes = {name: tuple(each.shape) for name, each in tensors.items()}
        raise ValueError(f"A dict of inputs needs one row for each sample in each tensor, and has {shapes}.")
    return Fields(tensors)


def tensors_in(x: Tensor | Fields) -> list[Tensor]:
    return list(x.tensors.values()) if isinstance(x, Fields) else [x]


def kind_of_input(x: Tensor | Fields) -> Any:
    """What `made_up` needs beside the shape, in plain values: a dtype, or one with a value for each field.

    A mask or a length must not be 0, and an index that is always 0 may have no other valid value.
    """
    if isinstance(x, Fields):
        return {name: (each.dtype, int(each.gt(0).any())) for name, each in x.tensors.items()}
    return x.dtype


def made_up(shape: tuple[Any, ...], kind: Any) -> Any:
    """A batch of two that a model can read, with nothing of any real input in it."""
    names = [each[0] for each in shape if isinstance(each, tuple)]
    if names != (expected := list(kind) if isinstance(kind, dict) else []):
        given, learned = (f"a dict of {each}" if each else "one tensor" for each in (names, expected))
        raise ValueError(f"The input is {given}, and the model was trained on {learned}.")
    if not names:
        noise = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
        return (noise if kind.is_floating_point else noise.gt(0)).to(kind)
    fields = {name: made_up(own, kind[name][0]) for name, own in shape}
    for name, (dtype, value) in kind.items():
        if not dtype.is_floating_point:
            fields[name].fill_(value)
    return Fields(fields)


def output_of(model: nn.Module, x: Any) -> Any:
    """A dict is passed as keywords, unless the model wants one argument that the dict does not name."""
    if not isinstance(x, Fields):
        return model(x)
    first = next(iter(inspect.signature(model.forward).parameters.values()))
    is_required = first.default is first.empty and first.kind <= first.POSITIONAL_OR_KEYWORD
    return model(dict(x.tensors)) if is_required and first.name not in x.tensors else model(**x.tensors)


def logits_in(output: Any) -> Any:
    """The output itself or its `logits`; what was computed in bfloat16 comes as float32."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    return logits.float() if isinstance(logits, Tensor) and logits.dtype is torch.bfloat16 else logits


def logits_of(model: nn.Module, x: Any) -> Tensor:
    return logits_in(output_of(model, x))
