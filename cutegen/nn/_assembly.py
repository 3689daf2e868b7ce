"""From quantized matrices to one rank's layers, as `cutegen build --model` expects them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen.core.dtypes import DataType
from cutegen.model.layers import Weight, experts_are_blockwise, w4a8_dtype, w8a8_dtype
from cutegen.model.schemes import PLAIN, Scheme
from cutegen.nn._layers import BlockwiseLinear, MarlinLinear
from cutegen.nn._scaled_linear import ScaledLinear
from cutegen.ops._checks import TYPES_8_BIT
from cutegen.quant import PackedExperts, QuantizedWeight, pack_experts, row_major
from cutegen.quant.quantize import quantize_part
from cutegen.quant.row_major import RowMajorWeight
from cutegen.quant.stacks import stack

Linear = MarlinLinear | BlockwiseLinear | ScaledLinear
_TORCH_DTYPES: dict[DataType | None, torch.dtype] = {x: dtype for dtype, x in TYPES_8_BIT.items()}


class Matrix(NamedTuple):
    """A quantized weight with its bias. Both may have a leading expert dimension."""

    weight: QuantizedWeight
    bias: Tensor | None
    scheme: Scheme

    def shard(self, dim: int, part: range) -> "Matrix":
        """Return a part. The results of column shards are added, so only the first has the bias."""
        if len(part) == self.weight.shape[dim]:
            return self
        weight, bias = self.weight.shard(dim, part.start, part.stop), self.bias
        if bias is not None and dim == -1:
            bias = torch.zeros_like(bias) if part.start else bias
        elif bias is not None:
            bias = bias.narrow(dim % len(weight.shape), part.start, len(part))
        return Matrix(weight, bias, self.scheme)

    def weight_only(self) -> "Matrix":
        """Return the matrix with a scheme that leaves its input in 16 bits."""
        return self._replace(scheme=replace(self.scheme, blocks=False, activation_dtype=None))


class FloatMatrix(NamedTuple):
    """A stack of experts' weights in 16 bits, with their biases."""

    weight: Tensor
    bias: Tensor | None
    scheme: Scheme = PLAIN


AnyMatrix = Matrix | FloatMatrix


class ExpertMatrices(NamedTuple):
    """One rank's experts, stacked."""

    gate: AnyMatrix | None
    up: AnyMatrix
    down: AnyMatrix
    total: int  # the global expert count
    layers: tuple[list[str], list[str]]  # the names of the stored gate/up and down layers

    def packed(self, input_scales: tuple[float, float] | None = None) -> PackedExperts:
        gate, up, down = self.gate, self.up, self.down
        if isinstance(down, FloatMatrix) and down.weight.shape[2] % row_major.PADDING == 0:
            return _adopting_down([x for x in (gate, up) if isinstance(x, FloatMatrix)], down)
        return experts(gate, up, down, input_scales)

    def weight_only(self) -> "ExpertMatrices":
        gate, up, down = (
            x.weight_only() if isinstance(x, Matrix) else x for x in (self.gate, self.up, self.down)
        )
        assert up is not None and down is not None
        return self._replace(gate=gate, up=up, down=down)

    @property
    def power_of_two(self) -> bool:
        """Whether activations are quantized, and with scales that are powers of two."""
        up, down = self.up, self.down
        blockwise = experts_are_blockwise(up.scheme, down.scheme, up.weight.shape[-1])
        return blockwise and up.scheme.power_of_two

    @property
    def amax_limit(self) -> float | None:
        """The most that a token's scale covers, if the layer runs as W8A8."""
        up, down = self.up.scheme, self.down.scheme
        return up.amax_limit if w8a8_dtype(up, down) else None

    @property
    def activation_dtype(self) -> torch.dtype | None:
        return activation_dtype(self.up.scheme, self.down.scheme)


def _adopting_down(gate_up: Sequence[FloatMatrix], down: FloatMatrix) -> PackedExperts:
    """Pack a loader's 16-bit experts. Down is already packed, and a copy would double the peak."""
    *gate, up, outline = (x.weight.to("meta") for x in (*gate_up, down))
    pack_experts(gate[0] if gate else None, up, outline)  # This checks the shapes and dtypes.
    values, bias = row_major.stacked_rows([x.weight for x in gate_up]), None
    if any(x.bias is not None for x in gate_up):
        zeros = values.new_zeros(up.shape[:2], dtype=torch.float32)
        bias = row_major.stacked_rows([zeros if x.bias is None else x.bias for x in gate_up])
    return PackedExperts(RowMajorWeight(values), RowMajorWeight(down.weight), bias, down.bias)


def activation_dtype(*schemes: Scheme) -> torch.dtype | None:
    """Return the `activation_dtype` of layers whose checkpoint asks for W4A8."""
    return _TORCH_DTYPES.get(w4a8_dtype(*schemes))


def quantized(
    values: Tensor, bias: Tensor | None, scheme: Scheme, amax: float | None = None
) -> Matrix:
    """Quantize a matrix, or a part of one whose largest magnitude is `amax`."""
    weight = quantize_part(values, scheme.format, scheme.group, scheme.zero_point, amax)
    return Matrix(weight, bias, scheme)


def stacked(matrices: Sequence[AnyMatrix]) -> AnyMatrix:
    weights, biases, schemes = zip(*matrices, strict=True)
    bias = None if biases[0] is None else torch.stack(biases)
    if schemes[0] == PLAIN:
        return FloatMatrix(torch.stack(weights), bias)
    return Matrix(stack(weights), bias, schemes[0])


def linear(matrix: Matrix, rows: range, columns: range, input_scale: float | None = None) -> Linear:
    """Return the layer for these rows and columns, which the matrix has or already is."""
    shard = Weight.of(matrix.scheme, rows, columns, matrix.weight.shape[-1])
    weight, bias, scheme = matrix.shard(-2, rows).shard(-1, columns)
    if shard.blockwise:
        return BlockwiseLinear(weight, bias, power_of_two=scheme.power_of_two)
    if shard.w8a8_dtype:
        return ScaledLinear(weight, bias, input_scale=input_scale, amax_limit=scheme.amax_limit)
    return MarlinLinear(weight, bias, activation_dtype=activation_dtype(scheme))


def experts(
    gate: AnyMatrix | None,
    up: AnyMatrix,
    down: AnyMatrix,
    input_scales: tuple[float, float] | None = None,
) -> PackedExperts:
    """Pack a layer's experts. `input_scales` are the static ones of a W8A8 layer."""
    options: dict[str, Any] = {}
    if experts_are_blockwise(up.scheme, down.scheme, up.weight.shape[-1]):
        options = {"activation_dtype": torch.float8_e4m3fn}
    elif dtype := _TORCH_DTYPES.get(w8a8_dtype(up.scheme, down.scheme)):
        options = {"activation_dtype": dtype, "activation_scales": input_scales or "token"}
    return pack_experts(
        gate.weight if gate else None, up.weight, down.weight,
        gate_bias=gate.bias if gate else None, up_bias=up.bias, down_bias=down.bias, **options,
    )  # fmt: skip
