"""cutegen.AttentionRunner"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen import _settings, archs
from cutegen._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from cutegen._numbers import as_int
from cutegen.core.expr import MASK_MOD, SCORE_MOD
from cutegen.emitters.attention.problem import check_heads, check_page_size
from cutegen.jit import kernels
from cutegen.ops import _attention_checks as rules
from cutegen.ops import _caches, paged, prefill
from cutegen.ops import _checks as check
from cutegen.ops import kvcache as unpaged
from cutegen.ops._attention_checks import Options
from cutegen.ops._attention_mods import WithMods
from cutegen.ops._define import Op
from cutegen.ops._tracing import describe
from cutegen.ops.block_mask import BlockMask

_OPTIONS = (
    "causal", "window", "chunk", "scale", "softcap", "q_scale", "k_scale", "v_scale", "return_lse",
    "out_dtype",
)  # fmt: skip


@dataclass(frozen=True)
class Support:
    """The result of `AttentionRunner.supports`: true, or else false with a `reason`."""

    reason: str = ""

    def __bool__(self) -> bool:
        return not self.reason

    def __str__(self) -> str:
        return self.reason or "supported"


class _Layer(NamedTuple):
    """The dtypes and sizes that a runner requires of every call's tensors."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    page_size: int | None
    varlen: bool | None
    kvcache: bool = False  # the default lets an earlier release's pickles open

    @property
    def op(self) -> Op:
        return unpaged.OP if self.kvcache else prefill.OP if self.page_size is None else paged.OP

    @property
    def with_mods(self) -> WithMods:
        if self.kvcache:
            return unpaged.WITH_MODS
        return prefill.WITH_MODS if self.page_size is None else paged.WITH_MODS

    def check(self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None) -> None:
        check.dtype("q", q.dtype, [self.dtype])
        check.dtype("k", k.dtype, [self.kv_dtype])
        for name, tensor, tail in (
            ("q", q, (self.heads, self.head_dim)),
            ("k", k, (self.kv_heads, self.head_dim)),
            ("v", v, (self.kv_heads, self.head_dim_v)),
        ):
            reason = "it must have the runner's heads and head dim"
            check.matches(name, tensor, (*tensor.shape[:-2], *tail), reason)
        if self.page_size is not None:
            pool = *k.shape[:1], self.page_size, self.kv_heads, self.head_dim
            check.matches("k", k, pool, "the cache must have the runner's page_size")
        if self.varlen is not None and self.varlen != (cu_seqlens_q is not None):
            raise ArgumentError(
                f"the runner has varlen={self.varlen}, so cu_seqlens_q must "
                f"{'be' if self.varlen else 'not be'} given"
            )


@cache
def _checked_op(layer: _Layer) -> Callable[..., Any]:
    """Return the op with the layer's checks, which runners with the same parameters share."""
    if layer.op is prefill.OP:
        return layer.op.with_check(lambda x: layer.check(x.q, x.k, x.v, x.cu_seqlens_q))
    return layer.op.with_check(lambda x: layer.check(x.q, x.k_cache, x.v_cache, x.cu_seqlens_q))


