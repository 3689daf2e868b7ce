"""Choosing kernels for plans, through tables that hold a cost model's result for a range of sizes.

Scoring a weight's candidates takes up to some milliseconds, and a server brings a new token count
with nearly every prefill step. So sizes are rounded up to a bucket, and each bucket is scored once.
That is safe because every kernel takes its sizes at run time and tolerates CTAs that find no work.
"""

import threading
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

from cutegen.core.choice import Choice, Chooser, Machine
from cutegen.core.spec import Spec

# What a cost model decided: the part that shapes a plan, and numbers that only go to a launch.
Decision = tuple[Hashable, tuple[int, ...]]

_EXACT_UP_TO = 16
_TILE_ROWS = 128  # a bucket of up to _WHOLE_TILES_UP_TO rows never spans two counts of GEMM tiles
_WHOLE_TILES_UP_TO = 8192
_MOST_ENTRIES = 1 << 14


def bucket(size: int) -> int:
    """Round a size up by at most an eighth. Powers of two stay as they are."""
    if size <= _EXACT_UP_TO:
        return size
    step = 1 << (size - 1).bit_length() - 4
    if step > _TILE_ROWS:
        step = _TILE_ROWS if size <= _WHOLE_TILES_UP_TO else step // 2
    return -(-size // step) * step


class Table:
    """One weight's, or one attention layer's, decisions by bucket.

    An entry is a tuple of ints: the index of its outcome in `outcomes`, then the launch's numbers.
    """

    def __init__(
        self,
        decide: Callable[..., Decision],
        is_exact: Callable[[int], bool] | None,
        limits: Sequence[int] | None,
    ) -> None:
        self.outcomes: list[Any] = []
        self._decide, self._is_exact, self._limits = decide, is_exact, limits
        self._entries: dict[tuple[int, ...], tuple[int, ...]] = {}
        # All layers of a model's step ask for the same sizes, one after another.
        self._latest: tuple[tuple[int, ...] | None, tuple[int, ...]] = None, ()
        self._lock = threading.Lock()

    def look_up(self, *sizes: int) -> tuple[int, ...]:
        latest_sizes, entry = self._latest
        if sizes != latest_sizes:
            key = sizes
            if self._is_exact is None or not self._is_exact(sizes[0]):
                limited = sizes if self._limits is None else map(min, sizes, self._limits)
                key = tuple(map(bucket, limited))
            entry = self._entries.get(key) or self._fill(key)
            self._latest = sizes, entry
        return entry

    def _fill(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        outcome, numbers = self._decide(*sizes)
        with self._lock:
            if outcome not in self.outcomes:
                self.outcomes.append(outcome)
            if len(self._entries) >= _MOST_ENTRIES:
                self._entries.clear()
            entry = self._entries[sizes] = (self.outcomes.index(outcome), *numbers)
        return entry


class Picker:
    """Picks the cost model's choice, or the tuned one, among all kernels. It needs no GPU."""

    def __init__(self, machine: Machine, always_exact: bool = False) -> None:
        """With `always_exact`, no size is rounded up to its bucket."""
        self.machine, self._always_exact = machine, always_exact
        self._tables: dict[Hashable, Table] = {}

    def pick(self, problem: object, choose: Chooser) -> Choice:
        choice = choose(None)
        assert choice is not None
        return choice

    def available(self) -> Container[Spec] | None:
        """Return the kernels that a plan should keep to, or None if it can have any."""
        return None

    def table(
        self,
        key: Hashable,
        decide: Callable[..., Decision],
        unit: int = 1,
        limits: Sequence[int] | None = None,
        exact: bool = False,
    ) -> Table:
        """Return the table for `key`, which must determine `decide`.

        Args:
            unit: A tuning file names the first size times this, as it names an expert layer's rows.
            limits: Beyond these sizes, the decision no longer changes.
            exact: Round no size up to its bucket.
        """
        if key not in self._tables:
            tuned_configs = self.machine.tuned_configs

            def is_exact(size: int) -> bool:
                return exact or self._always_exact or tuned_configs.mentions(size * unit)

            may_be_exact = exact or self._always_exact or tuned_configs.mentions(None)
            self._tables.setdefault(key, Table(decide, is_exact if may_be_exact else None, limits))
        return self._tables[key]
