"""Random calls of every op, each with the arguments that its kernels' C++ launchers take.

A case is a generator. It yields a call of an op, is sent the results and the launches, and then
returns the C++ calls that must launch the same: pairs of a spec and its `Arguments` by name.
"""

import math
from functools import partial

import torch
from mock_cuda import At
from planned_calls import BF16, E4M3, F16, F32, blocks, fp8, new

import cutegen
from cutegen import _settings
from cutegen.core.dtypes import byte_size
from cutegen.emitters.marlin.packing import VISIT_WORDS, Header, Packing
from cutegen.ops import marlin

I32, I64, U8 = torch.int32, torch.int64, torch.uint8


def size(random, most, unit=1):
    """Return a multiple of `unit` whose logarithm is uniform."""
    return unit * int(math.exp(random.uniform(0, math.log(most / unit + 1))))


def padded(random, *shape, dtype=BF16):
    """Return a tensor whose aligned rows may have gaps between them."""
    return new(*shape[:-1], shape[-1] + random.choice([0, 16, 48]), dtype=dtype)[..., : shape[-1]]


def indices(random, *shape):
    return new(*shape, dtype=random.choice([I32, I64]))


def maybe(random, value):
    return random.choice([None, value])


def each(launches, **fields):
    return [(spec, fields) for spec in dict.fromkeys(spec for spec, _ in launches)]


