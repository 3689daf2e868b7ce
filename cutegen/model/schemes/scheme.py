"""A layer's quantization scheme, and the rules that assign schemes to layers."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from cutegen._errors import ArgumentError
from cutegen.core.dtypes import DataType
from cutegen.emitters.marlin.packing import BLOCK, CODES, FIXED_GROUPS, GROUP_SIZES, is_group_size
from cutegen.model.config import Section

_GROUP_RULE = f"it must be {GROUP_SIZES}, or -1 for per channel"
BLOCKWISE = "fp8-block"
FORMATS = (*CODES, BLOCKWISE)


@dataclass(frozen=True)
class Scheme:
    code: str
    group: int | None = None  # columns per scale; None is per channel or per tensor
    zero_point: bool = False
    ordered: bool = False  # whether the weight has act-order (g_idx)
    blocks: bool = False  # a scale also covers 128 rows
    storage: str = ""  # whose names and layouts the checkpoint's tensors have
    power_of_two: bool = False  # FP8 activation scales are rounded up to powers of two (UE8M0)
    activation_dtype: DataType | None = None  # the 8-bit dtype that the input is rounded to
    static: bool = False  # whether the checkpoint has calibrated the input's scale
    amax_limit: float | None = None  # the most that a dynamic scale of the input covers

    @property
    def format(self) -> str:
        return BLOCKWISE if self.blocks else self.code

    @classmethod
    def named(
        cls, format: str, group_size: int | None = BLOCK, zero_point: bool = False
    ) -> "Scheme":
        if format not in FORMATS:
            raise ArgumentError(f"format is {format!r}; it must be one of {', '.join(FORMATS)}")
        if zero_point and not format.startswith("int"):
            raise ArgumentError(f"zero_point is True; for {format} it must be False")
        fixed = FIXED_GROUPS.get(format, BLOCK if format == BLOCKWISE else None)
        if fixed and group_size not in (fixed, BLOCK):
            raise ArgumentError(f"group_size is {group_size}; for {format} it must be {fixed}")
        if not _is_group(group_size):
            raise ArgumentError(f"group_size is {group_size!r}; {_GROUP_RULE}")
        group = fixed or (None if group_size == -1 else group_size)
        return cls(format.removesuffix("-block"), group, zero_point, blocks=format == BLOCKWISE)


PLAIN = Scheme("plain")  # 16-bit floats, which only experts have kernels for
EVERY_LAYER = re.compile("")


@dataclass(frozen=True)
class Rule:
    """A scheme for some layers. In a list of rules, the first that matches a layer decides.

    A rule without a scheme forbids its layers to be stored quantized, and `reason` says why.
    """

    scheme: Scheme | None
    pattern: re.Pattern[str] | None = None  # matched at the start of a layer's name
    names: frozenset[str] = frozenset()
    parents: frozenset[str] = frozenset()  # modules whose every layer matches
    classes: frozenset[str] = frozenset()
    reason: str = field(default="", compare=False)

    def matches(self, name: str, classes: Collection[str]) -> bool:
        if name in self.names or not self.classes.isdisjoint(classes):
            return True
        if self.parents:
            ancestors = (name[:end] for end, letter in enumerate(name) if letter == ".")
            return not self.parents.isdisjoint(ancestors)
        return self.pattern is not None and self.pattern.match(name) is not None


def aimed(rule: Rule, section: Section, key: str, targets: Iterable[str]) -> list[Rule]:
    """Return copies of a rule for compressed-tensors' names, "re:" patterns and class names."""
    rules, plain = [], set()
    for target in sorted(targets):
        if target.startswith("re:"):
            rules.append(replace(rule, pattern=compile_pattern(section, key, target[3:])))
        else:
            plain.add(target)
    if plain:
        rules.append(replace(rule, names=frozenset(plain), classes=frozenset(plain)))
    return rules


def _is_group(size: object) -> bool:
    if not isinstance(size, int):
        return size is None
    return size == -1 or is_group_size(size)


def read_group_size(section: Section, *keys: str) -> int | None:
    """Return the columns that share a scale, or None for one scale per channel."""
    section.require_agreement(*keys)
    size = section.count(*keys, default=BLOCK, least=-1)
    if not _is_group(size):
        section.refuse(section.has(*keys) or keys[0], _GROUP_RULE)
    return None if size == -1 else size


def read_bits(section: Section, keys: tuple[str, ...], allowed: tuple[int, ...]) -> int:
    section.require_agreement(*keys)
    bits = section.count(*keys, **({"default": allowed[0]} if len(allowed) == 1 else {}))
    if bits not in allowed:
        section.refuse(section.has(*keys) or keys[0], f"it must be one of {list(allowed)}")
    return bits


def require_square_blocks(section: Section, key: str) -> None:
    if section.values.get(key) not in ([BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"):
        section.refuse(key, f"it must be [{BLOCK}, {BLOCK}]")


def compile_pattern(section: Section, key: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        section.refuse(key, f"{text!r} is no regular expression ({error})")
