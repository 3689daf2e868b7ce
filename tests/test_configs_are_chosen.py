"""A tile config that no choice selects would be compiled, tested and read for nothing."""

import itertools

import pytest

from cutegen.archs import ARCHS
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters.attention import choose as attention
from cutegen.emitters.attention import choose_decode
from cutegen.emitters.attention import variants as attention_variants
from cutegen.emitters.attention.problem import AttentionProblem
from cutegen.emitters.gemm import choose as gemm
from cutegen.emitters.gemm import choose_grouped, grouped_variants
from cutegen.emitters.gemm import variants as gemm_variants
from cutegen.emitters.gemm.problem import Epilogue, GemmProblem, GroupedProblem, GroupedVariant
from cutegen.emitters.marlin import choose as marlin
from cutegen.emitters.marlin import variants as marlin_variants
from cutegen.emitters.marlin.packing import Packing
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant, routed

BF16, E4M3 = DataType.bf16, DataType.e4m3
TOKENS = (1, 16, 32, 48, 64, 128, 256, 512, 1024, 3000, 5120, 16384)
WEIGHTS = [(576, 7168), (2112, 7168), (4096, 4096), (5120, 8192), (7168, 2048), (7168, 16384),
           (10240, 5120), (22784, 9344), (24576, 1536), (28672, 4096), (896, 20096)]  # fmt: skip
GEMMS = [(m, n, k) for m in TOKENS for n, k in WEIGHTS]
HEADS = [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 128), (256, 256),
         (512, 256), (512, 512)]  # fmt: skip


@pytest.fixture(params=ARCHS.values(), ids=list(ARCHS))
def machine(request):
    return Machine(request.param, request.param.sm_count)


def unchosen(specs, chooser, problems, machine):
    chosen = {chooser.choose(problem, machine).spec for problem in problems}
    return [spec.name for spec in specs if spec not in chosen]


def test_gemm(machine):
    specs = gemm_variants.specs(machine.arch, Epilogue())
    assert unchosen(specs, gemm, itertools.starmap(GemmProblem, GEMMS), machine) == []


def test_grouped_gemm(machine):
    variant = GroupedVariant("offsets")
    problems = (GroupedProblem(8, m, m, n, k, variant) for m, n, k in GEMMS)
    specs = grouped_variants.specs(machine.arch, variant)
    assert unchosen(specs, choose_grouped, problems, machine) == []


def test_marlin(machine):
    """The widest tiles that gather rows are left with the calls that TMA cannot serve, as W4A8."""
    arch, chosen, gemms = machine.arch, set(), [*GEMMS, (1, 4096, 14336)]
    for variant in (MarlinVariant(), MarlinVariant(activation_dtype=E4M3)):
        kind = BF16, marlin_variants.INT4, variant
        specs = {marlin.choose(MarlinProblem(*x, *kind), machine).spec for x in gemms}
        entries = marlin_variants.entries(arch, *kind[1:])
        chosen |= {x for x in entries if marlin_variants.derive(arch, x, *kind) in specs}
    assert chosen == set(marlin_variants.entries(arch))


@pytest.mark.parametrize(
    ("tokens", "tile"), [(128, (16, 256)), (1024, (64, 256)), (8192, (128, 256))]
)
def test_w4a8_experts_take_the_tiles_that_are_fastest_on_an_h200(tokens, tile):
    machine, down = Machine(ARCHS["sm90"], 132), MarlinVariant(activation_dtype=E4M3)
    up = down._replace(activation="silu", gated=True)
    gemms = [
        MarlinProblem(6 * tokens, n, k, BF16, Packing("mxfp4", 32), variant, 256)
        for n, k, variant in ((1024, 4096, up), (4096, 512, down))
    ]
    block_rows = marlin.choose_block_rows(*gemms, 256, machine, None, False)
    specs = [marlin.choose(routed(gemm, block_rows, 256), machine).spec for gemm in gemms]
    assert [(spec.tile_m, spec.tile_n) for spec in specs] == [tile, tile]


def heads_problems(entries, dtype, cache):
    """The ops cut V where it is wider than every config."""
    widest = max(entry.config.dim_v for entry in entries)
    for tokens, (dim, dim_v) in itertools.product(TOKENS, HEADS):
        sizes = 1, tokens, 32, 8, dim, min(dim_v, widest)
        yield AttentionProblem(*sizes, dtype, BF16, cache=cache, page_size=16)


@pytest.mark.parametrize(("dtype", "cache"), [(BF16, None), (E4M3, None), (BF16, E4M3)], ids=str)
def test_prefill(machine, dtype, cache):
    entries = attention_variants.entries(machine.arch, dtype, cache)
    specs = [attention_variants.derive(machine.arch, x, dtype, BF16, cache=cache) for x in entries]
    assert unchosen(specs, attention, heads_problems(entries, dtype, cache), machine) == []


@pytest.mark.parametrize("cache", [BF16, E4M3], ids=str)
def test_decode(machine, cache):
    entries = attention_variants.decode_entries(machine.arch, cache)
    specs = [
        attention_variants.derive_decode(machine.arch, x, BF16, cache, BF16, warp_rows=rows)
        for x, rows in attention_variants.decode_shapes(machine.arch, cache)
    ]
    assert unchosen(specs, choose_decode, heads_problems(entries, BF16, cache), machine) == []
