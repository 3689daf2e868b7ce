"""The settings of the methods that transformers has itself: FP8, MXFP8, FBGEMM and MXFP4."""

import math
import re

from cutegen.core.dtypes import DataType
from cutegen.emitters.marlin.packing import BLOCK, FIXED_GROUPS
from cutegen.model.config import Section
from cutegen.model.schemes import harmless, modelopt
from cutegen.model.schemes.scheme import EVERY_LAYER, Rule, Scheme, require_square_blocks

_E4M3 = "e4m3", "float8_e4m3fn", "fp8"
_ELEMENT_KEYS = "fmt", "format", "checkpoint_format", "store_dtype"
# Only GPTQModel writes these. Its `weight_scale_inv` divides, where every other tool's multiplies.
_INVERSE_KEYS = "weight_scale_semantics", "weight_scale_method"
_FIXED = {"bits": 8, "desc_act": False, "sym": True, "pack_dtype": "int32"}
_FBGEMM_AMAX_LIMIT = 1200.0  # transformers' default
_ROUTED_EXPERTS = re.compile(r"(.*\.)?experts\.")
_FP4_EXPERTS = Scheme(
    "mxfp4", FIXED_GROUPS["mxfp4"], storage="fp4-experts", activation_dtype=DataType.e4m3
)


def read_fp8(section: Section) -> list[Rule]:
    converted = section.has("quant_algo")  # ModelOpt went over an FP8 model
    section.allow_only(
        "activation_scheme", "expert_dtype", "group_size", "scale_fmt", "weight_block_size",
        "weight_per_tensor", *_ELEMENT_KEYS, *_INVERSE_KEYS, *_FIXED, *harmless.FOR_EVERY_METHOD,
        *(modelopt.KEYS if converted else ()),
    )  # fmt: skip
    scheme, rules = _scheme(section), []
    if converted:
        section.word("quant_algo", among=("fp8", "mixed_precision"))
        rules = [rule for rule in modelopt.read_algorithms(section) if rule.pattern is None]
    else:
        section.require("group_size", scheme.group or -1, -1)
    if section.word("expert_dtype", among=("fp8", "fp4"), default="fp8") == "fp4":
        rules.append(Rule(_FP4_EXPERTS, _ROUTED_EXPERTS))
    return [*rules, Rule(scheme, EVERY_LAYER)]


def _scheme(section: Section) -> Scheme:
    for key in _ELEMENT_KEYS:
        section.word(key, among=_E4M3, default="e4m3")
    for key, value in _FIXED.items():
        section.require(key, value)
    inputs = section.word("activation_scheme", among=("dynamic", "static"), default="dynamic")
    section.require("weight_scale_semantics", "inverse")
    section.require("weight_scale_method", "tensor", "row", "block")
    blocks = section.has("weight_block_size") is not None
    if blocks:
        require_square_blocks(section, "weight_block_size")
        section.require("weight_per_tensor", False)
    is_weight_only = section.has(*_INVERSE_KEYS) and not section.has("activation_scheme")
    return Scheme(
        "fp8",
        BLOCK if blocks else None,
        blocks=blocks,
        storage="fp8-inverse" if section.has(*_INVERSE_KEYS) else "fp8",
        power_of_two=section.word("scale_fmt", among=("float", "ue8m0"), default="") == "ue8m0",
        activation_dtype=None if blocks or is_weight_only else DataType.e4m3,
        static=inputs == "static" and not blocks,
    )


def read_mxfp8(section: Section) -> list[Rule]:
    if section.has("quant_algo"):
        return modelopt.read_modelopt(section)
    section.allow_only(
        "activation_scheme", "expert_dtype", "fmt", "scale_fmt", "weight_block_size",
        *harmless.FOR_EVERY_METHOD,
    )  # fmt: skip
    section.require("weight_block_size", [1, FIXED_GROUPS["mxfp8"]])
    section.require("expert_dtype", "fp8")
    section.word("fmt", among=_E4M3, default="e4m3")
    section.word("activation_scheme", among=("dynamic",), default="dynamic")
    section.word("scale_fmt", among=("float", "ue8m0"), default="ue8m0")
    return [Rule(Scheme("mxfp8", FIXED_GROUPS["mxfp8"], storage="fp8"), EVERY_LAYER)]


def read_fbgemm(section: Section) -> list[Rule]:
    section.allow_only("activation_scale_ub", *harmless.FOR_EVERY_METHOD)
    limit = section.number("activation_scale_ub", default=_FBGEMM_AMAX_LIMIT)
    if not 0 < limit < math.inf:
        section.refuse("activation_scale_ub", "it must be positive and finite")
    scheme = Scheme("fp8", storage="fbgemm", activation_dtype=DataType.e4m3, amax_limit=limit)
    return [Rule(scheme, EVERY_LAYER)]


def read_mxfp4(section: Section) -> list[Rule]:
    section.allow_only(*harmless.FOR_EVERY_METHOD)
    return [Rule(Scheme("mxfp4", FIXED_GROUPS["mxfp4"], storage="gpt-oss"), EVERY_LAYER)]
