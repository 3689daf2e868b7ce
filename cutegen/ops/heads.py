"""cutegen.project_heads"""

from typing import Any, cast

from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.emitters.fusion.heads import DEPTHS, plan_heads
from cutegen.emitters.fusion.rows import RUN
from cutegen.ops import _checks as check
from cutegen.ops import _rows as rows
from cutegen.ops._checks import TYPES_16_BIT
from cutegen.ops._define import Op
from cutegen.ops._signature import Output, Outputs


def project_heads(x: Tensor, weight: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiply each head by its own weight: `x[:, h] @ weight[h].T`, with the heads side by side.

    These are the two GEMMs around `latent_attention` in MLA's absorbed form. The kernel is made for
    decoding batches; from about a hundred tokens on, `torch.bmm` is faster.

    Args:
        x: [tokens, heads, K] in bfloat16 or float16. K is a multiple of 8, up to 512.
        weight: [heads, N, K] in the dtype of `x`, with N a multiple of 8.
        out: [tokens, heads * N], to receive the result.

    Returns:
        The [tokens, heads * N] result.

    Raises:
        ArgumentError: A shape, dtype or device breaks these rules.

    Examples:
        >>> x = torch.randn(5, 16, 512, device="cuda", dtype=torch.bfloat16)
        >>> cutegen.project_heads(x, x.new_ones(16, 128, 512)).shape
        torch.Size([5, 2048])
    """
    return cast(Tensor, _OP(out, x, weight)[0])


def _check(call: Any) -> Outputs:
    x, weight = call.x, call.weight
    check.dtype("x", x.dtype, TYPES_16_BIT)
    check.dtype("weight", weight.dtype, [x.dtype])
    if weight.dim() != 3 or weight.numel() == 0 or weight.shape[1] % RUN:
        raise ArgumentError(
            f"weight has shape {list(weight.shape)}; it must be [heads, N, K] and not empty, with "
            f"N a multiple of {RUN}"
        )
    rows.check_columns("weight", weight, DEPTHS[-1])
    heads, n, k = weight.shape
    check.shape("x", x, (x.shape[0] if x.dim() else 1, heads, k), "[tokens, heads, K]")
    check.output(call.out, x, (x.shape[0], heads * n), "[tokens, heads * N]")
    return {"out": Output((x.shape[0], heads * n), x.dtype)}


_OP = Op(
    "project_heads",
    "Tensor x, Tensor weight",
    outputs=["out"],
    check=_check,
    plan=plan_heads,
    fixed=["weight"],
)
