"""Choosing kernels for plans, through tables that hold a cost model's result for a range of sizes.

Scoring a weight's candidates takes up to some milliseconds, and a server brings a new token count
with nearly every prefill step. So sizes are rounded up to a bucket, and each bucket is scored once.
That is safe because every kernel takes its sizes at run time and tolerates CTAs that find no work.

A table holds the cost model's proposals, so filling it loads no kernel. A kernel is obtained only
when a plan needs it.
"""

import threading
from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

from cutegen.core import dsl
from cutegen.core.choice import Choice, Chooser, Machine
from cutegen.core.spec import Spec

# What a cost model decided: the part that shapes a plan, and numbers that only go to a launch.
Decision = tuple[Hashable, tuple[int, ...]]
Pick = Callable[[object, Chooser], Choice]

_EXACT_UP_TO = 16
_TILE_ROWS = 128  # a bucket of up to _WHOLE_TILES_UP_TO rows never spans two counts of GEMM tiles
_WHOLE_TILES_UP_TO = 8192
_USUAL_UP_TO = 8192  # tokens, as in vLLM's usual `max_num_batched_tokens`
_MOST_ENTRIES = 1 << 14
# After this many misses that differ only in the last size, a table scores all its usual buckets.
# A server gets there in its warm-up, and a caller with one or two sizes never pays for the rest.
_MISSES_BEFORE_FILLING = 4


