"""What lets vLLM's real layers, loaders and kernel choices run on a machine with no GPU.

vLLM gets a CUDA platform that reports an H100 and keeps its tensors on the CPU. cutegen's ops
check and plan each call as usual, and then compute its result with plain torch.
"""

import sys
from types import ModuleType

import heads
import stand_ins
import torch
import weights

import cutegen

E4M3 = torch.float8_e4m3fn
_CUDA_LIBRARIES = ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa3_C")
_ACTIVATIONS = (
    "silu_and_mul",
    "silu_and_mul_with_clamp",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "situ_and_mul",
)
_CAPABILITY_QUERIES = {
    "cutlass_group_gemm_supported": True,
    "cutlass_scaled_mm_supports_block_fp8": True,
    "cutlass_scaled_mm_supports_fp8": True,
    "cutlass_scaled_mm_supports_fp4": False,
}


def install_platform():
    """Call this before anything asks vLLM for its platform."""
    for name in _CUDA_LIBRARIES:
        sys.modules[name] = ModuleType(name)
    for query, answer in _CAPABILITY_QUERIES.items():
        setattr(torch.ops._C, query, lambda capability, answer=answer: answer)
    for activation in _ACTIVATIONS:  # layers look them up and never call
        setattr(torch.ops._C, activation, None)
    torch.ops._moe_C.topk_softmax = _topk_softmax
    torch.ops._C.silu_and_mul_per_block_quant = _silu_and_mul_per_block_quant
    torch.ops._C.silu_and_mul_quant = _silu_and_mul_quant
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    def returning(value):
        return classmethod(lambda *_, **__: value)

    class StandInH100(NonNvmlCudaPlatform):
        device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
        get_device_capability = returning(DeviceCapability(9, 0))
        get_device_name = returning("a stand-in H100")
        get_device_total_memory = returning(80 << 30)
        num_compute_units = returning(132)
        device_count = returning(1)
        import_kernels = returning(None)
        is_pin_memory_available = returning(False)

    vllm.platforms._current_platform = StandInH100()
    torch.accelerator.empty_cache = lambda: None
    torch.accelerator.max_memory_allocated = lambda *_: 0
    _skip_vllms_repacking()
    _skip_vllms_dsl_routers()


def _skip_vllms_dsl_routers():
    """vLLM takes these router GEMMs wherever CuTe DSL is installed, and they need a GPU."""
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16, ll_fp32w

    ll_bf16.is_available = ll_fp32w.is_available = lambda: False


def _topk_softmax(topk_weights, topk_ids, token_expert_indices, logits, renormalize, *_):
    gates, ids = logits.float().softmax(-1).topk(topk_ids.shape[1])
    topk_weights.copy_(gates / gates.sum(-1, keepdim=True) if renormalize else gates)
    topk_ids.copy_(ids)


def _silu_and_mul_per_block_quant(out, input, scales, **_):
    gate, up = input.float().chunk(2, -1)
    quantized = _quantize_fp8(torch.nn.functional.silu(gate) * up, power_of_two=False)
    out.copy_(quantized[0]), scales.copy_(quantized[1])


def _silu_and_mul_quant(out, input, scale):
    gate, up = input.float().chunk(2, -1)
    out.copy_(stand_ins.scaled_quantize(torch.nn.functional.silu(gate) * up, E4M3, scale, None)[0])


def _skip_vllms_repacking():
    """A quantized layer that stays with vLLM cannot run here, and repacking it needs a GPU."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.quantization.dequant_linear import DequantLinearMethod
    from vllm.model_executor.model_loader import base_loader

    from cutegen.vllm import _formats

    def process(model, *rest):
        for layer in model.modules():
            has_weights = isinstance(layer, LinearBase | RoutedExperts)
            if has_weights and isinstance(layer.quant_method, DequantLinearMethod):
                continue  # it runs in 16 bits
            method = _formats.holder(layer).quant_method if has_weights else None
            if type(method).__module__.startswith("vllm."):
                method.process_weights_after_loading = lambda layer: None
            if hasattr(layer, "is_mla_kv_b_proj") and layer.weight.dtype == E4M3:
                layer.quant_method.apply = _vllms_fp8_linear
        real(model, *rest)

    real, base_loader.process_weights_after_loading = (
        base_loader.process_weights_after_loading,
        process,
    )


def _dequantized(codes, scales, rows):
    factors = scales.repeat_interleave(rows, -2).repeat_interleave(128, -1)
    return codes.float() * factors[: codes.shape[0], : codes.shape[1]]


def _vllms_fp8_linear(layer, x, bias):
    quantized = _quantize_fp8(x, power_of_two=False)
    return _blockwise_gemm(*quantized, layer.weight, layer.weight_scale_inv, bias, x.dtype)


def _quantize_fp8(x, power_of_two):
    blocks = x.float().unflatten(1, (-1, 128))
    scales = blocks.abs().amax(-1).clamp(min=1e-10) / 448
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    return (blocks / scales[..., None]).flatten(1).to(E4M3), scales


def _blockwise_gemm(a, a_scale, b, b_scale, bias=None, out_dtype=None, out=None):
    operands = _dequantized(a, a_scale, 1), _dequantized(b, b_scale, 128)
    result = torch.nn.functional.linear(*operands, bias)
    return result.to(out_dtype) if out is None else out.copy_(result)


def _marlin_gemm(x, weight, bias, activation_dtype=None):
    return torch.nn.functional.linear(x.float(), weight.unpacked[0].dequantize(), bias).to(x.dtype)


def layer_input(x, options):
    """Return a layer's input, dequantized if it has scales, and the dtype of its result."""
    if (scale := options.get("x_scale")) is None:
        return x, x.dtype
    return x.float() * scale.repeat_interleave(x.shape[1] // scale.shape[1], 1), options[
        "out_dtype"
    ]


