"""pytest's side of the opt-in kernels: `--native`, `--model-mode` and the `native` mark.

A GPU test gets the parameter `native`. It is None for the default kernels, "card" for the opt-in
kernels on a GPU that has their instructions, or one of the model's modes on Hopper.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import pytest

import cutegen
from cutegen import archs

MODES = ("eager", "late")
MARK = (
    "native(*targets, only, when): also runs on the opt-in kernels of these targets, if "
    "`when(parameters)`; on Hopper that is through the model, so it is small and captures no graph"
)


def add_options(parser: pytest.Parser) -> None:
    parser.addoption(
        "--native",
        action="store_true",
        help="run the GPU tests with native=True only; on Hopper, add `-m native` for small ones",
    )
    parser.addoption(
        "--model-mode",
        action="append",
        choices=MODES,
        help="when modelled operations finish: at once, or at their wait; by default both",
    )


def parametrize(metafunc: pytest.Metafunc, own: archs.Arch) -> None:
    """Give `native` its values for a test. `is_wanted` drops those that do not apply."""
    given = [mark.args[1] for mark in metafunc.definition.iter_markers("parametrize")]
    lists = [values for values in given if isinstance(values, list | tuple)]
    marks = [mark for values in lists for value in values for mark in getattr(value, "marks", ())]
    is_marked = any(mark.name == "native" for mark in (*metafunc.definition.iter_markers(), *marks))
    if is_marked or metafunc.config.getoption("native"):
        modes = metafunc.config.getoption("model_mode") or MODES
        values = [None, *(modes if own is archs.SM90 else ["card"])]
        metafunc.parametrize("native", values, ids=lambda x: x or "default", indirect=True)


def is_wanted(item: pytest.Item, own: archs.Arch) -> bool:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "target" not in parameters:
        return True
    target, mark = parameters["target"], item.get_closest_marker("native")
    takes_all = item.config.getoption("native")
    if not isinstance(target, archs.Arch):  # a `layouts` mark has none for these targets
        return parameters.get("native") is None and mark is None
    if parameters.get("native") is None:
        schedule = getattr(parameters.get("layout"), "schedule", None)
        only = getattr(schedule, "opt_in", None) or (mark and mark.kwargs.get("only"))
        return not (takes_all or only)
    can_run = target.opt_in and (own is archs.SM90 or target is own)
    if not can_run or parameters.get("language") == "dsl":
        return False
    if mark is None:
        return takes_all
    when = mark.kwargs.get("when", lambda parameters: True)
    return target.name in (mark.args or [target.name]) and when(SimpleNamespace(**parameters))


@contextmanager
def running(mode: str | None) -> Iterator[Any]:
    """Set the process up for a value of `native`. In a mode of the model, give the ops.Model."""
    cutegen.configure(native=mode is not None)
    try:
        if mode in MODES:
            from blackwell import ops  # it imports torch, which most tests do without

            with ops.through_model(ops.Settings(late=mode == "late")) as model:
                yield model
        else:
            yield None
    finally:
        cutegen.configure(native=None)


def require_a_modelled_launch(item: pytest.Item) -> None:
    """Fail a marked test that has passed on the fall-back alone, since it shows nothing new."""
    model = getattr(item, "funcargs", {}).get("native")
    if model and item.get_closest_marker("native"):
        assert model.launched, "the test is marked native, but launched no opt-in kernel"
