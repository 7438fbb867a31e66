"""Taking a method's own state back with the model when a plugin, such as early stopping, restores weights."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


class Rollback:
    """Until `close`, each `model.state_dict()` carries `capture()`, and loading it calls `restore` with that.

    The state travels in the dict's metadata, so its keys stay the model's own. As with the weights, whoever
    keeps the dict copies it.
    """

    _key: str | None = None

    def __init__(self, model: nn.Module, capture: Callable[[], Any], restore: Callable[[Any], Any]) -> None:
        self._capture, self._restore = capture, restore
        # What another episode or another strategy captured does not fit this one.
        self._key = uuid.uuid4().hex
        self._hooks = (
            # torch sets an attribute on this hook, which a bound method does not allow.
            model.register_state_dict_post_hook(partial(self._attach)),
            model.register_load_state_dict_pre_hook(self._take_back),
        )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model gets hooks that do nothing."""
        return {"_hooks": ()}

    def _attach(self, _model: nn.Module, _weights: Any, _prefix: str, metadata: dict[str, Any]) -> None:
        if self._key:
            metadata[self._key] = self._capture()

    def _take_back(
        self, _model: nn.Module, _weights: Any, _prefix: str, metadata: dict[str, Any], *_: Any
    ) -> None:
        if self._key in metadata:
            self._restore(metadata[self._key])
