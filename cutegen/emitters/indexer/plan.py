"""The plans of the indexer's ops."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from cutegen._errors import ArgumentError
from cutegen._numbers import INT32_MAX, ceil_div, round_up
from cutegen.core.dtypes import DataType
from cutegen.core.plan import BUFFER_ALIGNMENT, NULL, Planner
from cutegen.core.symbolic import maximum, minimum
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.emitters.indexer.append import AppendKeysSpec
from cutegen.emitters.indexer.logits import STAGE_KEYS, logits_spec
from cutegen.emitters.indexer.topk import TopKSpec

MOST_KEYS = 1 << 30  # so that a key's index and a few tiles more fit in int32
SCALE_BYTES = 4
WORKSPACE_BYTES = 256 << 20
_ROW_KEYS = 1024  # a row of logits is padded to a multiple of so many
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
class _Call:
    """The inputs that index_logits and index_topk share."""

    q: TensorInfo
    weights: TensorInfo
    keys: TensorInfo
    ends: TensorInfo
    key_scales: TensorInfo | None
    starts: TensorInfo | None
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

    def planes(self) -> tuple[TensorInfo, TensorInfo]:
        """Return the keys' codes and scales. Contiguous keys are one page."""
        if self.key_scales is None:
            return cache_planes("keys", self.keys)
        if not self.keys.has_aligned_rows():
            raise ArgumentError(
                f"keys has strides {list(self.keys.strides)} and starts at {self.keys.address:#x}; "
                "each key must be contiguous and start on a multiple of 16 bytes"
            )
        return self.keys.unsqueezed(3), self.key_scales.unsqueezed(2)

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

    def __init__(self, planner: Planner, call: _Call, max_keys: int, skip_keys: int) -> None:
        machine, is_paged = planner.machine, call.page_table is not None
        heads, dim = map(int, call.q.shape[1:])
        decodes = is_paged and call.cu_seqlens_q is None
        self._planner, self._steps = planner, call.key_count // STAGE_KEYS + 2
        self._spec = spec = logits_spec(machine.arch, heads, decodes, machine.debug)
        codes, scales = call.planes()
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


class _Selector:
    """Launches the top-k kernel on ranges of at most `rows` rows."""

    def __init__(
        self,
        planner: Planner,
        out: TensorInfo,
        rows: int,
        max_keys: int,
        spare_bytes: int | None = None,
    ) -> None:
        self._planner, self._out = planner, out
        self._spec = spec = TopKSpec(arch=planner.machine.arch.name)
        self._row_ctas = 1
        self._lists: Any = NULL
        if max_keys > spec.unsplit_keys and rows <= spec.most_split_rows:
            room = planner.machine.room(spec.roles.resident_ctas)
            if spare_bytes is not None:
                room = minimum(room, spare_bytes // (4 * spec.saved_words))
            passes = minimum(ceil_div(max_keys, spec.pass_keys), spec.most_row_ctas)
            self._row_ctas = maximum(minimum(room // rows, passes), 1)
        if self._row_ctas > 1:
            shape = rows, self._row_ctas * spec.saved_words
            self._lists = planner.temporary("lists", shape, DataType.s32).leading(1)

    def launch(
        self, logits: TensorInfo, first_token: int, tokens: int, arguments: dict[str, Any]
    ) -> None:
        machine, ctas = self._planner.machine, tokens * self._row_ctas
        self._planner.launch(
            self._planner.first_of(
                self._spec, ctas=minimum(ctas, machine.sm_count) if machine.shared else ctas
            ),
            {
                **arguments,
                "logits": logits.leading(1),
                "out": self._out.leading(1),
                "lists": self._lists,
                "first_token": first_token,
                "tokens": tokens,
                "k": self._out.shape[1],
                "row_ctas": self._row_ctas,
            },
        )


def _with_contiguous_rows(planner: Planner, matrix: TensorInfo) -> TensorInfo:
    return matrix if matrix.strides[1] == 1 else planner.dense_copy(matrix)


@contextmanager
def _written(planner: Planner, out: TensorInfo, *inputs: TensorInfo | None) -> Iterator[TensorInfo]:
    """Give `out`, or a temporary that is then copied to it if the kernels cannot write in place."""
    if out.strides[1] == 1 and not out.overlaps(inputs):
        yield out
    else:
        result = planner.temporary("out", out.shape, out.dtype)
        yield result
        planner.copy(out, result)


def _chunks(tokens: int, most: int) -> list[tuple[int, int]]:
    """Return the first token and the size of the fewest even chunks of at most `most` tokens."""
    count = int(ceil_div(tokens, most))
    size = ceil_div(tokens, count)
    return [(i * size, minimum(size, tokens - i * size)) for i in range(count)]


def plan_logits(planner: Planner, *, out: TensorInfo, max_keys: int, **inputs: Any) -> None:
    call = _Call(**inputs)
    if call.is_empty or max_keys == 0:
        return
    check_addressable("q", call.q.shape)
    scorer = _Scorer(planner, call, max_keys, skip_keys=0)
    with _written(planner, out, *inputs.values()) as logits:
        for first, tokens in _chunks(out.shape[0], call.launch_tokens):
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
    call = _Call(**inputs)
    if call.is_empty or (max_keys is not None and max_keys == 0):
        planner.fill(out, -1)
        return
    check_addressable("q", call.q.shape)
    max_keys = call.key_count if max_keys is None else minimum(max_keys, call.key_count)
    columns = round_up(max_keys, _ROW_KEYS)
    # The last term leaves room for the candidates of rows that several CTAs filter.
    row_bytes, padding = 4 * columns + columns // 8, 2 * BUFFER_ALIGNMENT
    if row_bytes + padding > workspace_bytes:
        raise ArgumentError(
            f"workspace_bytes is {workspace_bytes}; it must be at least {row_bytes + padding}, to "
            f"hold one token's {max_keys} logits"
        )
    most_tokens = minimum((workspace_bytes - padding) // row_bytes, call.launch_tokens)
    chunks = _chunks(out.shape[0], most_tokens)
    rows = chunks[0][1]
    scorer = _Scorer(planner, call, max_keys, skip_keys=k)
    logits = planner.temporary("logits", (rows, columns), DataType.f32)
    with _written(planner, out, *inputs.values()) as indices:
        selector = _Selector(
            planner, indices, rows, max_keys, workspace_bytes - padding - 4 * rows * columns
        )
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
    arguments: dict[str, Any] = dict.fromkeys(("starts", "cu_seqlens_q", "page_table"), NULL)
    arguments |= {"ends": lengths, "key_count": columns, "max_keys": columns}
    arguments |= {"requests": 0, "pages": 1, "page_size": columns, "as_slots": 0}
    arguments["follows_scorer"] = 0
    logits = _with_contiguous_rows(planner, logits)
    with _written(planner, out, logits, lengths) as indices:
        _Selector(planner, indices, rows, columns).launch(logits, 0, rows, arguments)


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
