"""Fill the cache with the kernels that the GPU tests and the benchmark use. It needs no GPU.

    python tests/precompile.py [TARGET ...]

They are compiled for Hopper, which runs every target's. Copy the cache to the GPU's machine to
spare it the compiling. What is missed here compiles there. The DSL kernels need the dsl extra.
"""

import itertools
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import models
import torch
from checkout import ROOT
from gpu.test_gemm_results import widest
from gpu.test_marlin_bytes import PAIRS, tallest
from gpu.test_marlin_gemm import FORMATS, ORDERED
from rich.progress import Progress

from benchmarks import moe
from cutegen import archs
from cutegen.archs import SM90
from cutegen.cli.options import Request
from cutegen.core import dsl
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters import catalog
from cutegen.emitters.attention import choose as prefill
from cutegen.emitters.attention import variants as attention
from cutegen.emitters.attention.append import AppendSpec
from cutegen.emitters.attention.block_table import BlockTableSpec
from cutegen.emitters.attention.decode import WARP_ROWS
from cutegen.emitters.attention.problem import AttentionProblem, Features, usual_out
from cutegen.emitters.gemm import choose as gemm
from cutegen.emitters.gemm import grouped_variants as grouped
from cutegen.emitters.gemm import variants as gemm_variants
from cutegen.emitters.gemm.problem import Epilogue, GemmProblem, GroupedVariant
from cutegen.emitters.indexer.family import INDEXER
from cutegen.emitters.indexer.logits import logits_spec
from cutegen.emitters.latent import copies, records
from cutegen.emitters.latent import schedules as latent
from cutegen.emitters.marlin import choose as marlin
from cutegen.emitters.marlin import variants as marlin_variants
from cutegen.emitters.marlin.packing import LOOKUP, Packing
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant, routed
from cutegen.jit import build
from cutegen.model import layers
from cutegen.model.schemes import Scheme

BF16, F16, F32, E4M3 = DataType.bf16, DataType.f16, DataType.f32, DataType.e4m3
INT8, EVERYTHING = DataType.s8, Features(True, True, True, True)
SILU = MarlinVariant(activation="silu", gated=True)


def machine(arch, debug=False):
    return Machine(arch, SM90.sm_count, debug=debug)


def gemm_kernels(arch):
    epilogues = [(F16,), (F32,), (BF16, BF16), (F16, F16), (BF16, None, True), (F32, None, True)]
    both = Epilogue(F16, F32, True)
    for layout, epilogue in itertools.product(widest(arch), [*epilogues, both]):
        yield gemm_variants.derive(arch, layout, Epilogue(*epilogue))
    for shape, epilogue, card in [
        ((4, 2112, 7168), both, machine(arch)),
        ((1024, 4096, 512), both, machine(arch)),
        *(((m, 256, k), Epilogue(F32), machine(arch)) for m in (8, 512) for k in (512, 32768)),
        *(((m, 256, 384), Epilogue(BF16, BF16), machine(arch)) for m in (5, 24, 83)),
        *(((m, 256, 384), Epilogue(BF16, None, True), machine(arch)) for m in (5, 24, 83)),
        ((40, 64, 256), Epilogue(BF16, None, True), machine(arch)),
        ((83, 2112, 576), Epilogue(F32, None, True), machine(arch)),
        ((3, 576, 2064), Epilogue(), machine(arch, True)),
        ((300, 584, 656), Epilogue(), machine(arch, True)),
    ]:
        yield gemm.choose(GemmProblem(*shape, epilogue), card).spec


def layer(arch, name, model, tokens, dtype=BF16, variant=SILU, debug=False):
    (experts, top_k, hidden, inner), card = model, machine(arch, debug)
    packing, down_variant = (
        Packing.parse(name),
        MarlinVariant(
            mapped=variant.mapped, bias=variant.bias, activation_dtype=variant.activation_dtype
        ),
    )
    for rows in (count * top_k for count in tokens):
        halves = [
            MarlinProblem(rows, n, k, dtype, packing, gemm_variant, experts)
            for n, k, gemm_variant in (
                (inner * (1 + variant.gated), hidden, variant),
                (hidden, inner, down_variant),
            )
        ]
        scores = marlin.layer_options(*halves, experts, card)
        for half in halves:
            yield marlin.choose(routed(half, min(scores, key=scores.get), experts), card).spec


