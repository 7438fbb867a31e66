"""Ways of running a user's model that several replay methods need."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from avalanche_nice.training.checks import check_not_compiled, evaluating
from avalanche_nice.training.inputs import logits_of


class Passes:
    """Training passes through one model, with care for its batch norm."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]

    def __call__(self, x: Tensor, *, update_statistics: bool = True) -> Tensor:
        if not self.norms or (update_statistics and len(x) > 1):
            return logits_of(self.model, x)
        # One sample has no batch statistics, so it is normalised with the running ones.
        switch = "training" if len(x) == 1 else "track_running_stats"
        changed = [norm for norm in self.norms if norm.training and getattr(norm, switch)]
        for norm in changed:
            setattr(norm, switch, False)
        try:
            return logits_of(self.model, x)
        finally:
            for norm in changed:
                setattr(norm, switch, True)


def output_layer_name(model: nn.Module, example: Tensor) -> str:
    """The name of the last linear layer that the model runs, which need not be the last one it defines."""
    check_not_compiled(model)
    calls: list[tuple[str, Tensor]] = []
    with evaluating(model), ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, __, out, name=name: calls.append((name, out)))
                )
        logits = logits_of(model, example.clone())
    if not calls or calls[-1][1].shape != logits.shape:
        raise ValueError(
            "This method reads the features in front of the output layer, so the model must end in a "
            "torch.nn.Linear with one output for each class."
        )
    return calls[-1][0]


@contextmanager
def intercepting(head: nn.Module, change: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Show the head's input to `change`, and give the head its result instead, unless that is None."""
    with head.register_forward_pre_hook(lambda _, inputs: change(inputs[0])):
        yield


def bytes_of(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
