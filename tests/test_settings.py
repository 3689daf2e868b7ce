"""cutegen.configure and cutegen.override"""

import asyncio
import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import cutegen
from cutegen import _settings
from cutegen._settings import Settings, current
from cutegen.jit import kernels
from cutegen.runtime import driver


@pytest.fixture(autouse=True)
def _restore(monkeypatch):
    monkeypatch.setattr(_settings, "_process", _settings._ProcessSettings())


def in_another_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(current).result()


def test_a_plain_call_is_process_wide_and_keeps_what_it_leaves_out():
    cutegen.configure(sm_count=100)
    cutegen.configure(batch_invariant=True, arch="sm_90a")
    assert in_another_thread() == current() == Settings("sm90", True, 100)
    cutegen.configure(sm_count=None, arch=None)
    assert current() == Settings(batch_invariant=True)


def test_blocks_nest_and_end_even_on_an_error():
    with cutegen.configure(sm_count=10, batch_invariant=True):
        with contextlib.suppress(KeyError), cutegen.configure(sm_count=20):
            assert current() == Settings(None, True, 20)
            raise KeyError
        assert current().sm_count == 10
        assert in_another_thread() == Settings()
    assert current() == Settings()


def watched(scope):
    """Pass a scope on, after another thread has looked at the settings."""
    assert in_another_thread() == Settings()
    return scope


@pytest.mark.parametrize("change", [cutegen.configure, cutegen.override])
def test_other_threads_never_glimpse_a_block(change):
    def helper():
        return change(sm_count=10)

    later = change(sm_count=10) if change else contextlib.nullcontext()
    with watched(later), watched(helper()), contextlib.ExitStack() as stack:
        stack.enter_context(watched(change(debug=True)))
        assert (current(), in_another_thread()) == (Settings(None, False, 10, True), Settings())
    del later
    assert current() == Settings()


def test_blocks_in_many_threads_leave_the_process_as_the_plain_calls_set_it():
    def work(count):
        for _ in range(2000):
            with cutegen.configure(sm_count=count) if count else contextlib.nullcontext():
                assert current().sm_count == (count or 100)

    cutegen.configure(sm_count=100)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert current().sm_count == 100


def test_a_result_that_is_never_entered_is_a_plain_call():
    _kept = cutegen.configure(sm_count=1)
    assert in_another_thread().sm_count == 1
    (lambda: cutegen.configure(sm_count=2))()
    assert in_another_thread().sm_count == 2
    held = [cutegen.configure(sm_count=3)]
    assert current().sm_count == in_another_thread().sm_count == 3
    cutegen.configure(sm_count=4)
    held.clear()
    assert current().sm_count == 4


def test_override_changes_nothing_until_it_is_entered():
    limited = cutegen.override(sm_count=7)
    assert current() == Settings()
    assert limited(current)() == limited(current)() == Settings(sm_count=7)
    assert current() == Settings()


def test_a_scope_that_is_entered_later_is_local_too():
    with contextlib.ExitStack() as stack:
        stack.enter_context(cutegen.configure(debug=True))
        assert (current().debug, in_another_thread().debug) == (True, False)
    assert current() == Settings()


def test_tasks_keep_their_own_blocks():
    async def task(count):
        with cutegen.configure(sm_count=count):
            await asyncio.sleep(0.01)
            return current().sm_count

    async def both():
        return await asyncio.gather(task(1), task(2))

    assert asyncio.run(both()) == [1, 2]


@pytest.mark.parametrize(
    "bad",
    [{"arch": "sm75"}, {"arch": 90}, {"sm_count": 0}, {"sm_count": 1.5}, {"batch_invariant": "no"}],
)
def test_a_bad_value_changes_nothing(bad):
    with pytest.raises(cutegen.ArgumentError, match=f"^{next(iter(bad))} is"):
        cutegen.configure(debug=True, **bad)
    assert current() == Settings()


def test_settings_meet_the_gpu_at_hand(monkeypatch):
    gpus = [driver.Device(0, "H100 PCIe", (9, 0), 114), driver.Device(1, "A100", (8, 0), 108)]
    monkeypatch.setattr(driver, "device", gpus.__getitem__)
    limited, generous = (kernels.machine(0, Settings(sm_count=count)) for count in (100, 500))
    assert (limited.sm_count, limited.shared) == (100, True)
    assert (generous.sm_count, generous.shared) == (114, False)
    with pytest.raises(cutegen.UnsupportedError, match=r"wgmma.*A100"):
        kernels.machine(1, Settings(arch="sm90"))
