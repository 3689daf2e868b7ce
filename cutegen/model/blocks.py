"""`block_configs`, with which Nemotron's searched architectures (DeciLM) size every layer apart."""

import itertools
from collections.abc import Iterator
from typing import Any

from cutegen._numbers import round_up
from cutegen.model.config import Section
from cutegen.model.keys import Matrix, is_set

KEY = "block_configs"
_REPLACED = "no_op", "replace_with_linear"
_READ = {"attention": ("n_heads_in_group",), "ffn": ("ffn_mult", "intermediate_size", "hidden_act")}
_WIDTH_MULTIPLE = 256


def overrides(text: Section) -> list[dict[str, Any]]:
    """Return sizes under the usual keys, such that each block's attention and MLP is among them."""
    if not text.items(KEY):
        return []
    attentions = [_attention(text, part) for part in _kept(text, "attention")]
    mlps = [_mlp(text, part) for part in _kept(text, "ffn")]
    if not (attentions and mlps):
        text.refuse(KEY, "some block must have attention, and some block an MLP")
    pairs = zip(itertools.cycle(attentions), itertools.cycle(mlps))
    return [a | b for a, b in itertools.islice(pairs, max(len(attentions), len(mlps)))]


def matrices(text: Section) -> list[Matrix]:
    """Return the square layer that the search may have put in place of attention or an MLP."""
    replaced = any(x.flag("replace_with_linear") for name in _READ for x in _parts(text, name))
    return [Matrix(text.count("hidden_size"), text.count("hidden_size"))] if replaced else []


def unknown_keys(text: Section) -> Iterator[str]:
    """Yield the keys of blocks that are switched on, and that nothing here reads."""
    for block in _blocks(text):
        yield from (f"{KEY}.{x}" for x in block.values if x not in _READ and block.is_set(x))
    for name, read in _READ.items():
        for part in _kept(text, name):
            keys = (key for key, value in part.values.items() if is_set(value))
            yield from (f"{KEY}.{name}.{key}" for key in keys if key not in read)


def _blocks(text: Section) -> Iterator[Section]:
    for index, block in enumerate(text.items(KEY)):
        if not isinstance(block, dict):
            text.refuse(KEY, "it must be a list of objects")
        yield Section(text.path, block, f"{text.trail}{KEY}[{index}].")


def _parts(text: Section, name: str) -> list[Section]:
    return [block.section(name) for block in _blocks(text)]


def _kept(text: Section, name: str) -> list[Section]:
    return [part for part in _parts(text, name) if not any(map(part.flag, _REPLACED))]


def _attention(text: Section, part: Section) -> dict[str, Any]:
    heads, group = text.count("num_attention_heads"), part.count("n_heads_in_group")
    if heads % group:
        part.refuse("n_heads_in_group", f"it must divide num_attention_heads = {heads}")
    return {"num_key_value_heads": heads // group}


def _mlp(text: Section, part: Section) -> dict[str, Any]:
    if part.has("intermediate_size"):
        return {"intermediate_size": part.count("intermediate_size")}
    if not 0 < (factor := part.number("ffn_mult")) < 2**16:
        part.refuse("ffn_mult", "it must be above 0 and below 65536")
    width = int(2 * factor * text.count("hidden_size") / 3)
    return {"intermediate_size": round_up(width, _WIDTH_MULTIPLE)}
