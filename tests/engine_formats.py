"""Round-to-nearest quantizers that write each publisher's on-disk form, without cutegen's help.

A quantizer takes a weight [N, K] and the largest magnitude among the layers that vLLM fuses with
it. It returns the tensors to store, by suffix, and the fp32 values that they encode.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from writers import E2M1, E4M3

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
UNQUANTIZED = ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]


def _pack(codes, bits):
    """Pack codes along the last dimension into int32, the first one lowest."""
    shifts = torch.arange(0, 32, bits)
    return (codes.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int()


def _integers(weight, bits, group_size, symmetric):
    """Return unsigned codes, scales, zero points and values. Scales are exact in bf16 and fp16."""
    groups, top = weight.unflatten(-1, (-1, group_size)), 2**bits - 1
    low, high = groups.aminmax(dim=-1, keepdim=True)
    span = 2 * torch.maximum(-low, high) if symmetric else high - low
    scales = (span / top).bfloat16().half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = ((groups / scales).round() + zeros).clamp(0, top)
    values = (codes - zeros) * scales
    return codes.flatten(-2), scales.squeeze(-1), zeros.squeeze(-1), values.flatten(-2)


def _e2m1(groups, scales):
    """Return the nearest FP4 codes, two to a byte, and their values."""
    scaled, levels = groups / scales, E2M1[:8]
    codes = torch.bucketize(scaled.abs().contiguous(), (levels[1:] + levels[:-1]) / 2)
    codes += 8 * (scaled < 0)
    even, odd = codes.flatten(-2).unflatten(-1, (-1, 2)).unbind(-1)
    return (even | odd << 4).byte(), (E2M1[codes] * scales).flatten(-2)


def gptq(weight, peak, bits):
    codes, scales, zeros, values = _integers(weight, bits, 128, symmetric=True)
    return {
        "qweight": _pack(codes, bits).T,
        "qzeros": _pack(zeros.T - 1, bits),
        "scales": scales.T.half(),
        "g_idx": torch.arange(weight.shape[1]).int() // 128,
    }, values


def awq(weight, peak):
    def interleaved(codes):
        return _pack(codes.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    codes, scales, zeros, values = _integers(weight, 4, 128, symmetric=False)
    parts = {"qweight": interleaved(codes), "qzeros": interleaved(zeros)}
    return parts | {"scales": scales.T.half()}, values


def w4a16(weight, peak, symmetric):
    codes, scales, zeros, values = _integers(weight, 4, 128, symmetric)
    parts = {
        "weight_packed": _pack(codes, 4),
        "weight_scale": scales.bfloat16(),
        "weight_shape": torch.tensor(weight.shape),
    }
    if not symmetric:
        parts["weight_zero_point"] = _pack(zeros.T, 4).T
    return parts, values


def fp8_blocks(weight, peak, scale_name):
    rows, weight = len(weight), torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % 128))
    blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).bfloat16()
    codes = (blocks / scales).clamp(-448, 448).to(E4M3)
    parts = {"weight": codes.reshape(weight.shape)[:rows], scale_name: scales[:, 0, :, 0]}
    return parts, (codes.float() * scales).reshape(weight.shape)[:rows]


def modelopt_blocks(weight, peak):
    parts, values = fp8_blocks(weight, peak, "weight_scale")
    return parts | {"weight_scale": parts["weight_scale"].float()[:, None, :, None]}, values


def fp8_tensor(weight, peak):
    scale = weight.abs().max() / 448
    codes = (weight / scale).clamp(-448, 448).to(E4M3)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def fp8_channel(weight, peak, shape=(-1, 1)):
    scales = (weight.abs().amax(1, keepdim=True) / 448).bfloat16().float()
    codes = (weight / scales).clamp(-448, 448).to(E4M3)
    return {"weight": codes, "weight_scale": scales.view(shape)}, codes.float() * scales


def int8(weight, peak, per_tensor=False):
    largest = weight.abs().max()[None] if per_tensor else weight.abs().amax(1, keepdim=True)
    scales = (largest / 127).bfloat16().float()
    codes = (weight / scales).round().clamp(-127, 127)
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales


def mxfp8(weight, peak):
    groups = weight.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil()
    codes = (groups / 2**exponents).to(E4M3)
    parts = {"weight": codes.flatten(-2), "weight_scale": (exponents.squeeze(-1) + 127).byte()}
    return parts, (codes.float() * 2**exponents).flatten(-2)


def calibrated(scale, quantize, weight, peak):
    parts, values = quantize(weight, peak)
    return parts | {"input_scale": torch.tensor(scale)}, values


def without(suffix, quantize, weight, peak):
    parts, values = quantize(weight, peak)
    return {name: x for name, x in parts.items() if name != suffix}, values


def mxfp4(weight, peak):
    groups = weight.unflatten(-1, (-1, 32))
    exponents = groups.abs().amax(-1, keepdim=True).log2().floor() - 2
    pairs, values = _e2m1(groups, 2**exponents)
    return {"weight_packed": pairs, "weight_scale": (exponents.squeeze(-1) + 127).byte()}, values


def nvfp4(weight, peak, modelopt):
    groups, global_scale = weight.unflatten(-1, (-1, 16)), peak / (6 * 448)
    scales = (groups.abs().amax(-1, keepdim=True) / (6 * global_scale)).clamp(max=448).to(E4M3)
    pairs, values = _e2m1(groups, scales.float() * global_scale)
    input_scale = torch.tensor(16 / (6 * 448))
    if modelopt:
        parts = {"weight": pairs, "weight_scale_2": global_scale, "input_scale": input_scale}
    else:
        parts = {
            "weight_packed": pairs,
            "weight_global_scale": 1 / global_scale[None],
            "input_global_scale": 1 / input_scale[None],
        }
    return parts | {"weight_scale": scales.squeeze(-1)}, values


def _compressed(format, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": {"group_0": group | {"format": format}},
        "ignore": UNQUANTIZED,
    }


def _scheme(type, num_bits, strategy, **more):
    plain = {"symmetric": True, "dynamic": False}
    return {"type": type, "num_bits": num_bits, "strategy": strategy} | plain | more


@dataclass(frozen=True)
class Format:
    config: dict  # the quantization_config of config.json
    quantize: Callable


FP8_CACHE = {"kv_cache_scheme": _scheme("float", 8, "tensor")}
_INT4 = _scheme("int", 4, "group", group_size=128)
_NVFP4 = _scheme("float", 4, "tensor_group", group_size=16)
_GPTQ = {"quant_method": "gptq", "group_size": 128, "sym": True, "desc_act": False}
_AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "data_type": "int"}
_AUTO_ROUND["extra_config"] = {name: {"bits": 16} for name in UNQUANTIZED}
_MODELOPT = {"quant_method": "modelopt", "ignore": UNQUANTIZED}
_DENSE_MODELOPT = _MODELOPT | {"ignore": ["lm_head"]}  # vLLM would find "mlp.gate" in gate_up_proj
_W4A16_NVFP4 = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
_MIXED_LAYERS = [f"self_attn.{x}_proj" for x in "qkvo"] + ["mlp.experts"]
_weight_only_nvfp4 = partial(without, "input_scale", partial(nvfp4, modelopt=True))
_FP8 = {"quant_method": "fp8", "ignored_layers": UNQUANTIZED}
_FP8_TOKENS = _scheme("float", 8, "token", dynamic=True)
_INT8_TOKENS = _scheme("int", 8, "token", dynamic=True)
_MX = {"group_size": 32, "scale_dtype": "torch.uint8"}
_static_fp8 = partial(calibrated, 64 / 448, fp8_tensor)
FORMATS = {
    "fp8_dynamic": Format(_FP8 | {"activation_scheme": "dynamic"}, fp8_tensor),
    "fp8_static": Format(_FP8 | {"activation_scheme": "static"}, _static_fp8),
    "fbgemm": Format(
        {
            "quant_method": "fbgemm_fp8",
            "activation_scale_ub": 1200.0,
            "modules_to_not_convert": UNQUANTIZED,
        },
        fp8_channel,
    ),
    "modelopt_fp8": Format(_MODELOPT | {"quant_algo": "FP8"}, _static_fp8),
    "modelopt_fp8_channel": Format(
        _DENSE_MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        partial(fp8_channel, shape=[-1]),
    ),
    "modelopt_mxfp8": Format(_MODELOPT | {"quant_algo": "MXFP8"}, mxfp8),
    "ct_fp8_channel": Format(
        _compressed("float-quantized", _scheme("float", 8, "channel"), _FP8_TOKENS), fp8_channel
    ),
    "ct_fp8_static": Format(
        _compressed("float-quantized", *[_scheme("float", 8, "tensor")] * 2), _static_fp8
    ),
    "ct_int8": Format(
        _compressed("int-quantized", _scheme("int", 8, "channel"), _INT8_TOKENS), int8
    ),
    "ct_int8_static": Format(
        _compressed("int-quantized", *[_scheme("int", 8, "tensor")] * 2),
        partial(calibrated, 12 / 127, partial(int8, per_tensor=True)),
    ),
    "ct_mxfp8": Format(
        _compressed(
            "mxfp8-quantized",
            _scheme("float", 8, "group", **_MX),
            _scheme("float", 8, "group", dynamic=True, **_MX),
        ),
        mxfp8,
    ),
    "ct_mxfp4_fp8": Format(
        _compressed(
            "mxfp4-pack-quantized",
            _scheme("float", 4, "group", **_MX),
            _scheme("float", 8, "group", dynamic=True, **_MX),
        ),
        mxfp4,
    ),
    "auto_round_mxfp4": Format(
        _AUTO_ROUND
        | {
            "group_size": 32,
            "data_type": "mx_fp",
            "sym": True,
            "act_bits": 4,
            "packing_format": "auto_round:llm_compressor",
        },
        mxfp4,
    ),
    "fp8": Format(
        {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": UNQUANTIZED,
        },
        partial(fp8_blocks, scale_name="weight_scale_inv"),
    ),
    "gptq": Format(_GPTQ | {"bits": 4}, partial(gptq, bits=4)),
    "gptq_int8": Format(_GPTQ | {"bits": 8}, partial(gptq, bits=8)),
    "awq": Format(
        {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": 128,
            "zero_point": True,
            "modules_to_not_convert": None,
        },
        awq,
    ),
    "ct_fp8": Format(
        _compressed(
            "float-quantized",
            _scheme("float", 8, "block", block_structure=[128, 128]),
            _scheme("float", 8, "group", group_size=128, dynamic=True),
        ),
        partial(fp8_blocks, scale_name="weight_scale"),
    ),
    # vLLM refuses act-order with g_idx. This static kind leaves the columns in their order.
    "ct_w4a16": Format(
        _compressed("pack-quantized", _INT4 | {"actorder": "weight"}),
        partial(w4a16, symmetric=True),
    ),
    "ct_w4a16_asym": Format(
        _compressed("pack-quantized", _INT4 | {"symmetric": False}), partial(w4a16, symmetric=False)
    ),
    "ct_mxfp4": Format(
        _compressed(
            "mxfp4-pack-quantized",
            _scheme("float", 4, "group", group_size=32, scale_dtype="torch.uint8"),
        ),
        mxfp4,
    ),
    "ct_nvfp4": Format(
        _compressed("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}),
        partial(nvfp4, modelopt=False),
    ),
    "modelopt_nvfp4": Format(
        {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "group_size": 16,
            "ignore": UNQUANTIZED,
        },
        partial(nvfp4, modelopt=True),
    ),
    "modelopt_w4a16": Format(_MODELOPT | _W4A16_NVFP4, _weight_only_nvfp4),
    "modelopt_mixed": Format(
        _MODELOPT
        | {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                f"model.layers.{i}.{x}": _W4A16_NVFP4 for i in range(2) for x in _MIXED_LAYERS
            },
        },
        _weight_only_nvfp4,
    ),
    "modelopt_blocks": Format(_DENSE_MODELOPT | {"quant_algo": "FP8_PB_WO"}, modelopt_blocks),
    "modelopt_w8a16": Format(_DENSE_MODELOPT | {"quant_algo": "W8A16_FP8"}, fp8_tensor),
    "auto_round_gptq": Format(
        _AUTO_ROUND | {"sym": True, "packing_format": "auto_round:auto_gptq"},
        partial(without, "g_idx", partial(gptq, bits=4)),
    ),
    "auto_round_awq": Format(
        _AUTO_ROUND | {"sym": False, "packing_format": "auto_round:auto_awq"}, awq
    ),
    "ct_w4a8_fp8": Format(
        _compressed("pack-quantized", _INT4, _scheme("float", 8, "token", dynamic=True)),
        partial(w4a16, symmetric=True),
    ),
    "ct_w4a8_int8": Format(
        _compressed("pack-quantized", _INT4, _scheme("int", 8, "token", dynamic=True)),
        partial(w4a16, symmetric=True),
    ),
    "mxfp4": Format(
        {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        },
        mxfp4,
    ),
}
