"""Replaying a forward and backward pass as one CUDA graph."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

# Libraries pick their kernels and allocate workspaces in the first calls, which a graph cannot hold.
_WARM_UP_STEPS = 2


class GraphedStep:
    """Calls `function`, which leaves fresh gradients on `parameters` and returns tensors.

    On a GPU, calls with the first call's shapes are captured once and replayed; the results then live
    in buffers that the next call overwrites. Other shapes, the CPU, and a function that cannot be captured
    run eagerly. The optimizer stays outside the graph, so schedulers need no recapture.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], parameters: Sequence[Tensor]) -> None:
        self._function = function
        self._parameters = parameters
        self._can_capture = parameters[0].is_cuda
        self.forget_graph()

    def forget_graph(self) -> None:
        self._shapes: list[torch.Size] | None = None
        self._warm_ups = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._holds_graph_gradients = False

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not self._can_capture:
            return self._eager(*inputs)
        shapes = [each.shape for each in inputs]
        self._shapes = self._shapes or shapes
        if shapes != self._shapes:
            return self._eager(*inputs)
        if self._graph is None:
            return self._prepare(inputs)
        for buffer, value in zip(self._inputs, inputs, strict=True):
            buffer.copy_(value)
        self._graph.replay()
        if not self._holds_graph_gradients:
            for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
                parameter.grad = gradient
            self._holds_graph_gradients = True
        return self._results

    def _eager(self, *inputs: Tensor) -> Sequence[Tensor]:
        for parameter in self._parameters:
            parameter.grad = None
        self._holds_graph_gradients = False
        return self._function(*inputs)

    def _prepare(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        device = self._parameters[0].device
        main, side = torch.cuda.current_stream(device), _side_stream(device)
        self._warm_ups += 1
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                if self._warm_ups <= _WARM_UP_STEPS:
                    return self._warm_up(inputs)
                self._capture(inputs)
        finally:
            main.wait_stream(side)
        return self(*inputs)

    def _warm_up(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """A real step. If it waits for the GPU it cannot be captured, and a failed capture is costly."""
        if self._warm_ups < _WARM_UP_STEPS:
            return self._eager(*inputs)
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                results = self._eager(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self._can_capture = not any("called a synchronizing" in str(each.message) for each in caught)
        return results

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        graph = torch.cuda.CUDAGraph()
        self._inputs = [each.clone() for each in inputs]
        torch.cuda.empty_cache()  # Earlier graphs' pools cannot be released during a capture.
        try:
            # torch.cuda.graph would leave its own stream current after a failure.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._results = self._eager(*self._inputs)
            finally:
                graph.capture_end()
        except RuntimeError:
            self._can_capture = False
            _leave_capture_mode(self._inputs[0])
        else:
            self._graph, self._gradients = graph, [parameter.grad for parameter in self._parameters]


def _leave_capture_mode(scratch: Tensor) -> None:
    """After a failed capture the random generator still expects one; a capture that succeeds resets it."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    scratch.zero_()
    graph.capture_end()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
