"""Reading a layer's weights from the parameters that vLLM's loaders have filled.

Until vLLM repacks them for its own kernels, the parameters are laid out as in the checkpoint, with
this rank's shard cut out and the projections of a fused layer side by side.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, fp8, modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsLinearMethod,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4,
    compressed_tensors_moe_w4a4_nvfp4,
    compressed_tensors_moe_w4a8_fp8,
    compressed_tensors_moe_w8a8_fp8,
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.inc.inc_linear import INCLinearMethod
from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Method
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Static128BlockSym,
    kFp8StaticTensorSym,
    kNvfp4Static,
)
from vllm.platforms import current_platform

from cutegen import QuantizedWeight
from cutegen.vllm._report import Declined

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Format:
    """How a quantization method stores a weight. Names leave out the experts' "w13_" and "w2_"."""

    label: str
    read: Callable[[Tensors], QuantizedWeight]
    names: tuple[str, ...]  # the parameters that `read` takes; for FP8 blocks, codes and scales
    unused: tuple[str, ...] = ()  # parameters that vLLM's own kernels for this GPU ignore too
    channel_dim: int = 1  # the dimension of the output channels in the experts' parameters
    global_scale: str | None = None  # a parameter with one value for each fused projection
    fp8_blocks: bool = False  # the layer runs as W8A8
    power_of_two: bool = False  # the activations' scales are powers of two
    activation_dtype: torch.dtype | None = None  # the layer runs as W4A8

    def require_known(self, names: set[str]) -> None:
        if unknown := sorted(names - {*self.names, *self.unused, "bias"}):
            raise Declined(f"cutegen would ignore its tensor {unknown[0]}")


def of(layer: Any) -> Format:
    """Return the format of a linear or MoE layer's weights."""
    method = layer.quant_method
    if type(method) is CompressedTensorsLinearMethod:
        method = layer.scheme
    elif type(method) is INCLinearMethod:  # AutoRound's integer layers wrap a GPTQ or AWQ method
        method = getattr(method.scheme, "linear_method", method.scheme)
    name = type(method).__name__
    # A subclass may store its weights in another way, so only the exact classes count.
    if describe := _METHODS.get(type(method)):
        return describe(method, layer)
    raise Declined("it is not quantized" if "Unquantized" in name else f"cutegen lacks {name}")


def _fp8_blocks(block: Any, scale: str, power_of_two: bool = False) -> Format:
    if block is None:
        raise Declined("cutegen has no W8A8 kernel for FP8 scales per tensor or per channel")
    if list(block) != [128, 128]:
        raise Declined(f"its FP8 blocks are {block[0]} x {block[1]}, and cutegen's 128 x 128")
    return Format(
        "FP8 blocks, W8A8",
        lambda tensors: QuantizedWeight.from_fp8(tensors["weight"], tensors[scale], group_size=128),
        ("weight", scale),
        fp8_blocks=True,
        power_of_two=power_of_two,
    )


def _fp8(method: Any, layer: Any) -> Format:
    # vLLM divides the experts' blocks further when a shard's edge falls inside one.
    block = getattr(method, "scale_block_size", method.weight_block_size)
    return _fp8_blocks(block, "weight_scale_inv", method.quant_config.scale_fmt == "ue8m0")


def _compressed_fp8(method: Any, layer: Any) -> Format:
    return _fp8_blocks(method.weight_block_size, "weight_scale")


def _fp8_weight_only(layer: Any, per_tensor: bool) -> Format:
    def read(tensors: Tensors) -> QuantizedWeight:
        scale = tensors["weight_scale"]
        if per_tensor:  # each fused projection has its own
            widths = torch.tensor(layer.logical_widths, device=scale.device)
            scale = scale.repeat_interleave(widths)
        return QuantizedWeight.from_fp8(tensors["weight"], scale)

    return Format("FP8, W8A16", read, ("weight", "weight_scale"), unused=("input_scale",))


