"""Finding the chain of linear layers and ReLUs that ends a model.

The chain is found by experiment: in one forward pass each linear layer's output is replaced by noise, and
what arrives at the next layer shows what lies between them, however the model's code spells it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_nice.sleep.layer import Layer, cpu_copy
from avalanche_nice.training.checks import check_model, check_not_compiled, count_outputs, evaluating
from avalanche_nice.training.inputs import logits_of
from avalanche_nice.training.randomness import preserved_randomness


@dataclass(frozen=True)
class Head:
    """Layer k + 1 reads `gains[k] * relu(layer k)`. `image_size` is set if the first layer reads pixels."""

    model: nn.Module
    layers: dict[str, nn.Linear]
    gains: list[float]
    image_size: tuple[int, int] | None

    def copied(self) -> list[Layer]:
        """The layers as they are now, for a phase to work on."""
        return [
            Layer(cpu_copy(module.weight), None if module.bias is None else cpu_copy(module.bias), gain)
            for module, gain in zip(self.layers.values(), self.gains, strict=True)
        ]

    def features(self, x: Tensor) -> Tensor:
        """The head's input for a batch of the model's inputs. The head itself is not run."""
        first = next(iter(self.layers.values()))
        found: list[Tensor] = []

        def stop(module: nn.Module, args: tuple, kwargs: dict) -> None:
            found.extend([*args, *kwargs.values()])
            raise _HeadReached

        hook = first.register_forward_pre_hook(stop, with_kwargs=True)
        with hook, evaluating(self.model), suppress(_HeadReached):
            self.model(x)
        return found[0]

    @torch.no_grad()
    def activations(self, features: Tensor) -> Iterator[Tensor]:
        """Each layer's rectified output in eval mode."""
        for layer, gain in zip(self.layers.values(), self.gains, strict=True):
            features = gain * F.linear(features, layer.weight, layer.bias).relu()
            yield features


def find_head(model: nn.Module, example: Tensor, names: Sequence[str] | None = None) -> Head:
    """The layers `names`, or all trainable linear layers, if they form a chain that sleep can simulate."""
    check_model(model)
    check_not_compiled(model)
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    if unknown := [name for name in names or () if name not in linear]:
        raise ValueError(f"layers names {unknown[0]!r}, but the model's linear layers are {[*linear]}.")
    # Avalanche's TrainEvalModel would leave its linear classifier out in eval mode.
    if isinstance(classifier := getattr(model, "train_classifier", None), nn.Module):
        model = nn.Sequential(model.get_submodule("feature_extractor"), classifier)
    chosen = {name: linear[name] for name in names or linear if names or _is_trainable(linear[name])}
    # Enough rows for the noise of a single neuron to take both signs.
    example = example[torch.arange(32) % len(example)]
    with preserved_randomness():
        count_outputs(model, example[:2])
        if not names and len(chosen) < len(linear):
            _check_frozen_layers_come_first(
                [call.name for call in _calls_with_noise(model, example, linear)[0]], chosen
            )
        calls, output = _calls_with_noise(model, example, chosen)
    if unused := [name for name in names or () if name not in [call.name for call in calls]]:
        raise ValueError(f"layers names {unused[0]!r}, which the model does not call in eval mode.")
    if not calls:
        raise ValueError(
            "Sleep needs a trainable nn.Linear at the model's end; add one, or name frozen ones in layers."
        )
    if not _keeps_ranking(calls[-1].noise, output):
        raise ValueError(
            f"Sleep needs the model to end with {calls[-1].name!r}, but its output depends on more than that "
            "layer. End the model with an nn.Linear, and include it in layers=[...]."
        )
    gains = [_relu_gain(call.noise, following.input) for call, following in pairwise(calls)] + [1.0]
    _check_chain(calls, gains, chosen)
    pixels = example.flatten(1)
    reads_pixels = example.ndim > 2 and torch.equal(pixels.to(calls[0].input.dtype), calls[0].input)
    image_size = (example.shape[-2], example.shape[-1]) if reads_pixels else None
    return Head(model, {call.name: chosen[call.name] for call in calls}, gains, image_size)


class _HeadReached(Exception):
    pass


class _Call(NamedTuple):
    name: str
    input: Tensor
    noise: Tensor
    is_plain: bool


def _is_trainable(layer: nn.Module) -> bool:
    return all(weight.requires_grad for weight in layer.parameters())


def _check_frozen_layers_come_first(order: list[str], trainable: dict[str, nn.Linear]) -> None:
    for earlier, name in reversed(list(pairwise(order))):
        if earlier in trainable and name not in trainable:
            raise ValueError(
                f"Layer {name!r} is frozen, wholly or in part, and follows the trainable {earlier!r}. "
                "The layers that sleep must reach the output: unfreeze it, or name them in layers=[...]."
            )


def _calls_with_noise(
    model: nn.Module, x: Tensor, layers: dict[str, nn.Linear]
) -> tuple[list[_Call], Tensor]:
    calls: list[_Call] = []
    generator = torch.Generator().manual_seed(0)

    def replacer(name: str) -> Callable[..., Tensor]:
        def replace(layer: nn.Linear, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
            (read,) = (*args, *kwargs.values())
            # Wide enough to show the ceiling of a ReLU6.
            noise = 10 * torch.randn(output.shape, generator=generator).to(output)
            is_plain = isinstance(layer.weight, nn.Parameter) and torch.allclose(
                output, F.linear(read, layer.weight, layer.bias), equal_nan=True
            )
            calls.append(_Call(name, read.clone(), noise, is_plain))
            return noise.clone()

        return replace

    with ExitStack() as hooks, evaluating(model):
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(replacer(name), with_kwargs=True))
        return calls, logits_of(model, x.clone())


def _relu_gain(noise: Tensor, arrived: Tensor) -> float:
    """The factor by which `arrived` is a multiple of relu(noise), or 0 if it is none."""
    if noise.shape != arrived.shape:
        return 0.0
    expected = noise.relu()
    gain = float(arrived.max() / expected.max())
    return gain if gain > 0 and torch.allclose(arrived, gain * expected, rtol=1e-4) else 0.0


def _keeps_ranking(logits: Tensor, output: Tensor) -> bool:
    """True of a softmax or a ReLU as well, and of a head that masks unseen classes with a constant."""
    if logits.shape != output.shape:
        return False
    varies = (output != output[0]).any(0)
    ranked = output[:, varies].gather(1, logits[:, varies].argsort(1))
    return bool(varies.any() and (ranked.diff(dim=1) >= -1e-6).all())


def _check_chain(calls: list[_Call], gains: list[float], layers: dict[str, nn.Linear]) -> None:
    """Walk back from the output, so that the remedy can name the longest chain that would work."""
    weights = [id(layers[call.name].weight) for call in calls]
    for k, call in reversed(list(enumerate(calls))):
        if call.input.ndim != 2:
            problem = f"it reads a tensor of {call.input.ndim} dimensions, not (batch, features)"
        elif not call.is_plain:
            problem = "it is pruned, parametrised or otherwise not a plain nn.Linear"
        elif weights.count(weights[k]) > 1:
            problem = "its weights are used twice"
        elif not gains[k]:
            problem = (
                f"more than a ReLU and dropout lies between it and {calls[k + 1].name!r}, such as another "
                "activation, a normalisation or a skip connection"
            )
        else:
            continue
        rest = [later.name for later in calls[k + 1 :]]
        remedy = f", or pass layers={rest} to let only those sleep" if rest else ""
        raise ValueError(
            f"Layer {call.name!r} cannot be turned into spiking neurons: {problem}. Change that{remedy}."
        )
