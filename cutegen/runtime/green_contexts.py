"""What a green context, which is a partition of a GPU's SMs, can run."""

from functools import cache

from cuda.bindings import driver as cu

from cutegen.runtime import driver
from cutegen.runtime.driver import check

# The occupancy calculator needs a kernel. This one is never launched.
_PROBE_PTX = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n\0"
_PROBE_SHARED_BYTES = 128 << 10  # more than half of an SM's, so that each CTA needs its own SM

_largest_clusters: dict[int, int] = {}  # by the green context's id, which is never reused


def largest_cluster(device_index: int, stream: int) -> int | None:
    """Return the most CTAs that a cluster may have on this raw stream handle.

    The result is None unless the stream belongs to a green context. Stream 0 belongs to the
    thread's current context.
    """
    status, green = cu.cuStreamGetGreenCtx(stream)
    if status or not int(green):  # a thread that has no context yet gets an error for stream 0
        return None
    key = int(check(cu.cuGreenCtxGetId(green), "query the green context"))
    if key not in _largest_clusters:
        if not stream and not driver.is_current(device_index):
            return None  # the green context is on another GPU
        _largest_clusters[key] = _query(device_index, green, stream)
    return _largest_clusters[key]


def _query(device_index: int, green: object, stream: int) -> int:
    if driver.device(device_index).capability[0] not in (9, 10):
        return 1  # no kernel for these chips uses clusters
    action = "query the green context's clusters"
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = 8, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 32, 1, 1
    config.sharedMemBytes, config.hStream = _PROBE_SHARED_BYTES, cu.CUstream(stream)
    probe = _probe(device_index).portable_handle
    with driver.entered(check(cu.cuCtxFromGreenCtx(green), action)):
        return max(int(check(cu.cuOccupancyMaxPotentialClusterSize(probe, config), action)), 1)


@cache
def _probe(device_index: int) -> driver.Function:
    return driver.load(_PROBE_PTX, "probe", _PROBE_SHARED_BYTES, device_index)
