"""cutegen.append_latent and cutegen.gather_latent"""

from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.emitters.latent.copies import CopySpec
from cutegen.emitters.latent.plan import plan_append_latent, plan_gather_latent
from cutegen.emitters.latent.records import Record
from cutegen.ops import _checks as check
from cutegen.ops import _latent_checks as rules
from cutegen.ops._checks import INDICES, TYPES_16_BIT
from cutegen.ops._define import Op
from cutegen.ops._signature import Output, Outputs

CACHE_SCHEMA = "Tensor slots, Tensor? kv_scale, float kv_factor, str? cache_format"


def append_latent(
    latent: Tensor,
    rope: Tensor | None,
    cache: Tensor,
    slots: Tensor,
    *,
    cache_format: str | None = None,
    kv_scale: float | Tensor | None = None,
) -> None:
    """Write new tokens' keys into a paged latent (MLA) cache, in the layouts that vLLM uses.

    A key is its latent columns followed by its RoPE columns. The cache is written in place. FP8
    is rounded to nearest and saturates, and a packed format gives each group of columns the least
    power-of-two scale that holds it.

    | `cache_format` | `dim` | Bytes | Record |
    |---|---|---|---|
    | None | 576, 512, 320 | | The key divided by `kv_scale`, in the cache's dtype. |
    | "deepseek_v32" | 576 | 656 | 512 e4m3 codes, 4 float32 scales, 64 bfloat16 columns. |
    | "deepseek_v4" | 512 | 584 | 448 e4m3 codes, 64 bfloat16 columns; 7 UE8M0 scales and a zero. |
    | "deepseek_v41" | 512 | 528 | 512 e4m3 codes, 16 UE8M0 scales. |

    A "deepseek_v4" page holds all its tokens' 576 bytes of data and then all their 8 bytes of
    scales, so the rows of that cache are not tokens.

    Args:
        latent: [tokens, columns], with a multiple of 8 columns. The dtype is that of a 16-bit
            cache, bfloat16 or float16 for a plain FP8 cache, and bfloat16 with a `cache_format`.
        rope: [tokens, dim - columns] in latent's dtype, or None if `latent` is the whole key.
        cache: [pages, page_size, dim] in bfloat16, float16 or float8_e4m3fn. With a `cache_format`
            it is uint8, and its last dimension is that format's bytes. Any page size and any
            strides will do that keep each record contiguous and on a multiple of 16 bytes.
        slots: [tokens] int32 or int64: `page * page_size + offset` for each token. A token whose
            slot is -1, or otherwise outside the cache, is skipped. No two tokens may share a slot.
        cache_format: One of the formats above.
        kv_scale: The divisor of a plain cache: a positive number, or a float32 tensor of one
            element. Give the same one to the ops that read the cache.

    Raises:
        ArgumentError: A shape, dtype, device or scale breaks these rules, or the cache is not
            aligned.

    Examples:
        >>> keys = torch.randn(3, 576, device="cuda", dtype=torch.bfloat16)
        >>> latent, rope = keys.split([512, 64], dim=1)
        >>> cache = torch.zeros(4, 64, 656, device="cuda", dtype=torch.uint8)
        >>> slots = torch.tensor([128, 129, -1], device="cuda")  # Page 2 gets the first two tokens.
        >>> cutegen.append_latent(latent, rope, cache, slots, cache_format="deepseek_v32")
    """
    _APPEND(cache, latent, rope, slots, *cache_options(kv_scale, cache_format))


