"""Sorting the nodes of a traced model into the kinds of operation that the age rule knows."""

import re
from enum import Enum, auto
from typing import Any

from torch import fx, nn


class Kind(Enum):
    WEIGHTED = auto()
    PER_CHANNEL = auto()
    ACTIVATION = auto()
    DROPOUT = auto()
    SPATIAL = auto()
    ARITHMETIC = auto()
    CONCAT = auto()
    MOVE = auto()
    SHAPE = auto()
    UNKNOWN = auto()


class UnsupportedModelError(ValueError):
    """The model holds something through which a later episode could change an earlier one."""


class UntraceableError(UnsupportedModelError):
    """torch.fx cannot follow the model as far as its logits."""


NEEDS_HEAD = (
    "What cannot be split into neurons learns in episode 1 only, so the logits must come from a trainable "
    "nn.Linear behind it, with no softmax after that. With peft, name that layer in modules_to_save."
)


# A module, function and method of one operation share a name here: MaxPool2d and max_pool2d are "maxpool".
_NAMES = {
    Kind.ACTIVATION: "relu relu6 leakyrelu elu selu celu gelu silu mish sigmoid tanh hardtanh hardswish "
    "hardsigmoid softplus softsign logsigmoid tanhshrink softshrink hardshrink threshold abs square "
    "clamp clip clampmin sin cos",
    Kind.DROPOUT: "dropout alphadropout featurealphadropout stochasticdepth",
    Kind.SPATIAL: "maxpool avgpool lppool adaptivemaxpool adaptiveavgpool mean sum amax amin max neg pad "
    "zeropad constantpad reflectionpad replicationpad circularpad upsample upsamplingnearest "
    "upsamplingbilinear interpolate",
    Kind.ARITHMETIC: "add sub mul truediv div",
    Kind.CONCAT: "cat concat concatenate",
    Kind.MOVE: "view reshape flatten unflatten squeeze unsqueeze permute transpose movedim contiguous clone "
    "identity getitem indexselect narrow chunk split channelshuffle expand expandas viewas",
    Kind.SHAPE: "size dim getattr numel assert",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_PER_CHANNEL = (*BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.PReLU)
_TIMM_LAYERS = (
    "timm.layers.conv2d_same.Conv2dSame",
    "timm.layers.linear.Linear",
    "timm.layers.norm_act.BatchNormAct2d",
)
_INCREMENTAL_HEAD = "avalanche.models.dynamic_modules.IncrementalClassifier"


def module_of(node: fx.Node) -> nn.Module | None:
    owner = node.graph.owning_module
    return owner.get_submodule(str(node.target)) if owner and node.op == "call_module" else None


def path_of(node: fx.Node) -> str:
    """The name under which the user knows the node's module or parameter; for other nodes, torch.fx's."""
    return node.meta.get("path", node.name)


def raw_name(node: fx.Node) -> str:
    module = module_of(node)
    return type(module).__name__ if module is not None else getattr(node.target, "__name__", str(node.target))


def short_name(node: fx.Node) -> str:
    return _shortened(raw_name(node))


def is_activation(function_name: str) -> bool:
    return _KINDS.get(_shortened(function_name)) is Kind.ACTIVATION


def weights_of(node: fx.Node) -> list[Any]:
    """The trainable parameters that the node itself runs or fetches."""
    module = module_of(node)
    found = [getattr(node.graph.owning_module, str(node.target))] if node.op == "get_attr" else []
    found += module.parameters() if module is not None else ()
    return [weight for weight in found if getattr(weight, "requires_grad", False)]


def is_known_layer(module: nn.Module | None) -> bool:
    """Other subclasses are not trusted: a standardised convolution, say, mixes its weights."""
    kind = type(module)
    if module is not None and _full_name(kind) in _TIMM_LAYERS:
        return not any(True for child in module.children() for _ in child.parameters())
    return kind in (*_WEIGHTED, *_PER_CHANNEL)


def is_incremental_head(module: nn.Module) -> bool:
    """Avalanche's `IncrementalClassifier`, which replaces its linear layer when new classes come."""
    return any(_full_name(kind) == _INCREMENTAL_HEAD for kind in type(module).__mro__)


def kind_of(node: fx.Node) -> Kind:
    module: Any = module_of(node)
    if is_known_layer(module):
        is_depthwise = hasattr(module, "groups") and 1 < module.groups == module.in_channels
        return Kind.WEIGHTED if isinstance(module, _WEIGHTED) and not is_depthwise else Kind.PER_CHANNEL
    if node.op == "get_attr":
        return Kind.UNKNOWN
    return _KINDS.get(short_name(node), Kind.UNKNOWN)


def is_in_place(node: fx.Node) -> bool:
    by_name = raw_name(node).endswith("_") and not raw_name(node).endswith("__")
    by_flag = node.kwargs.get("inplace") or getattr(module_of(node), "inplace", False)
    return node.op.startswith("call") and bool(by_name or by_flag)


def refusal(node: fx.Node, reason: str) -> UnsupportedModelError:
    """An error that names the node as the user knows it."""
    if node.op == "call_module":
        place = f"'{path_of(node)}' ({raw_name(node)})"
    elif node.op == "get_attr":
        place = f"the parameter '{path_of(node)}'"
    else:
        owner = node.meta.get("owner")
        place = f"{raw_name(node)}() in " + (f"'{owner}'" if owner else "the model's forward")
    return UnsupportedModelError(f"NICE cannot train {place}: {reason}")


def _shortened(name: str) -> str:
    return re.sub(r"[123]d|_", "", name.lower())


def _full_name(kind: type) -> str:
    """Other libraries' layers are known by name, so that those libraries need not be imported."""
    return f"{kind.__module__}.{kind.__name__}"
