"""A few hundred calls of the ops on CPU tensors, for the tests that launch nothing."""

import itertools
from functools import cache, partial

import torch
import weights

import cutegen

BF16, F16, F32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


def new(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def off_by_one(*shape, dtype=BF16):
    """Return a tensor whose rows do not start on 16 bytes."""
    return new(*shape[:-1], shape[-1] + 1, dtype=dtype)[..., 1:]


def blocks(size):
    return -(-size // 128)


def fp8(*shape, block_rows=1):
    *stack, rows, k = shape
    scale_rows = rows if block_rows == 1 else blocks(rows)
    return new(*shape, dtype=E4M3), new(*stack, scale_rows, blocks(k), dtype=F32)


@cache
def packed(format, *shape, act_order=False):
    weight = weights.exact(format, *shape, device="cpu")
    if act_order:
        groups = torch.randperm(shape[-1], generator=torch.Generator().manual_seed(0)) // 128
        groups = groups.int().expand(*shape[:-2], -1)
        whole = cutegen.QuantizedWeight("int4", weight.codes, weight.scales, g_idx=groups)
        weight = whole.shard(-1, 0, shape[-1] // 2)
    return cutegen.pack_weight(weight)


@cache
def experts(format, hidden=512, biased=False):
    sizes = (256, hidden), (256, hidden), (hidden, 256)
    parts = [cutegen.quantize_weight(torch.ones(8, *size), format) for size in sizes]
    names = "gate_bias", "up_bias", "down_bias"
    biases = {name: new(8, n).zero_() for name, (n, _) in zip(names, sizes, strict=True) if biased}
    return cutegen.pack_experts(
        *parts, **biases, activation_dtype=E4M3 if format == "fp8-block" else None
    )


@cache
def row_major(static, hidden=512):
    """Return bf16 experts, or int8 ones with static activation scales."""
    up, down = (torch.ones(8, *size, dtype=BF16) for size in ((40, hidden), (hidden, 40)))
    if not static:
        return cutegen.pack_experts(up, up, down, up_bias=torch.ones(8, 40))
    up, down = (cutegen.quantize_weight(x, "int8", group_size=None) for x in (up, down))
    return cutegen.pack_experts(up, up, down, activation_dtype=torch.int8, activation_scales=(1, 2))


def gemm_calls(m):
    op, a = cutegen.blockwise_gemm, fp8(m, 2048)
    b, bias = fp8(2112, 2048, block_rows=128), new(2112)
    yield "gemm", partial(op, *a, *b)
    yield "gemm bias", partial(op, a[0], a[1].T.contiguous().T, *b, bias=bias, out_dtype=F16)
    yield "gemm accumulate", partial(op, *a, *b, accumulate=True, out=new(m, 2112, dtype=F32))
    unaligned = off_by_one(m, 2048, dtype=E4M3)
    yield "gemm copies", partial(op, unaligned, a[1], *b, accumulate=True, out=off_by_one(m, 2112))
    yield "gemm overlap", partial(op, *a, *fp8(1024, 2048, block_rows=128), out=a[0].view(BF16))
    op, b = cutegen.grouped_blockwise_gemm, fp8(4, 512, 2048, block_rows=128)
    yield "offsets", partial(op, *a, *b, offsets=new(5, dtype=torch.int64))
    yield "indices", partial(op, *a, *b, m_indices=new(m, dtype=torch.int32), out=new(m, 512))
    counts = new(4, dtype=torch.int32)
    yield "masked", partial(op, *fp8(4, m, 2048), *b, masked_m=counts, expected_m=m // 2)
    op = cutegen.quantize_fp8
    yield "quantize", partial(op, new(m, 2048))
    yield "quantize stack", partial(op, new(3, m, 384), block=(128, 128), power_of_two=True)
    yield "quantize unaligned", partial(op, off_by_one(m, 200), out=new(m, 200, dtype=E4M3))


def marlin_calls(m):
    op, x = cutegen.marlin_gemm, new(m, 1024)
    yield "marlin", partial(op, x, packed("int4g128", 512, 1024))
    yield "marlin odd", partial(op, off_by_one(m, 1024), packed("mxfp4", 100, 1024), bias=new(100))
    yield "marlin int8", partial(op, x, packed("int4g128", 512, 1024), activation_dtype=torch.int8)
    yield "marlin act-order", partial(op, x, packed("int4g128", 512, 2048, act_order=True))
    ids, gates = new(m, 2, dtype=torch.int64), new(m, 2, dtype=F32)
    expert_map = new(16, dtype=torch.int32)
    yield "align", partial(cutegen.moe_align, ids, 8, 16, expert_map=expert_map)
    tables = [new(size, dtype=torch.int32) for size in (32 * m, 2 * m, 1)]
    op = partial(cutegen.marlin_moe_gemm, x, block_size=16, top_k=2, topk_weights=gates)
    for act_order in (False, True):
        weight = packed("int4g128", 8, 256, 1024 * (1 + act_order), act_order=act_order)
        yield f"routed {act_order}", partial(op.func, x, weight, *tables, **op.keywords)
    op, x = cutegen.fused_moe, new(m, 512)
    for format in ("int4", "fp8-block"):
        yield f"{format} layer", partial(op, x, experts(format), gates, ids)
        options = {"expert_map": expert_map, "router_weight_on_input": True, "out": x}
        layer = experts(format, biased=True)
        yield f"{format} mapped", partial(op, x, layer, gates.half(), ids, **options)
    for static in (False, True):
        yield f"row-major {static}", partial(op, x, row_major(static), gates, ids, **options)
    yield "row-major odd", partial(op, x[:, 1:], row_major(True, 511), gates.half(), ids)
    yield "int8 layer", partial(op, x, experts("int4"), gates, ids, activation_dtype=torch.int8)


def attention_calls(m):
    op, (q, k, v) = cutegen.attention, new(2, m, 12, 128).split([8, 2, 2], dim=2)
    yield "attention", partial(op, q, k, v, causal=True, scale=1 / (m + 1))
    starts, scales = new(5, dtype=torch.int32), {f"{x}_scale": new(4, 2, dtype=F32) for x in "qkv"}
    options = {"window": (m, 3), "softcap": 30.0, "sinks": new(8), "return_lse": True, **scales}
    options |= {"alibi_slopes": new(8, dtype=F32), "mask": new(m, m, dtype=torch.bool)}
    bounds = {"cu_seqlens_q": starts, "cu_seqlens_k": starts.long()}
    yield "varlen", partial(op, q[0], k[0], v[0], **bounds, **options)
    wide = [new(1, m, 4, 256, dtype=E4M3) for _ in range(3)]
    yield "fp8", partial(op, *wide, k_scale=0.5, v_scale=m + 0.5, out=off_by_one(1, m, 4, 256))
    op, lengths, table = cutegen.paged_attention, new(4, dtype=torch.int32), new(4, 64).long()
    for dtype in (BF16, E4M3):
        caches = new(50, 2, 16, 2, 128, dtype=dtype).unbind(1)
        yield f"paged {dtype}", partial(op, q, *caches, table[:2], lengths[:2], chunk=64)
        mixed = partial(op, q[0], *caches, table, lengths, cu_seqlens_q=starts)
        yield f"mixed {dtype}", partial(mixed, **options)
        yield f"decode {dtype}", partial(mixed, max_seqlen_q=1, k_scale=2.0)
        slots, v_scale = new(2, m, dtype=torch.int64), new(2, dtype=F32)
        append = partial(cutegen.append_kv, k, v, *caches, slots)
        yield f"append {dtype}", partial(append, k_scale=m + 1, v_scale=v_scale)
    caches, fp8 = new(5, 2, 528, 2, 128, dtype=E4M3).unbind(1), new(m, 12, 128, dtype=E4M3)
    mixed = partial(op, fp8[:, :8], *caches, table, lengths, cu_seqlens_q=starts)
    yield "fp8 queries", partial(mixed, q_scale=0.5)
    yield "append fp8", partial(cutegen.append_kv, fp8[:, 8:10], fp8[:, 10:], *caches, slots[0])
    parts = new(m, 8, 128), new(m, 8, dtype=F32), off_by_one(m, 8, 128), new(8, m, dtype=F32).T
    yield "merge", partial(cutegen.merge_attention, *parts, out=parts[0])


@cache
def mlp(format):
    weight = cutegen.quantize_weight(torch.ones(512, 512), format)
    dtype = E4M3 if format == "fp8-block" else None
    return cutegen.pack_experts(weight, weight, weight, activation_dtype=dtype)


def fused_calls(m):
    x, router, slots = new(m, 512), cutegen.Router(new(64, 512), 4), new(m, dtype=torch.int64)
    options = {"residual": new(m, 512), "out_dtype": E4M3, "block_scales": True, "router": router}
    yield "norm", partial(cutegen.rms_norm, x, new(512), **options)
    yield "route", partial(cutegen.moe_route, x, router)
    (q, k, v), angles = new(m, 12, 64).split([8, 2, 2], 1), (slots, new(99, 64))
    pool = new(2, 3, 16, 2, 64, dtype=E4M3)
    yield "rope", partial(cutegen.rope_append_kv, q, k, v, *angles, *pool, slots, out=q)
    key = x, new(m, 64), *angles, new(3, 16, 576), slots
    yield "latent rope", partial(cutegen.rope_append_latent, q, *key)
    yield "heads", partial(cutegen.project_heads, q, new(8, 512, 64))
    for format in ("int4", "fp8-block"):
        yield f"mlp {format}", partial(cutegen.fused_mlp, x, mlp(format))


def calls(m):
    """Yield a name and a call for every op and its main paths, with `m` tokens."""
    return itertools.chain(gemm_calls(m), marlin_calls(m), attention_calls(m), fused_calls(m))
