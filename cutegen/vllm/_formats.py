"""Reading a layer's weights from the parameters that vLLM's loaders have filled.

Until vLLM repacks them for its own kernels, the parameters are laid out as in the checkpoint, with
this rank's shard cut out and the projections of a fused layer side by side.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization import (
    auto_awq,
    auto_gptq,
    fbgemm_fp8,
    fp8,
    modelopt,
    mxfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsLinearMethod,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4,
    compressed_tensors_moe_w4a4_nvfp4,
    compressed_tensors_moe_w4a8_fp8,
    compressed_tensors_moe_w4a8_mxfp4,
    compressed_tensors_moe_w8a8_fp8,
    compressed_tensors_moe_w8a8_int8,
    compressed_tensors_moe_w8a8_mxfp8,
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.compressed_tensors.transform.linear import (
    CompressedTensorsLinearTransformMethod,
)
from vllm.model_executor.layers.quantization.inc.inc_linear import INCLinearMethod
from vllm.model_executor.layers.quantization.inc.schemes import (
    inc_mxfp4_linear,
    inc_mxfp4_moe,
    inc_mxfp8_linear,
    inc_mxfp8_moe,
)
from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Method
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8DynamicTokenSym,
    kFp8Static128BlockSym,
    kFp8StaticChannelSym,
    kFp8StaticTensorSym,
    kMxfp8Static,
    kNvfp4Static,
)

from cutegen import QuantizedWeight
from cutegen.vllm import _formats_8bit as eight
from cutegen.vllm._format import Format, Tensors, require_no_block_scaled_mma
from cutegen.vllm._report import Declined


def holder(layer: Any) -> Any:
    """Return the object whose `quant_method` multiplies by the weight.

    It is the layer, or the wrapper in which vLLM applies a checkpoint's Hadamard transforms.
    """
    method = layer.quant_method
    return method if type(method) is CompressedTensorsLinearTransformMethod else layer


def of(layer: Any) -> Format:
    """Return the format of a linear or MoE layer's weights."""
    method = holder(layer).quant_method
    if type(method) is CompressedTensorsLinearMethod:
        method = layer.scheme
    elif type(method) is INCLinearMethod:  # AutoRound's integer layers wrap a GPTQ or AWQ method
        method = getattr(method.scheme, "linear_method", method.scheme)
    name = type(method).__name__
    # A subclass may store its weights in another way, so only the exact classes count.
    if describe := _METHODS.get(type(method)):
        return describe(method, layer)
    raise Declined("it is not quantized" if "Unquantized" in name else f"cutegen lacks {name}")


def _plain_experts(method: Any, layer: Any) -> Format:
    moe = layer.moe_config
    stored = moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded
    if stored != (moe.hidden_dim, moe.intermediate_size_per_partition):
        raise Declined("vLLM has padded its weights for a kernel of its own")
    label = f"{str(layer.w13_weight.dtype).removeprefix('torch.')}, not quantized"
    return Format(label, lambda tensors: tensors["weight"], ("weight",), gemm="plain")


def _gptq(method: Any, layer: Any) -> Format:
    """vLLM takes only symmetric GPTQ checkpoints without act-order."""
    bits, group_size = method.quant_config.weight_bits, method.quant_config.group_size
    return Format(
        f"GPTQ, W{bits}A16",
        lambda tensors: QuantizedWeight.from_gptq(
            tensors["qweight"], tensors["scales"], bits=bits, group_size=group_size, sym=True
        ),
        ("qweight", "scales"),
        unused=("qzeros",),
        channel_dim=2,
    )


def _awq(method: Any, layer: Any) -> Format:
    config, names = method.quant_config, ("qweight", "scales", "qzeros")
    if not config.zero_point:
        raise Declined("cutegen reads AWQ checkpoints only with their zero points")
    return Format(
        f"AWQ, W{config.weight_bits}A16",
        lambda tensors: QuantizedWeight.from_awq(
            *(tensors[name] for name in names),
            bits=config.weight_bits,
            group_size=config.group_size,
        ),
        names,
        channel_dim=2,
    )


