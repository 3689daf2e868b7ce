"""cutegen.fused_mlp"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.emitters.fusion.mlp import plan_marlin_mlp, plan_w8a8_mlp
from cutegen.emitters.fusion.rows import MOST_COLUMNS
from cutegen.emitters.moe.call import ExpertWeight
from cutegen.ops import _checks as check
from cutegen.ops import _expert_weights as weights
from cutegen.ops import _routes as routes
from cutegen.ops._checks import TYPES_8_BIT
from cutegen.ops._define import Op
from cutegen.ops._signature import Outputs
from cutegen.ops.marlin import ACTIVATION_SCHEMA, WEIGHT_SCHEMA, weight_names
from cutegen.ops.moe import check_power_of_two
from cutegen.quant.blockwise import BlockwiseWeight
from cutegen.quant.packed import PackedExperts, PackedWeight

_SCHEMA = "Tensor? up_bias, Tensor? down_bias, str activation"
_BIASES = ("up_bias", "down_bias")


def fused_mlp(
    x: Tensor,
    mlp: PackedExperts,
    *,
    activation: str = "silu",
    activation_dtype: torch.dtype | None = None,
    power_of_two: bool = False,
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Run a dense MLP on quantized weights: `down(activation(gate(x)) * up(x))`.

    On Marlin's weights the activation is in the gate/up GEMM's epilogue. With FP8 block scales and
    many tokens, that epilogue also quantizes the down GEMM's input. In other W8A8 calls, one kernel
    between the GEMMs does both.

    Args:
        x: [tokens, hidden] bfloat16 or float16, or with `x_scale` the weights' 8-bit dtype.
        mlp: One quantized expert from `pack_experts`, which also takes [I, H] and [H, I] weights.
            For W8A8, `hidden` is a multiple of 16. With a scale per token, I is at most 32,768.
        activation: Any name that `fused_moe` takes.
        activation_dtype: The dtype to quantize both GEMMs' inputs to, as in `fused_moe`.
        power_of_two: Round the activations' block scales up to powers of two.
        x_scale: The float32 scales of an `x` that is quantized already, as in `fused_moe`.
        out_dtype: bfloat16 or float16 for a quantized `x`. It defaults to that of `out`, and then
            to bfloat16.
        out: [tokens, hidden], to receive the result. It may be a 16-bit `x`.

    Returns:
        The [tokens, hidden] result, in the dtype of a 16-bit `x`. It is `out` if that is given.

    Raises:
        ArgumentError: `mlp` is not one quantized expert, an option does not suit it, or a shape,
            dtype or device breaks these rules.

    Examples:
        >>> sizes = (256, 512), (256, 512), (512, 256)
        >>> parts = [cutegen.quantize_weight(torch.randn(x, device="cuda"), "int4") for x in sizes]
        >>> mlp = cutegen.pack_experts(*parts)
        >>> cutegen.fused_mlp(torch.randn(5, 512, device="cuda").bfloat16(), mlp).shape
        torch.Size([5, 512])
    """
    check.instance("mlp", mlp, PackedExperts, "pack_experts")
    check_power_of_two(power_of_two, mlp)
    routes.check_activation(activation)
    common = mlp._up_bias, mlp._down_bias, activation
    quantized = weights.quantized_input(mlp, x, x_scale, out_dtype)
    tensors = weights.tensors_of(mlp, activation_dtype)
    if isinstance(mlp._up, PackedWeight):
        return cast(Tensor, _MARLIN(out, x, *tensors, *common, activation_dtype)[0])
    if isinstance(mlp._up, BlockwiseWeight):  # block scales have no static input scale
        tensors = *tensors[:2], None, *tensors[2:], None
    return cast(Tensor, _W8A8(out, x, *tensors, *common, power_of_two, *quantized)[0])


def _w8a8_sizes(call: Any) -> weights.Sizes:
    if call.up_scales is not None and call.down_scales is not None and call.up_scales.dim() == 3:
        if call.up_input_scale is not None or call.down_input_scale is not None:
            raise ArgumentError("mlp has a static input scale, which block scales exclude")
        return weights.blockwise_sizes(call, "values")
    sizes, intermediate_size = weights.row_major_sizes(call), call.down_values.shape[-1]
    if sizes.operand not in TYPES_8_BIT:
        raise ArgumentError(f"mlp is {sizes.operand}; it must be quantized")
    if call.power_of_two:
        raise ArgumentError("power_of_two is True, which needs weights with block scales")
    if sizes.hidden % 16 or intermediate_size > MOST_COLUMNS:
        raise ArgumentError(
            f"mlp has H = {sizes.hidden} and I = {intermediate_size}; with a scale for each token, "
            f"H must be a multiple of 16 and I at most {MOST_COLUMNS}"
        )
    return sizes


def _check(sizes_of: Callable[[Any], weights.Sizes], call: Any) -> Outputs:
    sizes = sizes_of(call)
    if sizes.experts != 1:
        raise ArgumentError(f"mlp has {sizes.experts} experts; it must have one")
    routes.check_bias("up_bias", call.up_bias, (1, sizes.n))
    routes.check_bias("down_bias", call.down_bias, (1, sizes.hidden))
    routes.check_activation(call.activation)
    routes.check_gate(call.activation, sizes.gated)
    return weights.check_tokens(call, sizes)


_MARLIN = Op(
    "fused_mlp",
    f"Tensor x, {WEIGHT_SCHEMA.format('up_')}, {WEIGHT_SCHEMA.format('down_')}, {_SCHEMA}, "
    + ACTIVATION_SCHEMA,
    outputs=["out"],
    check=partial(_check, weights.marlin_sizes),
    plan=plan_marlin_mlp,
    fixed=[*weight_names("up_"), *weight_names("down_"), *_BIASES],
)
_W8A8 = Op(
    "fused_mlp_w8a8",
    "Tensor x, Tensor up_values, Tensor? up_scales, Tensor? up_input_scale, Tensor down_values, "
    f"Tensor? down_scales, Tensor? down_input_scale, {_SCHEMA}, bool power_of_two, "
    + weights.QUANTIZED_INPUT,
    outputs=["out"],
    check=partial(_check, _w8a8_sizes),
    plan=plan_w8a8_mlp,
    fixed=[*(f"{x}_{name}" for x in ("up", "down") for name in ExpertWeight._fields), *_BIASES],
    unplanned=["out_dtype"],
    fp8=["x"],
)
