"""Refusing, with the cause, what would otherwise train to a wrong result."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_nice.training.frozen import is_frozen
from avalanche_nice.training.inputs import logits_of, output_of, tensors_in

RESTARTING_LABELS = (
    "If labels restart at 0 for the different classes of each task, rebuild the benchmark "
    "with nc_benchmark(..., task_labels=False) and without class_ids_from_zero_in_each_exp."
)
# What models raise for an input of the wrong shape or type.
INPUT_ERRORS = (RuntimeError, AssertionError, IndexError)

# How many `evaluating` blocks are keeping each module out of train mode.
_holds: Counter[nn.Module] = Counter()
_mode_lock = threading.Lock()


class NonFiniteError(ValueError):
    """An input, the loss or a weight is NaN or infinite."""


def require_at_least(minimum: int, **settings: Any) -> None:
    for name, value in settings.items():
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
            raise ValueError(f"{name}={value!r} is out of range; use a whole number of at least {minimum}.")


def check_model(model: nn.Module) -> None:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise ValueError(f"{type(model).__name__} is not supported; pass model.module and one device.")
    if hasattr(model, "_orig_mod"):
        raise ValueError("A model under torch.compile is not supported; pass the model itself.")
    if any(hasattr(module, "forward_single_task") for module in model.modules()):
        raise ValueError("A model that needs task labels is not supported; give it one shared head.")
    half = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters())
    if half or torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        raise ValueError(
            "Use a float32 model outside torch.autocast. For mixed precision, pass precision='bfloat16' to "
            "the strategy."
        )


def check_not_compiled(model: nn.Module) -> None:
    """For methods that trace a model or hook into its layers, which compiled code hides from them."""
    for name, module in model.named_modules():
        is_compiled = hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None
        if is_compiled and not is_frozen(module):
            raise ValueError(
                f"{f'Layer {name!r}' if name else 'The model'} is compiled, and this method must see inside "
                "it. Leave out compile(), or compile only a frozen backbone."
            )


def check_labels(classes: Sequence[int], n_outputs: int) -> None:
    for label in classes:
        if not 0 <= label < n_outputs:
            raise ValueError(
                f"Label {label} does not fit the model's {n_outputs} outputs: label k is output k. "
                f"Map the labels to 0..{n_outputs - 1}, or give the model more outputs."
            )


def check_classes_are_new(classes: Sequence[int], earlier: Sequence[Sequence[int]]) -> None:
    for episode, known in enumerate(earlier):
        if repeated := sorted(set(classes) & set(known)):
            raise ValueError(
                f"Class {repeated[0]} of experience {len(earlier)} was already learned in experience "
                f"{episode}, and this method cannot learn a class twice. NICE with its default detector can. "
                f"{RESTARTING_LABELS}"
            )


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """One pass and one synchronisation: any NaN or infinity reaches a tensor's extremes."""
    extremes = [
        bound
        for each in tensors
        for tensor in tensors_in(each)
        if tensor.is_floating_point() and tensor.numel()
        for bound in tensor.detach().aminmax()
    ]
    return not extremes or bool(torch.stack(extremes).isfinite().all())


def count_outputs(model: nn.Module, example: Tensor, *, must_be_tensor: bool = False) -> int:
    try:
        with evaluating(model):
            logits = (output_of if must_be_tensor else logits_of)(model, example.clone())
    except (*INPUT_ERRORS, TypeError, KeyError) as error:
        raise ValueError(
            f"The model cannot read inputs of shape {tuple(example.shape[1:])} and {example.dtype}: {error}"
        ) from error
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        other = "" if must_be_tensor else ", or an object with that as its .logits"
        raise ValueError(f"The model must return one tensor of logits, of shape (batch, classes){other}.")
    return logits.shape[1]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; afterwards each module is back in its own mode.

    Threads may overlap, even on models that share a backbone: a module trains again when the last one leaves.
    """
    with _mode_lock:
        held = [module for module in model.modules() if module.training or module in _holds]
        for module in held:
            module.training = False
            _holds[module] += 1
    try:
        with torch.no_grad():
            yield
    finally:
        with _mode_lock:
            for module in held:
                _holds[module] -= 1
                if not _holds[module]:
                    del _holds[module]
                    module.training = True


@contextmanager
def without_autocast() -> Iterator[None]:
    """The caller's autocast would change answers that were learned in full precision."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield
