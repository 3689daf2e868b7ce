"""The W8A8 linear layer with scales for each channel and token."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from cutegen._errors import ArgumentError
from cutegen.nn._layers import LinearLayer, MarlinLinear, checked_bias, checked_rows
from cutegen.nn._packed_module import is_w8a16
from cutegen.ops import marlin_gemm, scaled_gemm, scaled_quantize
from cutegen.ops._checks import host_factor
from cutegen.quant import QuantizedWeight, row_major
from cutegen.quant.packed import AnyWeight
from cutegen.quant.row_major import RowMajorWeight
from cutegen.quant.staging import own_codes
from cutegen.quant.weight import check_type


class ScaledLinear(LinearLayer):
    """A W8A8 linear layer in FP8 or int8, with a weight scale for each channel or for the matrix.

    It quantizes its input with `scaled_quantize`, then runs `scaled_gemm`. `.to()` moves its
    buffers, and a cast such as `.half()` leaves them as they are.

    Args:
        weight: [N, K] in FP8 or symmetric int8, with `group_size=None`. N is a multiple of 8 and K
            of 16. The input is quantized to the same format.
        bias: [N], in bf16, fp16 or fp32. The layer keeps a copy in fp32.
        input_scale: The input's static scale: a positive number, or a tensor with one element. It
            is part of the layer's state. Without it, each token gets a dynamic scale.
        amax_limit: A bound on the magnitude that a dynamic scale covers, as in `scaled_quantize`.

    Raises:
        ArgumentError: The weight has another format or size, the bias has the wrong shape, or a
            scale or limit is not positive. `MarlinLinear` takes any weight.

    Examples:
        >>> weight = cutegen.quantize_weight(torch.randn(64, 256), "fp8", group_size=None)
        >>> layer = cutegen.nn.ScaledLinear(weight, input_scale=0.01)
        >>> layer.in_features, layer.out_features
        (256, 64)
    """

    _weight_type = RowMajorWeight
    _w8a8_options = ("amax_limit",)
    values: Tensor
    scales: Tensor
    input_scale: Tensor | None

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Tensor | None = None,
        *,
        input_scale: Tensor | float | None = None,
        amax_limit: float | None = None,
    ) -> None:
        super().__init__()
        packed = weight if isinstance(weight, RowMajorWeight) else _pack(weight)
        experts, n, k = packed.values.shape
        if experts != 1 or packed.scales is None or n % 8 or k % 16:
            raise ArgumentError(
                f"weight is {weight}; it must be one 8-bit matrix whose N is a multiple of 8 and K "
                "of 16. MarlinLinear takes any N and K"
            )
        if input_scale is not None:
            packed = replace(packed, input_scale=_static_scale(input_scale))
        if packed.input_scale is not None and amax_limit is not None:
            raise ArgumentError(f"amax_limit is {amax_limit}; with input_scale it must be None")
        self.amax_limit = (
            None if amax_limit is None else host_factor("amax_limit", amax_limit, positive=True)
        )
        self._hold([packed], bias=checked_bias("bias", bias, (n,)))

    @classmethod
    def _of(
        cls, weights: list[AnyWeight], others: dict[str, Tensor | None], options: dict[str, Any]
    ) -> Self:
        if not is_w8a16(weights[0]):
            return super()._of(weights, others, options)
        if given := [name for name, value in options.items() if value is not None]:
            raise ArgumentError(
                f"{given[0]} is given, but the state runs with 16-bit activations; it must be None"
            )
        layer = cls.__new__(cls)
        LinearLayer.__init__(layer)
        layer._adopt(MarlinLinear._of(weights, others, {}))
        return layer

    def forward(self, x: Tensor) -> Tensor:
        """Return `x @ weight.T + bias`, as [..., N] in the dtype of `x`.

        Args:
            x: [..., K] in bf16 or fp16, on the layer's GPU.

        Raises:
            ArgumentError: `x` has the wrong dtype, last dimension or device.

        Examples:
            >>> values = torch.randn(64, 256, device="cuda")
            >>> weight = cutegen.quantize_weight(values, "int8", group_size=None)
            >>> x = torch.randn(2, 5, 256, device="cuda", dtype=torch.bfloat16)
            >>> cutegen.nn.ScaledLinear(weight)(x).shape
            torch.Size([2, 5, 64])
        """
        weight = self._weight()
        if isinstance(weight, RowMajorWeight):
            rows, dtype = checked_rows(x, weight.values.shape[2]), weight.dtype
            a = scaled_quantize(rows, dtype, scale=self.input_scale, amax_limit=self.amax_limit)
            b = self.values[0].view(dtype), self.scales.T
            y = scaled_gemm(*a, *b, bias=self.bias, out_dtype=x.dtype)
        else:  # a state from version 0.1.0
            y = marlin_gemm(checked_rows(x, weight.shape[1]), weight, bias=self.bias)
        return y.view(*x.shape[:-1], y.shape[1])


def _pack(weight: QuantizedWeight) -> RowMajorWeight:
    check_type("weight", weight)
    if not row_major.is_w8a8(weight):
        raise ArgumentError(
            f"weight is {weight}; it must be FP8 or symmetric int8, with one scale per channel or "
            "matrix. MarlinLinear takes any format"
        )
    codes = own_codes(weight).view(-1, *weight.shape[-2:])
    if weight.format == "int8":
        codes = codes.bitwise_xor_(128).view(torch.int8)
    scales = weight.scales.detach().to(torch.float32, copy=True)
    return RowMajorWeight(codes, scales.reshape(codes.shape[:2]))


def _static_scale(scale: Tensor | float) -> Tensor:
    if isinstance(scale, Tensor):
        if scale.numel() != 1 or not scale.is_floating_point():
            raise ArgumentError(
                f"input_scale is {scale.dtype} {list(scale.shape)}; it must have one float"
            )
        scale = scale.item()
    return torch.tensor(
        [host_factor("input_scale", scale, positive=True)], dtype=torch.float32, device="cpu"
    )
