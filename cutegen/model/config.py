"""Reading a JSON config so that every complaint names the file and the key."""

import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from cutegen._errors import CheckpointError

_REQUIRED: Any = object()


def _untagged(values: dict[str, Any]) -> Any:
    """transformers writes the floats that JSON lacks as objects."""
    special = ({"__float__": word} for word in ("Infinity", "-Infinity", "NaN"))
    return float(values["__float__"]) if values in special else values


@dataclass(frozen=True)
class Section:
    """A JSON object. A getter takes the names that a key goes by, and treats null as absent."""

    path: Path
    values: dict[str, Any]
    trail: str = ""  # the keys that lead to it

    @classmethod
    def read(cls, path: Path) -> "Section":
        try:
            values = json.loads(path.read_bytes(), object_hook=_untagged)
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not JSON: {error}") from error
        if not isinstance(values, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return cls(path, values)

    def has(self, *keys: str) -> str | None:
        return next((key for key in keys if self.values.get(key) is not None), None)

    def refuse(self, key: str, rule: str) -> NoReturn:
        shown = json.dumps(self.values[key])[:80] if key in self.values else "missing"
        raise CheckpointError(f"{self.path}: {self.trail}{key} is {shown}; {rule}")

    def _get(self, keys: tuple[str, ...], kind: Any, rule: str, default: Any) -> tuple[str, Any]:
        key = self.has(*keys)
        if key is None and default is not _REQUIRED:
            return keys[0], default
        value = self.values.get(key or "")
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            self.refuse(key or keys[0], f"it must be {rule}")
        return key or keys[0], value

    def count(self, *keys: str, default: int = _REQUIRED, least: int = 1) -> int:
        rule = f"a whole number of at least {least}"
        key, value = self._get(keys, int | float, rule, default)
        if self.has(key) and not (least <= value < 2**31 and value == int(value)):
            self.refuse(key, f"it must be {rule}")
        return int(value)

    def number(self, *keys: str, default: float = _REQUIRED) -> float:
        return float(self._get(keys, int | float, "a number", default)[1])

    def flag(self, *keys: str, default: bool = False) -> bool:
        return bool(self._get(keys, bool, "true or false", default)[1])

    def word(self, *keys: str, among: Collection[str] = (), default: str = _REQUIRED) -> str:
        """It comes back in lower case."""
        rule = f"one of {', '.join(among)}" if among else "a string"
        key, value = self._get(keys, str, rule, default)
        if among and self.has(key) and value.lower() not in among:
            self.refuse(key, f"it must be {rule}")
        return str(value).lower()

    def items(self, *keys: str) -> list[Any]:
        return list(self._get(keys, list, "a list", [])[1])

    def section(self, *keys: str) -> "Section":
        key, values = self._get(keys, dict, "an object", _REQUIRED)
        return Section(self.path, values, f"{self.trail}{key}.")


@dataclass(frozen=True)
class Config:
    """A model's config.json."""

    whole: Section
    text: Section  # the language model's part

    @classmethod
    def read(cls, place: str | os.PathLike[str]) -> "Config":
        """`place` is the file or its folder."""
        path = Path(place).expanduser()
        whole = Section.read(path / "config.json" if path.is_dir() else path)
        nested = whole.has("text_config", "llm_config", "language_config")
        return cls(whole, whole.section(nested) if nested else whole)

    def holder(self, *keys: str) -> Section:
        """Some keys stand either beside the language model's part or in it."""
        return self.text if self.text.has(*keys) else self.whole