def _byte_packed(method: Any, layer: Any) -> Format:
    """vLLM loads GPTQ and AWQ experts into bytes when a shard does not suit its Marlin kernels."""
    bits, has_zeros = method.quant_config.weight_bits, method.quant_config.has_zp

    def unpacked(packed: Tensor, dim: int) -> Tensor:
        if bits == 8:
            return packed
        return torch.stack([packed & 15, packed >> 4], dim + 1).flatten(dim, dim + 1)

    def read(tensors: Tensors) -> QuantizedWeight:
        codes = unpacked(tensors["qweight"], 2)
        zeros = unpacked(tensors["qzeros"], 1) if has_zeros else None
        return QuantizedWeight(f"int{bits}", codes, tensors["scales"], zeros, layer.group_size)

    label = f"{'AWQ' if has_zeros else 'GPTQ'}, W{bits}A16"
    if has_zeros:
        return Format(label, read, ("qweight", "scales", "qzeros"))
    return Format(label, read, ("qweight", "scales"), unused=("qzeros",))


def _compressed_integers(method: Any, layer: Any) -> Format:
    if getattr(method, "input_quant", None) is not None:
        raise Declined("the checkpoint quantizes its activations in a way that cutegen lacks")
    return _packed_integers(method, method.num_bits)


def _compressed_w4a8_fp8(method: Any, layer: Any) -> Format:
    """vLLM takes these methods only for int4 weights and dynamic FP8 scales for each token."""
    label, dtype = "compressed-tensors, W4A8 in FP8", torch.float8_e4m3fn
    return replace(_packed_integers(method, 4), label=label, activation_dtype=dtype)


def _compressed_w4a8_int8(method: Any, layer: Any) -> Format:
    if (method.num_bits, method.input_quant.strategy) != (4, "token"):
        raise Declined("cutegen takes int8 activations only per token and with 4-bit weights")
    label = "compressed-tensors, W4A8 in int8"
    return replace(_packed_integers(method, 4), label=label, activation_dtype=torch.int8)


def _packed_integers(method: Any, bits: int) -> Format:
    return Format(
        f"compressed-tensors, W{bits}A16",
        lambda tensors: QuantizedWeight.from_compressed_tensors(
            tensors["weight_packed"],
            tensors["weight_scale"],
            tensors.get("weight_zero_point"),
            bits=bits,
            group_size=method.group_size,
        ),
        ("weight_packed", "weight_scale", "weight_zero_point"),
        unused=("weight_shape", "w_zp"),  # the first describes one projection, the second is empty
    )


def _mxfp4(method: Any, layer: Any) -> Format:
    require_no_block_scaled_mma()
    is_packed = hasattr(layer, "weight_packed") or hasattr(layer, "w13_weight_packed")
    codes = "weight_packed" if is_packed else "weight"
    return Format(
        "MXFP4, W4A16",
        lambda tensors: QuantizedWeight.from_mxfp4(tensors[codes], tensors["weight_scale"]),
        (codes, "weight_scale"),
    )


def _mxfp4_w4a8(method: Any, layer: Any) -> Format:
    return replace(_mxfp4(method, layer), label="MXFP4, W4A8 in FP8", activation_dtype=eight.E4M3)


def _nvfp4(codes: str, global_scale: str, input_scale: str, divides: bool) -> Format:
    """Without FP4 tensor cores, vLLM too keeps the activations in 16 bits and drops their scale."""

    def read(tensors: Tensors) -> QuantizedWeight:
        factor = tensors[global_scale].reshape(tensors[codes].shape[:-2])
        return QuantizedWeight.from_nvfp4(
            tensors[codes], tensors["weight_scale"], 1 / factor if divides else factor
        )

    require_no_block_scaled_mma()
    names = codes, "weight_scale", global_scale
    return Format("NVFP4, W4A16", read, names, unused=(input_scale,), global_scale=global_scale)


def _compressed_nvfp4(method: Any, layer: Any) -> Format:
    return _nvfp4("weight_packed", "weight_global_scale", "input_global_scale", divides=True)


def _modelopt_nvfp4(method: Any, layer: Any) -> Format:
    if getattr(method, "csf_scales", False):
        raise Declined("its block scales are compressed")
    return _nvfp4("weight", "weight_scale_2", "input_scale", divides=False)


