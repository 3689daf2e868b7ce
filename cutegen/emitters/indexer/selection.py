"""The top-k step of the indexer's plans, and the chunks of tokens that bound its workspace."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div, round_up
from cutegen.core.dtypes import DataType
from cutegen.core.plan import BUFFER_ALIGNMENT, NULL, Planner
from cutegen.core.symbolic import maximum, minimum
from cutegen.core.tensors import TensorInfo
from cutegen.emitters.indexer.topk import TopKSpec

_ROW_KEYS = 1024  # a row of logits is padded to a multiple of so many
_PADDING_BYTES = 2 * BUFFER_ALIGNMENT


@dataclass(frozen=True, eq=False)
class Workspace:
    """The memory for a chunk's rows of logits, each of which has at most `length` of them."""

    nbytes: int
    length: int

    @property
    def columns(self) -> int:
        return round_up(self.length, _ROW_KEYS)

    def most_tokens(self, token_rows: int = 1) -> int:
        # The last term leaves room for the candidates of rows that several CTAs filter.
        token_bytes = token_rows * (4 * self.columns + self.columns // 8)
        if token_bytes + _PADDING_BYTES > self.nbytes:
            raise ArgumentError(
                f"workspace_bytes is {self.nbytes}; it must be at least "
                f"{token_bytes + _PADDING_BYTES}, to hold one token's {token_rows * self.length} "
                "logits"
            )
        return (self.nbytes - _PADDING_BYTES) // token_bytes

    def spare_bytes(self, rows: int) -> int:
        return self.nbytes - _PADDING_BYTES - 4 * rows * self.columns


class Selector:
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


def plain_rows(lengths: TensorInfo, columns: int) -> dict[str, Any]:
    """Return the top-k kernel's arguments for rows that are described by their lengths alone."""
    arguments: dict[str, Any] = dict.fromkeys(("starts", "cu_seqlens_q", "page_table"), NULL)
    arguments |= {"ends": lengths, "key_count": columns, "max_keys": columns}
    arguments |= {"requests": 0, "pages": 1, "page_size": columns}
    return arguments | {"as_slots": 0, "follows_scorer": 0}


@contextmanager
def written(planner: Planner, out: TensorInfo, *inputs: TensorInfo | None) -> Iterator[TensorInfo]:
    """Give `out`, or a temporary that is then copied to it if the kernels cannot write in place."""
    has_one_row_stride = out.rank == 2 or out.merged_stride(0, out.rank - 1) is not None
    if out.strides[-1] == 1 and has_one_row_stride and not out.overlaps(inputs):
        yield out
    else:
        result = planner.temporary("out", out.shape, out.dtype)
        yield result
        planner.copy(out, result)


def even_chunks(tokens: int, most: int) -> list[tuple[int, int]]:
    """Return the first token and the size of the fewest even chunks of at most `most` tokens."""
    count = int(ceil_div(tokens, most))
    size = ceil_div(tokens, count)
    return [(i * size, minimum(size, tokens - i * size)) for i in range(count)]