def gemm(random):
    m, n, k = size(random, 20000), size(random, 20000, 8), size(random, 20000, 16)
    if random.random() < 0.4:  # few tiles and a long K suit stream-K
        m, n, k = (
            random.randint(200, 3000),
            8 * random.randint(64, 512),
            16 * random.randint(500, 2000),
        )
    a, b = padded(random, m, k, dtype=E4M3), padded(random, n, k, dtype=E4M3)
    a_scale, b_scale = new(blocks(k), m, dtype=F32).T, new(blocks(n), blocks(k), dtype=F32)
    tensors = {"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale, "out": padded(random, m, n)}
    _, launches = yield partial(cutegen.blockwise_gemm, **tensors)
    return each(launches, **tensors)


def gemm_variants(random):
    m, accumulate = random.choice([5, 4000]), random.random() < 0.5
    names = "a", "a_scale", "b", "b_scale"
    tensors = dict(zip(names, (*fp8(m, 2048), *fp8(4096, 2048, block_rows=128)), strict=True))
    tensors |= {"out": new(m, 4096, dtype=F32), "bias": None if accumulate else new(8192)[::2]}
    _, launches = yield partial(cutegen.blockwise_gemm, **tensors, accumulate=accumulate)
    return each(launches, **tensors)


def scaled_gemm(random):
    m, n, k = random.choice([1, 40, 3000]), 4096, size(random, 8192, 16)
    tensors = {"a": new(m, k, dtype=torch.int8), "b": new(n, k, dtype=torch.int8), "out": new(m, n)}
    tensors["b_scale"] = new(*random.choice([(), (1,), (n, 1)]), dtype=F32)
    a_scale = maybe(random, new(m, 1, dtype=F32))
    _, launches = yield partial(
        cutegen.scaled_gemm, a_scale=0.3 if a_scale is None else a_scale, **tensors
    )
    return each(launches, **tensors, a_scale=a_scale, factor=0.3 if a_scale is None else None)


def grouped_gemm(random):
    groups, m, n, k = size(random, 32), size(random, 4096), size(random, 2048, 8), 144
    layout = random.choice(["offsets", "offsets", "m_indices", "masked_m", "psum_m"])
    rows = (groups, m) if layout == "masked_m" else (m,)
    names = "a", "a_scale", "b", "b_scale"
    fields = dict(zip(names, (*fp8(*rows, k), *fp8(groups, n, k, block_rows=128)), strict=True))
    fields[layout] = indices(random, {"offsets": groups + 1, "m_indices": m}.get(layout, groups))
    fields |= {"out": padded(random, *rows, n), "expected_m": maybe(random, size(random, 400) - 1)}
    _, launches = yield partial(cutegen.grouped_blockwise_gemm, **fields)
    return each(launches, **fields)


def quantize(random):
    shape = *random.choice([(), (3,), (2, 3)]), size(random, 600), random.choice([8, 200, 333])
    x, block = padded(random, *shape), (random.choice([1, 128]), 128)
    (out, scale), launches = yield partial(cutegen.quantize_fp8, x, block=block)
    return each(launches, x=x, out=out, scale=scale)


def scaled_quantize(random):
    x = padded(random, size(random, 2000), size(random, 512, 16))
    scale = random.choice([None, None, 0.25, new(1, dtype=F32)])
    options = {
        "per_tensor": random.random() < 0.5 and not cutegen._settings.current().batch_invariant
    }
    options["amax_limit"] = maybe(random, 9.0) if scale is None else None
    (out, scales), launches = yield partial(cutegen.scaled_quantize, x, scale=scale, **options)
    options["number" if isinstance(scale, float) else "static_scale"] = scale
    return each(launches, x=x, out=out, scale=scales, **options)


def packed(format, experts, n, k, k_offset=0):
    """Return the tensors of a packed weight. Packing real values would take too long."""
    packing = Packing.parse(format)
    sizes = experts, -(-n // 64)
    parts = {
        "blocks": new(*sizes, blocks(k_offset + k), packing.block_bytes, dtype=U8),
        "channel_scale": new(experts, 1 if packing.group else n // 2, 2, dtype=F32),
        "order": new(experts, k, dtype=I32) if packing.lookup else None,
        "table": new(*sizes, 3, packing.row_bytes, dtype=U8) if packing.lookup else None,
        "visits": new(experts, blocks(k), VISIT_WORDS, dtype=I32) if packing.lookup else None,
    }
    return str(Header(packing, n, k, k_offset)), parts


def _marlin_steps(launches, x, parts, out, routing, **fields):
    """Return the GEMM's step, after any that permute or quantize its activations."""
    steps, order = [], parts.pop("order")
    for spec, values in launches[:-1]:
        if spec.op == "marlin_reorder":
            result = At(values["out"], (len(out), x.shape[1]), 2)
            steps.append((spec, {"x": x, "order": order, "out": result, **routing}))
        else:
            k_offset = fields.pop("k_offset")
            k = -(-(k_offset + x.shape[1]) // 16) * 16
            width = spec.out_columns(k) if spec.op == "quantize_fp4" else k
            result = At(values["out"], (len(x), width), byte_size(spec.out))
            scale = At(values["scale"], (len(x),), 4) if "scale" in values else None
            fields["x_scale"] = scale
            steps.append((spec, {"x": x, "k_offset": k_offset, "out": result, "scale": scale}))
        x = result
    return [*steps, (launches[-1][0], {"x": x, "out": out, **parts, **routing, **fields})]


def marlin_gemm(random, format="int4g128", activation_dtype=None, bias=False, rows=None):
    m, n, k = rows or size(random, 10000), size(random, 16384, 8), size(random, 16384, 16)
    k_offset = 0 if "g1z" in format else random.choice([0, 0, 48])
    header, parts = packed(format, 1, n, k, k_offset)
    x, out, bias = padded(random, m, k), padded(random, m, n), new(n) if bias else None
    _, launches = yield partial(
        marlin._DENSE, out, x, header, *parts.values(), bias, activation_dtype
    )
    return _marlin_steps(launches, x, parts, out, {}, bias=bias, k_offset=k_offset)


def marlin_variants(random):
    variants = [("int4g1zint", None, True), ("int8channel",), ("int4g128", torch.int8)]
    return (yield from marlin_gemm(random, *random.choice(variants), rows=random.choice([3, 9])))


def marlin_fp4(random):
    """Only sm120 has NVFP4 with FP8 activations."""
    is_sm120 = _settings.current().arch == "sm120"
    dtype = random.choice([torch.float4_e2m1fn_x2, *([E4M3] if is_sm120 else [])])
    return (yield from marlin_gemm(random, random.choice(["mxfp4", "nvfp4"]), dtype))


def routed_marlin_gemm(random):
    tokens, top_k, experts = size(random, 2048), size(random, 8), size(random, 16)
    n, k, block_size = size(random, 2048, 8), size(random, 2048, 8), random.choice([8, 16, 48, 128])
    header, parts = packed("int4g1zint" if block_size == 8 else "int4g128", experts, n, k)
    x, out = new(tokens, k), new(tokens * top_k, n)
    slots = len(out) + experts * (block_size - 1)
    lengths = {"sorted_ids": slots, "block_experts": -(-slots // block_size), "padded_rows": 1}
    routing = {name: new(length, dtype=I32) for name, length in lengths.items()}
    others = *routing.values(), block_size, top_k, (gates := new(tokens, top_k, dtype=F32))
    _, launches = yield partial(
        marlin._ROUTED, out, x, header, *parts.values(), *others, None, None
    )
    routing["block_size"] = block_size
    return _marlin_steps(launches, x, parts, out, routing, topk_weights=gates)


def align(random):
    fields = {"topk_ids": indices(random, size(random, 50000), 4), "num_experts": size(random, 512)}
    fields |= {"block_size": size(random, 256), "expert_map": maybe(random, indices(random, 600))}
    tables, launches = yield partial(cutegen.moe_align, **fields)
    names = "sorted_ids", "block_experts", "padded_rows"
    return each(launches, **fields, **dict(zip(names, tables, strict=True)))


def _attention_options(random, batch, heads, kv_heads, features):
    """Return the op's keywords, and the launcher's fields."""
    shared = {"causal": random.random() < 0.5, "scale": maybe(random, 0.123)}
    shared["sinks"] = maybe(random, new(heads, dtype=F32))
    shared["k_scale"] = maybe(random, new(*random.choice([(), (kv_heads,), (batch, 1)]), dtype=F32))
    left, right = size(random, 5000) if features else -1, random.choice([-1, 7])
    if features:
        shared |= {"softcap": 30.0, "chunk": maybe(random, 64)}
        shared["alibi_slopes"] = new(*random.choice([(heads,), (batch, heads)]), dtype=F32)
    keywords = shared | {
        "window": (left, right),
        "q_scale": 0.7,
        "v_scale": 1.3,
        "return_lse": True,
    }
    window = {"window_left": left if features else None, "window_right": right}
    return keywords, shared | window | {"qk_factor": 0.7, "v_factor": 1.3}


def attention(random):
    batch, q_len, kv_len = size(random, 40), size(random, 3000), size(random, 3000)
    kv_heads, group = size(random, 8), size(random, 12)
    kind = random.choice(["plain"] * 5 + ["features", "trimmed", "fp8"])
    dims = [(128, 128), (120, 104), (64, 64), (512, 512)] if kind == "plain" else [(128, 128)]
    (dim, dim_v), dtype = ((256, 256), E4M3) if kind == "fp8" else (random.choice(dims), BF16)
    keywords, fields = _attention_options(
        random, batch, kv_heads * group, kv_heads, kind == "features"
    )
    varlen = random.random() < 0.5
    lead, kv_len = () if varlen else (batch,), min(kv_len, 128) if kind == "trimmed" else kv_len
    tensors = {
        "q": padded(random, *lead, q_len, kv_heads * group, dim, dtype=dtype),
        "k": new(*lead, kv_heads, kv_len, dim, dtype=dtype).transpose(-2, -3),
        "v": padded(random, *lead, kv_len, kv_heads, dim_v, dtype=dtype),
        "out": padded(random, *lead, q_len, kv_heads * group, dim_v),
    }
    if varlen:
        tensors |= {f"cu_seqlens_{x}": indices(random, batch + 1) for x in "qk"}
    if kind == "features":
        shape = random.choice([(kv_len,), (q_len, kv_len), (batch, 1, q_len, kv_len)])
        tensors["mask"] = new(*shape, dtype=torch.bool)
    if kind == "trimmed":
        tensors |= {x: indices(random, batch) for x in ("seqused_q", "seqused_k", "cache_leftpad")}
    (_, lse), launches = yield partial(cutegen.attention, **tensors, **keywords)
    return each(launches, **tensors, **fields, lse=lse)


def paged_attention(random):
    batch, q_len, kv_heads, group = (size(random, most) for most in (300, 200, 8, 12))
    kind = random.choice(["plain"] * 3 + ["features", "unpaged"])
    keywords, fields = _attention_options(
        random, batch, kv_heads * group, kv_heads, kind == "features"
    )
    varlen, page_size = random.random() < 0.5, random.choice([1, 16, 48, 256])
    rows = (batch * q_len // 2 + 1,) if varlen else (batch, q_len)
    caches = new(batch + 3, 2, page_size, kv_heads, 128, dtype=E4M3).unbind(1)
    tensors = {"q": padded(random, *rows, kv_heads * group, 128), "k_cache": caches[0]}
    tensors |= {
        "v_cache": caches[1],
        "cu_seqlens_q": indices(random, batch + 1) if varlen else None,
    }
    tensors["max_seqlen_q"] = maybe(random, q_len) if varlen else None
    if kind == "features":
        tensors["mask"] = new(batch, q_len, q_len, dtype=torch.bool)
    lengths = indices(random, batch)
    if kind == "unpaged":
        tensors["cache_batch_idx"] = indices(random, batch)
        call = partial(cutegen.kvcache_attention, cache_seqlens=lengths)
    else:
        tensors["page_table"] = indices(random, batch, size(random, 500))
        call = partial(cutegen.paged_attention, kv_lens=lengths)
    (out, lse), launches = yield partial(call, **tensors, **keywords)
    return each(launches, **tensors, **fields, kv_lens=lengths, out=out, lse=lse, paired=True)


def block_table(random):
    batch, q_len, kv_heads, entries = (size(random, most) for most in (9, 30, 4, 20))
    tensors = {"page_table": indices(random, batch, 40), "kv_lens": indices(random, batch)}
    tensors["block_indices"] = indices(random, batch, q_len, kv_heads, entries)
    q, cache = new(batch, q_len, 2 * kv_heads, 128), new(9, 16, kv_heads, 128, dtype=E4M3)
    _, launches = yield partial(cutegen.paged_attention, q, cache, cache, **tensors, block_size=64)
    del launches[1:]
    (spec, values), rows = launches[0], (kv_heads, batch * q_len)
    shapes = {"table": (*rows, 4 * entries), "lengths": rows, "scales": (3, *rows)}
    shapes |= {"bounds": (rows[1] + 1,), "used": rows[1:]}
    tensors |= {name: At(values[name], shape, 4) for name, shape in shapes.items()}
    return [(spec, tensors | {"pages": 9, "page_size": 16, "block_size": 64})]


def append_kv(random):
    rows, heads = (*random.choice([(), (3,)]), size(random, 500)), size(random, 8)
    tensors = {"k": padded(random, *rows, heads, 192), "v": padded(random, *rows, heads, 64)}
    page_size, dtype = random.choice([1, 48]), random.choice([BF16, E4M3])
    tensors["k_cache"] = new(7, page_size, heads, 192, dtype=dtype)
    tensors["v_cache"] = new(7, page_size, heads, 64, dtype=dtype)
    tensors |= {"slots": indices(random, *rows), "k_scale": maybe(random, new(heads, dtype=F32))}
    _, launches = yield partial(cutegen.append_kv, **tensors, v_scale=0.5)
    return each(launches, **tensors, v_factor=0.5)


def merge(random):
    shape = *random.choice([(), (3,)]), size(random, 500), size(random, 8), size(random, 2048, 8)
    values, lses = padded(random, 3, *shape), new(3, *shape[:-1], dtype=F32)
    if random.random() < 0.5:
        (out, lse), launches = yield partial(cutegen.merge_attention, values, lses)
        return each(launches, o_parts=values, lse_parts=lses, out=out, lse=lse)
    tensors = {"o_a": values[0], "lse_a": lses[0], "o_b": values[1], "lse_b": lses[1]}
    (out, lse), launches = yield partial(
        cutegen.merge_attention, **tensors, out=maybe(random, values[0])
    )
    return each(launches, **tensors, out=out, lse=lse)


def _latent_cache(random):
    """Return a cache, its format and the width of its keys."""
    if random.random() < 0.5:
        return new(11, random.choice([2, 48, 64]), 584, dtype=U8), "deepseek_v4", 512
    return new(11, random.choice([1, 48, 64]), 576, dtype=random.choice([BF16, E4M3])), None, 576


def latent_attention(random):
    (cache, format, dim), heads = _latent_cache(random), random.choice([8, 16, 20, 128])
    requests, q_len, kind = size(random, 400), size(random, 40), random.choice(range(3))
    rows = [(requests, q_len), (requests * q_len // 2 + 1,), (requests,)][kind]
    q = padded(random, *rows, heads, dim, dtype=BF16 if format else cache.dtype)
    tensors = {"cache": cache, "scale": 0.1, "sinks": maybe(random, new(heads, dtype=F32))}
    tensors["q_scale"] = maybe(random, new(requests, 1, dtype=F32))
    if kind == 2:
        tensors["indices"] = new(requests, size(random, 2048), dtype=I32)
        tensors["counts"] = maybe(random, indices(random, requests))
        if random.random() < 0.5:
            tensors |= {"extra_cache": cache[:5], "extra_indices": new(requests, 64, dtype=I32)}
    else:
        tensors |= {"page_table": indices(random, requests, 50), "causal": random.random() < 0.5}
        tensors["kv_lens"] = indices(random, requests)
    if kind == 1:
        tensors["cu_seqlens_q"] = indices(random, requests + 1)
        tensors["max_seqlen_q"] = maybe(random, size(random, 40))
    parts = random.choice([(q, None), (q[..., :-64], new(*rows, heads, 64, dtype=q.dtype))])
    op = cutegen.sparse_attention if kind == 2 else cutegen.latent_attention
    (out, lse), launches = yield partial(
        op, q if parts[1] is None else parts, **tensors, cache_format=format, return_lse=True
    )
    return each(launches, q=parts[0], q_rope=parts[1], **tensors, out=out, lse=lse)


def latent_copies(random):
    (cache, format, dim), tokens = _latent_cache(random), size(random, 500)
    tensors = {"cache": cache, "slots": indices(random, tokens)}
    tensors["kv_scale"] = None if format else maybe(random, new(1, dtype=F32))
    if random.random() < 0.5:
        out, launches = yield partial(cutegen.gather_latent, **tensors, cache_format=format)
        return each(launches, **tensors, out=out)
    rope = maybe(random, padded(random, tokens, 64))
    tensors |= {"latent": padded(random, tokens, dim if rope is None else dim - 64), "rope": rope}
    _, launches = yield partial(cutegen.append_latent, **tensors, cache_format=format)
    return each(launches, **tensors)


def index_logits(random):
    tokens, heads, dim = size(random, 300), random.choice([40, 64]), random.choice([64, 128])
    tensors = {"q": new(tokens, heads, dim, dtype=E4M3), "weights": new(tokens, heads, dtype=F32)}
    tensors |= {"ends": new(tokens, dtype=I32), "starts": maybe(random, new(tokens, dtype=I32))}
    tensors["out"] = padded(random, tokens, size(random, 999), dtype=F32)
    if (kind := random.choice(range(3))) == 0:
        name, keys = "keys", new(size(random, 5000), dim, dtype=E4M3)
        tensors["key_scales"] = new(len(keys), dtype=F32)
    else:
        name, keys = "cache", new(size(random, 9), size(random, 256, 16), dim + 4, dtype=U8)
        tensors["page_table"] = new(tokens if kind == 1 else 5, size(random, 99), dtype=I32)
        tensors["cu_seqlens_q"] = None if kind == 1 else new(6, dtype=I32)
    max_keys = tensors["out"].shape[1]
    _, launches = yield partial(cutegen.index_logits, **tensors, keys=keys, max_keys=max_keys)
    return each(launches, **tensors, **{name: keys})


def index_blocks(random):
    tokens, heads, requests = size(random, 300), random.choice([3, 4]), maybe(random, 5)
    fields = {"q": padded(random, tokens, heads, 128), "keys": new(9, size(random, 256, 16), 128)}
    fields |= {"page_table": new(requests or tokens, 30, dtype=I32), "ends": new(tokens, dtype=I32)}
    fields |= {"cu_seqlens_q": requests and new(requests + 1, dtype=I32), "k": 8}
    fields |= {"block_size": 32, "local_blocks": 2, "max_keys": maybe(random, size(random, 9000))}
    _, launches = yield partial(cutegen.index_blocks, **fields)
    del launches[1:]
    (spec, values), rows = launches[0], tokens * heads
    shape, strides = (rows, -(-values["max_keys"] // 32)), (values["scores_stride0"], 1)
    fields["scores"] = At(values["scores"], shape, 4, strides)
    return [(spec, fields | {"lengths": At(values["lengths"], (rows,), 4)})]


def topk(random):
    rows, columns = (
        size(random, 300),
        random.choice([size(random, 9999), size(random, 400000, 9999)]),
    )
    tensors = {"logits": padded(random, rows, columns, dtype=F32), "lengths": new(rows, dtype=I32)}
    out, launches = yield partial(cutegen.topk_indices, **tensors, k=size(random, 2048))
    return each(launches, **tensors, out=out)


def index_inputs(random):
    tokens, dim = size(random, 500), random.choice([64, 128])
    if random.random() < 0.5:
        fields = {"keys": padded(random, tokens, dim), "slots": indices(random, tokens)}
        fields["cache"] = new(size(random, 9), size(random, 256, 16), dim + 4, dtype=U8)
        fields["power_of_two"] = random.random() < 0.5
        _, launches = yield partial(cutegen.append_index_keys, **fields)
        return each(launches, **fields)
    fields = {"q": padded(random, tokens, 9, dim, dtype=F16), "positions": indices(random, tokens)}
    fields |= {"weights": new(tokens, 9, dtype=F16), "cos_sin": new(99, 32, dtype=F32)}
    fields |= {"latent_q": maybe(random, new(tokens, 5, 32, dtype=F16)), "scale": 0.3}
    fields["interleaved"] = random.random() < 0.5
    results, launches = yield partial(cutegen.rope_index_queries, **fields)
    outputs = dict(zip(("out", "out_weights", "out_latent_q"), results, strict=False))
    return each(launches, **fields, **outputs)
