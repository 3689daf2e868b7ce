"""The parts that generated bindings are made of: kernel arguments and a prepared launch."""

import ctypes
import math
import threading
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from cutegen._errors import ArgumentError
from cutegen._numbers import round_up
from cutegen.runtime import driver
from cutegen.runtime.driver import Function, check

__all__ = ["Call", "Float32", "Function", "Int32", "Strided", "TensorMap"]

_MAP_BYTES = 128  # a tensor map's size, and its alignment
# Drivers up to this release set bit 85 of every tensor map. On Blackwell, TMA may then fault on a
# tensor that spans less than 128 KB. Hopper ignores the bit.
_LAST_DRIVER_THAT_SETS_BIT_85 = (13, 1)
_LARGE_TENSOR_BYTES = 128 << 10


def _signed(name: str, value: int, bits: int) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:  # ctypes would wrap it silently
        raise ArgumentError(f"{name} is {value}, which does not fit in {bits} bits")
    return value


class Int32:
    def __init__(self, name: str, value: int) -> None:
        self._value = ctypes.c_int32(_signed(name, value, 32))
        self.location = ctypes.addressof(self._value)


class Float32:
    def __init__(self, name: str, value: float) -> None:
        self._value = ctypes.c_float(value)
        if not math.isfinite(self._value.value):
            raise ArgumentError(f"{name} is {value}; it must be finite in float32")
        self.location = ctypes.addressof(self._value)


class Strided:
    """cutegen::Strided: an address, then one 64-bit stride per dimension, in elements."""

    def __init__(self, name: str, strides: Sequence[int], rank: int) -> None:
        if len(strides) != rank:
            raise ArgumentError(f"{name} has {len(strides)} strides; it must have {rank}")
        checked = (_signed(f"a stride of {name}", stride, 64) for stride in strides)
        self._words = (ctypes.c_int64 * (1 + rank))(0, *checked)
        self.location = ctypes.addressof(self._words)

    def point_at(self, address: int) -> ctypes.c_uint64:
        """Set the address, and return an object whose `value` sets it from then on."""
        self._words[0] = address
        return ctypes.c_uint64.from_address(self.location)


class TensorMap:
    """A TMA descriptor. Dimensions run outermost first, and the last one is contiguous."""

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        strides: Sequence[int],
        *,
        element_bytes: int,
        box: Sequence[int],
        swizzle_bytes: int,
    ) -> None:
        if not len(shape) == len(strides) == len(box) or strides[-1] != 1:
            raise ArgumentError(
                f"{name} has shape {tuple(shape)} and strides {tuple(strides)}; it must have "
                f"{len(box)} dimensions, the last one contiguous"
            )
        self._action = f"describe {name} to TMA"
        swizzle = f"{swizzle_bytes}B" if swizzle_bytes else "NONE"
        self._type = getattr(
            cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}"
        )
        self._geometry = (
            [cu.cuuint64_t(size) for size in reversed(shape)],
            [cu.cuuint64_t(stride * element_bytes) for stride in reversed(strides[:-1])],
            [cu.cuuint32_t(size) for size in reversed(box)],
            [cu.cuuint32_t(1) for _ in box],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        self._is_small = last * element_bytes + 1 < _LARGE_TENSOR_BYTES
        self._storage = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.location = round_up(ctypes.addressof(self._storage), _MAP_BYTES)

    def point_at(self, address: int) -> "ctypes.c_uint64 | TensorMap":
        """Encode the map, and return an object whose `value` replaces its address."""
        rank = len(self._geometry[0])
        result = cu.cuTensorMapEncodeTiled(self._type, rank, address, *self._geometry)
        ctypes.memmove(self.location, check(result, self._action).getPtr(), _MAP_BYTES)
        self._clear_bit_85()
        # Where the first word is the plain address, a store does what the driver's call would.
        word = ctypes.c_uint64.from_address(self.location)
        return word if word.value == address else self

    def _replace(self, address: int) -> None:
        check(cu.cuTensorMapReplaceAddress(cu.CUtensorMap(self.location), address), self._action)
        self._clear_bit_85()

    def _clear_bit_85(self) -> None:
        if self._is_small and driver.version() <= _LAST_DRIVER_THAT_SETS_BIT_85:
            ctypes.c_uint64.from_address(self.location + 8).value &= ~(1 << 85 - 64)

    value = property(fset=_replace)


class Call:
    """A launch with everything fixed but the stream and the tensors' addresses.

    A `dependent` one may start early, so its kernel must wait for its predecessor.
    """

    def __init__(
        self,
        function: Function,
        arguments: Sequence[Int32 | Float32 | Strided | TensorMap],
        *,
        ctas: int,
        cluster_ctas: int,
        threads: int,
        shared_bytes: int,
        dependent: bool,
    ) -> None:
        self._function, self._arguments = function, arguments
        self._context = int(driver.primary_context(function.device_index))
        self._table = (ctypes.c_void_p * len(arguments))(*(each.location for each in arguments))
        self._table_address = ctypes.addressof(self._table)
        self._slots: list[Any] = []
        self._lock = threading.Lock()  # the driver reads the arguments with the GIL released
        self._stream = 0
        self._config = config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = _signed("the grid", ctas, 32), 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        attributes = _attributes(cluster_ctas, dependent)
        config.attrs, config.numAttrs = attributes, len(attributes)

    def launch(self, stream: int, addresses: Sequence[int]) -> None:
        """`addresses` has one for each Strided and TensorMap; the latter's are multiples of 16."""
        function = self._function
        handle = function.handle
        if int(cu.cuCtxGetCurrent()[1]) != self._context:
            if not driver.is_current(function.device_index):  # another GPU's context, or none
                with driver.entered(driver.primary_context(function.device_index)):
                    return self.launch(stream, addresses)
            # A green context stays current, because stream 0 means its own default stream.
            handle = function.portable_handle
        with self._lock:
            if not self._slots:
                tensors = (x for x in self._arguments if isinstance(x, Strided | TensorMap))
                self._slots = [x.point_at(at) for x, at in zip(tensors, addresses, strict=True)]
            for slot, address in zip(self._slots, addresses):  # noqa: B905 (a keyword costs time)
                slot.value = address
            if stream != self._stream:
                self._config.hStream, self._stream = cu.CUstream(stream), stream
            result = cu.cuLaunchKernelEx(self._config, handle, self._table_address, 0)
        if result[0]:
            check(result, f"launch {function.name}")
        return None


def _attributes(cluster_ctas: int, dependent: bool) -> list[Any]:
    early, cluster = cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
    early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape = cluster.value.clusterDim
    shape.x, shape.y, shape.z = cluster_ctas, 1, 1
    return [early] * dependent + [cluster] * (cluster_ctas > 1)
