"""The `grouped` family: DeepSeek-V3's experts in DeepGEMM's two layouts, with uneven groups."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutegen
from benchmarks import baselines, gemm
from benchmarks.case import OURS, Cases, Trial

BATCHES = (
    ("contiguous", 8, 4096),
    ("contiguous", 32, 256),
    ("masked", 32, 16),
    ("masked", 32, 192),
)
WEIGHTS = ((4096, 7168), (7168, 2048))
CAPACITY = 512  # of a masked group


def uneven(groups: int, mean_rows: int) -> list[int]:
    return [int(mean_rows * (0.7 + 0.6 * (i * 5 % groups) / groups)) for i in range(groups)]


def trial(layout: str, counts: Sequence[int], mean_rows: int, n: int, k: int) -> Trial:
    groups, masked = len(counts), layout == "masked"
    room = [CAPACITY if masked else count + -count % 128 for count in counts]
    padded = ([g] * rows + [-1] * (room[g] - rows) for g, rows in enumerate(counts))
    indices = torch.tensor([*itertools.chain(*padded)], dtype=torch.int32, device="cuda")
    flat = gemm.Operands.random(sum(room), groups * n, k)
    a, a_scale, b, b_scale = *flat[:2], *(x.unflatten(0, (groups, -1)) for x in flat[2:])
    given: dict[str, Any] = {"m_indices": indices}
    if masked:
        a, a_scale = (x.unflatten(0, (groups, -1)) for x in (a, a_scale))
        a_scale = a_scale.mT.contiguous().mT
        given = {"masked_m": indices.new_tensor(counts), "expected_m": mean_rows}
    out = torch.empty(*a.shape[:-1], n, dtype=torch.bfloat16, device="cuda")
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: partial(cutegen.grouped_blockwise_gemm, a, a_scale, b, b_scale, **given, out=out)
    }

    def deepgemm(dependent_launch: bool) -> Tensor:
        library.set_pdl(dependent_launch)
        run = getattr(library, f"m_grouped_fp8_gemm_nt_{layout}")
        run((a, a_scale), (b, b_scale), out, *given.values())
        return out

    def reference() -> Tensor:
        parts = zip(flat.a.split(room), flat.a_scale.split(room), b, b_scale, counts, strict=True)
        return torch.cat([gemm.Operands(x[:m], s[:m], w, t).product() for x, s, w, t, m in parts])

    if library := baselines.deepgemm():
        calls["deepgemm"], calls["deepgemm-pdl"] = partial(deepgemm, False), partial(deepgemm, True)
    m = sum(counts)
    moved = m * k + sum(map(bool, counts)) * n * k + 2 * m * n
    return Trial(calls, reference, gemm.TOLERANCE, 2 * m * n * k, moved, used_rows=indices >= 0)


def cases() -> Cases:
    return {
        f"grouped/{layout}-g{groups}-m{rows}-n{n}-k{k}": partial(
            trial, layout, uneven(groups, rows), rows, n, k
        )
        for layout, groups, rows in BATCHES
        for n, k in WEIGHTS
    }
