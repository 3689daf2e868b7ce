"""Linear layers: W8A8 on `blockwise_gemm` or `scaled_gemm`, and the rest on `marlin_gemm`."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fusion.quant_activation import (
    QuantizedActivation,
    get_input_quant_key,
)
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8DynamicTokenSym,
    kFp8StaticTensorSym,
    kInt8DynamicTokenSym,
)

import cutegen
from cutegen.generator import plan
from cutegen.vllm import _formats, _private, _served
from cutegen.vllm._format import INPUT_SCALE, Format, Tensors
from cutegen.vllm._formats_8bit import channel_scales


def convert(layer: Any) -> "CutegenLinear":
    """Make a linear layer run on cutegen. If that raises, the layer is as it was."""
    format, tensors = _formats.of(layer), _served.parameters(layer)
    format.require_known(set(tensors))
    kinds = {"blockwise": CutegenFp8Linear, "scaled": CutegenScaledLinear}
    method = kinds.get(format.gemm, CutegenMarlinLinear)(layer, format, tensors)
    plan(method.call_with, 1)  # raises what a real call would

    if format.gemm == "marlin":
        _served.release(layer, set(tensors) - {"bias"})
    if method.input_scale is not None:  # a kernel that quantizes the layer's input reads it there
        layer.input_scale = torch.nn.Parameter(method.input_scale, requires_grad=False)
    method.input_options = format.input_options(method.input_scale)
    if get_input_quant_key(layer) != method.input_key:
        _private.refuse_quantized_input(layer)
    _served.replace_method(layer, _formats.holder(layer), method)
    return method


class CutegenLinear(_served.LoadsOnce, LinearMethodBase):  # type: ignore[misc]
    """Takes the place of a linear layer's quantization method, once its weights are loaded."""

    signature: Hashable
    input_key: Any = None  # how the preceding kernel may have quantized the input
    input_options: dict[str, Any]  # how `rms_norm` may do that
    input_scale: Tensor | None = None  # the static scale, if there is one

    def __init__(self, layer: Any, format: Format, columns: int) -> None:
        self.detail, self.columns, self.dtype = format.label, columns, layer.params_dtype
        # The kernels in a bundle take an fp32 bias, whatever the model's dtype.
        self.bias = None if layer.bias is None else layer.bias.detach().float()

    def multiply(self, x: Any, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        """`bias` is the layer's own, or None where another rank or the caller adds it."""
        bias = None if bias is None else self.bias
        is_quantized = isinstance(x, QuantizedActivation)
        shape = x.orig_shape if is_quantized else x.shape
        if len(shape) == 2:
            return self.multiply(x, bias)
        y = self.multiply(x.flatten() if is_quantized else x.reshape(-1, self.columns), bias)
        return y.view(*shape[:-1], y.shape[-1])

    def call_with(self, tokens: int) -> None:
        x = _served.meta(tokens, self.columns, dtype=self.dtype)
        self.multiply(x, None)
        if self.bias is not None:
            self.multiply(x, self.bias)

    def needs(self, limits: _served.Limits) -> _served.Needs:
        return _served.over_token_counts(self.call_with, limits.tokens)


class CutegenFp8Linear(CutegenLinear):
    """Reads vLLM's parameters where they are, since a checkpoint's layout is also the kernel's."""

    def __init__(self, layer: Any, format: Format, tensors: Tensors) -> None:
        codes, scales = (tensors[name] for name in format.names)
        scales = scales.flatten(1)  # ModelOpt's are [N / 128, 1, K / 128, 1]
        super().__init__(layer, format, codes.shape[1])
        self.codes, self.scales, self.power_of_two = codes, scales.float(), format.power_of_two
        self.input_key = None if self.power_of_two else kFp8Dynamic128Sym
        self.signature = self.dtype, self.power_of_two, _served.outline([codes, self.bias])

    def quantized(self, x: Tensor) -> Any:
        codes, scales = cutegen.quantize_fp8(x, power_of_two=self.power_of_two)
        return QuantizedActivation(codes, scales, x.dtype, x.shape, None)

    def multiply(self, x: Any, bias: Tensor | None) -> Tensor:
        if not isinstance(x, QuantizedActivation):  # or the preceding kernel has quantized it
            x = self.quantized(x)
        return cutegen.blockwise_gemm(
            x.data, x.scale, self.codes, self.scales, bias=bias, out_dtype=x.orig_dtype
        )


class CutegenScaledLinear(CutegenLinear):
    """Reads vLLM's codes where they are. Fused projections keep their own scales, where vLLM would
    round them again to the largest."""

    def __init__(self, layer: Any, format: Format, tensors: Tensors) -> None:
        self.codes, self.scales = tensors["weight"], channel_scales(layer, tensors)
        super().__init__(layer, format, self.codes.shape[1])
        self.amax_limit, is_fp8 = format.amax_limit, self.codes.dtype != torch.int8
        if INPUT_SCALE in format.names:
            self.input_scale = tensors[INPUT_SCALE].float().max()
            self.input_key = kFp8StaticTensorSym if is_fp8 else None
        elif self.amax_limit is None:
            self.input_key = kFp8DynamicTokenSym if is_fp8 else kInt8DynamicTokenSym
        self.signature = self.dtype, _served.outline([self.codes, self.bias, self.input_scale])

    def multiply(self, x: Any, bias: Tensor | None) -> Tensor:
        if isinstance(x, QuantizedActivation):  # the preceding kernel has quantized it
            a, a_scale, dtype = x.data, x.scale, x.orig_dtype
        else:
            a, a_scale = cutegen.scaled_quantize(
                x, self.codes.dtype, scale=self.input_scale, amax_limit=self.amax_limit
            )
            dtype = x.dtype
        return cutegen.scaled_gemm(a, a_scale, self.codes, self.scales, bias=bias, out_dtype=dtype)


class CutegenMarlinLinear(CutegenLinear):
    """Holds the weight in Marlin's packed format, in place of vLLM's parameters."""

    def __init__(self, layer: Any, format: Format, tensors: Tensors) -> None:
        weights = [format.read(each) for each in by_global_scale(layer, format, tensors)]
        super().__init__(layer, format, weights[0].shape[1])
        self.weights = [cutegen.pack_weight(weight) for weight in weights]
        self.activation_dtype = format.activation_dtype
        dtypes = self.dtype, self.activation_dtype
        self.signature = *dtypes, self.bias is None, *map(repr, self.weights)

    def multiply(self, x: Any, bias: Tensor | None) -> Tensor:
        gemm = partial(cutegen.marlin_gemm, x, activation_dtype=self.activation_dtype)
        if len(self.weights) == 1:
            return gemm(self.weights[0], bias=bias)
        widths = [weight.shape[0] for weight in self.weights]
        biases = [None] * len(widths) if bias is None else bias.split(widths)
        parts = zip(self.weights, biases, strict=True)
        return torch.cat([gemm(w, bias=b) for w, b in parts], dim=1)


def by_global_scale(layer: Any, format: Format, tensors: Tensors) -> list[Tensors]:
    """Return the tensors of one weight, or of each fused projection if their global scales differ.

    A packed NVFP4 weight has a single global scale. Most quantizers give Q, K and V the same one.
    """
    if format.global_scale is None:
        return [tensors]
    scales = tensors[format.global_scale]
    if scales.unique().numel() == 1:
        return [{**tensors, format.global_scale: scales[:1]}]
    names = [name for name in format.names if name != format.global_scale]
    pieces = zip(*(tensors[name].split(layer.logical_widths) for name in names), strict=True)
    return [
        {**dict(zip(names, piece, strict=True)), format.global_scale: scale}
        for piece, scale in zip(pieces, scales, strict=True)
    ]
