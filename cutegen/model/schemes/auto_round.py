"""The settings of Intel's AutoRound, in its own format."""

from collections import defaultdict

from cutegen.core.dtypes import DataType
from cutegen.emitters.marlin.packing import BITS, FIXED_GROUPS
from cutegen.model.config import Section
from cutegen.model.schemes import harmless
from cutegen.model.schemes.scheme import (
    EVERY_LAYER,
    Rule,
    Scheme,
    compile_pattern,
    read_bits,
    read_group_size,
)

_LAYER_KEYS = "bits", "group_size", "sym", "data_type"
_PACKING = "packing_format", "backend"  # older versions write the second
_FLOAT_CODES = {
    "mx_fp": "mxfp4",
    "mx_fp4": "mxfp4",
    "mx_fp8": "mxfp8",
    "nv_fp": "nvfp4",
    "nv_fp4": "nvfp4",
}
_INTEGERS = "int", "int_sym", "int_asym"
# What follows "auto_round:" names the library whose layout the tensors have, or only a kernel.
_INTEGER_STORAGE = {
    **dict.fromkeys(("auto_gptq", "gptq"), "gptq"),
    **dict.fromkeys(("auto_awq", "awq"), "awq"),
    **dict.fromkeys(("", "gptqmodel", "exllamav2", "tritonv2", "triton"), "gptq_v2"),
}
_PATTERN_SIGNS = frozenset(r"*+?^$()[]{}|\\")


def read_auto_round(section: Section) -> list[Rule]:
    """In `extra_config` a layer's own name decides, or else the first pattern found in its name."""
    section.allow_only(
        *_LAYER_KEYS, *_PACKING, "extra_config", *harmless.FOR_EVERY_METHOD, *harmless.CALIBRATION
    )
    named, patterns = defaultdict[Scheme | None, set[str]](set), []
    for key, layer in section.sections("extra_config").items():
        layer.allow_only(*_LAYER_KEYS, *harmless.ACTIVATIONS, "scale_dtype")
        filled = layer.filled_from(section)
        scheme = None if filled.count("bits") >= 16 else _scheme(filled)
        if _PATTERN_SIGNS.isdisjoint(key):
            named[scheme].add(key)
        else:
            found = compile_pattern(section, "extra_config", f".*(?:{key})")
            patterns.append(Rule(scheme, found, reason=layer.describe("bits")))
    reason = f"{section.describe('extra_config')}, which keeps it in floats"
    names = [Rule(scheme, names=frozenset(each), reason=reason) for scheme, each in named.items()]
    return [*names, *patterns, Rule(_scheme(section), EVERY_LAYER)]


def _scheme(section: Section) -> Scheme:
    data_type = section.word("data_type", among=(*_INTEGERS, *_FLOAT_CODES), default="int")
    packing = section.word(*_PACKING, default="auto_round:auto_gptq")
    library = packing.removeprefix("auto_round").removeprefix(":").partition(":")[0]
    known = list(_INTEGER_STORAGE) if data_type in _INTEGERS else ["llm_compressor"]
    if library not in known:
        key = section.has(*_PACKING) or _PACKING[0]
        section.refuse(key, f"cutegen does not read that packing of {data_type} weights")
    if code := _FLOAT_CODES.get(data_type):
        code = "mxfp8" if data_type == "mx_fp" and section.values.get("bits") == 8 else code
        read_bits(section, ("bits",), (BITS[code],))
        section.require("group_size", FIXED_GROUPS[code])
        section.require("sym", True)
        rounded = DataType.e4m3 if section.values.get("act_bits") == 8 else None
        return Scheme(
            code, FIXED_GROUPS[code], storage="compressed-tensors", activation_dtype=rounded
        )
    storage = _INTEGER_STORAGE[library]
    bits = read_bits(section, ("bits",), (4,) if storage == "awq" else (4, 8))
    zero_point = not section.flag("sym", default=True)
    return Scheme(f"int{bits}", read_group_size(section, "group_size"), zero_point, storage=storage)
