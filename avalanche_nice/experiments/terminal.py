"""What the commands and their worker processes show on a terminal."""

import warnings


def tidy_warnings() -> None:
    """For a process that is ours alone, since this holds for all code in it."""
    # Avalanche imports qpsolvers for GEM, which no comparison here uses.
    warnings.filterwarnings("ignore", "no QP solver found")
    # To a command's user, the source line behind a warning is noise.
    warnings.formatwarning = lambda message, *origin, **line: f"warning: {message}\n"  # type: ignore[assignment]


def printable(text: object) -> str:
    """One line, without control characters that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def show(lines: list[str]) -> None:
    """A paragraph that appears at once, before the slow work that follows it."""
    print(*map(printable, lines), "", sep="\n", flush=True)
