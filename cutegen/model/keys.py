"""Helpers for the modules that read a model's layers out of its config."""

from dataclasses import replace
from typing import Any, NamedTuple

from cutegen.model.config import Section


class Matrix(NamedTuple):
    """One rank's [n, k] share of a linear layer. `split` is "rows", "columns" or "" for neither."""

    n: int
    k: int
    split: str = ""


def in_family(text: Section, *prefixes: str) -> bool:
    """Whether `model_type` starts with one of the prefixes. It decides only what no key says."""
    return text.word("model_type", default="").startswith(prefixes)


def share(text: Section, ranks: int, *keys: str) -> int:
    """One rank's part of a size that the ranks must divide evenly."""
    if (size := text.count(*keys)) % ranks:
        text.refuse(text.has(*keys) or keys[0], f"{ranks} ranks cannot share it evenly")
    return size // ranks


def optional(text: Section, *keys: str) -> int:
    """A count that is 0 where the config leaves it out."""
    return text.count(*keys, default=0, least=0)


def is_set(value: Any) -> bool:
    """Whether a value switches anything on. A list of zeros, one for each layer, does not."""
    return any(map(is_set, value)) if isinstance(value, list) else bool(value)


def overridden(text: Section, changes: dict[str, Any]) -> Section:
    """The config as a layer with some values of its own sees it."""
    return replace(text, values=text.values | changes)


def layer_overrides(text: Section) -> dict[int, dict[str, Any]]:
    """The values that `per_layer_config` gives to single layers, by layer index."""
    if not text.has("per_layer_config"):
        return {}
    layers = text.section("per_layer_config")
    for index in layers.values:
        if not index.isdecimal() or len(index) > 9:
            layers.refuse(index, "its name must be a layer's index")
    return {int(index): layers.section(index).values for index in layers.values}
