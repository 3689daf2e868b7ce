"""The `index` family: the lightning indexer's logits, and then each token's top 2,048 keys."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

import cutegen
from benchmarks import baselines
from benchmarks.case import OURS, Cases, Trial
from cutegen._numbers import ceil_div

TOP_K, DIM, PAGE_SIZE = 2048, 128, 64
BATCHES = {
    "b1-s128k": [131072],
    "b16-s32k": [32768] * 16,
    "b128-s8k": [8192] * 128,
    "b64-skewed": [65536, *range(100, 100 + 61 * 63, 61)],
}
PREFILL_TOKENS = 2048
PREFILLS = ((64, 8192), (64, 65536), (32, 32768))  # heads, keys
_CHECKED_TOKENS = 8
_TOLERANCE = 1e-3  # FP8 wgmma's rounding can swap keys whose logits are nearly equal
_COOPERATIVE_ROWS = 64  # the most that vLLM's cooperative_topk takes

Calls = dict[str, Callable[[], Tensor]]


def _quantized(*shape: int) -> tuple[Tensor, Tensor]:
    """Return codes that fill e4m3's range, and a scale for each row."""
    codes = (140 * torch.randn(shape, device="cuda")).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, (0.5 + torch.rand(shape[:-1], device="cuda")) / 140


def _queries(tokens: int, heads: int) -> tuple[Tensor, Tensor]:
    return _quantized(tokens, heads, DIM)[0], torch.randn(tokens, heads, device="cuda") / 140


def _trial(
    calls: Calls,
    q: Tensor,
    weights: Tensor,
    lengths: Sequence[int],
    keys_of: Callable[[int], tuple[Tensor, Tensor]],
    key_count: int,
) -> Trial:
    """The contenders order their keys differently, so the check compares the keys' fp64 logits."""
    tokens = range(0, len(lengths), ceil_div(len(lengths), _CHECKED_TOKENS))

    @cache
    def logits(token: int) -> Tensor:
        codes, scales = (x[: lengths[token]].double() for x in keys_of(token))
        return weights[token].double() @ (q[token].double() @ codes.T).relu() * scales

    def chosen(indices: Tensor) -> Tensor:
        rows = (logits(t)[indices[t, : lengths[t]].long()] for t in tokens)
        return torch.cat([row.sort(descending=True).values for row in rows])

    def best() -> Tensor:
        return torch.cat([logits(t).topk(min(TOP_K, lengths[t])).values for t in tokens])

    return Trial(
        calls=calls,
        reference=best,
        tolerance=_TOLERANCE,
        flops=2 * sum(lengths) * q.shape[1] * DIM,
        moved_bytes=q.nbytes + key_count * (DIM + 4) + len(lengths) * TOP_K * 4,
        meaning=chosen,
    )


def _decode_baselines(
    q: Tensor, weights: Tensor, pool: Tensor, table: Tensor, ends: Tensor, longest: int
) -> Calls:
    """DeepGEMM's planning kernel runs once for all of a model's layers, so it is not timed."""
    if not (baselines.on_hopper() and baselines.vllm_module("_custom_ops")):
        return {}
    deep_gemm = baselines.vllm_module("utils.deep_gemm")
    sm_count = torch.cuda.get_device_properties(q.device).multi_processor_count
    schedule = deep_gemm.get_paged_mqa_logits_metadata(ends[:, None], PAGE_SIZE, sm_count)
    indices, workspace = ends.new_empty(len(ends), TOP_K), pool.new_zeros(1 << 20)

    def call(top_k: Callable[..., None]) -> Tensor:
        logits = deep_gemm.fp8_fp4_paged_mqa_logits(
            (q[:, None], None), pool[:, :, None], weights, ends[:, None], table, schedule, longest
        )
        top_k(logits, ends, indices, workspace, TOP_K, longest)
        return indices

    kinds = ["persistent", *(["cooperative"] if len(ends) <= _COOPERATIVE_ROWS else [])]
    return {f"deepgemm-{x}": partial(call, getattr(torch.ops._C, f"{x}_topk")) for x in kinds}


def decode_trial(lengths: Sequence[int], heads: int) -> Trial:
    """Each request has one token, and its keys lie in shuffled pages."""
    counts = [ceil_div(length, PAGE_SIZE) for length in lengths]
    codes, scales = _quantized(sum(counts), PAGE_SIZE, DIM)
    planes = [plane.view(torch.uint8).flatten(1) for plane in (codes, scales)]
    pool = torch.cat(planes, 1).view(-1, PAGE_SIZE, DIM + 4)
    pages = torch.randperm(sum(counts), dtype=torch.int32, device="cuda").split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)
    q, weights = _queries(len(lengths), heads)
    ends = torch.tensor(lengths, dtype=torch.int32, device="cuda")

    def keys_of(token: int) -> tuple[Tensor, Tensor]:
        own = pool[pages[token]].flatten(1).split([PAGE_SIZE * DIM, PAGE_SIZE * 4], 1)
        return own[0].reshape(-1, DIM).view(q.dtype), own[1].flatten().view(torch.float32)

    calls: Calls = {
        OURS: partial(cutegen.index_topk, q, weights, pool, ends, TOP_K, page_table=table),
        **_decode_baselines(q, weights, pool, table, ends, max(lengths)),
    }
    return _trial(calls, q, weights, lengths, keys_of, sum(lengths))


def prefill_trial(tokens: int, length: int, heads: int) -> Trial:
    """The last tokens of one request, on contiguous keys."""
    (q, weights), (codes, scales) = _queries(tokens, heads), _quantized(length, DIM)
    lengths = range(length - tokens + 1, length + 1)
    ends = torch.tensor(lengths, dtype=torch.int32, device="cuda")
    starts, indices = torch.zeros_like(ends), ends.new_empty(tokens, TOP_K)
    ours = partial(cutegen.index_topk, q, weights, codes, ends, TOP_K, key_scales=scales)
    calls: Calls = {OURS: partial(ours, starts=starts)}
    if baselines.on_hopper() and (ops := baselines.vllm_module("_custom_ops")):
        score = baselines.vllm_module("utils.deep_gemm").fp8_fp4_mqa_logits

        def theirs() -> Tensor:
            logits = score((q, None), (codes, scales), weights, starts, ends, length)
            ops.top_k_per_row_prefill(
                logits, starts, ends, indices, tokens, *logits.stride(), TOP_K
            )
            return indices

        calls["deepgemm"] = theirs
    return _trial(calls, q, weights, lengths, lambda token: (codes, scales), length)


def cases() -> Cases:
    found: Cases = {f"index/h64-{x}": partial(decode_trial, BATCHES[x], 64) for x in BATCHES}
    for heads, length in PREFILLS:
        trial = partial(prefill_trial, PREFILL_TOKENS, length, heads)
        found[f"index/h{heads}-prefill-s{length}"] = trial
    return found