class AttentionRunner:
    """A layer's attention op, with its parameters fixed and checked once.

    A runner gives the same bits as the op. It holds no tensors, so layers may share one.

    Args:
        dtype: The dtype of `q`: bfloat16, float16 or float8_e4m3fn.
        heads: The number of query heads.
        kv_heads: The number of KV heads, which divides `heads`.
        head_dim: The head dim of `q` and `k`, a multiple of 8 up to 512.
        head_dim_v: The head dim of `v`. The default is `head_dim`.
        kv_dtype: The dtype of `k` and `v`. The default is `dtype`. With 16-bit queries, a
            cache may also be float8_e4m3fn or int8.
        page_size: 1, 2, 4, 8 or a multiple of 16. With it the runner calls `paged_attention`, so
            `k` and `v` are paged caches and `causal` is True by default.
        varlen: True requires `cu_seqlens_q` in every call, and False forbids it. None allows both.
        arch: The target, such as "sm90". The default is that of the settings, or else the GPU's.
        kvcache: True makes the runner call `kvcache_attention`, so `k` and `v` are caches without
            pages and `causal` is True by default. It excludes `page_size`.
        **options: The op's options that are not tensors: `causal`, `window`, `chunk`, `scale`,
            `softcap`, `return_lse`, `out_dtype`, `max_seqlen_q`, `score_mod`, `mask_mod`, and
            `q_scale`, `k_scale` and `v_scale` as numbers.

    Raises:
        ArgumentError: A parameter breaks the op's rules, or an option is unknown or a tensor.
        UnsupportedError: The GPU or `arch` has no kernels, or `kv_dtype` differs from `dtype`
            without `page_size` or `kvcache`.

    Examples:
        >>> runner = cutegen.AttentionRunner(
        ...     dtype=torch.bfloat16, heads=8, kv_heads=8, head_dim=128, causal=True
        ... )
        >>> q, k, v = torch.randn(3, 1, 64, 8, 128, device="cuda", dtype=torch.bfloat16)
        >>> runner(q, k, v).shape
        torch.Size([1, 64, 8, 128])
    """

    _functions: tuple[Any, ...] = None, None  # the default lets an earlier release's pickles open

    def __init__(
        self,
        *,
        dtype: torch.dtype,
        heads: int,
        kv_heads: int,
        head_dim: int,
        head_dim_v: int | None = None,
        kv_dtype: torch.dtype | None = None,
        page_size: int | None = None,
        varlen: bool | None = None,
        arch: str | None = None,
        kvcache: bool = False,
        **options: Any,
    ) -> None:
        self._longest = options.pop("max_seqlen_q", None)
        self._functions = _pop_functions(options)
        for name, value in options.items():
            if name not in _OPTIONS or isinstance(value, Tensor):
                raise ArgumentTypeError(
                    f"{name} cannot be fixed; tensors are given to each call, and the options are "
                    f"{', '.join(_OPTIONS)}, score_mod, mask_mod"
                )
        self._kv_dtype = dtype if kv_dtype is None else kv_dtype
        self._page_size = None if page_size is None else as_int("page_size", page_size)
        check.dtype("dtype", dtype, rules.INPUTS)
        check.flag("kvcache", kvcache)
        if self._page_size is not None:
            if kvcache:
                raise ArgumentError(
                    f"page_size is {page_size}; with kvcache=True there are no pages"
                )
            check_page_size(self._page_size)
        if kvcache or self._page_size is not None:
            _caches.check_dtype_for_queries("kv_dtype", self._kv_dtype, "dtype", dtype)
            options.setdefault("causal", True)
            self._longest = rules.longest(self._longest, None, sides=0)
        elif self._kv_dtype != dtype:
            raise UnsupportedError(
                f"kv_dtype is {kv_dtype}; without page_size or kvcache it must be dtype, {dtype}"
            )
        if varlen is not None:
            check.flag("varlen", varlen)
        sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
        sizes["head_dim_v"] = head_dim if head_dim_v is None else head_dim_v
        sizes = {name: as_int(name, size, minimum=1) for name, size in sizes.items()}
        check_heads(*sizes.values())
        self._options = Options(*rules.options(**options))._replace(arch=_target(arch))
        self._layer = _Layer(
            dtype,
            self._kv_dtype,
            page_size=self._page_size,
            varlen=varlen,
            kvcache=kvcache,
            **sizes,
        )

    @classmethod
    def supports(cls, **fixed: Any) -> Support:
        """Say whether the constructor takes these parameters, with no GPU and no compiling.

        Args:
            **fixed: The constructor's arguments.

        Returns:
            An object that is true if they are supported. Otherwise it is false, and its `reason`
            is the message that the constructor would raise.

        Examples:
            >>> layer = dict(dtype=torch.bfloat16, heads=32, kv_heads=8, arch="sm90")
            >>> bool(cutegen.AttentionRunner.supports(**layer, head_dim=128))
            True
            >>> cutegen.AttentionRunner.supports(**layer, head_dim=576).reason
            'the head dim is 576; it must be a multiple of 8 up to 512'
        """
        try:
            cls(**fixed)
        except ArgumentError as refusal:
            return Support(str(refusal))
        return Support()

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        page_table: Tensor | None = None,
        kv_lens: Tensor | None = None,
        *,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_q: int | None = None,
        mask: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        q_scale: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        out: Tensor | None = None,
        seqused_q: Tensor | None = None,
        seqused_k: Tensor | None = None,
        cache_leftpad: Tensor | None = None,
        cache_seqlens: Tensor | None = None,
        cache_batch_idx: Tensor | None = None,
        mod_args: Mapping[str, Any] | None = None,
        block_mask: BlockMask | None = None,
    ) -> Any:
        """Run `attention`, `paged_attention` or `kvcache_attention` on these tensors.

        Args:
            q: [batch, q_len, heads, head_dim], or [tokens, heads, head_dim] with `cu_seqlens_q`.
            k: The keys or their cache, shaped as the op takes them.
            v: The values or their cache, shaped like `k` with `head_dim_v`.
            page_table: [batch, max_pages] int32 or int64. Only a paged runner takes it, and must.
            kv_lens: [batch] int32 or int64, the new tokens included. It goes with `page_table`.
            cu_seqlens_q: [batch + 1] int32 or int64: the sequences' bounds in `q`.
            cu_seqlens_k: [batch + 1] int32 or int64: their bounds in `k` and `v`, if not cached.
            max_seqlen_q: The longest `q_len`, in place of the fixed one.
            mask: A bool tensor, True for visible, shaped as the op takes it.
            alibi_slopes: [heads] or [batch, heads] ALiBi slopes.
            sinks: [heads] attention sinks.
            q_scale: A float32 factor on `q` that broadcasts to [batch, kv_heads]. It multiplies
                the fixed `q_scale`.
            k_scale: A factor on `k`, in the same form, that multiplies the fixed `k_scale`.
            v_scale: A factor on `v`, in the same form, that multiplies the fixed `v_scale`.
            out: A tensor of the output's shape, to receive it.
            seqused_q: [batch] int32 or int64: the queries in use.
            seqused_k: [batch] int32 or int64: the end of the keys in use, if not cached.
            cache_leftpad: [batch] int32 or int64: the keys of left padding.
            cache_seqlens: [batch] int32 or int64: the slots in use. Only a runner with
                `kvcache=True` takes it, and must.
            cache_batch_idx: [batch] int32 or int64: each request's index in such a cache.
            mod_args: The tensors and numbers for the fixed `score_mod` and `mask_mod`.
            block_mask: A `mask_mod` with its arguments and its table, from `create_block_mask`.

        Returns:
            The op's output, or the pair of that and the log-sum-exp if `return_lse` was fixed.

        Raises:
            ArgumentError: A tensor does not match the runner's parameters, or breaks the op's
                rules.

        Examples:
            >>> decode = cutegen.AttentionRunner(
            ...     dtype=torch.bfloat16, heads=8, kv_heads=2, head_dim=128, page_size=16
            ... )
            >>> q = torch.randn(1, 1, 8, 128, device="cuda", dtype=torch.bfloat16)
            >>> pool = torch.randn(2, 4, 16, 2, 128, device="cuda", dtype=torch.bfloat16)
            >>> page_table = torch.tensor([[0, 2, 3]], device="cuda", dtype=torch.int32)
            >>> kv_lens = torch.tensor([40], device="cuda", dtype=torch.int32)
            >>> decode(q, pool[0], pool[1], page_table, kv_lens).shape
            torch.Size([1, 1, 8, 128])
        """
        scales, options = (q_scale, k_scale, v_scale, sinks), self._options
        longest = self._longest if max_seqlen_q is None else max_seqlen_q
        trim, is_paged = (seqused_q, cache_leftpad), self._page_size is not None
        if not is_paged and (page_table is not None or kv_lens is not None):
            raise ArgumentError("page_table or kv_lens is given; the runner has no page_size")
        if not self._layer.kvcache and (cache_seqlens is not None or cache_batch_idx is not None):
            raise ArgumentError(
                "cache_seqlens or cache_batch_idx is given; the runner does not have kvcache=True"
            )
        if is_paged or self._layer.kvcache:
            lengths, table = (kv_lens, page_table) if is_paged else (cache_seqlens, cache_batch_idx)
            is_missing = lengths is None or (is_paged and table is None)
            if is_missing or cu_seqlens_k is not None or seqused_k is not None:
                needs = (
                    "a page_size, so page_table and kv_lens"
                    if is_paged
                    else "kvcache=True, so cache_seqlens"
                )
                raise ArgumentError(
                    f"the runner has {needs} must be given, and cu_seqlens_k and seqused_k must not"
                )
            last: tuple[Any, ...] = rules.longest(longest, mask, sides=2), *trim
            others: tuple[Any, ...] = lengths, *scales, table, mask, alibi_slopes, *options, *last
        else:
            last = *trim, seqused_k, rules.longest_if_trimmed(longest, *trim, seqused_k)
            others = cu_seqlens_k, *scales, mask, alibi_slopes, *options, *last
        arguments = out, q, k, v, cu_seqlens_q, *others
        score_mod, mask_mod = self._functions
        is_plain = (
            score_mod is None and mask_mod is None and mod_args is None and block_mask is None
        )
        # Dynamo cannot trace the making of a checked op.
        if not is_plain or torch.compiler.is_compiling():
            check.tensors(q=q, k=k, v=v)
            self._layer.check(q, k, v, cu_seqlens_q)
            mods, layer = (score_mod, mask_mod, mod_args, block_mask), self._layer
            results = layer.op(*arguments) if is_plain else layer.with_mods(mods, arguments)
        else:
            results = _checked_op(self._layer)(*arguments)
        return results if options.return_lse else results[0]


def _pop_functions(options: dict[str, Any]) -> tuple[Any, ...]:
    """Take out the score_mod and the mask_mod, and refuse one that cannot be traced."""
    functions = {hook: options.pop(hook.name, None) for hook in (SCORE_MOD, MASK_MOD)}
    for hook, function in functions.items():
        if function is not None:
            describe(function, hook)
    return tuple(functions.values())


def _target(name: str | None) -> str | None:
    """Return the named target. With no name, check that any current GPU can run the default one."""
    if name is None and torch.cuda.is_available():
        kernels.machine(torch.cuda.current_device(), _settings.current())
    return None if name is None else archs.get(name).name
