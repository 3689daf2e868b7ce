"""Plain torch in place of the kernels that latent models run, for a machine with no GPU."""

import os

import heads
import torch
from no_gpu import E4M3


def install_vllms_kernels():
    from vllm.model_executor.layers.fused_moe.router import grouped_topk_router

    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"  # a stream needs a GPU
    torch.ops._moe_C.grouped_topk = _sigmoid_topk
    grouped_topk_router.grouped_topk = grouped_topk_router.grouped_topk.__wrapped__  # not compiled


def _sigmoid_topk(logits, groups, chosen_groups, k, renormalize, factor, bias, function, *_):
    assert (groups, renormalize, function) == (1, True, 1)
    scores = logits.float().sigmoid()
    ids = (scores + bias).topk(k).indices
    gates = scores.gather(1, ids)
    return factor * gates / gates.sum(-1, keepdim=True), ids.int()


def places(cache, slots):
    return slots // cache.shape[1], slots % cache.shape[1]


def read_keys(cache, slots, kv_scale=1, cache_format=None):
    records = cache[places(cache, slots)]
    if cache_format is None:
        return records.float() * kv_scale
    codes, scales, rope = records.split([512, 16, 128], 1)
    latent = codes.view(E4M3).float() * scales.view(torch.float32).repeat_interleave(128, 1)
    return torch.cat([latent, rope.view(torch.bfloat16).float()], 1)


def _append_latent(latent, rope, cache, slots, kv_scale=1):
    keys = torch.cat([latent, rope], 1).float()[slots >= 0] / kv_scale
    keys = keys.clamp(-448, 448) if cache.dtype == E4M3 else keys
    cache[places(cache, slots[slots >= 0])] = keys.to(cache.dtype)


def _gather_latent(cache, slots, *, out, **options):
    return out.copy_(read_keys(cache, slots, **options))


def attend(q, k, v, scale, causal):
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * scale
    scores.masked_fill_(~heads.visible(len(q), len(k), causal=causal, device="cpu"), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.float()), scores.logsumexp(-1).T


def _unwritten(q, *columns):
    return q.new_full((*q.shape[:2], *columns), torch.nan)


def ranges(bounds):
    return map(slice, bounds[:-1].tolist(), bounds[1:].tolist())


def _latent_attention(
    q, cache, table, lengths, *, scale, v_dim, cu_seqlens_q, max_seqlen_q, **options
):
    q, page_size = torch.cat(q, -1), cache.shape[1]
    out, slots = _unwritten(q, v_dim), table[..., None] * page_size + torch.arange(page_size)
    for rows, own, length in zip(ranges(cu_seqlens_q), slots.flatten(1), lengths, strict=True):
        keys = read_keys(cache, own[:length], **options)[:, None]
        out[rows] = attend(q[rows], keys, keys[..., :v_dim], scale, causal=True)[0]
    return out


def _attention(q, k, v, *, cu_seqlens_q, cu_seqlens_k, scale, return_lse, out, causal=False):
    out, lse = _unwritten(q, v.shape[-1]) if out is None else out, _unwritten(q).float()
    for rows, keys in zip(ranges(cu_seqlens_q), ranges(cu_seqlens_k), strict=True):
        out[rows], lse[rows] = attend(q[rows], k[keys], v[keys], scale, causal)
    return (out, lse) if return_lse else out


def _merge_attention(o_a, lse_a, o_b, lse_b, *, out):
    lse = lse_a.logaddexp(lse_b)
    share_a, share_b = ((x - lse).exp()[..., None] for x in (lse_a, lse_b))
    return out.copy_(o_a * share_a + o_b * share_b), lse


OPS = [_append_latent, _gather_latent, _latent_attention, _attention, _merge_attention]
