"""The class table: which outputs each episode trained, and which label each of them stands for."""

from collections.abc import Iterable, Mapping, Sequence


class ClassTable:
    """One row of outputs for each episode. Label k has output k, unless that was frozen when it came.

    An experience that needs no new output is no episode, and adds no row.
    """

    def __init__(
        self, finished: Iterable[Sequence[int]] = (), aliases: Mapping[int, int] | None = None
    ) -> None:
        self.finished = [list(outputs) for outputs in finished]
        self.aliases = dict(aliases or {})  # The labels of the outputs that were added to the head for them.
        self.routes: dict[int, int] = {}  # The output of each label in the open experience.
        self.turned: list[int] = []  # Its outputs for turned images, which serve training alone.

    @property
    def current(self) -> list[int]:
        """The outputs that the open experience adds."""
        in_use = {output for outputs in self.finished for output in outputs}
        return sorted(output for output in self.routes.values() if output not in in_use)

    @property
    def episodes(self) -> list[list[int]]:
        """The finished episodes' outputs, and then the current one's."""
        return [*self.finished, current] if (current := self.current) else list(self.finished)

    @property
    def labels(self) -> list[list[int]]:
        """The same table, in labels."""
        return [[self.label_of(output) for output in outputs] for outputs in self.episodes]

    @property
    def number(self) -> int:
        """Of the current episode, or between episodes of the next; from 1."""
        return len(self.finished) + 1

    def label_of(self, output: int) -> int:
        return self.aliases.get(output, output)

    def outputs_by_label(self) -> dict[int, list[int]]:
        """For each learned label, oldest first."""
        found: dict[int, list[int]] = {}
        for outputs in self.finished:
            for output in outputs:
                found.setdefault(self.label_of(output), []).append(output)
        return found

    def count_columns(self, n_outputs: int) -> int:
        """How many labels a head with this many outputs answers for."""
        return max([n_outputs - len(self.aliases), *(label + 1 for row in self.labels for label in row)])

    def open(self, routes: Mapping[int, int], turned: Mapping[int, int] | None = None) -> None:
        """`turned` maps outputs to labels."""
        self.routes, self.turned = dict(routes), list(turned or {})
        self.aliases |= turned or {}
        self.aliases |= {output: label for label, output in routes.items() if self.label_of(output) != label}

    def close(self) -> None:
        self.finished, self.routes, self.turned = self.episodes, {}, []

    def remove(self, outputs: Sequence[int]) -> None:
        self.finished = [[output for output in row if output not in outputs] for row in self.finished]
