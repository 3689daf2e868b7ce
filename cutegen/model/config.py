"""Reading a JSON config so that every complaint names the file and the key."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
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
    trail: str = ""  # the keys that lead to this section
    borrowed: Mapping[str, "Section"] = field(default_factory=dict)  # where such a key is written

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

    def describe(self, key: str) -> str:
        """Return a key's file, full name and value, for an error message."""
        if key in self.borrowed:
            return self.borrowed[key].describe(key)
        shown = json.dumps(self.values[key])[:80] if key in self.values else "missing"
        return f"{self.path}: {self.trail}{key} is {shown}"

    def refuse(self, key: str, rule: str) -> NoReturn:
        raise CheckpointError(f"{self.describe(key)}; {rule}")

    def is_set(self, key: str) -> bool:
        """Whether a key has a value. Tools write null, {} or [] for a feature that is off."""
        return self.values.get(key) not in (None, {}, [])

    def allow_only(self, *keys: str) -> None:
        """Refuse every other key that is set."""
        for key in self.values:
            if key not in keys and self.is_set(key):
                self.refuse(key, "cutegen does not know this key, which may change the results")

    def require(self, key: str, *allowed: object) -> None:
        """Refuse a key that is set to none of these values."""
        if self.is_set(key) and self.values[key] not in allowed:
            self.refuse(key, f"it must be {' or '.join(map(json.dumps, allowed))}")

    def require_agreement(self, *synonyms: str) -> None:
        """Refuse names for one setting that give it different values."""
        given = [key for key in synonyms if self.has(key)]
        for key in given[1:]:
            if str(self.values[key]).lower() != str(self.values[given[0]]).lower():
                self.refuse(key, f"that contradicts {self.describe(given[0])}")

    def filled_from(self, other: "Section") -> "Section":
        """Return this section with the other's values for the keys that it lacks."""
        lacking = [key for key in other.values if other.has(key) and not self.has(key)]
        values = self.values | {key: other.values[key] for key in lacking}
        borrowed = {**self.borrowed, **dict.fromkeys(lacking, other)}
        return replace(self, values=values, borrowed=borrowed)

    def without(self, *keys: str) -> "Section":
        return replace(self, values={k: v for k, v in self.values.items() if k not in keys})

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
        # By way of its text, an integer beyond the range of floats becomes infinity.
        return float(str(self._get(keys, int | float, "a number", default)[1]))

    def flag(self, *keys: str, default: bool = False) -> bool:
        return bool(self._get(keys, bool, "true or false", default)[1])

    def word(self, *keys: str, among: Collection[str] = (), default: str = _REQUIRED) -> str:
        """Return a key's string in lower case."""
        rule = f"one of {', '.join(among)}" if among else "a string"
        key, value = self._get(keys, str, rule, default)
        if among and self.has(key) and value.lower() not in among:
            self.refuse(key, f"it must be {rule}")
        return str(value).lower()

    def items(self, *keys: str) -> list[Any]:
        return list(self._get(keys, list, "a list", [])[1])

    def section(self, *keys: str) -> "Section":
        key, values = self._get(keys, dict, "an object", _REQUIRED)
        if key in self.borrowed:
            return self.borrowed[key].section(key)
        return Section(self.path, values, f"{self.trail}{key}.")

    def sections(self, key: str) -> dict[str, "Section"]:
        """Return the objects in the object under a key, which may be absent, by their names."""
        if not self.is_set(key):
            return {}
        outer = self.section(key)
        return {name: outer.section(name) for name in outer.values}


@dataclass(frozen=True)
class Config:
    """A model's config.json."""

    whole: Section
    text: Section  # the language model's part

    @classmethod
    def read(cls, place: str | os.PathLike[str]) -> "Config":
        """Read a config from its file or its folder."""
        path = Path(place).expanduser()
        whole = Section.read(path / "config.json" if path.is_dir() else path)
        nested = whole.has("text_config", "llm_config", "language_config")
        return cls(whole, whole.section(nested) if nested else whole)

    def holder(self, *keys: str) -> Section:
        """Return the section that has a key: the top level, or the language model's part."""
        return self.text if self.text.has(*keys) else self.whole
