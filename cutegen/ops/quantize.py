"""cutegen.quantize_fp8"""

from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._tensor_checks import dense
from cutegen.core.tensors import dense_strides
from cutegen.emitters.quantize.blockwise import BLOCK_COLUMNS, BLOCK_ROWS
from cutegen.emitters.quantize.plan import plan_quantize
from cutegen.ops import _checks as check
from cutegen.ops._checks import E4M3, FLOATS
from cutegen.ops._define import Op
from cutegen.ops._signature import Output, Outputs

_BLOCKS = [(rows, BLOCK_COLUMNS) for rows in BLOCK_ROWS]
_SCALE_LAYOUTS = ("row_major", "column_major")


def quantize_fp8(
    x: Tensor,
    *,
    block: tuple[int, int] = (1, 128),
    power_of_two: bool = False,
    scale_layout: str | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize to float8_e4m3fn with one float32 scale per block, so that `x` is about `q * scale`.

    A block's scale is `max(amax, 1e-4) / 448`, where `amax` is its largest magnitude, and `q` is
    `x / scale` rounded to e4m3. A NaN stays a NaN, and leaves the rest of its block alone.

    Args:
        x: [..., M, K] bfloat16, float16 or float32, of any size and strides.
        block: (1, 128) for activations, or (128, 128) for weights.
        power_of_two: Round each scale up to a power of two, as DeepGEMM's `use_ue8m0` does.
        scale_layout: "row_major" for contiguous scales, or "column_major" for DeepGEMM's strides,
            with M contiguous and each column padded to 16 bytes. None leaves the choice to cutegen.
        out: A float8_e4m3fn tensor with the shape of `x`, to receive `q`.

    Returns:
        `q`, shaped like `x`, and the float32 scales, [..., ceil(M / block[0]), ceil(K / 128)].

    Raises:
        ArgumentError: `block` or `scale_layout` is none of these, or a shape, dtype or device
            breaks these rules.

    Examples:
        >>> q, scale = cutegen.quantize_fp8(torch.randn(16, 512, device="cuda"))
        >>> q.dtype, scale.shape
        (torch.float8_e4m3fn, torch.Size([16, 4]))
    """
    if not isinstance(block, (tuple, list)) or tuple(block) not in _BLOCKS:
        raise ArgumentError(f"block is {block!r}; it must be (1, 128) or (128, 128)")
    if scale_layout is not None and scale_layout not in _SCALE_LAYOUTS:
        raise ArgumentError(
            f"scale_layout is {scale_layout!r}; it must be 'row_major', 'column_major' or None"
        )
    check.flag("power_of_two", power_of_two)
    dense("x", x)
    # blockwise_gemm reads the activations' scales fastest when they are column-major.
    column_major = (
        scale_layout == "column_major" if scale_layout else block[0] == 1 and x.dim() == 2
    )
    return cast("tuple[Tensor, Tensor]", _OP(out, x, int(block[0]), power_of_two, column_major))


def _check(call: Any) -> Outputs:
    x, block_rows = call.x, call.block_rows
    check.dtype("x", x.dtype, FLOATS)
    if x.dim() < 2:
        raise ArgumentError(f"x has shape {list(x.shape)}; it must be [..., M, K]")
    if block_rows not in BLOCK_ROWS:
        raise ArgumentError(f"block_rows is {block_rows}; it must be 1 or 128")
    if call.out is not None:
        check.dtype("out", call.out.dtype, [E4M3])
        check.matches("out", call.out, x.shape, "out must match x")
    *batch, rows, columns = x.shape
    rows = (rows + block_rows - 1) // block_rows
    columns = (columns + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    strides = None
    if call.column_major:  # each column is padded to 16 bytes
        *outer, column_stride, _ = dense_strides((*batch, columns, (rows + 3) // 4 * 4))
        strides = *outer, 1, column_stride
    scale = Output((*batch, rows, columns), torch.float32, strides)
    return {"out": Output(tuple(x.shape), E4M3), "scale": scale}


_OP = Op(
    "quantize_fp8",
    "Tensor x, int block_rows, bool power_of_two, bool column_major",
    outputs=["out", "scale"],
    check=_check,
    plan=plan_quantize,
    fixed=["block_rows"],
    unplanned=["column_major"],
    fp8=["out"],
)
