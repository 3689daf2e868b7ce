"""The plans of fused_mlp. Its weights are those of an expert layer with one expert."""

from dataclasses import dataclass
from typing import Any

from cutegen._numbers import ceil_div, round_up
from cutegen.core.dtypes import DataType
from cutegen.core.plan import NULL, Planner
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.emitters.fusion import activate
from cutegen.emitters.fusion.rows import Result
from cutegen.emitters.gemm import choose_grouped
from cutegen.emitters.gemm import plan as gemm
from cutegen.emitters.gemm.problem import GroupedProblem, GroupedVariant
from cutegen.emitters.gemm.spec import BLOCK
from cutegen.emitters.marlin import choose as choose_marlin
from cutegen.emitters.marlin import plan as marlin
from cutegen.emitters.marlin.activation_dtype import of_kernel
from cutegen.emitters.marlin.call import PackedInfo, Routing
from cutegen.emitters.marlin.problem import MarlinVariant
from cutegen.emitters.moe.call import ExpertWeight
from cutegen.emitters.quantize.plan import plan_quantize
from cutegen.emitters.quantize.scaled import plan_scaled_quantize

# The GEMM that requantizes in its epilogue has one tile of 128 x 256, so it needs many of them.
_LEAST_FUSED_WAVES = 3


def plan_marlin_mlp(
    planner: Planner,
    *,
    out: TensorInfo,
    x: TensorInfo,
    up_bias: TensorInfo | None,
    down_bias: TensorInfo | None,
    activation: str,
    activation_dtype: DataType | None,
    **parts: Any,
) -> None:
    up, down, tokens = PackedInfo.take(parts, "up_"), PackedInfo.take(parts, "down_"), x.shape[0]
    check_addressable("x", x.shape)
    if tokens == 0:
        return

    def multiply(
        x: TensorInfo, weight: PackedInfo, bias: TensorInfo | None, out: TensorInfo, **epilogue: Any
    ) -> None:
        dtype = of_kernel(weight.header.packing, activation_dtype, planner.machine)
        variant = MarlinVariant(bias=bias and bias.dtype, activation_dtype=dtype, **epilogue)
        problem = weight.problem(x.dtype, variant)
        marlin.launch(
            planner,
            planner.choose(choose_marlin.choose, marlin.with_rows, (problem,), (tokens,)),
            x,
            weight,
            Routing("dense", tokens),
            out,
            bias=bias,
            only_x_pending=weight is down,
            activation_dtype=activation_dtype,
        )

    intermediate = planner.temporary("intermediate", (tokens, down.header.k), x.dtype)
    multiply(x, up, up_bias, intermediate, activation=activation, gated=up.header.n > down.header.k)
    with marlin.writing_vectors(planner, out, (down_bias,)) as result:  # x has been read by now
        multiply(intermediate, down, down_bias, result)


