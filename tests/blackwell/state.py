"""The host's view of device/state.cuh."""

import ctypes
import re
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64
from pathlib import Path

DEVICE_CODE = Path(__file__).with_name("device")
CTA_STATE_BYTES = 72 << 10
TENSOR_MEMORY_BYTES = 2 * 128 * 512 * 4  # of one CTA, with room for its late stores
SLOW_NANOSECONDS = 400_000  # longer than a modelled MMA takes


def _enumeration(name: str) -> dict[str, str]:
    """Return the comment of each enumerator of state.cuh, in their order."""
    text = (DEVICE_CODE / "state.cuh").read_text()
    body = text.partition(f"enum class {name} ")[2].partition("};")[0]
    return dict(re.findall(r"k(\w+),\s*// (.*)", body))


FAULTS = _enumeration("Fault")
SPOILINGS = _enumeration("Spoiling")


class TensorMap(ctypes.Structure):
    _fields_ = (
        ("key", c_uint64),
        ("address", c_uint64),
        ("stride_bytes", c_uint64 * 5),
        ("sizes", c_uint32 * 5),
        ("box", c_uint32 * 5),
        ("swizzle_bytes", c_uint32),
    )

    @classmethod
    def of(
        cls,
        encoded: Sequence[int],
        address: int,
        *,
        stride_bytes: Sequence[int],
        sizes: Sequence[int],
        box: Sequence[int],
        swizzle_bytes: int,
    ) -> "TensorMap":
        """Describe the map whose 16 words are `encoded`. Dimensions run innermost first."""
        key = 0
        for word in encoded:
            key = (key * 0x100000001B3 + word) % 2**64
        padded = ((*each, 1, 1, 1, 1)[:5] for each in (stride_bytes, sizes, box))
        return cls(key, address, *padded, swizzle_bytes)


class Launch(ctypes.Structure):
    _fields_ = (
        ("late_copies", c_uint32),
        ("late", c_uint32),
        ("spoiling", c_uint32),
        ("removed_site", c_uint32),
        ("slow_warps", c_uint32),
        ("progress", c_uint32),
        ("ctas", c_uint64),
        ("tensor_memory", c_uint64),
        ("maps", TensorMap * 8),
        ("fault", c_uint32),
        ("fault_site", c_uint32),
        ("fault_cta", c_uint32),
        ("fault_thread", c_uint32),
        ("warps_at", c_uint32 * 512),
        ("descriptors", c_uint64 * 3 * 64),
    )


MACROS = {
    "CTA_STATE_BYTES": CTA_STATE_BYTES,
    "LAUNCH_BYTES": ctypes.sizeof(Launch),
    "TENSOR_MEMORY_BYTES": TENSOR_MEMORY_BYTES,
    "SLOW_NANOSECONDS": SLOW_NANOSECONDS,
}
