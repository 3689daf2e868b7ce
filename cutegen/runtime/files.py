"""Writing files so that a reader sees all of one or none of it."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from cutegen._errors import StorageError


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