@dataclass(frozen=True, eq=False)
class _Projection:
    """One GEMM of a W8A8 MLP."""

    weight: ExpertWeight
    bias: TensorInfo | None
    power_of_two: bool

    @property
    def blockwise(self) -> bool:
        return self.weight.scales is not None and self.weight.scales.rank == 3

    @property
    def operand(self) -> DataType:
        return DataType.e4m3 if self.weight.values.dtype == DataType.u8 else DataType.s8

    def room_for_input(self, planner: Planner, tokens: int) -> Result:
        """Return temporaries for the quantized input, laid out as the GEMM reads them fastest."""
        columns = self.weight.values.shape[2]
        blocks, padded = ceil_div(columns, BLOCK) if self.blockwise else 1, round_up(tokens, 4)
        codes = planner.temporary("codes", (tokens, columns), self.operand)
        scales = planner.temporary("scales", (blocks, padded), DataType.f32)
        by_token = scales.view((tokens, blocks), (1, padded))
        return Result(codes, by_token, self.blockwise, self.power_of_two, self.weight.input_scale)

    def quantize(self, planner: Planner, x: TensorInfo) -> Result:
        result = self.room_for_input(planner, x.shape[0])
        assert result.scale is not None
        tensors = {"out": result.values, "scale": result.scale, "x": x}
        if self.blockwise:
            plan_quantize(planner, **tensors, block_rows=1, power_of_two=self.power_of_two)
        else:
            plan_scaled_quantize(
                planner, **tensors, static_scale=result.static_scale,
                number=None, per_tensor=False, amax_limit=None,
            )  # fmt: skip
        return result

    def multiply(self, planner: Planner, x: Result, out: TensorInfo) -> None:
        assert self.weight.scales is not None and x.scale is not None
        b, b_scale = _only(self.weight.values.as_dtype(self.operand)), _only(self.weight.scales)
        tensors: dict[str, Any] = {"out": out, "a": x.values, "a_scale": x.scale, "b": b}
        bias = self.bias and _only(self.bias)
        if self.blockwise:
            gemm.plan_gemm(planner, **tensors, b_scale=b_scale, bias=bias, accumulate=False)
        else:
            b_scale = b_scale.view((out.shape[1], 1), (b_scale.strides[0], 0))
            gemm.plan_scaled_gemm(planner, **tensors, b_scale=b_scale, bias=bias, factor=1.0)


def _only(stack: TensorInfo) -> TensorInfo:
    """Return the only expert of a stack."""
    return stack.view(stack.shape[1:], stack.strides[1:])


def plan_w8a8_mlp(
    planner: Planner,
    *,
    out: TensorInfo,
    x: TensorInfo,
    x_scale: TensorInfo | None,
    activation: str,
    power_of_two: bool,
    **parts: Any,
) -> None:
    up, down = (
        _Projection(
            ExpertWeight(*[parts[prefix + name] for name in ExpertWeight._fields]),
            parts[f"{prefix}bias"],
            power_of_two,
        )
        for prefix in ("up_", "down_")
    )
    tokens, n = x.shape[0], up.weight.values.shape[1]
    if tokens == 0:
        return
    first = up.quantize(planner, x) if x_scale is None else Result(x, x_scale)
    second, machine = down.room_for_input(planner, tokens), planner.machine
    tiles = tokens // BLOCK * ceil_div(n, 2 * BLOCK)
    # The epilogue quantizes from fp32 and the other path from 16 bits, so their bits differ.
    is_large = not machine.batch_invariant and tiles >= _LEAST_FUSED_WAVES * machine.sm_count
    if up.blockwise and is_large:
        _multiply_and_requantize(planner, up, first, second, activation)
    else:
        projected = planner.temporary("projected", (tokens, n), out.dtype)
        up.multiply(planner, first, projected)
        activate.launch(planner, projected, second, activation)
    down.multiply(planner, second, out)


def _multiply_and_requantize(
    planner: Planner, up: _Projection, x: Result, out: Result, activation: str
) -> None:
    """Add the expert layer's gate/up GEMM. With no offsets, its one group has all rows."""
    (values, scales, _), tokens = up.weight, x.values.shape[0]
    assert scales is not None and x.scale is not None
    bias, gated = up.bias and up.bias.dtype, values.shape[1] > out.values.shape[1]
    variant = GroupedVariant("offsets", DataType.e4m3, bias, activation, gated, up.power_of_two)
    choice = planner.choose(choose_grouped.choose, _one_group, (values.shape, variant), (tokens,))
    gemm.launch_grouped(
        planner, choice, planner.with_aligned_rows(x.values), x.scale, values, scales,
        counts=NULL, out=out.values, bias=up.bias, out_scale=out.scale,
    )  # fmt: skip


def _one_group(shape: tuple[int, ...], variant: GroupedVariant, tokens: int) -> GroupedProblem:
    return GroupedProblem(1, tokens, tokens, shape[1], shape[2], variant)
