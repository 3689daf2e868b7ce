"""Plain torch in place of the kernels that sparse models run, for a machine with no GPU."""

import sys
from types import SimpleNamespace

import torch
from no_gpu import E4M3, _quantize_fp8
from no_gpu_latent import _append_latent, attend, places, ranges, read_keys
from torch.nn.functional import layer_norm, rms_norm

_LIBRARY = torch.library.Library("aten", "IMPL")


def install_vllms_kernels():
    """Call this before vLLM imports the model's attention, which binds these names."""
    from vllm.model_executor.layers import fused_embed_norm, sparse_attn_indexer

    fused_embed_norm.has_full_vocab_on_rank = lambda embedding: False  # its kernel is Triton's
    _LIBRARY.impl("mm.dtype", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype), "CPU")
    sparse_attn_indexer.has_deep_gemm = lambda: True
    torch.cuda.is_current_stream_capturing = lambda: False
    sys.modules["vllm.models.deepseek_v32.common.kernels"] = SimpleNamespace(
        fused_norm_rope=_prepare_keys, fused_q=_prepare_queries, fused_eh_norm=None
    )


def _rotated(x, angles, interleaved=True):
    """Apply RoPE to the first columns of x. A token's angles are its cosines and then its sines."""
    x, half = x.float().clone(), angles.shape[1] // 2
    pairs = x[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half))
    pairs = pairs if interleaved else pairs.mT
    turns = torch.complex(*angles.float().view(len(x), *[1] * (x.dim() - 2), -1).chunk(2, -1))
    pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turns))
    return x


def _planes(cache):
    codes, scales = cache.flatten(1).split([cache.shape[1] * 128, cache.shape[1] * 4], 1)
    return codes.view(E4M3).unflatten(1, (-1, 128)), scales.view(torch.float32)


def _prepare_keys(positions, q, q_gain, q_eps, latent, gain, eps, rope, angles, *index, **named):
    index_k, index_gain, index_bias, index_eps, index_angles, top_k_buffer = index
    latent = rms_norm(latent.float(), gain.shape, gain.float(), eps)
    rope, slots = _rotated(rope, angles[positions]), named["slot_mapping"]
    named["kv_c_out"].copy_(latent), named["k_pe_out"].copy_(rope)
    if slots is not None:
        cache, used = named["mla_kv_cache"], slots >= 0
        if named["mla_kv_cache_dtype"] == "fp8_ds_mla":
            parts = *_quantize_fp8(latent[used], power_of_two=True), rope[used].bfloat16()
            cache[places(cache, slots[used])] = torch.cat([x.view(torch.uint8) for x in parts], 1)
        elif named["mla_kv_cache_dtype"] == "fp8":
            _append_latent(latent, rope, cache.view(E4M3), slots, named["mla_k_scale"])
        else:
            _append_latent(latent, rope, cache, slots)
    if slots is not None and named["has_indexer"]:
        keys = layer_norm(index_k.float(), index_gain.shape, index_gain, index_bias, index_eps)
        keys = _rotated(keys, index_angles[positions], named["index_rope_interleave"])
        codes, scales = _quantize_fp8(keys[used], power_of_two=True)
        where = places(cache := named["indexer_k_cache"], named["indexer_slot_mapping"][used])
        _planes(cache)[0][where], _planes(cache)[1][where] = codes, scales[:, 0]
        top_k_buffer[: len(positions)] = -1
    return rms_norm(q.float(), q_gain.shape, q_gain.float(), q_eps).to(q.dtype)


def _prepare_queries(positions, rope, angles, q, index_angles, _, __, weights, *factors, **named):
    assert not named["quantize_mqa"]
    rope = _rotated(rope, angles[positions]).to(rope.dtype)
    if not named["has_indexer"]:
        return None, None, rope
    rotated = _rotated(q, index_angles[positions], named["index_rope_interleave"])
    codes, scales = _quantize_fp8(rotated.flatten(1), power_of_two=True)
    return codes.view(q.shape), weights * scales * factors[0] * factors[1], rope


def _rope_index_queries(q, weights, positions, cos_sin, *, scale, interleaved, **latent):
    codes, scales = _quantize_fp8(
        _rotated(q, cos_sin[positions], interleaved).flatten(1), power_of_two=True
    )
    rope = _rotated(latent["latent_q"], latent["latent_cos_sin"][positions]).to(q.dtype)
    return codes.view(q.shape), weights * scales * scale, rope


def _index_topk(q, weights, cache, ends, k, *, page_table, cu_seqlens_q, max_keys, out, **_):
    bounds = torch.arange(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q
    slots = (page_table[..., None] * cache.shape[1] + torch.arange(cache.shape[1])).flatten(1)
    out.fill_(-1)
    for rows, own in zip(ranges(bounds), slots[:, :max_keys], strict=True):
        codes, scales = (plane[places(cache, own)].float() for plane in _planes(cache))
        for token in range(rows.start, rows.stop):
            seen = slice(ends[token])
            logits = weights[token] @ (q[token].float() @ codes[seen].T).relu() * scales[seen]
            best = logits.topk(min(k, len(logits))).indices.sort().values
            out[token, : len(best)] = own[best]
    return out


def _sparse_attention(q, cache, indices, *, scale, counts, v_dim, **options):
    q, rows = torch.cat(q, -1), []
    for query, slots, count in zip(q[:, None], indices, counts, strict=True):
        keys = read_keys(cache, slots[:count][slots[:count] >= 0], **options)[:, None]
        rows.append(attend(query, keys, keys[..., :v_dim], scale, causal=False)[0])
    return torch.cat(rows).to(q.dtype)


OPS = [_rope_index_queries, _index_topk, _sparse_attention]