def bucket(size: int) -> int:
    """Round a size up by at most an eighth. Powers of two stay as they are."""
    if size <= _EXACT_UP_TO:
        return size
    step = 1 << (size - 1).bit_length() - 4
    if step > _TILE_ROWS:
        step = _TILE_ROWS if size <= _WHOLE_TILES_UP_TO else step // 2
    return -(-size // step) * step


_BUCKETS = tuple(map(bucket, range(_USUAL_UP_TO + 1)))  # indexing is faster than the formula
_USUAL_BUCKETS = tuple(dict.fromkeys(_BUCKETS[1:]))


def _propose(problem: object, choose: Chooser) -> Choice:
    choice = choose(None)
    assert choice is not None
    return choice


class Table:
    """One weight's, or one attention layer's, decisions by bucket.

    An entry is a tuple of ints: the index of its outcome in `outcomes`, then the launch's numbers.

    Args:
        decide: Takes a `Pick` and the sizes.
        pick: The picker's, which may load a kernel or overrule the cost model.
        is_exact: Whether a first size must not be rounded up. None stands for never.
        limits: Beyond these sizes, the decision no longer changes.
        proposes: Take entries from the cost model alone, and use `pick` only in `confirm`.
    """

    def __init__(
        self,
        decide: Callable[..., Decision],
        pick: Pick,
        is_exact: Callable[[int], bool] | None,
        limits: Sequence[int] | None,
        proposes: bool,
    ) -> None:
        self.outcomes: list[Any] = []
        self._decide, self._pick, self._is_exact, self._limits = decide, pick, is_exact, limits
        self._proposes = proposes
        self._misses: Counter[tuple[int, ...]] = Counter()  # by all sizes but the last
        self._confirmed: set[int] = set()  # the indices of the outcomes that `pick` has given
        self._entries: dict[tuple[int, ...], tuple[int, ...]] = {}
        # All layers of a model's step ask for the same sizes, one after another.
        self._latest: tuple[tuple[int, ...] | None, tuple[int, ...]] = None, ()
        self._lock = threading.Lock()

    def look_up(self, *sizes: int) -> tuple[int, ...]:
        latest_sizes, entry = latest = self._latest
        if sizes != latest_sizes:
            key = self._key(sizes)
            entry = self._entries.get(key) or self._fill(key)
            if self._latest is latest:  # another thread's `confirm` may have overruled the entry
                self._latest = sizes, entry
        return entry

    def confirm(self, *sizes: int) -> tuple[int, ...]:
        """Return the entry for a plan, after obtaining its kernels.

        With no compiler, the picker may have to overrule a proposal. Other proposals may then be
        wrong too, and each would cost a plan, so the table drops them and makes no more.
        """
        key = self._key(sizes)
        entry = self._entries.get(key)
        if entry is None or entry[0] not in self._confirmed:
            proposed, entry = entry, self._entry(self._pick, key)
            if proposed not in (None, entry):
                self._proposes, self._entries = False, {}
            self._confirmed.add(entry[0])
            self._entries[key] = entry
        self._latest = sizes, entry
        return entry

    def _is_rounded(self, sizes: tuple[int, ...]) -> bool:
        return self._is_exact is None or not self._is_exact(sizes[0])

    def _key(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        if self._is_exact is not None and self._is_exact(sizes[0]):
            return sizes
        if self._limits is not None:
            sizes = tuple(map(min, sizes, self._limits))
        return tuple([_BUCKETS[x] if x <= _USUAL_UP_TO else bucket(x) for x in sizes])

    def _fill(self, key: tuple[int, ...]) -> tuple[int, ...]:
        if len(self._entries) >= _MOST_ENTRIES:
            self._entries = {}
        # `confirm` may replace the entries in another thread. Proposals must go to the old ones.
        entries = self._entries
        if not self._proposes:
            entry = entries[key] = self._entry(self._pick, key)
            self._confirmed.add(entry[0])
            return entry
        if self._limits is None and self._is_rounded(key):
            self._misses[leading := key[:-1]] += 1
            if self._misses[leading] == _MISSES_BEFORE_FILLING:
                for sizes in ((*leading, size) for size in _USUAL_BUCKETS):
                    # A tuned size waits for its call, since an outdated tuning entry warns.
                    if sizes not in entries and self._is_rounded(sizes):
                        entries.setdefault(sizes, self._entry(_propose, sizes))
        return entries.get(key) or entries.setdefault(key, self._entry(_propose, key))

    def _entry(self, pick: Pick, sizes: tuple[int, ...]) -> tuple[int, ...]:
        outcome, numbers = self._decide(pick, *sizes)
        with self._lock:
            if outcome not in self.outcomes:
                self.outcomes.append(outcome)
            return self.outcomes.index(outcome), *numbers


class Picker:
    """Picks the cost model's choice, or the tuned one, among all kernels. It needs no GPU."""

    def __init__(self, machine: Machine, always_exact: bool = False, ahead: bool = False) -> None:
        """With `always_exact`, no size is rounded up. With `ahead`, tables hold proposals."""
        self.machine, self._always_exact = machine, always_exact
        self._ahead = ahead and machine.language == "cpp"  # a proposal is always a C++ kernel
        self._tables: dict[Hashable, Table] = {}
        self._memos: dict[Hashable, Callable[..., Any]] = {}

    def pick(self, problem: object, choose: Chooser) -> Choice:
        return _propose(problem, self._in_language(problem, choose))

    def available(self) -> Container[Spec] | None:
        """Return the specs that a cost model should keep to, or None if it can have any."""
        among = self._obtainable()
        return dsl.Usable(among) if self.machine.language == "dsl" else among

    def _obtainable(self) -> Container[Spec] | None:
        return None

    def _in_language(self, problem: object, choose: Chooser) -> Chooser:
        return dsl.chooser(problem, choose) if self.machine.language == "dsl" else choose

    def table(
        self,
        key: Hashable,
        decide: Callable[..., Decision],
        unit: int = 1,
        limits: Sequence[int] | None = None,
    ) -> Table:
        """Return the table for `key`, which must determine `decide`.

        Args:
            unit: A tuning file names the first size times this, as it names an expert layer's rows.
            limits: Beyond these sizes, the decision no longer changes.
        """
        if key not in self._tables:
            tuned_configs = self.machine.tuned_configs

            def is_exact(size: int) -> bool:
                return self._always_exact or tuned_configs.mentions(size * unit)

            may_be_exact = self._always_exact or tuned_configs.mentions(None)
            table = Table(
                decide, self.pick, is_exact if may_be_exact else None, limits, self._ahead
            )
            self._tables.setdefault(key, table)
        return self._tables[key]

    def memo(self, compute: Callable[..., Any], fixed: Hashable) -> Callable[..., Any]:
        """Return `compute(machine, fixed, ...)` with a cache, as the same object every time."""
        cached = lru_cache(_MOST_ENTRIES)(partial(compute, self.machine, fixed))
        return self._memos.setdefault((compute, fixed), cached)
