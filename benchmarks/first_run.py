"""What `make` does: generate and compile one kernel per op and, given a GPU, check and time it."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

import cutegen
from benchmarks import command, decode, gemm, grouped, index, latent, moe, prefill
from benchmarks.case import OURS, Trial
from cutegen import archs
from cutegen.check import fusion_cases
from cutegen.check.trial import Case
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters.attention import variants as attention
from cutegen.emitters.fusion.family import FUSION
from cutegen.emitters.gemm import grouped_variants
from cutegen.emitters.gemm.choose import choose
from cutegen.emitters.gemm.problem import GemmProblem, GroupedVariant
from cutegen.emitters.indexer.family import INDEXER
from cutegen.emitters.latent import records, schedules
from cutegen.emitters.latent.copies import AppendLatentSpec, GatherLatentSpec
from cutegen.emitters.marlin import variants as marlin
from cutegen.emitters.moe.family import MOE
from cutegen.emitters.quantize.blockwise import QuantizeSpec
from cutegen.jit import build
from cutegen.tune import timing

M, N, K = 4096, 7168, 2048
FOLDER = Path("build/generated/first-run")


def compile_kernels(chip: archs.Chip) -> None:
    arch = archs.get(chip.name)
    choice = choose(GemmProblem(M, N, K), Machine(arch, chip.sm_count))
    assert choice is not None
    bf16, fp8_keys = DataType.bf16, records.plain(DataType.e4m3, 576)
    specs = [
        choice.spec,
        QuantizeSpec(arch=arch.name, source=bf16, block_rows=1),
        *marlin.samples(arch),
        *MOE.samples(arch),
        grouped_variants.specs(arch, GroupedVariant("masked"))[0],
        *{spec.op: spec for spec in reversed(attention.samples(arch))}.values(),
        schedules.specs(arch, bf16, records.PACKED["deepseek_v32"], bf16)[0],
        AppendLatentSpec(arch=arch.name, dtype=bf16, record=fp8_keys),
        GatherLatentSpec(arch=arch.name, dtype=bf16, record=fp8_keys),
        *INDEXER.samples(arch),
        *FUSION.samples(arch),
    ]
    build.generate(specs, FOLDER, prune=True, headers=True)
    print(f"generated {len(specs)} kernels in {FOLDER}", flush=True)
    for spec, binary in zip(specs, build.compile_all(specs, chip), strict=True):
        usage = f"{binary.report.registers} registers, {spec.shared.nbytes} bytes of shared memory"
        print(f"compiled {spec.name}: {usage}")


def show(
    label: str, result: torch.Tensor, expected: torch.Tensor, bound: float, speed: str
) -> None:
    error = float((result - expected).norm() / expected.norm())
    print(f"{label}: relative error {error:.1e}, {speed}")
    if not error <= bound:
        sys.exit(f"that error is above its bound of {bound:.1e}")


def run_quantize() -> None:
    make = partial(torch.randn, M, N, dtype=torch.bfloat16, device="cuda")
    sets = timing.rotation(make(), make, 3 * M * N)
    q, scale = cutegen.quantize_fp8(sets[0])
    speed = bandwidth(cutegen.quantize_fp8, [[x] for x in sets], 3 * M * N)
    restored = q.float() * scale.repeat_interleave(128, 1)
    show(f"quantize_fp8 {M} x {N}", restored, sets[0].float(), 2**-5, speed)


def run_merge() -> None:
    def make() -> list[torch.Tensor]:
        values, lse = (
            torch.randn(2, M, 32, 128, device="cuda"),
            torch.randn(2, M, 32, device="cuda"),
        )
        return [values[0].bfloat16(), lse[0], values[1].bfloat16(), lse[1]]

    o_a, lse_a, o_b, lse_b = first = make()
    sets, share = timing.rotation(first, make, 3 * o_a.nbytes), (lse_a - lse_b).sigmoid()[..., None]
    result = cutegen.merge_attention(*first)[0]
    speed = bandwidth(cutegen.merge_attention, sets, 3 * o_a.nbytes)
    show(f"merge_attention {M} x 32 x 128", result, share * o_a + (1 - share) * o_b, 2**-8, speed)


def run_append() -> None:
    def make() -> list[torch.Tensor]:
        new = torch.randn(2, M, 8, 128, dtype=torch.bfloat16, device="cuda")
        pool = torch.empty(2, M // 16, 16, 8, 128, dtype=torch.float8_e4m3fn, device="cuda")
        return [*new, *pool, torch.randperm(M, device="cuda")]

    k, _, k_cache, _, slots = first = make()
    cutegen.append_kv(*first)
    sets = timing.rotation(first, make, 3 * k.nbytes)
    speed = bandwidth(cutegen.append_kv, sets, 3 * k.nbytes)
    show(f"append_kv {M} x 8 x 128", k_cache.float().flatten(0, 1)[slots], k.float(), 2**-5, speed)


def bandwidth(op: Callable[..., object], sets: Sequence[Sequence[object]], nbytes: int) -> str:
    us = timing.race({"": [partial(op, *each) for each in sets]})[""]
    return f"{us:.1f} us, {nbytes / us / 1e3:.0f} GB/s"


def run_latent_copies() -> None:
    def make() -> list[torch.Tensor]:
        keys = torch.randn(M, 576, dtype=torch.bfloat16, device="cuda")
        cache = torch.empty(M // 64, 64, 576, dtype=torch.float8_e4m3fn, device="cuda")
        return [*keys.split([512, 64], 1), cache, torch.randperm(M, device="cuda")]

    *parts, cache, slots = first = make()
    cutegen.append_latent(*first)
    stored, nbytes = cache.float().flatten(0, 1)[slots], 3 * cache.nbytes
    gathered = cutegen.gather_latent(cache, slots)
    sets = timing.rotation(first, make, nbytes)
    speed = bandwidth(cutegen.append_latent, sets, nbytes)
    show(f"append_latent {M} x 576", stored, torch.cat(parts, 1).float(), 2**-5, speed)
    speed = bandwidth(cutegen.gather_latent, [each[2:] for each in sets], nbytes)
    show(f"gather_latent {M} x 576", gathered.float(), stored, 0, speed)


def run_append_index_keys() -> None:
    def make() -> list[torch.Tensor]:
        keys = torch.randn(M, 128, dtype=torch.bfloat16, device="cuda")
        cache = torch.empty(M // 64, 64, 132, dtype=torch.uint8, device="cuda")
        return [keys, cache, torch.randperm(M, device="cuda")]

    keys, cache, slots = first = make()
    cutegen.append_index_keys(*first)
    codes, scales = (x.flatten() for x in cache.flatten(1).split([64 * 128, 64 * 4], 1))
    codes, scales = codes.view(torch.float8_e4m3fn).view(M, 128), scales.view(torch.float32)
    stored, nbytes = (codes.float() * scales[:, None])[slots], keys.nbytes + cache.nbytes
    speed = bandwidth(cutegen.append_index_keys, timing.rotation(first, make, nbytes), nbytes)
    show(f"append_index_keys {M} x 128", stored, keys.float(), 2**-5, speed)


def run_rope_index_queries() -> None:
    def make() -> list[torch.Tensor]:
        q = torch.randn(M, 64, 128, dtype=torch.bfloat16, device="cuda")
        half_turn = torch.tensor([[-1.0] * 64 + [0.0] * 64], device="cuda")
        return [q, torch.ones_like(q[..., 0]), q.new_zeros(M, dtype=torch.int32), half_turn]

    first = make()
    (codes, scales), nbytes = cutegen.rope_index_queries(*first), first[0].nbytes * 3 // 2
    speed = bandwidth(cutegen.rope_index_queries, timing.rotation(first, make, nbytes), nbytes)
    rotated = codes.float() * scales[..., None]
    show(f"rope_index_queries {M} x 64 x 128", rotated, -first[0].float(), 2**-5, speed)


def logits_trial(tokens: int, count: int) -> Trial:
    q = torch.randn(tokens, 64, 128, device="cuda").to(torch.float8_e4m3fn)
    keys = torch.randn(count, 128, device="cuda").to(torch.float8_e4m3fn)
    weights, scales = torch.randn(tokens, 64, device="cuda"), torch.rand(count, device="cuda")
    ends = torch.full((tokens,), count, dtype=torch.int32, device="cuda")

    def reference() -> torch.Tensor:
        scores = (q.float() @ keys.float().T).relu_()  # [tokens, heads, keys]
        return (weights[:, None] @ scores)[:, 0] * scales

    ours = partial(cutegen.index_logits, q, weights, keys, ends, max_keys=count, key_scales=scales)
    moved = q.nbytes + keys.nbytes + 4 * tokens * count
    return Trial({OURS: ours}, reference, 2**-8, 2 * q.numel() * count, moved)


def run_index_blocks(requests: int, count: int) -> None:
    """Decode with MiniMax-M3's sizes, and compare the chosen blocks' scores with the best."""
    heads, size, k = 4, 128, 16
    table = torch.arange(requests * count // size, dtype=torch.int32, device="cuda")
    ends = torch.full((requests,), count, dtype=torch.int32, device="cuda")

    def make() -> list[torch.Tensor]:
        shapes = (requests, heads, 128), (len(table), size, 128)
        q, keys = (torch.randn(x, dtype=torch.bfloat16, device="cuda") for x in shapes)
        return [q, keys, table.view(requests, -1), ends]

    q, keys, *_ = first = make()
    ours = partial(cutegen.index_blocks, k=k, block_size=size)
    logits = q.float() @ keys.view(requests, count, -1).float().mT
    scores = logits.unflatten(2, (-1, size)).amax(3)
    chosen = scores.gather(2, ours(*first).long()).sort(descending=True).values
    speed = bandwidth(ours, timing.rotation(first, make, keys.nbytes), keys.nbytes)
    show(f"index_blocks, {requests} x {count} keys", chosen, scores.topk(k).values, 2**-12, speed)


def run_topk(rows: int, count: int) -> None:
    def make() -> tuple[torch.Tensor, torch.Tensor, int]:
        lengths = torch.full((rows,), count, dtype=torch.int32, device="cuda")
        return torch.randn(rows, count, device="cuda"), lengths, index.TOP_K

    logits, _, k = first = make()
    chosen = logits.gather(1, cutegen.topk_indices(*first).long()).sort(descending=True).values
    sets = timing.rotation(first, make, logits.nbytes)
    speed = bandwidth(cutegen.topk_indices, sets, logits.nbytes)
    show(f"topk_indices {k} of {rows} x {count}", chosen, logits.topk(k).values, 0, speed)


def run_trial(label: str, make: Callable[[], Trial]) -> None:
    first = make()
    result = first.result(OURS)
    calls = [trial.calls[OURS] for trial in timing.rotation(first, make, first.moved_bytes)]
    us = timing.race({OURS: calls})[OURS]
    rates = f"{first.flops / us / 1e6:.0f} TFLOPS, {first.moved_bytes / us / 1e3:.0f} GB/s"
    show(label, result, first.reference(), first.tolerance, f"{us:.1f} us, {rates}")


def run_case(case: Case) -> None:
    """Run a case of `cutegen check`. Its inputs are small, and stay in the L2 cache."""
    trial = case.trial(is_large=True, device="cuda")
    results = trial.decode(trial.call()), trial.expected()
    result, expected = (x[0] if isinstance(x, tuple) else x for x in results)
    us = timing.race({"": [trial.call] * 8})[""]
    show(case.title, result, expected, trial.bound, f"{us:.1f} us")


def main() -> None:
    if not torch.cuda.is_available():
        compile_kernels(archs.get("sm90"))
        print("stopped after compiling: there is no GPU to run the kernels on")
    else:
        compile_kernels(archs.of_capability(torch.cuda.get_device_capability()))
        print(f"running on {torch.cuda.get_device_name()}")
        run_trial(f"blockwise_gemm {M} x {N} x {K}", partial(gemm.trial, M, N, K))
        run_trial(
            "grouped_blockwise_gemm, 32 groups of 192",
            partial(grouped.trial, "masked", grouped.uneven(32, 192), 192, N, K),
        )
        run_quantize()
        run_trial("marlin_gemm int4 16 x 8192 x 8192", partial(moe.dense_trial, 16, 8192))
        run_trial(
            "fused_moe int4, Qwen3-30B, 1024 tokens",
            partial(moe.trial, moe.MODELS["qwen3-30b"], 1024, with_baselines=False),
        )
        run_trial(
            "attention, 2 x 8192 tokens, causal", prefill.cases()["prefill/d128-s8192-causal"]
        )
        run_merge()
        run_trial("paged_attention, 16 x 4096 keys", decode.cases()["decode/h32kv8-b16-s4k-bf16"])
        run_append()
        run_trial("latent_attention, 32 x 4096 keys", latent.cases()["latent/h16-b32-s4k-bf16"])
        run_trial("sparse_attention, 64 x 2048 keys", latent.cases()["sparse/h16-b64-fp8"])
        run_latent_copies()
        run_trial("index_topk, 16 x 32768 keys", index.cases()["index/h64-b16-s32k"])
        run_trial("index_logits, 256 x 8192 keys", partial(logits_trial, 256, 8192))
        run_topk(128, 32768)
        run_append_index_keys()
        run_rope_index_queries()
        run_index_blocks(16, 32768)
        for case in fusion_cases.CASES:
            run_case(case)


if __name__ == "__main__":
    command.run(main)
