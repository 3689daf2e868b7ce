"""Removes each wait and each commit of a kernel in turn, to show that a result test needs them all.

The rewritten PTX can skip any one site, so a mutant costs a launch and no compilation.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from blackwell.calls import Site
from blackwell.model import ModelFault, ModelledKernel, Settings
from blackwell.ops import Model
from cutegen.runtime import counters

ALL_WARPS = 2**32 - 1


def _schedules(warps: int) -> Iterator[Settings]:
    """Yield the settings under which to try a mutant whose site these warps reach.

    A missing wait is a race, which shows only if the right side is slow.
    """
    for slow_warps in (0, ALL_WARPS & ~warps, warps):
        for late in (True, False):
            yield Settings(late=late, slow_warps=slow_warps)


def _failure(model: Model, settings: Settings, check: Callable[[], None]) -> str | None:
    model.settings = settings
    try:
        check()
    except ModelFault as fault:
        return fault.kind
    except AssertionError:
        counters._slots.clear()  # the mutant may have left its tile counters wrong
        return "WrongResult"
    return None


def outcomes(model: Model, check: Callable[[], None]) -> dict[Site, str | None]:
    """Return how `check` fails without each wait and commit of the kernels that it launches.

    The outcome is a key of state.FAULTS, "WrongResult", or None for a mutant that survives. `check`
    must pass under each schedule that made a mutant fail, when nothing is removed.
    """
    check()
    launched: list[ModelledKernel] = sorted(model.launched, key=lambda kernel: kernel.name)
    found: dict[Site, str | None] = {}
    controls = set()
    for kernel in launched:
        for site in (each for each in kernel.sites if each.is_wait_or_commit):
            found[site] = None
            for settings in _schedules(kernel.warps_at.get(site, 0)):
                if failure := _failure(model, replace(settings, removed=site), check):
                    found[site] = failure
                    controls.add(settings)
                    break
    for model.settings in controls:
        check()
    return found


def require_every_wait(model: Model, check: Callable[[], None]) -> None:
    """Fail if `check` still passes without one of its kernels' waits or commits."""
    found = outcomes(model, check)
    print(*(f"{failure or 'SURVIVED'}: {site}" for site, failure in found.items()), sep="\n")
    assert found, "no kernel with a wait or a commit was launched"
    survivors = [str(site) for site, failure in found.items() if failure is None]
    assert not survivors, f"the check passes without: {'; '.join(survivors)}"
