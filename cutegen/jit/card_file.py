"""The form that the tuning file and the check's record share: JSON by card and by target.

{"format": ..., "format_version": 1, "cards": {card: {target: {key: entry}}}}
Writing keeps all that it does not replace, whether this release knows it or not.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from cutegen._errors import TuningError
from cutegen.runtime import files


@dataclass(frozen=True, kw_only=True)
class CardFile:
    """One kind of such a file."""

    noun: str  # for messages
    format: str
    version: int
    variable: str  # names another file, or is "off"
    usual_name: str
    entry_fault: Callable[[Any], str | None]  # says what is wrong with an entry, if anything

    def path(self) -> Path | None:
        """Return the file's path, or None if it is switched off."""
        chosen = os.environ.get(self.variable)
        if chosen == "off":
            return None
        usual = platformdirs.user_config_path("cutegen") / self.usual_name
        return files.expanded(chosen) if chosen else usual

    def read(self, file: Path) -> Any:
        """Return the file's checked content. A missing file is an empty one."""
        try:
            if file.is_char_device():  # reading /dev/zero would never end
                raise ValueError("it is a device")
            content = json.loads(file.read_bytes())
            self._check(content)
        except FileNotFoundError:
            return {"format": self.format, "format_version": self.version, "cards": {}}
        except (OSError, ValueError, RecursionError) as error:
            raise TuningError(
                f"the {self.noun} {file} cannot be used ({error}) and is left as it is; mend it, "
                f"move it away or set {self.variable}"
            ) from error
        return content

    def store(self, file: Path, card: str, arch: str, entries: Any) -> None:
        """Add or replace entries, all at once. Several processes may store at the same time."""
        file = file.resolve()  # a link stays one
        with _locked(file):
            content = self.read(file)
            content["cards"].setdefault(card, {}).setdefault(arch, {}).update(entries)
            files.publish(file, json.dumps(content, indent=1).encode() + b"\n")

    def _check(self, content: Any) -> None:
        _members(content, "it")
        if content.get("format") != self.format:
            raise ValueError(f"its format is not {self.format!r}")
        if (version := content.get("format_version")) != self.version:
            raise ValueError(f"its format_version is {version}; this release reads {self.version}")
        for card in _members(content.get("cards"), "cards"):
            for target in _members(*card):
                for entry, trail in _members(*target):
                    if fault := self.entry_fault(entry):
                        raise ValueError(f"{trail} {fault}")


def _members(value: Any, trail: str) -> list[tuple[Any, str]]:
    if not isinstance(value, dict):
        raise ValueError(f"{trail} is not an object")
    return [(member, f"{trail}[{key!r}]") for key, member in value.items()]


@contextlib.contextmanager
def _locked(file: Path) -> Iterator[None]:
    with files.writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(file.with_name(f".{file.name}.lock")):
            yield
