"""cutegen.attention"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from cutegen.emitters.attention.plan import plan_attention
from cutegen.ops import _attention_checks as rules
from cutegen.ops import _block_lists as block_lists
from cutegen.ops import _checks as check
from cutegen.ops._attention_mods import WithMods
from cutegen.ops._define import Op
from cutegen.ops.block_mask import BlockMask

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: "Unpack[rules.ContiguousKeywords]",
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    **options: "Unpack[rules.ContiguousKeywords]",
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool,
    **options: "Unpack[rules.ContiguousKeywords]",
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    chunk: int | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_size: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    mod_args: Mapping[str, Any] | None = None,
    block_mask: BlockMask | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `softmax(q @ k.T * scale) @ v` for each head, as FlashAttention's forward pass does.

    The op takes MHA, GQA and MQA, on batches of fixed or variable lengths. Causal masks, windows
    and chunks are aligned bottom-right: query `i` has position `i + kv_len - q_len`. All the masks
    that are given apply together.

    `seqused_q`, `seqused_k` and `cache_leftpad` trim the padding off each sequence, and positions
    count from what remains. The padding may hold NaN. A call with any of them, few queries and
    over 128 keys runs on the split-KV decode kernel, unless `mask` differs among heads or queries,
    or comes with `cache_leftpad`.

    Args:
        q: [batch, q_len, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`; in bfloat16,
            float16 or float8_e4m3fn. Head dims are multiples of 8 up to 512. No input is copied if
            its heads are contiguous and start on 16 bytes.
        k: [batch, kv_len, kv_heads, dim], or [kv_tokens, kv_heads, dim] with `cu_seqlens_k`; in
            q's dtype. `kv_heads` divides `heads`.
        v: The values, with k's dtype and shape, except that the head dim may differ.
        cu_seqlens_q: [batch + 1] int32 or int64: each sequence's first row of `q`, then the last
            sequence's end. Give it together with `cu_seqlens_k`.
        cu_seqlens_k: [batch + 1] int32 or int64: the sequences' bounds in `k` and `v`.
        max_seqlen_q: The longest `q_len`. The kernels find their tiles on the device and do not
            need it. It checks that `mask` covers so many queries, and a small one lets a trimmed
            variable-length batch use the decode kernel.
        causal: Hide the keys past a query's position.
        window: A sliding window `(left, right)`: a query sees so many keys on either side of its
            position. -1 leaves a side unbounded.
        chunk: A query sees only the keys in its own chunk of so many positions.
        mask: A bool tensor, True for visible, that broadcasts to [batch, heads, max_q, max_kv]. It
            is indexed within each sequence, left padding included, and what lies past its edge is
            hidden.
        scale: The softmax scale. The default is `dim ** -0.5`.
        softcap: A positive number that replaces each score `s` with `softcap * tanh(s / softcap)`.
        alibi_slopes: [heads] or [batch, heads], in bfloat16, float16 or float32. Each score loses
            `slope * distance`, after the soft cap.
        sinks: [heads] attention sinks, in bfloat16, float16 or float32: one more score in each
            row's softmax, with no value. As in `torch.softmax`, plus infinity gives NaN.
        q_scale: A factor on `q`, such as FP8's descale: a number, or a float32 tensor that
            broadcasts to [batch, kv_heads].
        k_scale: A factor on `k`, in the same forms as `q_scale`.
        v_scale: A factor on `v`, in the same forms as `q_scale`.
        return_lse: Also return each row's natural log-sum-exp, sinks included.
        out_dtype: bfloat16, float16 or float32. The default is the dtype of `out`, or else q's, or
            bfloat16 for FP8.
        out: A tensor of the output's shape, to receive it.
        block_indices: Lists of key blocks for each token and KV head, as in `paged_attention`.
        block_size: The keys in a block. Give it together with `block_indices`.
        seqused_q: [batch] int32 or int64: how many of each sequence's first queries are in use. The
            other rows keep their values in `out`, or are zero without it. Their log-sum-exp is
            -inf.
        seqused_k: [batch] int32 or int64: how many of each sequence's first keys are in use, left
            padding included. Like the other counts, it is clamped to the sequence's rows.
        cache_leftpad: [batch] int32 or int64: how many of each sequence's first keys are padding.
        score_mod: `score_mod(score, batch, head, q_pos, kv_pos)` returns a new score, as in
            FlexAttention. It is traced and compiled into the kernel. `score` has had `scale`,
            `softcap` and `alibi_slopes` applied, and `head` is the query head. `batch` is the
            sequence's index, also in a variable-length batch, and positions count within the
            sequence: query `i` has `q_pos = i + kv_len - q_len`, which may be negative.
        mask_mod: `mask_mod(batch, head, q_pos, kv_pos)` returns True for a visible key. Blocks
            that it hides are skipped, and a key that it hides from all of a sequence's queries may
            hold NaN. It excludes `mask`.
        mod_args: The tensors and numbers for the two functions' keyword-only parameters. They are
            run-time values, so new ones compile nothing. A load's indices are clamped.
        block_mask: A `mask_mod` with its arguments and its table of blocks, which
            `create_block_mask` has built for these shapes and lengths.

    Returns:
        The output, shaped like `q` with v's head dim. With `return_lse`, the result is the pair of
        that and the float32 log-sum-exp, [batch, q_len, heads] or [tokens, heads]. A row that sees
        no key is zero, and without sinks its log-sum-exp is -inf. Rows outside every sequence are
        not written.

    Raises:
        ArgumentError: A shape, dtype, device or option breaks these rules, or a function cannot be
            traced.

    Examples:
        >>> q = torch.randn(2, 64, 8, 128, device="cuda", dtype=torch.bfloat16)
        >>> k, v = torch.randn(2, 2, 64, 2, 128, device="cuda", dtype=torch.bfloat16)
        >>> cutegen.attention(q, k, v, causal=True).shape
        torch.Size([2, 64, 8, 128])

        Sequences of 100 and 28 tokens lie end to end in a variable-length batch.

        >>> q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        >>> starts = torch.tensor([0, 100, 128], device="cuda", dtype=torch.int32)
        >>> o, lse = cutegen.attention(
        ...     q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts, causal=True, return_lse=True
        ... )
        >>> o.shape, lse.shape
        (torch.Size([128, 8, 128]), torch.Size([128, 8]))

        In this padded batch, the second sequence has only 20 tokens.

        >>> q, k, v = (x.unflatten(0, (2, 64)) for x in (q, k, v))
        >>> used = torch.tensor([64, 20], device="cuda", dtype=torch.int32)
        >>> cutegen.attention(q, k, v, seqused_q=used, seqused_k=used, causal=True).shape
        torch.Size([2, 64, 8, 128])

        A `mask_mod` lets every query see a prefix, and is causal after it.

        >>> def prefix_lm(batch, head, q_pos, kv_pos, *, prefix):
        ...     return (kv_pos < prefix) | (kv_pos <= q_pos)
        >>> cutegen.attention(q, k, v, mask_mod=prefix_lm, mod_args={"prefix": 20}).shape
        torch.Size([2, 64, 8, 128])
    """
    options = rules.options(
        causal, window, chunk, scale, softcap, q_scale, k_scale, v_scale, return_lse, out_dtype
    )
    scales = check.tensors_among(q_scale, k_scale, v_scale)
    if isinstance(mask, Tensor) and mask.dim() > 1:
        rules.longest(max_seqlen_q, mask, sides=1)
    trim = seqused_q, cache_leftpad, seqused_k
    if block_indices is not None or block_size is not None:
        lists = block_lists.arguments(
            block_indices, block_size, causal, options,
            window=window, chunk=chunk, mask=mask, alibi_slopes=alibi_slopes,
            score_mod=score_mod, mask_mod=mask_mod, mod_args=mod_args, block_mask=block_mask,
        )  # fmt: skip
        results = block_lists.CONTIGUOUS_OP(
            out, q, k, v, cu_seqlens_q, cu_seqlens_k, *scales, sinks, *lists, *trim
        )
    else:
        arguments = (
            out, q, k, v, cu_seqlens_q, cu_seqlens_k, *scales, sinks, mask, alibi_slopes, *options,
            *trim, rules.longest_if_trimmed(max_seqlen_q, *trim),
        )  # fmt: skip
        if score_mod is None and mask_mod is None and mod_args is None and block_mask is None:
            results = OP(*arguments)
        else:
            results = WITH_MODS((score_mod, mask_mod, mod_args, block_mask), arguments)
    return results if return_lse else results[0]  # type: ignore[return-value]


OP = Op(
    "attention",
    "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? q_scale, "
    "Tensor? k_scale, Tensor? v_scale, Tensor? sinks, Tensor? mask, Tensor? alibi_slopes, "
    f"{rules.OPTIONS_SCHEMA}, {rules.TRIM_SCHEMA}, Tensor? seqused_k=None, "
    "SymInt? max_seqlen_q=None",
    outputs=["out", "lse"],
    check=rules.check_contiguous,
    plan=plan_attention,
    fixed=["sinks"],
    unplanned=rules.UNPLANNED,
    fp8=["q", "k", "v"],
)
WITH_MODS = WithMods(OP, "attention_traced")
