"""The settings of GPTQ and AWQ, as AutoGPTQ, AutoAWQ, GPTQModel and AutoRound write them."""

from collections.abc import Callable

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

_BITS = "bits", "w_bit", "wbits"
_GROUP_SIZE = "group_size", "q_group_size"
_FORMAT = "checkpoint_format", "format", "version"
_OTHERS = "sym", "zero_point", "desc_act", "pack_dtype", "is_marlin_format", "data_type", "backend"


def read_gptq(section: Section) -> list[Rule]:
    return _with_overrides(section, _gptq)


def read_awq(section: Section) -> list[Rule]:
    return _with_overrides(section, _awq)


def _with_overrides(section: Section, read: Callable[[Section], Scheme]) -> list[Rule]:
    """The first pattern in `dynamic` that matches a layer decides, and "-:" excludes the layer."""
    common = section.without("dynamic")
    default, rules = Rule(read(common), EVERY_LAYER), []
    if not section.is_set("dynamic"):
        return [default]
    dynamic = section.section("dynamic")
    for key in dynamic.values:
        pattern = compile_pattern(dynamic, key, key[2:] if key.startswith(("+:", "-:")) else key)
        if key.startswith("-:"):
            rules.append(Rule(None, pattern, reason=f"{dynamic.describe(key)}, which excludes it"))
            continue
        override = dynamic.section(key)
        override.require("quant_method", section.values.get("quant_method"))
        override.require("method", section.values.get("quant_method"))
        inherited = common
        for synonyms in (_BITS, _GROUP_SIZE, _FORMAT, ("sym", "zero_point")):
            if override.has(*synonyms):
                inherited = inherited.without(*synonyms)
        rules.append(Rule(read(override.filled_from(inherited)), pattern))
    return [*rules, default]


def _check_packing(section: Section) -> None:
    if section.is_set("rotation"):
        section.refuse("rotation", "cutegen does not apply Hadamard transforms at run time")
    if section.is_set("adapter"):
        section.refuse("adapter", "cutegen does not apply adapters")
    section.allow_only(
        *_BITS, *_GROUP_SIZE, *_FORMAT, *_OTHERS, *harmless.FOR_EVERY_METHOD, *harmless.CALIBRATION
    )
    section.require("pack_dtype", "int32", "torch.int32")
    section.require("is_marlin_format", False)
    section.require("data_type", "int", "int_sym", "int_asym")
    section.require_agreement(*_FORMAT)
    # Every other backend is a choice of kernels.
    if section.word("backend", default="") == "llm-awq":
        section.refuse("backend", "that tool packs its codes in another order")


def _gptq(section: Section) -> Scheme:
    _check_packing(section)
    stored = section.word(*_FORMAT, among=("gptq", "gptq_v2"), default="gptq")
    code, group = f"int{read_bits(section, _BITS, (4, 8))}", read_group_size(section, *_GROUP_SIZE)
    zero_point = section.flag("zero_point") or not section.flag("sym", default=True)
    ordered = section.flag("desc_act") and group is not None
    return Scheme(code, group, zero_point, ordered, storage=stored)


def _awq(section: Section) -> Scheme:
    """AWQ always stores its zero points, so `zero_point` only predicts which kernel runs."""
    _check_packing(section.without("pack_method"))
    section.require("pack_method", "reorder")  # Quark's name for AWQ's order of nibbles
    section.word(*_FORMAT, among=("gemm",), default="gemm")
    section.require("desc_act", False)
    section.flag("sym")  # transformers writes its GPTQ default here, whatever `zero_point` is
    code, group = f"int{read_bits(section, _BITS, (4,))}", read_group_size(section, *_GROUP_SIZE)
    return Scheme(code, group, section.flag("zero_point", default=True), storage="awq")
