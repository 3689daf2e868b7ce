"""How a model's weights are quantised: from its quantization_config, or from a format's name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cutegen._errors import ArgumentError
from cutegen.emitters.marlin.packing import BLOCK, CODES, FIXED_GROUPS, GROUP_SIZES, is_group_size
from cutegen.model.config import Config, Section

BLOCKWISE = "fp8-block"
FORMATS = (*CODES, BLOCKWISE)


@dataclass(frozen=True)
class Scheme:
    code: str
    group: int | None = None  # columns to a scale; None is per channel or per tensor
    zero_point: bool = False
    ordered: bool = False  # it has an activation order
    blocks: bool = False  # a scale also covers 128 rows
    storage: str = ""  # whose names and layouts the checkpoint's tensors have
    targets: tuple[str, ...] = ()  # patterns of the layers that it is kept for
    power_of_two: bool = False  # FP8 activation scales are rounded up to powers of two (UE8M0)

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


def of_layer(schemes: Sequence[Scheme], name: str) -> Scheme | None:
    """One that names the layer goes ahead of one for all."""
    aimed = (x for x in schemes if any(re.match(pattern, name) for pattern in x.targets))
    return next(aimed, None) or next((x for x in schemes if not x.targets), None)


def read(config: Config) -> list[Scheme]:
    """It is empty for a model in floats. Older tools keep their settings in a file of their own."""
    keys = "quantization_config", "compression_config"
    if (holder := config.holder(*keys)).has(*keys):
        section = holder.section(*keys)
        implied = {"default": "modelopt"} if section.has("quant_algo") else {}
        return _METHODS[section.word("quant_method", among=_METHODS, **implied)](section)
    for name, method in _OWN_FILES.items():
        if (path := config.whole.path.with_name(name)).exists():
            return _METHODS[method](Section.read(path))
    return []


_GROUP_RULE = f"it must be {GROUP_SIZES}, or -1 for per channel"


def _is_group(size: object) -> bool:
    if not isinstance(size, int):
        return size is None
    return size == -1 or is_group_size(size)


def _group(section: Section, *keys: str) -> int | None:
    size = section.count(*keys, default=BLOCK, least=-1)
    if not _is_group(size):
        section.refuse(section.has(*keys) or keys[0], _GROUP_RULE)
    return None if size == -1 else size


def _bits(section: Section, keys: tuple[str, ...], allowed: tuple[int, ...]) -> int:
    bits = section.count(*keys, **({"default": allowed[0]} if len(allowed) == 1 else {}))
    if bits not in allowed:
        section.refuse(section.has(*keys) or keys[0], f"it must be one of {list(allowed)}")
    return bits


def _pattern(section: Section, key: str, text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        section.refuse(key, f"{text!r} is no regular expression ({error})")


def _gptq(section: Section) -> list[Scheme]:
    def scheme(part: Section) -> Scheme:
        stored = part.word("checkpoint_format", "format", among=("gptq", "gptq_v2"), default="gptq")
        code, group = f"int{_bits(part, ('bits',), (4, 8))}", _group(part, "group_size")
        zero_point, ordered = not part.flag("sym", default=True), part.flag("desc_act")
        return Scheme(code, group, zero_point, ordered and bool(group), storage=stored)

    found = [scheme(section)]
    dynamic = section.section("dynamic") if section.has("dynamic") else replace(section, values={})
    for key in dynamic.values:
        if not key.startswith("-:"):  # those layers are in floats, as their tensors show
            part = dynamic.section(key)
            target = _pattern(dynamic, key, key.removeprefix("+:"))
            changed = scheme(replace(part, values=section.values | part.values))
            found.append(replace(changed, targets=(target,)))
    return found


def _awq(section: Section) -> list[Scheme]:
    section.word("version", "format", among=("gemm",), default="gemm")
    code = f"int{_bits(section, ('bits', 'w_bit'), (4,))}"
    group = _group(section, "group_size", "q_group_size")
    return [Scheme(code, group, section.flag("zero_point", default=True), storage="awq")]


def _fp8(section: Section, key: str = "weight_block_size", storage: str = "fp8") -> list[Scheme]:
    section.word("fmt", among=("e4m3",), default="e4m3")
    if not section.has(key):
        return [Scheme("fp8", storage=storage)]
    if section.values[key] not in ([BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"):
        section.refuse(key, f"it must be [{BLOCK}, {BLOCK}]")
    rounded = section.word("scale_fmt", among=("float", "ue8m0"), default="float") == "ue8m0"
    return [Scheme("fp8", BLOCK, blocks=True, storage=storage, power_of_two=rounded)]


def _modelopt(section: Section) -> list[Scheme]:
    section = section.section("quantization") if section.has("quantization") else section
    algorithms = "nvfp4", "fp8", "fp8_per_channel_per_token"
    if section.word("quant_algo", among=algorithms) == "nvfp4":
        return [Scheme("nvfp4", FIXED_GROUPS["nvfp4"], storage="modelopt")]
    return [Scheme("fp8", storage="modelopt")]


def _compressed(section: Section) -> list[Scheme]:
    if not section.has("config_groups"):  # only the KV cache is quantised
        return []
    groups, found = section.section("config_groups"), []
    for group in map(groups.section, groups.values):
        if group.has("weights"):
            scheme = _compressed_weights(group.section("weights"))
            if scheme.code.startswith("int"):
                stored = group if group.has("format") else section
                stored.word("format", among=("pack-quantized",), default="pack-quantized")
            names = [str(name) for name in group.items("targets")]
            targets = [
                _pattern(group, "targets", x[3:]) if x.startswith("re:") else re.escape(x) + "$"
                for x in names
            ]
            found.append(replace(scheme, targets=() if "Linear" in names else tuple(targets)))
    return found


def _compressed_weights(weights: Section) -> Scheme:
    bits, storage = _bits(weights, ("num_bits",), (4, 8)), "compressed-tensors"
    strategies = "tensor", "channel", "group", "tensor_group", "block"
    implied = "group" if weights.has("group_size") else "tensor"
    strategy = weights.word("strategy", among=strategies, default=implied)
    group = _group(weights, "group_size") if "group" in strategy else None
    if weights.word("type", among=("int", "float"), default="int") == "int":
        ordered = weights.values.get("actorder") in (True, "group", "dynamic")
        zero_point = not weights.flag("symmetric", default=True)
        return Scheme(f"int{bits}", group, zero_point, ordered, storage=storage)
    if bits == 8 and strategy == "block":
        return _fp8(weights, "block_structure", storage)[0]
    codes = {size: code for code, size in FIXED_GROUPS.items()}
    if bits == 4 and group not in codes:
        weights.refuse("group_size", "for FP4 it must be 16 or 32")
    return Scheme(codes[group or 0] if bits == 4 else "fp8", group, storage=storage)


_METHODS: dict[str, Callable[[Section], list[Scheme]]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed,
    "fp8": _fp8,
    "mxfp4": lambda _: [Scheme("mxfp4", FIXED_GROUPS["mxfp4"], storage="gpt-oss")],
    "modelopt": _modelopt,
}
_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
