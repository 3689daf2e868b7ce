"""cutegen.configure"""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import cutegen
from cutegen import _kernels, _settings
from cutegen._settings import Settings, current
from cutegen.runtime import driver


@pytest.fixture(autouse=True)
def _restore(monkeypatch):
    monkeypatch.setattr(_settings, "_process", Settings())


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


def test_a_block_never_touches_the_process_wide_settings(monkeypatch):
    changes = []
    monkeypatch.setattr(_settings, "_update_process", lambda new: changes.extend(new) or {})
    with cutegen.configure(sm_count=10):
        assert current().sm_count == 10
    assert changes == []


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
    limited, generous = (_kernels.machine(0, Settings(sm_count=count)) for count in (100, 500))
    assert (limited.sm_count, limited.shared) == (100, True)
    assert (generous.sm_count, generous.shared) == (114, False)
    with pytest.raises(cutegen.UnsupportedError, match=r"wgmma.*A100"):
        _kernels.machine(1, Settings(arch="sm90"))