def marlin_kernels(arch):
    for dtype in (BF16, F16):
        looked_up = [replace(Packing.parse(name), group=LOOKUP) for name in ORDERED]
        for packing in (*map(Packing.parse, FORMATS), *looked_up):
            yield marlin_variants.derive(
                arch, marlin_variants.entries(arch)[0], dtype, packing, MarlinVariant()
            )
        for name, rows in itertools.product(
            ("int4g128", "int8g128", "fp8g128", "mxfp4", "nvfp4"), (5, 2500)
        ):
            problem = MarlinProblem(
                rows, 1024, 2880, dtype, Packing.parse(name), MarlinVariant(bias=dtype)
            )
            yield marlin.choose(problem, machine(arch)).spec
    int4 = marlin_variants.INT4
    yield from marlin_variants.specs(
        arch, BF16, int4, MarlinVariant("sorted", False, BF16, "output")
    )
    for name, model in itertools.product(("mxfp4", "nvfp4") * (arch is SM90), moe.MODELS.values()):
        yield from layer(arch, name, model, moe.TOKENS)
    odd, plain = ((8, 2, 360, 256), (1, 150)), (8, 2, 512, 256)
    for name in ("swigluoai", "swiglu2.5", "situ", "gelu_tanh"):
        variant = MarlinVariant(bias=F32, activation=name, gated=True)
        yield from layer(arch, "mxfp4", *odd, variant=variant)
    yield from layer(
        arch, "int8g128", *odd, F16, MarlinVariant("dense", False, F32, "input", "gelu", True)
    )
    yield from layer(arch, "int4g128", *odd, variant=MarlinVariant(bias=F32, activation="relu2"))
    yield from layer(arch, "int4g128", plain, [1], variant=SILU._replace(mapped=True))
    yield from layer(arch, "nvfp4", plain, [1])
    yield from layer(arch, "mxfp4", (8, 2, 2048, 768), [5])
    yield from layer(arch, "int4g128", (4, 2, 1032, 256), (1, 40, 600), debug=True)


def attention_kernels(arch):
    for dtype, dim, features, options in [
        (F16, 128, Features(), {}),
        (BF16, 64, Features(local=True), {}),
        (BF16, 128, Features(local=True), {}),
        (BF16, 128, Features(alibi=True), {}),
        (BF16, 128, Features(), {"out": F32}),
        (E4M3, 128, Features(local=True), {}),
        (E4M3, 128, Features(masked=True), {}),
        *((*head, EVERYTHING, {}) for head in ((F16, 64), (BF16, 256), (E4M3, 128))),
        *itertools.product(
            (BF16, E4M3), [128], (Features(), Features(masked=True)), [{"debug": True}]
        ),
    ]:
        out, debug = options.get("out", usual_out(dtype)), "debug" in options
        for layout in narrowest(attention.covering(arch, dtype, dim, dim)):
            yield attention.derive(arch, layout, dtype, out, features, debug)


def paged_kernels(arch):
    plain, local, masked = Features(), Features(local=True), Features(masked=True)
    for dtype, cache, dims, features, out, debug in [
        *((x, y, (128, 128), plain, x, False) for x in (BF16, F16) for y in (x, E4M3, INT8)),
        *itertools.product([BF16], (BF16, E4M3), [(128, 128)], (local, masked), [BF16], [False]),
        *itertools.product([BF16], (BF16, E4M3), [(128, 128)], (plain, masked), [BF16], [True]),
        (F16, F16, (64, 64), EVERYTHING, F16, False),
        (BF16, E4M3, (128, 128), EVERYTHING, BF16, False),
        (BF16, BF16, (128, 128), plain, F32, False),
        (E4M3, E4M3, (64, 64), local, BF16, False),
        (E4M3, E4M3, (192, 128), plain, BF16, False),
    ]:
        for layout in narrowest(attention.covering(arch, dtype, *dims, cache)):
            yield attention.derive(arch, layout, dtype, out, features, debug, cache)
        layout = attention.covering_decode(arch, cache, *dims)[0]
        for rows in WARP_ROWS:
            yield attention.derive_decode(arch, layout, dtype, cache, out, features, debug, rows)
    yield from attention.variants(arch, "append_kv*")


