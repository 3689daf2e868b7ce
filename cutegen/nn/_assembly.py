"""From quantized matrices to one rank's layers, as `cutegen build --model` expects them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cutegen.model.layers import Weight, experts_are_blockwise, w4a8_dtype
from cutegen.model.schemes import Scheme
from cutegen.nn._layers import BlockwiseLinear, MarlinLinear
from cutegen.nn._scaled_linear import ScaledLinear
from cutegen.ops._checks import TYPES_8_BIT
from cutegen.quant import PackedExperts, QuantizedWeight, pack_experts, quantize_weight
from cutegen.quant.stacks import stack

Linear = MarlinLinear | BlockwiseLinear | ScaledLinear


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


class ExpertMatrices(NamedTuple):
    """One rank's experts, stacked."""

    gate: Matrix | None
    up: Matrix
    down: Matrix
    total: int  # the global expert count

    def packed(self, intermediate: range) -> PackedExperts:
        return experts(self.gate, self.up, self.down, intermediate)

    @property
    def power_of_two(self) -> bool:
        """Whether activations are quantized, and with scales that are powers of two."""
        up, down = self.up, self.down
        blockwise = experts_are_blockwise(up.scheme, down.scheme, up.weight.shape[-1])
        return blockwise and up.scheme.power_of_two

    @property
    def activation_dtype(self) -> torch.dtype | None:
        return activation_dtype(self.up.scheme, self.down.scheme)


def activation_dtype(*schemes: Scheme) -> torch.dtype | None:
    """Return the `activation_dtype` of layers whose checkpoint asks for W4A8."""
    return next((dtype for dtype, own in TYPES_8_BIT.items() if own == w4a8_dtype(*schemes)), None)


def quantized(values: Tensor, bias: Tensor | None, scheme: Scheme) -> Matrix:
    weight = quantize_weight(
        values, scheme.format, group_size=scheme.group, zero_point=scheme.zero_point
    )
    return Matrix(weight, bias, scheme)


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    weights, biases, schemes = zip(*matrices, strict=True)
    return Matrix(stack(weights), None if biases[0] is None else torch.stack(biases), schemes[0])


def linear(matrix: Matrix, rows: range, columns: range, input_scale: float | None = None) -> Linear:
    """Return the layer for these rows and columns, which the matrix has or already is."""
    shard = Weight.of(matrix.scheme, rows, columns, matrix.weight.shape[-1])
    weight, bias, scheme = matrix.shard(-2, rows).shard(-1, columns)
    if shard.blockwise:
        return BlockwiseLinear(weight, bias, power_of_two=scheme.power_of_two)
    if shard.w8a8_dtype:
        return ScaledLinear(weight, bias, input_scale=input_scale, amax_limit=scheme.amax_limit)
    return MarlinLinear(weight, bias, activation_dtype=activation_dtype(scheme))


def experts(gate: Matrix | None, up: Matrix, down: Matrix, intermediate: range) -> PackedExperts:
    gate = gate.shard(-2, intermediate) if gate else None
    up, down = up.shard(-2, intermediate), down.shard(-1, intermediate)
    blockwise = experts_are_blockwise(up.scheme, down.scheme, up.weight.shape[-1])
    return pack_experts(
        gate.weight if gate else None, up.weight, down.weight,
        gate_bias=gate.bias if gate else None, up_bias=up.bias, down_bias=down.bias,
        activation_dtype=torch.float8_e4m3fn if blockwise else None,
    )  # fmt: skip