def _compressed_fp8_weight_only(method: Any, layer: Any) -> Format:
    if method.weight_block_size not in (None, [128, 128]):
        raise Declined(f"its FP8 blocks are {method.weight_block_size}, and cutegen's 128 x 128")
    return _fp8_weight_only(layer, per_tensor=method.strategy == "tensor")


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


def _require_no_fp4_tensor_cores() -> None:
    if current_platform.has_device_capability(100):
        raise Declined("this GPU has FP4 tensor cores, which only vLLM's kernels use")


def _mxfp4(method: Any, layer: Any) -> Format:
    _require_no_fp4_tensor_cores()
    is_packed = isinstance(method, mxfp4.PackedMxfp4MoEMethod | schemes.CompressedTensorsW4A4Mxfp4)
    codes = "weight_packed" if is_packed else "weight"
    return Format(
        "MXFP4, W4A16",
        lambda tensors: QuantizedWeight.from_mxfp4(tensors[codes], tensors["weight_scale"]),
        (codes, "weight_scale"),
    )


def _nvfp4(codes: str, global_scale: str, input_scale: str, divides: bool) -> Format:
    """Without FP4 tensor cores, vLLM too keeps the activations in 16 bits and drops their scale."""

    def read(tensors: Tensors) -> QuantizedWeight:
        factor = tensors[global_scale].reshape(tensors[codes].shape[:-2])
        return QuantizedWeight.from_nvfp4(
            tensors[codes], tensors["weight_scale"], 1 / factor if divides else factor
        )

    _require_no_fp4_tensor_cores()
    names = codes, "weight_scale", global_scale
    return Format("NVFP4, W4A16", read, names, unused=(input_scale,), global_scale=global_scale)


def _compressed_nvfp4(method: Any, layer: Any) -> Format:
    return _nvfp4("weight_packed", "weight_global_scale", "input_global_scale", divides=True)


def _modelopt_nvfp4(method: Any, layer: Any) -> Format:
    if getattr(method, "csf_scales", False):
        raise Declined("its block scales are compressed")
    return _nvfp4("weight", "weight_scale_2", "input_scale", divides=False)


def _modelopt_linear(method: Any, layer: Any) -> Format:
    if method.spec.weight == kFp8Static128BlockSym:
        return _fp8_blocks([128, 128], "weight_scale")
    if (method.spec.weight, method.spec.activation) == (kFp8StaticTensorSym, None):
        return _fp8_weight_only(layer, per_tensor=True)
    if method.spec.weight != kNvfp4Static:
        raise Declined("cutegen takes only NVFP4, FP8_PB_WO and W8A16_FP8 among ModelOpt's formats")
    return _modelopt_nvfp4(method, layer)


_METHODS: dict[type, Callable[[Any, Any], Format]] = {
    fp8.Fp8LinearMethod: _fp8,
    fp8.Fp8MoEMethod: _fp8,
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
    schemes.CompressedTensorsW8A8Fp8: _compressed_fp8,
    schemes.CompressedTensorsW8A16Fp8: _compressed_fp8_weight_only,
    schemes.CompressedTensorsWNA16: _compressed_integers,
    schemes.CompressedTensorsW4A8Fp8: _compressed_w4a8_fp8,
    schemes.CompressedTensorsWNA8Int: _compressed_w4a8_int8,
    schemes.CompressedTensorsW4A4Mxfp4: _mxfp4,
    schemes.CompressedTensorsW4A4Fp4: _compressed_nvfp4,
    compressed_tensors_moe_w8a8_fp8.CompressedTensorsW8A8Fp8MoEMethod: _compressed_fp8,
    compressed_tensors_moe_w4a8_fp8.CompressedTensorsW4A8Fp8MoEMethod: _compressed_w4a8_fp8,
    compressed_tensors_moe_wna16.CompressedTensorsWNA16MoEMethod: _compressed_integers,
    compressed_tensors_moe_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod: _mxfp4,
    compressed_tensors_moe_w4a4_nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod: _compressed_nvfp4,
}
