"""Tuned configs, which override the cost model."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

from cutegen._errors import TuningWarning


class Candidate(Protocol):
    @property
    def label(self) -> str:
        """The text that tells it from a problem's other candidates, as tuning files hold it."""

    @property
    def score(self) -> float: ...


C = TypeVar("C", bound=Candidate)


class TunedConfigs:
    """A candidate's label for each problem. The problems' texts are part of the tuning format."""

    def __init__(self, labels: Mapping[str, str], origin: str = "") -> None:
        self.labels, self._origin = labels, origin
        self._gone: set[str] = set()
        self._sizes = {int(x) for problem in labels for x in re.findall(r"=(\d+)", problem)}

    def mentions(self, size: int | None) -> bool:
        """Whether an entry may be for a problem of this size, or with None for any problem."""
        return bool(self._sizes) if size is None else size in self._sizes

    def pick(
        self, problem: object, default: C | None, every: Callable[[], Sequence[C]]
    ) -> C | None:
        """Return the problem's tuned config, or else `default`, the cost model's choice."""
        if not self.labels or (label := self.labels.get(key := str(problem))) is None:
            return default
        if found := next((x for x in every() if x.label == label), None):
            return found
        if key not in self._gone:
            self._gone.add(key)
            warnings.warn(
                f"{self._origin} gives {label!r} for {key!r}, which this release does not have, "
                "or has as an opt-in kernel that is off; the entry is skipped, and "
                "`cutegen tune` replaces it",
                TuningWarning,
                stacklevel=1,
            )
        return default


UNTUNED = TunedConfigs({})