def _fused_moe(x, experts, gates, ids, *, activation, out=None, expert_map=None, **options):
    ids = ids if expert_map is None else expert_map[ids].where(ids >= 0, -1)
    x, dtype = layer_input(x, options)
    out = torch.empty(x.shape, dtype=dtype) if out is None else out
    if options.get("router_weight_on_input"):
        x, gates = x * gates, torch.ones_like(gates)
    biases = [experts.options[f"{name}_bias"] for name in ("gate", "up", "down")]
    x = x.nan_to_num()  # a row that no expert takes may hold anything
    return out.copy_(
        weights.layer(x, experts.unpacked, gates, ids, torch.float32, activation, biases)
    )


def _append_kv(k, v, k_cache, v_cache, slots, k_scale, v_scale):
    used = slots >= 0
    where = slots[used] // k_cache.shape[1], slots[used] % k_cache.shape[1]
    for new, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        new = new.float()[used] / (1 if scale is None else scale.view(-1, 1))
        cache[where] = (new.clamp(-448, 448) if cache.dtype == E4M3 else new).to(cache.dtype)


def _paged_attention(q, k_cache, v_cache, table, lengths, *, cu_seqlens_q, out, **options):
    group, bounds = q.shape[1] // k_cache.shape[2], cu_seqlens_q.tolist()

    def scaled(x, name):
        return x.float() * (1 if options[name] is None else options[name].view(-1, 1))

    for request, length in enumerate(lengths.tolist()):
        rows = slice(*bounds[request : request + 2])
        pages = table[request, : -(-length // k_cache.shape[1])]
        k, v = (
            scaled(cache[pages].flatten(0, 1)[:length], name).repeat_interleave(group, 1)
            for cache, name in ((k_cache, "k_scale"), (v_cache, "v_scale"))
        )
        scores = torch.einsum("qhd,khd->hqk", scaled(q[rows], "q_scale"), k) * options["scale"]
        if cap := options["softcap"]:
            scores = cap * (scores / cap).tanh()
        queries = scores.shape[1]
        if (slopes := options["alibi_slopes"]) is not None:
            distance = torch.arange(length - queries, length)[:, None] - torch.arange(length)
            scores -= slopes[:, None, None] * distance.abs()
        mask = {name: options[name] for name in ("causal", "window")}
        scores.masked_fill_(~heads.visible(queries, length, **mask, device="cpu"), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if options["sinks"] is not None:
            total = total.logaddexp(options["sinks"][:, None, None])
        out[rows] = torch.einsum("hqk,khd->qhd", (scores - total).exp(), v)
    return out


def install_ops(monkeypatch, launched, more_ops):
    """Replace the ops, and add the kernels that each call would have launched to `launched`."""

    def remember_the_source(name):
        def pack(*unpacked, **options):
            packed = real(*unpacked, **options)
            vars(packed).update(unpacked=unpacked, options=options)
            return packed

        real = getattr(cutegen, name)
        monkeypatch.setattr(cutegen, name, pack)

    def replace(plain):
        def op(*args, **kwargs):
            first = args[0][0] if isinstance(args[0], tuple) else args[0]
            if first.is_meta or torch.compiler.is_compiling():
                return real(*args, **kwargs)
            launched.update(cutegen.generator.plan(real, *args, **kwargs).kernels)
            return plain(*args, **kwargs)

        real = getattr(cutegen, plain.__name__.lstrip("_"))
        monkeypatch.setattr(cutegen, plain.__name__.lstrip("_"), op)

    for name in ("pack_weight", "pack_experts"):
        remember_the_source(name)
    for plain in (_quantize_fp8, _blockwise_gemm, _marlin_gemm, _fused_moe):
        replace(plain)
    for plain in (
        stand_ins.scaled_quantize,
        stand_ins.scaled_gemm,
        _append_kv,
        _paged_attention,
        *more_ops,
    ):
        replace(plain)
