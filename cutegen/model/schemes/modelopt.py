"""The settings of NVIDIA's ModelOpt."""

from collections import defaultdict
from dataclasses import replace

from cutegen.core.dtypes import DataType
from cutegen.emitters.marlin.packing import BITS, BLOCK, FIXED_GROUPS
from cutegen.model.config import Section
from cutegen.model.schemes import compressed, harmless
from cutegen.model.schemes.scheme import EVERY_LAYER, Rule, Scheme, require_square_blocks

_FP8 = Scheme("fp8", storage="modelopt")
_NVFP4 = Scheme("nvfp4", FIXED_GROUPS["nvfp4"], storage="modelopt")
_MXFP4 = Scheme("mxfp4", FIXED_GROUPS["mxfp4"], storage="modelopt")
_W8A8 = replace(_FP8, activation_dtype=DataType.e4m3)
_ALGORITHMS = {
    "nvfp4": _NVFP4,
    "w4a16_nvfp4": _NVFP4,
    "mxfp4": _MXFP4,
    "w4a16_mxfp4": _MXFP4,
    "w4a8_mxfp4_fp8": replace(_MXFP4, activation_dtype=DataType.e4m3),
    "fp8": replace(_W8A8, static=True),
    "fp8_per_channel_per_token": _W8A8,
    "w8a16_fp8": _FP8,
    "fp8_pb_wo": replace(_FP8, group=BLOCK, blocks=True),
    "mxfp8": Scheme("mxfp8", FIXED_GROUPS["mxfp8"], storage="modelopt"),
}
_MIXED = "mixed_precision"
_LAYER_KEYS = "quant_algo", "group_size", "has_zero_point", "pre_quant_scale"
KEYS = *_LAYER_KEYS, "quantized_layers", "moe_quant_algo", "config_groups"


def read_modelopt(section: Section) -> list[Rule]:
    section.allow_only(*KEYS, *harmless.FOR_EVERY_METHOD)
    return read_algorithms(section)


def read_algorithms(section: Section) -> list[Rule]:
    """Return the rules for `quant_algo`: one for all layers, or those of a table of layers."""
    _check_plain(section)
    listed = defaultdict[Scheme, set[str]](set)
    for name, layer in section.sections("quantized_layers").items():
        layer.allow_only(*_LAYER_KEYS)
        listed[_scheme(layer)].add(name)
    # The table names a layer's experts by the module that holds them.
    rules = [
        Rule(scheme, names=frozenset(listed[scheme]), parents=frozenset(listed[scheme]))
        for scheme in dict.fromkeys(_ALGORITHMS.values())
        if scheme in listed
    ]
    if section.word("quant_algo", among=(*_ALGORITHMS, _MIXED)) != _MIXED:
        rules.append(Rule(_scheme(section), EVERY_LAYER))
    elif not rules:
        section.refuse("quantized_layers", "with MIXED_PRECISION it must list the layers")
    _check_restatements(section, [rule.scheme for rule in rules if rule.scheme])
    return rules


def _check_plain(section: Section) -> None:
    section.require("has_zero_point", False)
    section.require("pre_quant_scale", False)


def _scheme(section: Section) -> Scheme:
    scheme = _ALGORITHMS[section.word("quant_algo", among=_ALGORITHMS)]
    _check_plain(section)
    if scheme.group:  # FP8 has no groups, and older versions write a default size for it
        section.require("group_size", scheme.group)
    return scheme


def _check_restatements(section: Section, schemes: list[Scheme]) -> None:
    """ModelOpt says its algorithms again for other readers, and the two accounts must agree."""
    used = [name for name, scheme in _ALGORITHMS.items() if scheme in schemes]
    section.word("moe_quant_algo", among=used, default="")
    for group in section.sections("config_groups").values():
        if group.has("quant_algo") and not group.has("weights"):  # it has no other words for these
            group.allow_only("quant_algo", "targets")
            group.word("quant_algo", among=used)
            continue
        group.allow_only(*compressed.GROUP_KEYS)
        compressed.check_activations(group)
        weights = group.section("weights")
        weights.allow_only(
            "num_bits", "type", "group_size", "block_structure", "strategy", "dynamic", "symmetric"
        )
        blocks = ["block"] if any(scheme.blocks for scheme in schemes) else []
        if blocks and weights.has("block_structure"):
            require_square_blocks(weights, "block_structure")
        else:
            weights.require("block_structure", None)
        weights.require("num_bits", *(BITS[scheme.code] for scheme in schemes))
        weights.require("group_size", *(scheme.group or -1 for scheme in schemes))
        weights.require("type", "float")
        weights.require("strategy", "tensor", "channel", "group", "tensor_group", *blocks)
        weights.require("dynamic", False)
        weights.require("symmetric", True)
