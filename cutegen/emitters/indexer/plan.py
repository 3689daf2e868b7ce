"""The plans of the indexer's ops."""

import math
from dataclasses import dataclass, replace
from typing import Any

from cutegen._errors import ArgumentError
from cutegen._numbers import INT32_MAX, ceil_div
from cutegen.core.dtypes import DataType
from cutegen.core.plan import NULL, Planner
from cutegen.core.symbolic import minimum
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.emitters.indexer.append import AppendKeysSpec
from cutegen.emitters.indexer.logits import STAGE_KEYS, logits_spec
from cutegen.emitters.indexer.selection import Selector, Workspace, even_chunks, plain_rows, written

MOST_KEYS = 1 << 30  # so that a key's index and a few tiles more fit in int32
SCALE_BYTES = 4
WORKSPACE_BYTES = 256 << 20
_LAUNCH_STEPS = 1 << 30  # the scheduler adds up a launch's steps in int32


def cache_planes(name: str, cache: TensorInfo) -> tuple[TensorInfo, TensorInfo]:
    """Return a paged cache's codes [pages, page_size, dim] and scales [pages, page_size]."""
    pages, page_size, width = cache.shape
    page_stride, dim = cache.strides[0] * (pages > 1), width - SCALE_BYTES
    if cache.strides[1:] != (width, 1) or page_stride % 16 or not cache.is_aligned():
        raise ArgumentError(
            f"{name} has strides {list(cache.strides)} and starts at {cache.address:#x}; each page "
            "must be contiguous and start on a multiple of 16 bytes"
        )
    if pages * page_size > INT32_MAX:
        raise ArgumentError(f"{name} has {pages * page_size} slots; it must have fewer than 2^31")
    codes = cache.as_dtype(DataType.e4m3).view((pages, page_size, dim), (page_stride, dim, 1))
    scales = replace(
        cache.view((pages, page_size), (page_stride // SCALE_BYTES, 1)),
        dtype=DataType.f32,
        offset=page_size * dim // SCALE_BYTES,
    )
    return codes, scales


@dataclass(frozen=True, kw_only=True, eq=False)
class KeysCall:
    """The inputs of an op that scores keys: the queries, and the keys that each token sees."""

    q: TensorInfo
    weights: TensorInfo | None = None
    keys: TensorInfo
    ends: TensorInfo
    key_scales: TensorInfo | None = None
    starts: TensorInfo | None = None
    page_table: TensorInfo | None
    cu_seqlens_q: TensorInfo | None

    @property
    def key_count(self) -> int:
        """The keys that a token can reach."""
        if self.page_table is None:
            return self.keys.shape[0]
        return self.page_table.shape[1] * self.keys.shape[1]

    @property
    def is_empty(self) -> bool:
        has_no_table = self.page_table is not None and self.page_table.numel == 0
        return self.q.shape[0] == 0 or self.keys.shape[0] == 0 or has_no_table

    @property
    def launch_tokens(self) -> int:
        """The most tokens of one launch."""
        return _LAUNCH_STEPS // (self.key_count // STAGE_KEYS + 2)

    def aligned_keys(self) -> TensorInfo:
        if not self.keys.has_aligned_rows():
            raise ArgumentError(
                f"keys has strides {list(self.keys.strides)} and starts at {self.keys.address:#x}; "
                "each key must be contiguous and start on a multiple of 16 bytes"
            )
        return self.keys

    def planes(self) -> tuple[TensorInfo, TensorInfo]:
        """Return the keys' codes and scales. Contiguous keys are one page."""
        if self.key_scales is None:
            return cache_planes("keys", self.keys)
        return self.aligned_keys().unsqueezed(3), self.key_scales.unsqueezed(2)

    def token_keys(self, max_keys: int) -> dict[str, Any]:
        pages, page_size, _ = self.keys.unsqueezed(3).shape
        return {
            "starts": self.starts or NULL,
            "ends": self.ends,
            "cu_seqlens_q": self.cu_seqlens_q or NULL,
            "page_table": self.page_table or NULL,
            "requests": 0 if self.page_table is None else self.page_table.shape[0],
            "key_count": self.key_count,
            "max_keys": max_keys,
            "pages": pages,
            "page_size": page_size,
        }


class _Scorer:
    """Launches the logits kernel on ranges of a call's tokens."""

    def __init__(self, planner: Planner, call: KeysCall, max_keys: int, skip_keys: int) -> None:
        machine, is_paged = planner.machine, call.page_table is not None
        heads, dim = map(int, call.q.shape[1:])
        decodes = is_paged and call.cu_seqlens_q is None
        self._planner, self._steps = planner, call.key_count // STAGE_KEYS + 2
        self._spec = spec = logits_spec(machine.arch, heads, decodes, machine.debug)
        codes, scales = call.planes()
        assert call.weights is not None
        box_keys = math.gcd(int(codes.shape[1]), STAGE_KEYS) if is_paged else STAGE_KEYS
        q = planner.with_aligned_rows(call.q)
        operands: dict[str, Any] = {"q": q.rows(2), "keys": codes.rows(2), "dim": dim}
        if spec.uses_tma:
            operands = {"q": q.for_tma(3), "q_box": (spec.item_tokens, spec.heads)}
            operands |= {"keys": codes.for_tma(3), "keys_box": (1, box_keys)}
        self._arguments = {
            **operands,
            **call.token_keys(max_keys),
            "key_scales": scales,
            "weights": _with_contiguous_rows(planner, call.weights),
            "heads": heads,
            "box_shift": box_keys.bit_length() - 1,
            "skip_keys": skip_keys,
        }

    def launch(self, logits: TensorInfo, first_token: int, tokens: int) -> None:
        ctas = minimum(self._planner.machine.sm_count, tokens * self._steps)
        self._planner.launch(
            self._planner.first_of(self._spec, ctas=ctas),
            self._arguments
            | {"logits": logits.leading(1), "first_token": first_token, "tokens": tokens},
        )


def _with_contiguous_rows(planner: Planner, matrix: TensorInfo) -> TensorInfo:
    return matrix if matrix.strides[1] == 1 else planner.dense_copy(matrix)


def plan_logits(planner: Planner, *, out: TensorInfo, max_keys: int, **inputs: Any) -> None:
    call = KeysCall(**inputs)
    if call.is_empty or max_keys == 0:
        return
    check_addressable("q", call.q.shape)
    scorer = _Scorer(planner, call, max_keys, skip_keys=0)
    with written(planner, out, *inputs.values()) as logits:
        for first, tokens in even_chunks(out.shape[0], call.launch_tokens):
            scorer.launch(replace(logits, offset=first * logits.strides[0]), first, tokens)


def plan_index_topk(
    planner: Planner,
    *,
    out: TensorInfo,
    k: int,
    as_slots: bool,
    max_keys: int | None,
    workspace_bytes: int,
    **inputs: Any,
) -> None:
    """Score and select one chunk of tokens after another, all in the same buffer of logits."""
    call = KeysCall(**inputs)
    if call.is_empty or (max_keys is not None and max_keys == 0):
        planner.fill(out, -1)
        return
    check_addressable("q", call.q.shape)
    max_keys = call.key_count if max_keys is None else minimum(max_keys, call.key_count)
    workspace = Workspace(workspace_bytes, max_keys)
    chunks = even_chunks(out.shape[0], minimum(workspace.most_tokens(), call.launch_tokens))
    rows = chunks[0][1]
    scorer = _Scorer(planner, call, max_keys, skip_keys=k)
    logits = planner.temporary("logits", (rows, workspace.columns), DataType.f32)
    with written(planner, out, *inputs.values()) as indices:
        selector = Selector(planner, indices, rows, max_keys, workspace.spare_bytes(rows))
        arguments = call.token_keys(max_keys) | {"as_slots": int(as_slots), "follows_scorer": 1}
        for first, tokens in chunks:
            scorer.launch(logits, first, tokens)
            selector.launch(logits, first, tokens, arguments)


def plan_topk(
    planner: Planner, *, out: TensorInfo, logits: TensorInfo, lengths: TensorInfo, k: int
) -> None:
    rows, columns = logits.shape
    if rows == 0 or columns == 0:
        planner.fill(out, -1)
        return
    check_addressable("logits", logits.shape)
    arguments = plain_rows(lengths, columns)
    logits = _with_contiguous_rows(planner, logits)
    with written(planner, out, logits, lengths) as indices:
        Selector(planner, indices, rows, columns).launch(logits, 0, rows, arguments)


def plan_append_keys(
    planner: Planner, *, cache: TensorInfo, keys: TensorInfo, slots: TensorInfo, power_of_two: bool
) -> None:
    tokens, dim = keys.shape
    if tokens == 0 or cache.numel == 0:
        return
    check_addressable("keys", keys.shape)
    codes, scales = cache_planes("cache", cache)
    spec = AppendKeysSpec(arch=planner.machine.arch.name, dtype=keys.dtype)
    planner.launch(
        planner.first_of(spec, ctas=ceil_div(tokens, spec.roles.threads // spec.key_lanes)),
        {
            "keys": planner.with_aligned_rows(keys).leading(1),
            "codes": codes.leading(2),
            "scales": scales,
            "slots": slots,
            "wide_slots": int(slots.dtype == DataType.s64),
            "pages": cache.shape[0],
            "page_size": cache.shape[1],
            "tokens": tokens,
            "dim": dim,
            "power_of_two": int(power_of_two),
        },
    )
