"""The `decode` family, and the `paged` cases: speculative decoding, prefill and mixed batches."""

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutegen
from benchmarks import baselines, prefill
from benchmarks.case import OURS, Cases, Trial

PAGE, DIM = 16, 128
TABLE_TOKENS = 131072  # of our page table, so that the host cannot see the lengths
BATCHES = {
    "b1-s2k": [2048],
    "b1-s128k": [131072],
    "b16-s4k": [4096] * 16,
    "b256-s1k": [1024] * 256,
    "b64-skewed": [65536] + [100 + 61 * i for i in range(63)],
}
_BF16, _FP8, _I32 = torch.bfloat16, torch.float8_e4m3fn, torch.int32
CACHES = {"bf16": _BF16, "fp8": _FP8}
Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Step:
    """The requests of one step of an engine."""

    q: Tensor  # its values are exact in the cache's type, which FlashAttention-3 needs
    k: Tensor
    v: Tensor
    table: Tensor  # as wide as the longest request
    new: Sequence[int]
    lengths: Sequence[int]

    @classmethod
    def random(
        cls,
        new: Sequence[int],
        lengths: Sequence[int],
        heads: tuple[int, int] = (32, 8),
        cache: torch.dtype = _BF16,
        dim: int = DIM,
    ) -> "Step":
        def normal(*shape: int) -> Tensor:
            return torch.randn(*shape, dim, dtype=_BF16, device="cuda").to(cache)

        counts = [math.ceil(length / PAGE) for length in lengths]
        rows = torch.randperm(sum(counts), dtype=_I32, device="cuda").split(counts)
        table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
        k, v = (normal(sum(counts), PAGE, heads[1]) for _ in "kv")
        return cls(normal(sum(new), heads[0]).to(_BF16), k, v, table, new, lengths)

    def part(self, requests: slice) -> "Step":
        rows = slice(*(sum(self.new[:end]) for end in requests.indices(len(self.new))[:2]))
        lists = self.new[requests], self.lengths[requests]
        return Step(self.q[rows], self.k, self.v, self.table[requests], *lists)

    def indices(self) -> tuple[Tensor, Tensor]:
        """The lengths, and the queries' bounds."""
        make = partial(torch.tensor, dtype=_I32, device="cuda")
        return make(self.lengths), make([0, *itertools.accumulate(self.new)])

    def gathered(self, cache: Tensor) -> list[Tensor]:
        rows = zip(self.table, self.lengths, strict=True)
        pages = (cache.view(torch.uint8)[row[: math.ceil(n / PAGE)]] for row, n in rows)
        flat = (each.view(cache.dtype).flatten(0, 1) for each in pages)
        return [each[:length] for each, length in zip(flat, self.lengths, strict=True)]

    def reference(self) -> Tensor:
        requests = self.q.split(list(self.new)), self.gathered(self.k), self.gathered(self.v)
        return torch.cat([prefill.reference(*x, causal=True) for x in zip(*requests, strict=True)])

    def ours(self, out: Tensor | None = None) -> Call:
        table = torch.nn.functional.pad(self.table, (0, TABLE_TOKENS // PAGE - self.table.shape[1]))
        lengths, bounds = self.indices()
        return partial(
            cutegen.paged_attention, self.q, self.k, self.v, table, lengths, cu_seqlens_q=bounds,
            max_seqlen_q=max(self.new), out=out,
        )  # fmt: skip

    def contiguous(self) -> Call:
        k, v = (torch.cat(self.gathered(cache)) for cache in (self.k, self.v))
        lengths, bounds = self.indices()
        keys = torch.nn.functional.pad(lengths.cumsum(0, dtype=_I32), (1, 0))
        return partial(
            cutegen.attention, self.q, k, v, cu_seqlens_q=bounds, cu_seqlens_k=keys, causal=True
        )

    def apart(self) -> Call:
        """The decoding requests, which come first, and the others in a call each."""
        count, out = self.new.count(1), torch.empty_like(self.q)
        first = self.part(slice(count)).ours(out[:count])
        second = self.part(slice(count, None)).ours(out[count:])
        return lambda: (second(), first(), out)[-1]

    def fa3(self) -> Call:
        """Return FlashAttention-3's call. Its planning kernel runs here, so it is not timed."""
        library, q, (lengths, bounds) = (
            torch.ops._vllm_fa3_C,
            self.q.to(self.k.dtype),
            self.indices(),
        )
        longest, causal = (max(self.new), max(self.lengths)), (True, -1, -1)
        plan = library.get_scheduler_metadata(
            len(lengths), *longest, q.shape[1], self.k.shape[2], DIM, DIM, q.dtype, lengths, bounds,
            None, None, None, None, PAGE, 0, *causal, False, 0, None, 0,
        )  # fmt: skip
        return lambda: library.fwd(
            q, self.k, self.v, *[None] * 4, bounds, None, None, None, lengths, *longest, self.table,
            *[None] * 8, DIM**-0.5, *causal, 0.0, True, plan, 0, None, 0, None, 1, 0, None,
        )[0]  # fmt: skip

    def xqa(self, library: Any) -> Call:
        out, lengths = torch.empty_like(self.q), self.indices()[0]
        scratch = [torch.zeros(size, dtype=_I32, device="cuda") for size in (1 << 20, 1 << 25)]
        arguments: tuple[Any, ...] = (
            torch.cuda.get_device_properties().multi_processor_count, self.k.shape[2], out, self.q,
            self.k, self.v, self.table, self.table.shape[1] * PAGE, lengths, len(lengths), *scratch,
            *self.k.stride()[:3],
        )  # fmt: skip

        def call() -> Tensor:
            words = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
            library.xqa(*map(ctypes.c_uint64, [*words, torch.cuda.current_stream().cuda_stream]))
            return out

        return call


def trial(
    new: Sequence[int],
    lengths: Sequence[int],
    heads: tuple[int, int] = (32, 8),
    cache: torch.dtype = _BF16,
    yardstick: Callable[[Step], Call] | None = None,
) -> Trial:
    step = Step.random(new, lengths, heads, cache)
    calls = {OURS: step.ours()}
    if yardstick:
        calls[f"{OURS}-{yardstick.__name__}"] = yardstick(step)
    if baselines.fa3():
        calls["fa3"] = step.fa3()
    name = f"xqa_{'fp8' if cache == _FP8 else 'bf16'}_group{heads[0] // heads[1]}"
    # On an FP8 cache XQA takes its wgmma kernel, which is no fair baseline for mma.sync targets.
    comparable = max(new) == 1 and (baselines.on_hopper() or cache == _BF16)
    if comparable and (library := baselines.shared_library("xqa", name)):
        calls["xqa"] = step.xqa(library)
    scores = sum(n * (keys - (n - 1) / 2) for n, keys in zip(new, lengths, strict=True))
    moved = 2 * sum(lengths) * heads[1] * DIM * cache.itemsize + 2 * step.q.nbytes
    tolerance = prefill.TOLERANCES[cache]
    return Trial(calls, step.reference, tolerance, 4 * scores * heads[0] * DIM, moved)


def cases() -> Cases:
    found: Cases = {}
    for name, cache in CACHES.items():
        for label, lengths in BATCHES.items():
            found[f"decode/h32kv8-{label}-{name}"] = partial(
                trial, [1] * len(lengths), lengths, cache=cache
            )
        found[f"decode/h8kv1-b64-s4k-{name}"] = partial(trial, [1] * 64, [4096] * 64, (8, 1), cache)
    for name, cache in CACHES.items():
        found[f"paged/drafts4-b16-s4k-{name}"] = partial(trial, [4] * 16, [4096] * 16, cache=cache)
    prefills = {
        "s1024": ([1024] * 16, [1024] * 16),
        "s8192": ([8192] * 2, [8192] * 2),
        "chunk2k-s32k": ([2048], [32768]),
    }
    for label, sizes in prefills.items():
        found[f"paged/prefill-{label}"] = partial(trial, *sizes, yardstick=Step.contiguous)
    found["paged/prefill-s8192-fp8"] = partial(trial, *prefills["s8192"], cache=_FP8)
    mixes = {
        "b16-chunk512": ([1] * 16 + [512], [4096] * 17),
        "b128-chunk2k": ([1] * 128 + [1500, 548], [500 + 23 * i for i in range(128)] + [6000, 548]),
    }
    for label, sizes in mixes.items():
        found[f"paged/mixed-{label}"] = partial(trial, *sizes, yardstick=Step.apart)
    return found
