"""Replaying a forward and backward pass as one CUDA graph."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn

# Libraries pick their kernels and allocate workspaces in the first calls, which a graph cannot hold.
_WARM_UP_STEPS = 2
# A capture that failed would fail in every phase, and before torch 2.14 each failure can leak its memory.
_not_capturable: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class GraphedStep:
    """Calls `function`, which leaves fresh gradients on `parameters` and returns tensors.

    On a GPU, calls with the first call's shapes are captured once and replayed. Other shapes and the CPU run
    eagerly, as does every step of a `model` once a capture of it has failed. The optimizer stays outside the
    graph, so schedulers need no recapture.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], parameters: Sequence[Tensor], model: nn.Module
    ) -> None:
        self._function = function
        self._parameters = parameters
        self._model = model
        self._constants: object = ()
        self._forget_graph()

    def _forget_graph(self) -> None:
        self._shapes: list[torch.Size] | None = None
        self._warm_ups = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._holds_graph_gradients = False

    def __call__(self, *inputs: Tensor, constants: object = ()) -> Sequence[Tensor]:
        """`constants` is all that `function` decides in Python: a graph serves only while they are equal."""
        if constants != self._constants:
            self._constants = constants
            self._forget_graph()
            return self._eager(*inputs)
        shapes = [each.shape for each in inputs]
        self._shapes = self._shapes or shapes
        if not self._parameters[0].is_cuda or self._model in _not_capturable or shapes != self._shapes:
            return self._eager(*inputs)
        if self._graph is None:
            with _on_side_stream(self._parameters[0].device):
                if self._warm_ups < _WARM_UP_STEPS:
                    self._warm_ups += 1
                    return self._eager(*inputs)
                self._capture(inputs)
        return self._eager(*inputs) if self._graph is None else self._replay(self._graph, inputs)

    def _eager(self, *inputs: Tensor) -> Sequence[Tensor]:
        for parameter in self._parameters:
            parameter.grad = None
        self._holds_graph_gradients = False
        return self._function(*inputs)

    def _replay(self, graph: torch.cuda.CUDAGraph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        for buffer, value in zip(self._inputs, inputs, strict=True):
            buffer.copy_(value)
        graph.replay()
        if not self._holds_graph_gradients:
            for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
                parameter.grad = gradient
            self._holds_graph_gradients = True
        # The next replay overwrites the graph's own results, and callers keep what they are given.
        return [result.clone() for result in self._results]

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        """No kernel runs during a capture, so one that fails has changed no weight and no statistic."""
        self._inputs = [each.clone() for each in inputs]
        torch.cuda.empty_cache()  # Earlier graphs' pools cannot be released during a capture.
        try:
            with _capturing() as graph, _refusing_to_wait():
                self._results = self._eager(*self._inputs)
        except RuntimeError as error:
            _not_capturable.add(self._model)
            # After a capture that CUDA gave up, the random generator expects one until another succeeds.
            with _capturing():
                self._inputs[0].zero_()
            # When a capture's end fails too, the first error holds the cause.
            cause = str(error.__context__ or error).partition("\n")[0]
            warnings.warn(
                f"This model trains without a CUDA graph, to the same result but more slowly: {cause}",
                stacklevel=2,
            )
        else:
            self._graph, self._gradients = graph, [parameter.grad for parameter in self._parameters]


def constants_of(criterion: Callable[..., Tensor]) -> object:
    """What a graph would fix of a criterion. Unknown code may decide anything, so it never equals itself."""
    if type(criterion) is not nn.CrossEntropyLoss or criterion._forward_hooks or criterion._forward_pre_hooks:
        return object()
    weights = None if criterion.weight is None else criterion.weight.data_ptr()
    return weights, [getattr(criterion, name) for name in criterion.__constants__]


@contextmanager
def _capturing() -> Iterator[torch.cuda.CUDAGraph]:
    """Like `torch.cuda.graph`, which would leave its own stream current after a failure."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        yield graph
    finally:
        graph.capture_end()


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """PyTorch then raises before it asks CUDA for a result, which would break a capture and leak its pool."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It announces itself as a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