def _modelopt_linear(method: Any, layer: Any) -> Format:
    weight, activation = method.spec.weight, method.spec.activation
    if weight == kFp8Static128BlockSym:
        return eight.blocks([128, 128], "weight_scale")
    if weight in (kFp8StaticTensorSym, kFp8StaticChannelSym):
        if activation is None:
            return eight.weight_only(layer)
        if activation in (kFp8StaticTensorSym, kFp8DynamicTokenSym):
            return eight.scaled(layer, eight.E4M3, static=activation == kFp8StaticTensorSym)
    if weight == kMxfp8Static:
        return eight.mxfp8(method, layer)
    if weight != kNvfp4Static:
        raise Declined("cutegen takes only FP8, MXFP8 and NVFP4 among ModelOpt's formats")
    return _modelopt_nvfp4(method, layer)


_METHODS: dict[type, Callable[[Any, Any], Format]] = {
    UnquantizedFusedMoEMethod: _plain_experts,
    fp8.Fp8LinearMethod: eight.fp8,
    fp8.Fp8MoEMethod: eight.fp8,
    fbgemm_fp8.FBGEMMFp8LinearMethod: eight.fbgemm,
    inc_mxfp4_linear.INCMxfp4LinearMethod: _mxfp4,
    inc_mxfp4_moe.INCMxfp4MoEMethod: _mxfp4,
    inc_mxfp8_linear.INCMxfp8LinearScheme: eight.mxfp8,
    inc_mxfp8_moe.INCMxfp8MoEMethod: eight.mxfp8,
    auto_gptq.AutoGPTQLinearMethod: _gptq,
    auto_gptq.AutoGPTQMoEMethod: _gptq,
    auto_awq.AutoAWQLinearMethod: _awq,
    auto_awq.AutoAWQMarlinLinearMethod: _awq,
    auto_awq.AutoAWQMoEMethod: _awq,
    MoeWNA16Method: _byte_packed,
    mxfp4.GptOssMxfp4MoEMethod: _mxfp4,
    mxfp4.Mxfp4MoEMethod: _mxfp4,
    mxfp4.PackedMxfp4MoEMethod: _mxfp4,
    modelopt.ModelOptLinearMethod: _modelopt_linear,
    modelopt.ModelOptNvFp4FusedMoE: _modelopt_nvfp4,
    modelopt.ModelOptFp8MoEMethod: eight.modelopt_experts,
    modelopt.ModelOptMxFp8FusedMoE: eight.mxfp8,
    schemes.CompressedTensorsW8A8Fp8: eight.compressed_fp8,
    schemes.CompressedTensorsW8A8Int8: eight.compressed_int8,
    schemes.CompressedTensorsW8A8Mxfp8: eight.mxfp8,
    schemes.CompressedTensorsW8A16Fp8: eight.compressed_fp8_weight_only,
    schemes.CompressedTensorsW4A8Mxfp4: _mxfp4_w4a8,
    schemes.CompressedTensorsWNA16: _compressed_integers,
    schemes.CompressedTensorsW4A8Fp8: _compressed_w4a8_fp8,
    schemes.CompressedTensorsWNA8Int: _compressed_w4a8_int8,
    schemes.CompressedTensorsW4A4Mxfp4: _mxfp4,
    schemes.CompressedTensorsW4A4Fp4: _compressed_nvfp4,
    compressed_tensors_moe_w8a8_fp8.CompressedTensorsW8A8Fp8MoEMethod: eight.compressed_fp8,
    compressed_tensors_moe_w8a8_int8.CompressedTensorsW8A8Int8MoEMethod: eight.int8_experts,
    compressed_tensors_moe_w8a8_mxfp8.CompressedTensorsW8A8Mxfp8MoEMethod: eight.mxfp8,
    compressed_tensors_moe_w4a8_mxfp4.CompressedTensorsW4A8Mxfp4MoEMethod: _mxfp4_w4a8,
    compressed_tensors_moe_w4a8_fp8.CompressedTensorsW4A8Fp8MoEMethod: _compressed_w4a8_fp8,
    compressed_tensors_moe_wna16.CompressedTensorsWNA16MoEMethod: _compressed_integers,
    compressed_tensors_moe_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod: _mxfp4,
    compressed_tensors_moe_w4a4_nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod: _compressed_nvfp4,
}
