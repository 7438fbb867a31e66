"""Finding the splits, the classes and the image files in a user's folder."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from avalanche_nice.data.examples import ClassKey, class_key, label_names, listed
from avalanche_nice.data.images import IMAGE_SUFFIXES
from avalanche_nice.data.splits import TEST_WORDS, TRAIN_WORDS


@dataclass(frozen=True)
class Listing:
    """The images of one split, each with its class. `name` starts at the folder that the user gave."""

    name: str
    files: list[Path]
    labels: list[str]


def list_folder(root: Path, expected: Collection[str], is_later: bool) -> tuple[list[Listing], list[str]]:
    """The training split and any test split, and notes on what they leave out.

    A folder that is named in `expected` is a class, whatever it holds. `is_later` says that a model has been
    trained already, so that a single class would make sense.
    """
    unused: list[Path] = []
    files = image_files(root, unused)
    keys = {class_key(name) for name in expected}
    listings = []
    for folder in _splits(root, files, keys, is_later):
        folder = _unwrapped(folder, files, keys, is_later)
        classes = _subfolders(folder, files)
        _check_classes(folder, classes, keys)
        own = [file for each in classes.values() for file in each]
        labels = [child.name for child, each in classes.items() for _ in each]
        name = Path(root.resolve().name, folder.relative_to(root)).as_posix()
        listings.append(Listing(name, own, label_names(labels).tolist()))
    used = {file for listing in listings for file in listing.files}
    places = Counter(
        path.relative_to(root).parent.parts[:1] for path in [*unused, *files] if path not in used
    )
    counts = [f"{count} in {'/'.join([root.resolve().name, *place])}" for place, count in places.items()]
    return listings, [f"unused files, links or empty folders: {listed(counts)}"] if counts else []


def image_files(root: Path, skipped: list[Path] | None = None) -> list[Path]:
    """All images under `root`, each folder once however it is linked. The rest goes to `skipped`."""
    files: list[Path] = []
    skipped = [] if skipped is None else skipped
    real_root = root.resolve()
    entered = {real_root, *real_root.parents}

    def enter(folder: Path) -> None:
        children = [child for child in folder.iterdir() if not child.name.startswith((".", "__MACOSX"))]
        if not children and folder != root:
            skipped.append(folder)
        for child in sorted(children, key=lambda child: child.name):
            if not child.is_dir():
                (files if child.suffix.lower() in IMAGE_SUFFIXES else skipped).append(child)
            elif (real := child.resolve()) in entered or (child.is_symlink() and is_reached_anyway(real)):
                skipped.append(child)
            else:
                entered.add(real)
                enter(child)

    def is_reached_anyway(real: Path) -> bool:
        return real_root in real.parents and not any(
            part[0] == "." for part in real.relative_to(real_root).parts
        )

    enter(root)
    return files


def _subfolders(folder: Path, files: list[Path]) -> dict[Path, list[Path]]:
    """The subfolders that hold any of these files, at any depth, each with its own."""
    depth, by_name = len(folder.parts), dict[str, list[Path]]()
    for file in files:
        if len(file.parts) > depth + 1 and file.parts[:depth] == folder.parts:
            by_name.setdefault(file.parts[depth], []).append(file)
    return {folder / name: own for name, own in by_name.items()}


def _is_called(folder: Path, word: str) -> bool:
    """train matches Train, train_set, trainData, seg_train and train2017."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", folder.name)
    return any(re.fullmatch(rf"{word}(set|data)?", each.lower()) for each in words)


def _has_split_name(folder: Path) -> bool:
    return any(_is_called(folder, word) for word in (*TRAIN_WORDS, *TEST_WORDS))


def _split_folders(
    folder: Path, files: list[Path], words: tuple[str, ...], expected: set[ClassKey]
) -> list[Path]:
    """A class may be called train too, but it holds images where a split holds class folders."""
    children = _subfolders(folder, files)
    named = dict.fromkeys(child for word in words for child in children if _is_called(child, word))
    return [
        child
        for child in named
        if class_key(child.name) not in expected and _subfolders(child, children[child])
    ]


def _splits(root: Path, files: list[Path], expected: set[ClassKey], is_later: bool) -> list[Path]:
    folder = _unwrapped(root, files, expected, is_later)
    trains, tests = (_split_folders(folder, files, words, expected) for words in (TRAIN_WORDS, TEST_WORDS))
    if not trains:
        return [folder]
    train, *others = trains
    if others:
        raise ValueError(f"Both {train} and {others[0]} look like the training split; give one as the data.")
    if tests := [test for test in tests if test != train]:
        return [train, tests[0]]
    classes = {child.name for child in _subfolders(train, files)}
    for sibling, own in _subfolders(folder, files).items():
        if not _has_split_name(sibling) and not classes & {child.name for child in _subfolders(sibling, own)}:
            raise ValueError(
                f"{train} may be the training split, or a class like {sibling.name!r} beside it. Give "
                f"{train} as the data, or list the classes in data.episodes."
            )
    return [train]


def _unwrapped(folder: Path, files: list[Path], expected: set[ClassKey], is_later: bool) -> Path:
    """Unpacking an archive often leaves one more folder around the classes."""
    children = _subfolders(folder, files)
    if len(children) != 1:
        return folder
    ((only, own),) = children.items()
    inner = _subfolders(only, own)
    if not inner or class_key(only.name) in expected:
        return folder
    is_split = any(map(_has_split_name, (only, *inner)))
    if not is_split and only.name != folder.name and not expected & {class_key(each.name) for each in inner}:
        if sum(map(len, inner.values())) <= len(own) / 2:
            return folder
        if is_later:
            raise ValueError(
                f"{only} may be one class, or a folder around {listed(each.name for each in inner)}. "
                "Give it as the data, or name it as a class in data.episodes."
            )
    return _unwrapped(only, own, expected, is_later)


def _check_classes(folder: Path, classes: dict[Path, list[Path]], expected: set[ClassKey]) -> None:
    unexpected = {child: own for child, own in classes.items() if class_key(child.name) not in expected}
    inner = Counter(each.name for child, own in unexpected.items() for each in _subfolders(child, own))
    are_splits = len(classes) > 1 and all(child in unexpected and _has_split_name(child) for child in classes)
    if not classes or (are_splits and not inner):
        raise ValueError(
            f"{folder} has no class folders with images; lay it out as CLASS/1.png, or as train/CLASS/1.png "
            "and test/CLASS/2.png."
        )
    shared = [name for name, count in inner.items() if count > 1]
    if len(shared) > 1 or are_splits:
        raise ValueError(
            f"The folders {listed(child.name for child in unexpected)} in {folder} hold the same subfolders "
            f"({listed(shared)}), so it is unclear which are the classes. If they are splits, give one as "
            "the data and one as data.test. If they are the classes, list them in data.episodes."
        )