def trimmed_kernels(arch):
    """List the main kernels of gpu/test_trimmed.py and gpu/test_merge.py."""
    plain, local = Features(trimmed=True), Features(local=True, trimmed=True)
    for dtype, dim, features in [
        (BF16, 128, plain),
        (BF16, 128, local),
        (BF16, 128, Features(masked=True, trimmed=True)),
        (F16, 64, EVERYTHING._replace(trimmed=True)),
    ]:
        for cache in (None, dtype):
            entry = attention.covering(arch, dtype, dim, dim, cache)[0]
            yield attention.derive(arch, entry, dtype, dtype, features, False, cache)
        entry = attention.covering_decode(arch, dtype, dim, dim)[0]
        yield attention.derive_decode(arch, entry, dtype, dtype, dtype, features)
    yield from catalog.matching(arch, ["merge_attention_*_to_bf16", "merge_attention_*stack_bf16"])


def wide_kernels(arch):
    """List the kernels of gpu/test_head_dim_512.py, which include the benchmark's."""
    plain = Features()
    for dtype, cache, dim_v, features, debug in [
        (BF16, None, 256, plain, False),
        (F16, None, 256, EVERYTHING, False),
        (E4M3, None, 512, plain, False),
        *((BF16, x, 256, plain, False) for x in (BF16, E4M3)),
        (BF16, None, 512, plain, False),
        (BF16, None, 512, plain, arch is SM90),
        (BF16, BF16, 512, plain, False),
        (F16, F16, 512, Features(True, False, True, True), False),
    ]:
        out = usual_out(dtype)
        problem = AttentionProblem(1, 1, 8, 1, 512, dim_v, dtype, out, features, cache, 16)
        card = machine(arch, debug)
        yield prefill.choose(prefill.launches(problem, card)[0], card).spec
    for dtype, cache, features in [
        *((BF16, x, plain) for x in (BF16, E4M3)),
        (F16, F16, EVERYTHING),
    ]:
        entry = attention.covering_decode(arch, cache, 512, 512)[0]
        yield attention.derive_decode(arch, entry, dtype, cache, dtype, features)
    yield AppendSpec(arch=arch.name, dtype=BF16, cache=BF16)


def grouped_kernels(arch):
    first = [
        GroupedVariant("offsets", E4M3, None, name, gated)
        for name, gated in (("silu", True), ("relu2", True), ("relu2", False))
    ]
    first += [
        GroupedVariant("offsets", E4M3, F32, name, name != "relu2")
        for name in ("swigluoai", "gelu", "relu2", "swiglu2.5", "situ", "gelu_tanh")
    ]
    plain = [GroupedVariant(name) for name in ("offsets", "indices", "masked")]
    for variant in (
        *plain,
        *first,
        GroupedVariant("offsets", F16),
        GroupedVariant("offsets", BF16, F32),
    ):
        yield from grouped.specs(arch, variant)
    for variant in (*plain, first[0]):
        yield from grouped.specs(arch, variant, debug=True)


def byte_kernels(arch):
    int4, narrow = (
        marlin_variants.INT4,
        min(marlin_variants.entries(arch), key=lambda x: x.config.widths[-1]),
    )
    for name, kind in PAIRS:
        variant = MarlinVariant(activation_dtype=INT8 if kind == torch.int8 else E4M3)
        yield marlin_variants.derive(arch, tallest(arch), BF16, Packing.parse(name), variant)
    for kind in (INT8, E4M3):
        yield from marlin_variants.specs(arch, BF16, int4, MarlinVariant(activation_dtype=kind))
        yield marlin.choose(
            MarlinProblem(33, 512, 4096, F16, int4, MarlinVariant(bias=F32, activation_dtype=kind)),
            machine(arch),
        ).spec
        yield marlin_variants.derive(
            arch, narrow, BF16, Packing("int4", None), MarlinVariant(activation_dtype=kind)
        )
        yield from layer(
            arch,
            "int4g128",
            (8, 2, 512, 256),
            (1, 700),
            variant=SILU._replace(activation_dtype=kind),
        )
    yield marlin.choose(
        MarlinProblem(300, 72, 400, BF16, int4, MarlinVariant(activation_dtype=INT8)),
        machine(arch, True),
    ).spec


