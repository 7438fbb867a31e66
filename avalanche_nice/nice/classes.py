"""The class table: which classes each episode learned."""

from collections.abc import Iterable, Sequence

from avalanche_nice.training.checks import check_classes_are_new


class ClassTable:
    """One row of labels for each episode. Only `open` keeps a label from standing in several rows."""

    def __init__(self, finished: Iterable[Sequence[int]] = ()) -> None:
        self.finished = [list(classes) for classes in finished]
        self.current: list[int] = []  # Empty between episodes.

    @property
    def episodes(self) -> list[list[int]]:
        """The finished episodes' classes, and then the current one's."""
        return [*self.finished, self.current] if self.current else list(self.finished)

    @property
    def number(self) -> int:
        """Of the current episode, or between episodes of the next; from 1."""
        return len(self.finished) + 1

    def open(self, classes: Sequence[int]) -> None:
        check_classes_are_new(classes, self.finished)
        self.current = list(classes)

    def close(self) -> None:
        self.finished, self.current = self.episodes, []
