"""Plain torch in place of the fused ops, for a machine with no GPU."""

import fused
import no_gpu
import no_gpu_latent
import stand_ins
import torch
import weights


def _quantized(y, out_dtype=None, block_scales=False, power_of_two=False, static_scale=None):
    if block_scales:
        return no_gpu._quantize_fp8(y, power_of_two)
    if out_dtype is None:
        return (y,)
    codes, scale = stand_ins.scaled_quantize(y, out_dtype, static_scale, None)
    return codes, scale.expand(len(y), 1)


def _rms_norm(x, weight, *, eps, residual, router=None, is_padding=None, **options):
    h = x if residual is None else x + residual
    y = fused.normalized(h, weight, eps).to(x.dtype)
    results = *_quantized(y, **options), *([] if residual is None else [h])
    results += () if router is None else fused.routed(y.nan_to_num(), router, is_padding)
    return results if len(results) > 1 else y


def _moe_route(x, router, *, is_padding=None):
    return fused.routed(x.nan_to_num(), router, is_padding)


def _rope_append_kv(q, k, v, positions, cos_sin, *cache, k_scale, v_scale, **options):
    def finished(x, name):
        x = fused.normalized(x, options.get(name), options.get("eps"))
        return fused.rotated(x, cos_sin[positions], options["interleaved"])

    no_gpu._append_kv(finished(k, "k_norm"), v, *cache, k_scale, v_scale)
    return finished(q, "q_norm").to(q.dtype)


def _rope_append_latent(q, latent, rope, positions, cos_sin, *cache, norm_weight, eps, out, **rest):
    latent = fused.normalized(latent, norm_weight, eps).to(q.dtype)
    rope = fused.rotated(rope[:, None], cos_sin[positions], True)[:, 0].to(q.dtype)
    no_gpu_latent._append_latent(latent, rope, *cache, **rest)
    return out.copy_(fused.rotated(q, cos_sin[positions], True)), torch.cat([latent, rope], 1)


def _project_heads(x, weight, out=None):
    y = torch.einsum("thk,hnk->thn", x.float(), weight.float()).flatten(1).to(x.dtype)
    return y if out is None else out.copy_(y)


def _fused_mlp(x, mlp, **options):
    x, dtype = no_gpu.layer_input(x, options)
    gate, up, down = map(weights.values_of, mlp.unpacked)
    return (weights.activate("silu", x.float() @ gate.T, x.float() @ up.T) @ down.T).to(dtype)


OPS = [_rms_norm, _moe_route, _rope_append_kv, _rope_append_latent, _project_heads, _fused_mlp]
