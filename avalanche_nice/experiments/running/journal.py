"""What a run has to tell besides its scores: its training curves and its warnings."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from avalanche_nice.strategies.curves import Curves, Point

# These are about a library's future, and not about the result.
_FOR_PROGRAMMERS = (DeprecationWarning, FutureWarning, PendingDeprecationWarning, ResourceWarning)


class Journal:
    """Its entries go into each episode's scores, so that a resumed run still has the earlier ones."""

    def __init__(self, on_point: Callable[[Point], None]) -> None:
        self.curves = Curves(self._note_point)
        self._on_point = on_point
        self._points: list[list[Any]] = []
        self._warnings: list[str] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Warnings are shown as ever, and once more for each run, whatever an earlier one has shown."""
        with warnings.catch_warnings():
            show = warnings.showwarning

            def note(message: Warning | str, category: type[Warning], *origin: Any, **more: Any) -> None:
                if not issubclass(category, _FOR_PROGRAMMERS) and str(message) not in self._warnings:
                    self._warnings.append(str(message))
                show(message, category, *origin, **more)

            warnings.showwarning = note  # type: ignore[assignment]
            yield

    def take(self) -> dict[str, list[Any]]:
        """The entries since the last call."""
        entries: dict[str, list[Any]] = {"curve": self._points, "warnings": self._warnings}
        self._points, self._warnings = [], []
        return entries

    def _note_point(self, point: Point) -> None:
        self._points.append(list(point))
        self._on_point(point)
