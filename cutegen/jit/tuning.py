"""The tuning file: for each card and target, the launch that won on each problem.

An entry's key is the problem, and its "choice" is the launch's label.
"""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from cutegen._errors import TuningError, TuningWarning
from cutegen.core.tuned import UNTUNED, TunedConfigs
from cutegen.jit.card_file import CardFile

VARIABLE = "CUTEGEN_TUNING_FILE"

Entries = Mapping[str, Mapping[str, Any]]  # by problem
trial: contextvars.ContextVar[TunedConfigs | None] = contextvars.ContextVar("trial", default=None)


def _entry_fault(entry: Any) -> str | None:
    is_whole = isinstance(entry, dict) and isinstance(entry.get("choice"), str)
    return None if is_whole else "names no choice"


_FILE = CardFile(
    noun="tuning file",
    format="cutegen tuning",
    version=1,
    variable=VARIABLE,
    usual_name="tuning.json",
    entry_fault=_entry_fault,
)
path, read = _FILE.path, _FILE.read


def current(card: str, arch: str) -> TunedConfigs:
    """What the ops use. They read the file once, and can do without it."""
    return trial.get() or _lenient(path(), card, arch)


@contextlib.contextmanager
def trying(tuned_configs: TunedConfigs) -> Iterator[None]:
    token = trial.set(tuned_configs)
    try:
        yield
    finally:
        trial.reset(token)


@cache
def _lenient(file: Path | None, card: str, arch: str) -> TunedConfigs:
    try:
        return of_cards(file, arch).get(card, UNTUNED)
    except TuningError as error:
        warnings.warn(f"{error}. The ops go by the cost model.", TuningWarning, stacklevel=1)
        return UNTUNED


def of_cards(file: Path | None, arch: str) -> dict[str, TunedConfigs]:
    return {
        card: TunedConfigs(
            {key: entry["choice"] for key, entry in targets[arch].items()}, str(file)
        )
        for card, targets in (read(file)["cards"] if file else {}).items()
        if arch in targets
    }


def store(file: Path, card: str, arch: str, entries: Entries) -> None:
    _FILE.store(file, card, arch, entries)
    _lenient.cache_clear()