def gather_latent(
    cache: Tensor,
    slots: Tensor,
    *,
    cache_format: str | None = None,
    kv_scale: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Read keys from a paged latent (MLA) cache, dequantized to 16 bits.

    Args:
        cache: [pages, page_size, width], as in `append_latent`.
        slots: int32 or int64 slots of any shape, each `page * page_size + offset`. A slot of -1,
            or otherwise outside the cache, gives zeros.
        cache_format: The cache's format, as in `append_latent`.
        kv_scale: A factor on a plain cache: a positive number, or a float32 tensor of one element.
        out_dtype: The default is the dtype of `out`, or else that of a 16-bit cache, or bfloat16.
            Only a plain FP8 cache has a choice, between bfloat16 and float16.
        out: A tensor of the result's shape, to receive it.

    Returns:
        The keys, shaped like `slots` with a last dimension of `dim`.

    Raises:
        ArgumentError: A shape, dtype, device or scale breaks these rules, or the cache is not
            aligned.

    Examples:
        >>> cache = torch.zeros(4, 64, 584, device="cuda", dtype=torch.uint8)
        >>> slots = torch.tensor([128, 129, -1], device="cuda")
        >>> cutegen.gather_latent(cache, slots, cache_format="deepseek_v4").shape
        torch.Size([3, 512])
    """
    if out_dtype is not None:
        check.dtype("out_dtype", out_dtype, TYPES_16_BIT)
    options = cache_options(kv_scale, cache_format)
    return cast("Tensor", _GATHER(out, cache, slots, *options, out_dtype)[0])


def cache_options(kv_scale: Any, cache_format: Any) -> tuple[Any, ...]:
    factor = check.factor("kv_scale", kv_scale, positive=True)
    return *check.tensors_among(kv_scale), factor, rules.format_name(cache_format)


def check_cache(call: Any) -> Record:
    check.dtype("slots", call.slots.dtype, INDICES)
    if (scale := call.kv_scale) is not None:
        check.dtype("kv_scale", scale.dtype, [torch.float32])
        check.broadcasts("kv_scale", scale, (1, 1), "one element")
    return rules.check_cache(call)


def _check_append(call: Any) -> Outputs:
    latent, rope, record = call.latent, call.rope, check_cache(call)
    check.matrix("latent", latent, rules.torch_types(record.float_dtypes), "[tokens, columns]")
    tokens, columns = latent.shape
    reason = f"latent and rope together hold the key's {record.dim} columns"
    if rope is None:
        check.matches("latent", latent, (tokens, record.dim), reason)
    elif columns % CopySpec.vector or not 0 < columns <= record.dim:
        raise ArgumentError(
            f"latent has shape {list(latent.shape)}; its columns must be a positive multiple of "
            f"{CopySpec.vector}, up to the key's {record.dim}"
        )
    else:
        check.dtype("rope", rope.dtype, [latent.dtype])
        check.matches("rope", rope, (tokens, record.dim - columns), reason)
    check.matches("slots", call.slots, (tokens,), "each token of latent has one slot")
    return {}


def _check_gather(call: Any) -> Outputs:
    out, record = call.out, check_cache(call)
    allowed, shape = rules.torch_types(record.float_dtypes), (*call.slots.shape, record.dim)
    check.dtype("out_dtype", dtype := call.out_dtype or allowed[0], allowed)
    if out is not None:
        check.matches("out", out, shape, "each slot gives one key")
        check.dtype("out", dtype := out.dtype, allowed)
        check.agrees(call.out_dtype, out)
    return {"out": Output(shape, dtype)}


_APPEND = Op(
    "append_latent",
    f"Tensor(a!) cache, Tensor latent, Tensor? rope, {CACHE_SCHEMA}",
    outputs=[],
    check=_check_append,
    plan=plan_append_latent,
    fixed=["cache", "kv_scale"],
    fp8=["cache"],
    packed={"cache": "cache_format"},
)
_GATHER = Op(
    "gather_latent",
    f"Tensor cache, {CACHE_SCHEMA}, ScalarType? out_dtype",
    outputs=["out"],
    check=_check_gather,
    plan=plan_gather_latent,
    fixed=["cache", "kv_scale"],
    unplanned=["out_dtype"],
    fp8=["cache"],
    packed={"cache": "cache_format"},
)
