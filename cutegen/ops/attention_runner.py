"""cutegen.AttentionRunner"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cutegen import _settings, archs
from cutegen._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from cutegen._numbers import as_int
from cutegen._settings import Settings
from cutegen.emitters.attention.problem import check_heads, check_page_size
from cutegen.jit import kernels
from cutegen.ops import _attention_checks as rules
from cutegen.ops import _attention_launch as launcher
from cutegen.ops import _checks as check
from cutegen.ops import _library as library
from cutegen.ops import paged, prefill
from cutegen.ops._attention_checks import AnyTensors, Options, PagedTensors, Tensors

_OPTIONS = (
    "causal", "window", "chunk", "scale", "softcap", "q_scale", "k_scale", "v_scale", "return_lse",
    "out_dtype",
)  # fmt: skip


@dataclass(frozen=True)
class Support:
    """True if the parameters are supported. Otherwise `reason` says why not."""

    reason: str = ""

    def __bool__(self) -> bool:
        return not self.reason

    def __str__(self) -> str:
        return self.reason or "supported"


class AttentionRunner:
    """`attention` or `paged_attention` with a layer's parameters fixed and checked once, at the
    least cost per call.

    Args:
        dtype: Of q.
        heads: Query heads.
        kv_heads: Heads of k and v.
        head_dim: Of q and k.
        head_dim_v: Of v. The default is head_dim.
        kv_dtype: Of k and v. The default is dtype; a paged cache may also be FP8 or int8.
        page_size: Makes k and v paged caches, and `causal` True by default.
        varlen: Whether calls give cu_seqlens. The default allows both.
        arch: The target. The default is that of `configure`, or else the GPU's.
        **options: Those of `attention` that are not tensors.
    """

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
        **options: Any,
    ) -> None:
        self._longest = options.pop("max_seqlen_q", None)
        for name, value in options.items():
            if name not in _OPTIONS or isinstance(value, Tensor):
                raise ArgumentTypeError(
                    f"{name} cannot be fixed; tensors are given to each call, and the options are "
                    f"{', '.join(_OPTIONS)}"
                )
        self._kv_dtype = dtype if kv_dtype is None else kv_dtype
        self._page_size = None if page_size is None else as_int("page_size", page_size)
        if self._page_size is None:
            check.dtype("dtype", dtype, rules.INPUTS)
            if self._kv_dtype != dtype:
                raise UnsupportedError(
                    f"kv_dtype is {kv_dtype}; without page_size it must be dtype, {dtype}"
                )
        else:
            check.dtype("dtype", dtype, check.HALVES)
            check.dtype("kv_dtype", self._kv_dtype, [dtype, *check.BYTES])
            check_page_size(self._page_size)
            options.setdefault("causal", True)
            self._longest = rules.longest(self._longest, None, sides=0)
        if varlen is not None:
            check.flag("varlen", varlen)
        sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
        sizes["head_dim_v"] = head_dim if head_dim_v is None else head_dim_v
        self._sizes = {name: as_int(name, size, minimum=1) for name, size in sizes.items()}
        check_heads(*self._sizes.values())
        self._dtype, self._varlen = dtype, varlen
        self._options: Options = rules.options(**options)._replace(arch=_target(arch))
        self._plans = library.Plans(self._plan)

    @classmethod
    def supports(cls, **fixed: Any) -> Support:
        """Whether the constructor takes these parameters. It needs no GPU and compiles nothing."""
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
    ) -> Any:
        """As the op. A scale given here multiplies the fixed one."""
        tensors: AnyTensors
        scales, more = (q_scale, k_scale, v_scale, sinks), (mask, alibi_slopes)
        if self._page_size is None:
            if page_table is not None or kv_lens is not None:
                raise ArgumentError("page_table or kv_lens is given; the runner has no page_size")
            tensors = Tensors(q, k, v, cu_seqlens_q, cu_seqlens_k, *scales, *more)
            op, extras = prefill.dispatch, []
        else:
            if page_table is None or kv_lens is None or cu_seqlens_k is not None:
                raise ArgumentError(
                    "the runner has a page_size, so it takes page_table and kv_lens, and no "
                    "cu_seqlens_k"
                )
            tensors = PagedTensors(q, k, v, cu_seqlens_q, kv_lens, *scales, page_table, *more)
            longest = self._longest if max_seqlen_q is None else max_seqlen_q
            op, extras = paged.dispatch, [rules.longest(longest, mask, sides=2)]
        if library.needs_dispatcher((q, k, v), (*tensors[3:], out)):
            check.tensors(q=q, k=k, v=v)
            self._check(tensors)
            return op(tensors, self._options, out, *extras)
        key = *extras, *[x if x is None else library.describe(x) for x in (*tensors, out)]
        plan = self._plans.get(key, q.get_device(), tensors, out, *extras)
        result = launcher.launch(plan, tensors, self._options, out)
        if out is not None:
            library.mark_written(out)
        return result if self._options.return_lse else result[0]

    def _check(self, tensors: AnyTensors) -> None:
        q, k, v = tensors[:3]
        check.dtype("q", q.dtype, [self._dtype])
        check.dtype("k", k.dtype, [self._kv_dtype])
        heads, kv_heads, dim, dim_v = self._sizes.values()
        for name, tensor, tail in (
            ("q", q, (heads, dim)), ("k", k, (kv_heads, dim)), ("v", v, (kv_heads, dim_v)),
        ):  # fmt: skip
            check.shape(name, tensor, (*tensor.shape[:-2], *tail), "of the runner's heads and dim")
        if self._page_size is not None:
            pool = *k.shape[:1], self._page_size, kv_heads, dim
            check.shape("k", k, pool, "of the runner's page_size")
        if self._varlen is not None and self._varlen != (tensors.cu_seqlens_q is not None):
            raise ArgumentError(
                f"the runner has varlen={self._varlen}, so cu_seqlens_q must "
                f"{'be' if self._varlen else 'not be'} given"
            )

    def _plan(
        self, settings: Settings, tensors: AnyTensors, out: Tensor | None, *longest: int | None
    ) -> launcher.Plan:
        self._check(tensors)
        if isinstance(tensors, PagedTensors):
            return paged.plan(settings, tensors, self._options, out, *longest)
        return prefill.plan(settings, tensors, self._options, out)


def _target(name: str | None) -> str | None:
    """Without a name, it refuses a GPU at hand that cannot run the configured target."""
    if name is None and torch.cuda.is_available():
        kernels.machine(torch.cuda.current_device(), _settings.current())
    return None if name is None else archs.get(name).name
