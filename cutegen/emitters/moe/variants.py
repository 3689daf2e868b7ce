"""The MoE GEMM's specs, made from a target's tile configs."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import cache

from cutegen.archs import Arch
from cutegen.core.dtypes import TYPES_8_BIT, TYPES_16_BIT, DataType
from cutegen.core.spec import Spec, may_name, with_max_stages
from cutegen.emitters import activations
from cutegen.emitters.moe.block_scaled import BlockScaledExpertSpec
from cutegen.emitters.moe.configs import BLOCKWISE_CONFIGS, ExpertConfig
from cutegen.emitters.moe.expert_gemm import EXPERT_GEMM, ExpertGemmSpec
from cutegen.emitters.moe.problem import ExpertVariant
from cutegen.emitters.moe.quantize import ExpertQuantizeSpec


def takes_block_scales(arch: Arch, has_bias: bool = False, on_input: bool = False) -> bool:
    """Whether the MoE GEMM can run a layer of FP8 weights with 128 x 128 scales.

    It would round biases, and router weights on the input, differently from the grouped GEMM.
    """
    return arch.name in BLOCKWISE_CONFIGS and not (has_bias or on_input)


def derive(
    arch: Arch,
    config: ExpertConfig,
    variant: ExpertVariant,
    debug: bool = False,
    schedule: type[ExpertGemmSpec] = ExpertGemmSpec,
) -> ExpertGemmSpec:
    """Return the spec with as many stages as the config's share of shared memory holds."""
    fields = dataclasses.asdict(config) | variant._asdict()
    least = schedule(arch=arch.name, debug=debug, stages=2, **fields)
    return with_max_stages(least, least.pipeline, arch.shared_budget(config.resident_ctas))


@cache
def specs(
    arch: Arch, variant: ExpertVariant, debug: bool = False, native: bool = False
) -> list[ExpertGemmSpec]:
    """Return a variant's kernels. With `native`, those of the opt-in schedule follow the others."""
    is_native = native and variant.operand is DataType.e4m3
    return [
        derive(arch, config, variant, debug, schedule)
        for schedule, configs in EXPERT_GEMM.on(arch)
        if is_native or schedule is not BlockScaledExpertSpec
        for config in (BLOCKWISE_CONFIGS[arch.name] if variant.blockwise else configs)
    ]


def _opt_in(arch: Arch) -> list[ExpertGemmSpec]:
    """Return the opt-in schedule's largest tile, if the target has one."""
    return [x for x in specs(arch, ExpertVariant(DataType.e4m3), native=True) if x.opt_in][:1]


def layer_variants(
    dtype: DataType,
    operand: DataType,
    activation: activations.Activation,
    gated: bool,
    blockwise: bool = False,
) -> tuple[ExpertVariant, ExpertVariant]:
    """Return the variants of a layer's gate/up and down GEMMs.

    The grouped GEMM quantizes its activation's results in fp32, so with block scales they are
    stored in fp32, and the two GEMMs give the same bits.
    """
    between = DataType.f32 if blockwise else dtype
    return (
        ExpertVariant(operand, between, activation, gated, blockwise),
        ExpertVariant(operand, dtype, None, False, blockwise),
    )


def quantizer(
    arch: Arch,
    source: DataType,
    variant: ExpertVariant,
    power_of_two: bool = False,
    bounded: bool = False,
) -> ExpertQuantizeSpec:
    """Return the kernel that makes an 8-bit GEMM's input from values of the `source` dtype."""
    return ExpertQuantizeSpec(
        arch=arch.name,
        source=source,
        out=variant.operand,
        blockwise=variant.blockwise,
        power_of_two=power_of_two,
        bounded=bounded,
    )


def layer_kernels(
    arch: Arch,
    up: ExpertVariant,
    down: ExpertVariant,
    power_of_two: bool = False,
    bounded: bool = False,
    native: bool = False,
) -> Iterator[Spec]:
    """Yield a layer's GEMMs and quantizers."""
    for source, variant in ((down.out, up), (up.out, down)):
        if variant.operand in TYPES_8_BIT:
            yield quantizer(arch, source, variant, power_of_two, bounded)
        yield from specs(arch, variant, native=native)


def _layers(arch: Arch, pattern: str) -> Iterator[tuple[ExpertVariant, ExpertVariant]]:
    for dtype, (activation, gated) in itertools.product(TYPES_16_BIT, activations.forms(pattern)):
        for operand in (dtype, *TYPES_8_BIT):
            yield layer_variants(dtype, operand, activation, gated)
        if takes_block_scales(arch):
            yield layer_variants(dtype, DataType.e4m3, activation, gated, blockwise=True)


def quantizers(arch: Arch) -> list[ExpertQuantizeSpec]:
    found = (
        quantizer(arch, source, down, power_of_two, bounded)
        for up, down in _layers(arch, "")
        for source in (down.out, up.out)
        for power_of_two in (False, down.blockwise)
        for bounded in (False, not down.blockwise)
        if down.operand in TYPES_8_BIT
    )
    return list(dict.fromkeys(found))


def variants(arch: Arch, pattern: str = "*") -> Iterator[Spec]:
    """Yield every GEMM and quantizer that a layer can launch."""
    if may_name(pattern, ExpertQuantizeSpec.op):
        yield from quantizers(arch)
    if may_name(pattern, ExpertGemmSpec.op):
        for variant in dict.fromkeys(itertools.chain(*_layers(arch, pattern))):
            yield from specs(arch, variant, "debug" in pattern, native=True)


def samples(arch: Arch) -> list[Spec]:
    """Return the largest tile of a bf16 layer's gate/up GEMM."""
    return [specs(arch, ExpertVariant(activation="silu", gated=True))[0]]


def catalog(arch: Arch) -> list[Spec]:
    """Return each tile config and operand once, and a whole bf16 and blockwise FP8 layer."""
    bf16, e4m3 = DataType.bf16, DataType.e4m3
    up, down = layer_variants(bf16, bf16, "silu", gated=True)
    int8 = ExpertVariant(DataType.s8)
    found: list[Spec] = [
        *specs(arch, up),
        specs(arch, down)[0],
        specs(arch, ExpertVariant(DataType.f16, DataType.f16))[-1],
        specs(arch, ExpertVariant(e4m3))[0],
        *_opt_in(arch),
        specs(arch, int8)[-1],
        quantizer(arch, bf16, int8),
    ]
    if takes_block_scales(arch):
        up, down = layer_variants(bf16, e4m3, "silu", gated=True, blockwise=True)
        found += [quantizer(arch, bf16, up), specs(arch, up)[1]]
        found += [quantizer(arch, up.out, down), specs(arch, down)[1]]
    return found
