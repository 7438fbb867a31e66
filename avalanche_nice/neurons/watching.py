"""Cutting a model that torch.fx cannot follow into an opaque front and the chain of layers that ends it.

One forward pass is watched. From the logits, the chain goes back through whatever made each tensor.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, is_tensor_method_or_property
from torch.utils._pytree import tree_leaves

from avalanche_nice.neurons.catalogue import NEEDS_HEAD, UnsupportedModelError, is_activation
from avalanche_nice.neurons.tracing import Opaque, is_traceable
from avalanche_nice.training.checks import evaluating
from avalanche_nice.training.frozen import is_frozen
from avalanche_nice.training.inputs import logits_of, output_of
from avalanche_nice.training.randomness import preserved_randomness

# These ask a tensor for something other than its values.
_LOOKS = ("__get__", "__len__", "size", "dim", "numel", "is_floating_point", "is_contiguous")


class Until(Opaque):
    """Runs `model` itself, up to the first of the `chain`, and gives that module's input."""

    def __init__(self, model: nn.Module, chain: list[nn.Module]) -> None:
        super().__init__()
        self.model = model
        self._chain = chain

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Those that it runs."""
        behind = {weight for link in self._chain for weight in link.parameters()}
        return (weight for weight in super().parameters(recurse) if weight not in behind)

    def forward(self, x: Any) -> Tensor:
        thread, found = threading.get_ident(), []

        def stop(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            if threading.get_ident() == thread:
                found.append(args[0].clone())
                # torch.export cannot follow an exception out of a module; it drops the unused rest itself.
                if not torch.compiler.is_exporting():
                    raise _Reached

        with self._chain[0].register_forward_pre_hook(stop, prepend=True), suppress(_Reached):
            output_of(self.model, x)
        if not found:
            raise UnsupportedModelError(
                "The model ends in other layers for this input than for earlier ones."
            )
        return found[0]


def cuts_of(model: nn.Module, example: Tensor) -> Iterator[nn.Sequential]:
    """Modules that should each compute the model's logits, with the smallest front first."""
    watcher = _Watcher()
    with evaluating(model), preserved_randomness(), ExitStack() as hooks:
        for module in list(model.modules())[1:]:
            hooks.enter_context(module.register_forward_pre_hook(watcher.enter))
            hooks.enter_context(module.register_forward_hook(watcher.leave, with_kwargs=True))
        x = example.clone()
        with watcher:
            logits = logits_of(model, x)
    chain = watcher.chain_to(logits)
    starts = [index for index, link in enumerate(chain) if watcher.n_runs[link] == 1]
    starts = [index for index in starts if any(map(_is_trainable, chain[index:]))]
    if not starts:
        source = f"a frozen {type(chain[-1]).__name__}" if chain and is_frozen(chain[-1]) else watcher.last
        raise UnsupportedModelError(f"The model's last step is {source}. {NEEDS_HEAD}")
    for start in starts:
        yield nn.Sequential(Until(model, chain[start:]), *chain[start:])


class _Reached(BaseException):
    """No `except Exception` in a model's code may catch it."""


class _Activation(nn.Module):
    """An activation that the model calls as a function."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.function, self.args, self.kwargs = function, args, kwargs

    def forward(self, x: Tensor) -> Tensor:
        if is_tensor_method_or_property(self.function):
            return getattr(x, self.function.__name__)(*self.args, **self.kwargs)
        return self.function(x, *self.args, **self.kwargs)


@dataclass(frozen=True, eq=False)
class _Call:
    """A step from one tensor to one tensor, and when it ran."""

    module: nn.Module
    input: Tensor
    output: Tensor
    start: int
    end: int


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.n_runs: dict[nn.Module, int] = defaultdict(int)
        self.last = "no operation on tensors"
        self._calls: list[_Call] = []
        self._reads: dict[int, list[int]] = defaultdict(list)  # When each tensor's values were used, by id.
        self._last_writes: dict[int, int] = {}
        self._starts: dict[nn.Module, int] = {}
        self._clock = itertools.count()
        self._thread = threading.get_ident()

    def enter(self, module: nn.Module, _: Any) -> None:
        if threading.get_ident() == self._thread:
            self.n_runs[module] += 1
            self._starts[module] = next(self._clock)

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        is_plain = len(args) == 1 and not kwargs and all(isinstance(each, Tensor) for each in (*args, output))
        if is_plain and threading.get_ident() == self._thread:
            self._calls.append(_Call(module, args[0], output, self._starts[module], next(self._clock)))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output, name, now = func(*args, **kwargs or {}), getattr(func, "__name__", ""), next(self._clock)
        if name not in _LOOKS or isinstance(output, Tensor):
            tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            for tensor in tensors:
                self._reads[id(tensor)].append(now)
            self.last = f"{name}()"
            if tensors and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))):
                self._last_writes[id(tensors[0])] = now
            if is_activation(name) and args and len(tensors) == 1 and tensors[0] is args[0]:
                self._calls.append(
                    _Call(_Activation(func, args[1:], kwargs or {}), args[0], output, now, now)
                )
        return output

    def chain_to(self, logits: Tensor) -> list[nn.Module]:
        """A module ends after those inside it, so the largest that torch.fx can follow is taken."""
        chain: list[_Call] = []
        for call in reversed(self._calls):
            if call.output is not (chain[0].input if chain else logits):
                continue
            if chain and call.end > chain[0].start:
                continue
            # After `logits += skip(x)` they are no longer this call's result, even if skip starts at zero.
            if not chain and call.end < self._last_writes.get(id(logits), -1):
                break
            # What else reads a hidden layer may steer the model's code by it.
            if chain and any(call.end < time < chain[0].start for time in self._reads[id(call.output)]):
                break
            if self._keeps_its_weights(call) and is_traceable(call.module):
                chain.insert(0, call)
                if is_frozen(call.module):
                    break
        return [call.module for call in chain]

    def _keeps_its_weights(self, call: _Call) -> bool:
        times = [time for weight in call.module.parameters() for time in self._reads[id(weight)]]
        if all(call.start < time < call.end for time in times):
            return True
        self.last = f"a {type(call.module).__name__} whose weights are used twice"
        return False


def _is_trainable(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())
