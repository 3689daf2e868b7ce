"""Atomic counters in device memory, for tile schedulers and split reductions.

They are zero between launches, because a kernel that counts in them also resets them. Launches
that may overlap must not share them, so each stream has its own, and so has each stream of each
captured graph. They are never freed, since a graph's lifetime cannot be seen from here.
"""

import threading
from collections.abc import Hashable

from cuda.bindings import driver as cu

from cutegen._numbers import round_up
from cutegen.runtime.driver import check, entered, primary_context

_SECTOR_BYTES = 32
_POOL_BYTES = 1 << 20
_PER_THREAD_STREAM = 2  # one handle for a different stream in each thread
_LAST_DEFAULT_STREAM = 2  # the handles up to this one mean a different stream in each context

_unused: dict[int, range] = {}  # addresses, by device
_lock = threading.Lock()


class _Slots(dict[int, int]):
    """Counters' addresses by their number of words. Each is allocated when it is first read.

    A kernel that skips its PDL wait starts counting while its predecessor still runs. A thread
    holds `turn` while it queues such a pair, so that no other thread's pair comes between the two.
    """

    def __init__(self, device_index: int) -> None:
        self._device_index, self.turn = device_index, threading.Lock()

    def __missing__(self, words: int) -> int:
        with _lock:
            if words not in self:
                self[words] = _fresh_slot(self._device_index, round_up(4 * words, _SECTOR_BYTES))
        return self[words]


_slots: dict[Hashable, _Slots] = {}


def of(device_index: int, stream: int, context: int) -> _Slots:
    """Return the counters for launches that are about to be queued on this raw stream handle."""
    thread = threading.get_ident() if stream == _PER_THREAD_STREAM else None
    owner = context if stream <= _LAST_DEFAULT_STREAM else None
    capture = _capture(device_index, stream) if stream else None
    key = device_index, stream, thread, owner, capture
    slots = _slots.get(key)
    return _slots.setdefault(key, _Slots(device_index)) if slots is None else slots


def _capture(device_index: int, stream: int) -> int | None:
    """Return the id of the graph capture that the stream is in, if any."""
    result = cu.cuStreamGetCaptureInfo(stream)
    if result[0]:  # as in a thread that has no context yet
        with entered(primary_context(device_index)):
            check(result := cu.cuStreamGetCaptureInfo(stream), "query the stream")
    return int(result[2]) if result[1] else None


def _fresh_slot(device_index: int, nbytes: int) -> int:
    free = _unused.get(device_index, range(0))
    if len(free) < nbytes:
        with entered(primary_context(device_index)):
            start = _zeroed_pool()
        free = range(start, start + _POOL_BYTES)
    _unused[device_index] = free[nbytes:]
    return free[0]


def _zeroed_pool() -> int:
    """Allocate a zeroed pool, without waiting for other streams or disturbing a graph capture."""
    action = "set up the tile counters"
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = check(cu.cuThreadExchangeStreamCaptureMode(relaxed), action)
    try:
        pool = check(cu.cuMemAlloc(_POOL_BYTES), action)
        stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING), action)
        check(cu.cuMemsetD8Async(pool, 0, _POOL_BYTES, stream), action)
        check(cu.cuStreamSynchronize(stream), action)
        check(cu.cuStreamDestroy(stream), action)
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)
    return int(pool)