def latent_kernels(arch):
    plain, packed = records.plain, list(records.PACKED.values())
    usual = [plain(BF16, 576), plain(E4M3, 576), *packed]
    pairs = [(BF16, record) for record in (*usual, plain(BF16, 512))]
    pairs += [(F16, plain(F16, 320)), (F16, plain(E4M3, 320))]
    for dtype, record in pairs:
        for kind in (copies.AppendLatentSpec, copies.GatherLatentSpec):
            yield kind(arch=arch.name, dtype=dtype, record=record)
    for dtype, record in (*pairs, *((E4M3, plain(E4M3, dim)) for dim in records.VALUE_DIMS)):
        yield from latent.specs(arch, dtype, record, usual_out(dtype))
    yield latent.specs(arch, BF16, usual[0], F32)[0]
    yield latent.specs(arch, BF16, packed[1], BF16, True)[0]
    yield from latent.specs(arch, BF16, usual[0], BF16, True)
    for dtype, record in ((BF16, packed[0]), (BF16, usual[1]), (E4M3, usual[1])):
        yield latent.specs(arch, dtype, record, BF16, True)[-1]


def model_kernels(arch):
    """List the kernels of the tests that run only on the GPU's own target."""
    if arch is not SM90:
        return
    for config in (ROOT / "examples/configs").glob("*.json"):
        yield from Request(model=config, tp=8 if "deepseek" in config.name else 1).select()
    with tempfile.TemporaryDirectory() as folder:
        for name, format in [*models.FORMATS.items(), ("qwen3_moe", "int4")]:
            Path(folder, "config.json").write_text(json.dumps(models.CONFIGS[name]))
            yield from Request(model=Path(folder), format=format).select()
    for format, count in itertools.product(("int4", "fp8-block"), (4, 8)):
        weight = layers.Weight(Scheme.named(format), 256, 256)
        yield from layers.Linear(weight, BF16, bias=True).kernels(machine(arch))
        experts = layers.Experts(weight, weight, BF16, count, 8, 2, "silu", bias=count == 8)
        yield from experts.kernels(machine(arch))


def indexer_kernels(arch):
    yield from (spec for spec in INDEXER.variants(arch, "*") if not spec.debug)
    yield logits_spec(arch, 64, decodes=False, debug=True)


def listed_kernels(arch):
    yield BlockTableSpec(arch=arch.name)
    half, whole = WARP_ROWS
    for cache, dim, rows in [
        (BF16, 128, half),
        (BF16, 128, whole),
        (E4M3, 128, half),
        (BF16, 64, half),
    ]:
        entry = attention.covering_decode(arch, cache, dim, dim)[0]
        yield attention.derive_decode(arch, entry, BF16, cache, BF16, warp_rows=rows)


def dsl_kernels(arch):
    """List the DSL's catalog, and the twins of what the tests marked `also_in_dsl` take most."""
    yield from catalog.catalog(arch, "dsl")
    twinned = itertools.chain(gemm_kernels(arch), attention_kernels(arch), marlin_kernels(arch))
    yield from filter(None, map(dsl.twin, twinned))


def narrowest(entries):
    first = entries[0].config
    return [x for x in entries if (x.config.dim, x.config.dim_v) == (first.dim, first.dim_v)]


def kernels(arch):
    families = paged_kernels, attention_kernels, wide_kernels, listed_kernels, latent_kernels
    families += indexer_kernels, marlin_kernels, byte_kernels, gemm_kernels, grouped_kernels
    families += model_kernels, trimmed_kernels, dsl_kernels
    return list(dict.fromkeys(itertools.chain(catalog.catalog(arch), *(f(arch) for f in families))))


if __name__ == "__main__":
    specs = [spec for name in sys.argv[1:] or archs.ARCHS for spec in kernels(archs.get(name))]
    with Progress() as progress:
        task = progress.add_task(f"compiling {len(specs)} kernels", total=len(specs))
        build.compile_all(specs, SM90, on_done=lambda: progress.advance(task))
