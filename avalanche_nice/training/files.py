"""Writing files so that neither a crash, a full disk nor a name in use loses anything."""

import errno
import itertools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


class WriteError(OSError):
    """The place to write to is at fault, and not the work, so further work would be lost too."""


def check_writable(folder: Path, n_bytes: int = 0) -> None:
    """Find out before the work whether `folder` can be made and take `n_bytes`. Nothing is left behind."""
    with _naming_the_cause(folder):
        existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        with tempfile.TemporaryFile(dir=existing) as probe:
            probe.write(b"0")
        if (free := shutil.disk_usage(existing).free) < n_bytes:
            raise OSError(errno.ENOSPC, f"it needs {n_bytes:,} bytes, and the disk has {free:,} free")


def check_new(path: Path, n_bytes: int = 0) -> None:
    """Find out before the work whether `new_path` will take `path`."""
    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists, and this command never overwrites; give --out a new name.")
    check_writable(path.parent, n_bytes)


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a hidden path beside `path` to write to; it replaces `path` when the block succeeds."""
    target = Path(path)
    draft = target.with_name(f".{uuid.uuid4().hex}{target.suffix}.tmp")
    with _naming_the_cause(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            _replace(target, draft)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def new_path(path: Path) -> Iterator[Path]:
    """Like `atomic_path`, but nothing is replaced, and files written beside the draft come along.

    If a name is taken by then, the files go into a new folder, which the error names.
    """
    with _naming_the_cause(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".tmp", ".", path.parent) as hidden:
            yield Path(hidden, path.name)
            drafts = sorted(Path(hidden).iterdir())
            taken = _claim([path.with_name(draft.name) for draft in drafts])
            folder = _numbered_folder(path.parent, path.stem) if taken else path.parent
            for draft in drafts:
                _replace(folder / draft.name, draft)
    if taken:
        raise FileExistsError(f"{taken} exists by now, so this command's result is {folder / path.name}.")


def write_file(path: Path, contents: str | bytes) -> None:
    with atomic_path(path) as draft:
        draft.write_bytes(_encoded(contents))


def write_keeping_earlier(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Write `files` by name. If that changes any that exist, they are first copied to `folder`/earlier-N."""
    with _naming_the_cause(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            present = {name: (folder / name).read_bytes() for name in files if (folder / name).exists()}
            if any(contents != _encoded(files[name]) for name, contents in present.items()):
                earlier = _numbered_folder(folder, "earlier")
                for name, contents in present.items():
                    write_file(earlier / name, contents)
            for name, new_contents in files.items():
                write_file(folder / name, new_contents)


def _encoded(contents: str | bytes) -> bytes:
    return contents.encode() if isinstance(contents, str) else contents


def _replace(target: Path, draft: Path) -> None:
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    os.replace(draft, target)


def _claim(paths: list[Path]) -> Path | None:
    """Create all `paths` empty, or none and return one that exists. Of two processes, one gets a name."""
    for index, path in enumerate(paths):
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            for claimed in paths[:index]:
                claimed.unlink()
            return path
    return None


def _numbered_folder(parent: Path, name: str) -> Path:
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (parent / f"{name}-{number}").mkdir()
            break
    return parent / f"{name}-{number}"


@contextmanager
def _naming_the_cause(target: Path) -> Iterator[None]:
    """The system's errors name the hidden draft, and torch.save buries them under a RuntimeError."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause: BaseException | None = error
        while cause is not None and not getattr(cause, "strerror", None):
            cause = cause.__context__
        if not isinstance(cause, OSError):
            raise
        raise WriteError(
            f"Cannot write to {target}: {cause.strerror}. Mend that, or write elsewhere."
        ) from error
