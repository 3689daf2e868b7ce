"""Paths as users give them, and writing files so that a reader sees all of one or none of it."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from cutegen._errors import ArgumentError, StorageError


def expanded(place: str | os.PathLike[str]) -> Path:
    """Return the path with a leading `~` expanded. Expanding the result again changes nothing."""
    text = os.fspath(place)
    with contextlib.suppress(ValueError):
        if b"\0" not in os.fsencode(text):
            path = Path(os.path.expanduser(text))
            return path.absolute() if str(path).startswith("~") else path
    raise ArgumentError(f"{text!r} has a character that no path can have")


def require_folder(folder: Path) -> None:
    """Refuse a place where no folder can be made or written, before any work is spent on it."""
    with writing(folder):
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        if not nearest.is_dir():
            raise StorageError(f"cannot write {folder}: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise StorageError(f"cannot write {folder}: {nearest} is read-only")


@contextlib.contextmanager
def writing(place: Path, advice: str = "") -> Iterator[None]:
    """Report the system's refusal to write as an error that names the place."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write {place}: {error.strerror or error}{advice}") from error


def publish(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Delete what killed writers of `path` left behind. The caller holds its lock."""
    for draft in path.parent.glob(f".{path.name}.*.tmp"):
        draft.unlink(missing_ok=True)
