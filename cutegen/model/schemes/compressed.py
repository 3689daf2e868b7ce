"""The settings of compressed-tensors, which llm-compressor writes."""

from collections import defaultdict
from dataclasses import replace

from cutegen.core.dtypes import DataType
from cutegen.emitters.marlin.packing import BITS, BLOCK, FIXED_GROUPS
from cutegen.model.config import Section
from cutegen.model.schemes import harmless, transforms
from cutegen.model.schemes.scheme import (
    Rule,
    Scheme,
    aimed,
    read_bits,
    read_group_size,
    require_square_blocks,
)

GROUP_KEYS = "targets", "weights", "input_activations", "output_activations"
# The observer is calibration, and the stored tensors show their own dtypes.
ARGUMENT_KEYS = (
    "num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic",
    "actorder", "observer", "observer_kwargs", "scale_dtype", "zp_dtype",
)  # fmt: skip
_STORAGE = "compressed-tensors"
_FORMATS = {
    "int4": ("pack-quantized", "int-quantized", "naive-quantized"),
    "int8": ("pack-quantized", "int-quantized", "naive-quantized"),
    "fp8": ("float-quantized", "naive-quantized", "dense"),
    "mxfp8": ("mxfp8-quantized", "float-quantized", "naive-quantized", "dense"),
    "mxfp4": ("mxfp4-pack-quantized",),
    "nvfp4": ("nvfp4-pack-quantized",),
}
_STATUSES = "initialized", "calibration", "frozen", "compressed", "decompressed"


def read_compressed(section: Section) -> list[Rule]:
    section.allow_only(
        "config_groups", "format", "quantization_status", "sparsity_config", "transform_config",
        "version", *harmless.FOR_EVERY_METHOD,
    )  # fmt: skip
    section.word("quantization_status", among=_STATUSES, default="compressed")
    _check_sparsity(section)
    transforms.read_section(section)
    by_target: dict[str, Rule] = {}  # a target that two groups list belongs to the later one
    for group in section.sections("config_groups").values():
        rule = Rule(_group_scheme(group, section), reason=group.describe("weights"))
        for target in map(str, group.items("targets")):
            by_target[target] = aimed(rule, group, "targets", [target])[0]
    ignored = Rule(None, reason=f"{section.describe('ignore')}, which matches it")
    ignore = map(str, section.items("ignore"))
    return [*aimed(ignored, section, "ignore", ignore), *_by_priority(by_target)]


def _by_priority(by_target: dict[str, Rule]) -> list[Rule]:
    """The writer tries names, then patterns, then classes, each in alphabetical order."""
    names, patterns, classes = defaultdict[Rule, set[str]](set), [], []
    for target, rule in sorted(by_target.items()):
        if rule.pattern:
            patterns.append(rule)
            continue
        names[Rule(rule.scheme, reason=rule.reason)].add(target)
        if target.isidentifier():
            classes.append(replace(rule, names=frozenset()))
    named = [replace(rule, names=frozenset(each)) for rule, each in names.items()]
    return [*named, *patterns, *classes]


def _group_scheme(group: Section, section: Section) -> Scheme | None:
    group.allow_only(*GROUP_KEYS, "format")
    check_activations(group)
    if not group.has("weights"):
        return None
    scheme = _weights_scheme(group.section("weights"))
    if (scheme.code, scheme.group) == ("fp8", FIXED_GROUPS["mxfp8"]) and _is_mx(group, section):
        scheme = replace(scheme, code="mxfp8")
    formats: tuple[str, ...] = _FORMATS[scheme.code]
    if group.has("format"):
        group.word("format", among=formats)
    else:
        if not scheme.code.startswith("int"):  # older writers name one format for all groups
            formats = tuple(dict.fromkeys(x for each in _FORMATS.values() for x in each))
        section.word("format", among=(*formats, "mixed-precision"), default=formats[0])
    dtype = _activation_dtype(group)
    return replace(scheme, activation_dtype=dtype, static=bool(dtype) and _is_static(group))


def _is_mx(group: Section, section: Section) -> bool:
    """Whether a group's scales are exponent bytes. Older writers say so only in the format."""
    format = (group if group.has("format") else section).word("format", default="")
    dtype = group.section("weights").word("scale_dtype", default="")
    return format == "mxfp8-quantized" or dtype.endswith(("uint8", "float8_e8m0fnu"))


def _is_static(group: Section) -> bool:
    inputs = group.section("input_activations")
    is_per_tensor = inputs.word("strategy", default="tensor") == "tensor"
    return is_per_tensor and not inputs.values.get("dynamic")


def _activation_dtype(group: Section) -> DataType | None:
    """Return the input's 8-bit dtype, if a symmetric scale for each token rounds it no worse.

    FP8 has the same relative error at any scale. int8 loses more without its zero points or its
    groups, so such inputs stay in 16 bits.
    """
    if not group.is_set("input_activations"):
        return None
    inputs = group.section("input_activations")
    if inputs.count("num_bits", default=8) != 8:
        return None
    if inputs.word("type", among=("int", "float"), default="int") == "float":
        return DataType.e4m3
    per_token = inputs.word("strategy", default="tensor") in ("tensor", "token")
    return DataType.s8 if per_token and inputs.flag("symmetric", default=True) else None


def check_activations(group: Section) -> None:
    """The values only say how activations may be rounded, but another key could do more."""
    for key in ("input_activations", "output_activations"):
        if group.has(key):
            group.section(key).allow_only(*ARGUMENT_KEYS)


def _weights_scheme(weights: Section) -> Scheme:
    weights.allow_only(*ARGUMENT_KEYS)
    weights.require("dynamic", False)
    bits = read_bits(weights, ("num_bits",), (4, 8))
    integer = weights.word("type", among=("int", "float"), default="int") == "int"
    strategies = ["tensor", "channel", "group", "tensor_group"]
    if bits == 8 and not integer:
        strategies.append("block")
    implied = "group" if weights.has("group_size") else "tensor"
    strategy = weights.word("strategy", among=strategies, default=implied)
    group = read_group_size(weights, "group_size") if "group" in strategy else None
    if "group" not in strategy:
        weights.require("group_size", -1, *([BLOCK] if strategy == "block" else []))
    if strategy != "block":
        weights.require("block_structure", None)
    # "weight" and its alias "static" reorder the columns only during calibration.
    with_g_idx = (True, "group", "dynamic") if integer else ()
    weights.require("actorder", False, "weight", "static", *with_g_idx)
    if integer:
        ordered = weights.values.get("actorder") in with_g_idx and group is not None
        zero_point = not weights.flag("symmetric", default=True)
        return Scheme(f"int{bits}", group, zero_point, ordered, storage=_STORAGE)
    weights.require("symmetric", True)
    if strategy == "block":
        require_square_blocks(weights, "block_structure")
        return Scheme("fp8", BLOCK, blocks=True, storage=_STORAGE)
    codes = {size: code for code, size in FIXED_GROUPS.items() if BITS[code] == 4}
    if bits == 4 and group not in codes:
        weights.refuse("group_size", "for FP4 it must be 16 or 32")
    return Scheme(codes[group or 0] if bits == 4 else "fp8", group, storage=_STORAGE)


def _check_sparsity(section: Section) -> None:
    """Sparse weights that are stored dense, with their zeros, are ordinary weights."""
    if section.is_set("sparsity_config"):
        sparsity = section.section("sparsity_config")
        sparsity.allow_only(
            "format", "global_sparsity", "ignore", "registry_requires_subclass",
            "sparsity_structure", "targets",
        )  # fmt: skip
        sparsity.word("format", among=("dense",))
