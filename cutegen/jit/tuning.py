"""The tuning file: for each card and target, the launch that won on each problem.

{"format": ..., "format_version": 1, "cards": {card: {target: {problem: {"choice": label, ...}}}}}
Writing keeps all that it does not replace, whether this release knows it or not.
"""

import contextlib
import contextvars
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from cutegen._errors import TuningError, TuningWarning
from cutegen.core.tuned import UNTUNED, TunedConfigs
from cutegen.runtime import files

FORMAT = "cutegen tuning"
FORMAT_VERSION = 1
VARIABLE = "CUTEGEN_TUNING_FILE"

Entries = Mapping[str, Mapping[str, Any]]  # by problem
trial: contextvars.ContextVar[TunedConfigs | None] = contextvars.ContextVar("trial", default=None)


def path() -> Path | None:
    """None if tuning is switched off."""
    chosen = os.environ.get(VARIABLE)
    if chosen == "off":
        return None
    return (
        files.expanded(chosen)
        if chosen
        else platformdirs.user_config_path("cutegen") / ("tuning.json")
    )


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


def read(file: Path) -> Any:
    """A missing file is an empty one."""
    try:
        if file.is_char_device():  # reading /dev/zero would never end
            raise ValueError("it is a device")
        content = json.loads(file.read_bytes())
        _check(content)
    except FileNotFoundError:
        return {"format": FORMAT, "format_version": FORMAT_VERSION, "cards": {}}
    except (OSError, ValueError, RecursionError) as error:
        raise TuningError(
            f"the tuning file {file} cannot be used ({error}) and is left as it is; mend it, move "
            f"it away or set {VARIABLE}"
        ) from error
    return content


def _check(content: Any) -> None:
    def members(value: Any, trail: str) -> list[tuple[Any, str]]:
        if not isinstance(value, dict):
            raise ValueError(f"{trail} is not an object")
        return [(member, f"{trail}[{key!r}]") for key, member in value.items()]

    members(content, "it")
    if content.get("format") != FORMAT:
        raise ValueError(f"its format is not {FORMAT!r}")
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"its format_version is {version}; this release reads {FORMAT_VERSION}")
    for card in members(content.get("cards"), "cards"):
        for target in members(*card):
            for entry, trail in members(*target):
                if not isinstance(entry, dict) or not isinstance(entry.get("choice"), str):
                    raise ValueError(f"{trail} names no choice")


def store(file: Path, card: str, arch: str, entries: Entries) -> None:
    """Several processes may store at once."""
    file = file.resolve()  # a link stays one
    with files.writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(file.with_name(f".{file.name}.lock")):
            content = read(file)
            content["cards"].setdefault(card, {}).setdefault(arch, {}).update(entries)
            files.publish(file, json.dumps(content, indent=1).encode() + b"\n")
    _lenient.cache_clear()
