"""The parts that generated bindings are made of: kernel arguments and a prepared launch."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache, partial
from operator import mul
from typing import Any

from cuda.bindings import driver as cu

from cutegen._errors import ArgumentError
from cutegen._numbers import round_up
from cutegen.runtime import driver
from cutegen.runtime.driver import Function, check

__all__ = ["Call", "Float32", "Function", "Int32", "Strided", "TensorMap"]

Sizes = tuple[int, ...]
Geometry = tuple[Sizes, Sizes, Sizes]  # a tensor's shape, its element strides and the TMA box

_MAP_BYTES = 128  # a tensor map's size, and its alignment
_SIZES_OFFSET = 32  # in bytes; from here a map has each size minus 1 in 32 bits, innermost first
# Drivers up to this release set bit 85 of every tensor map. On Blackwell, TMA may then fault on a
# tensor that spans less than 128 KB. Hopper ignores the bit.
_LAST_DRIVER_THAT_SETS_BIT_85 = (13, 1)
_LARGE_TENSOR_BYTES = 128 << 10


class Int32:
    format = "i"  # as the struct module spells it

    def __init__(self, name: str) -> None:
        self.name = name


class Float32(Int32):
    format = "f"


class Strided:
    """cutegen::Strided: an address, then one 64-bit stride per dimension, in elements."""

    def __init__(self, name: str, rank: int) -> None:
        self.name, self.format = name, "P" + "n" * rank


@cache
def _encode_tiled() -> Any:
    """Return cuTensorMapEncodeTiled itself. cuda-python's wrapper needs an object for every size,
    which makes it too slow for a call with a new token count."""
    return ctypes.PyDLL("libcuda.so.1").cuTensorMapEncodeTiled


class TensorMap:
    """A TMA descriptor. Dimensions run outermost first, and the last one is contiguous."""

    def __init__(self, name: str, *, element_bytes: int, swizzle_bytes: int) -> None:
        self.name, self._element_bytes = name, element_bytes
        self._large_elements = _LARGE_TENSOR_BYTES // element_bytes
        self._storage = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.location = round_up(ctypes.addressof(self._storage), _MAP_BYTES)
        first = self.location - ctypes.addressof(self._storage)
        self._bytes = memoryview(self._storage).cast("B")[first : first + _MAP_BYTES]
        self.words, self._sizes = self._bytes.cast("Q"), self._bytes[_SIZES_OFFSET:].cast("I")
        # A large tensor's geometry but for its outer size, and whether a store can change that.
        self._resizable: object = None
        self._store_resizes = False

        # The driver's arguments. Their dimensions run innermost first, and ctypes passes plain
        # integers and references fastest.
        self._arrays = (ctypes.c_uint64 * 15)()
        self._strides: Sizes = ()  # those in the arrays, which a new token count seldom changes
        self._box: Sizes = ()
        self._address = ctypes.c_void_p()
        dtype = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}"
        swizzle = f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle_bytes}B' if swizzle_bytes else 'NONE'}"
        self._leading = (
            ctypes.byref(self._storage, first),
            int(getattr(cu.CUtensorMapDataType, dtype)),
        )
        self._trailing = (
            self._address,
            *(ctypes.byref(self._arrays, offset) for offset in (0, 40, 80)),
            ctypes.byref((ctypes.c_uint32 * 5)(1, 1, 1, 1, 1)),  # no element of the box is skipped
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(cu.CUtensorMapSwizzle, swizzle)),
            int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )

    def describe(self, address: int, geometry: Geometry) -> bool:
        """Point the map at a tensor, and return whether a store to `words[0]` can move it.

        A new token count usually changes only the outer size, which is that with the largest
        stride. One store then does what `tensormap.replace` does on the device, in a third of the
        time of encoding. The format is not documented, so the driver checks the first such store.
        """
        shape, strides, box = geometry
        if strides != self._strides:
            self._set_strides(strides)
        dim, resizable, stored = self._outer_dim, None, None
        is_large = (shape[dim] - 1) * strides[dim] >= self._large_elements
        if box != self._box:
            self._pack_box(*box[::-1])
            self._box = box
        elif is_large:
            resizable = strides, shape[:dim], shape[dim + 1 :]
            if resizable == self._resizable:
                self.words[0], self._sizes[len(shape) - 1 - dim] = address, shape[dim] - 1
                if self._store_resizes:
                    return True
                stored = bytes(self._bytes)

        self._resizable = None
        self._pack_shape(*shape[::-1])
        self._address.value = address
        if status := self._encode():
            check((cu.CUresult(status),), f"describe {self.name} to TMA")
        if not is_large:  # the outer dimension alone usually shows that a tensor is large
            last_byte = (sum(map(mul, shape, strides)) - sum(strides)) * self._element_bytes
            is_small = last_byte + 1 < _LARGE_TENSOR_BYTES
            if is_small and driver.version() <= _LAST_DRIVER_THAT_SETS_BIT_85:
                self.words[1] &= ~(1 << 85 - 64)
        self._resizable = resizable
        self._store_resizes = stored is not None and stored == bytes(self._bytes)
        return self.words[0] == address

    def _set_strides(self, strides: Sizes) -> None:
        rank, arrays = len(strides), self._arrays
        if rank != len(self._strides):
            self._pack_shape = partial(struct.Struct(f"{rank}Q").pack_into, arrays, 0)
            self._pack_box = partial(struct.Struct(f"{rank}I").pack_into, arrays, 80)
            self._encode = partial(_encode_tiled(), *self._leading, rank, *self._trailing)
        arrays[5 : 4 + rank] = [stride * self._element_bytes for stride in strides[-2::-1]]
        self._strides, self._outer_dim = strides, strides.index(max(strides))


class Call:
    """A kernel's launch, with room for its arguments.

    A `dependent` launch may start early, so its kernel must wait for its predecessor.
    """

    def __init__(
        self,
        function: Function,
        arguments: Sequence[Int32 | Strided | TensorMap],
        *,
        threads: int,
        shared_bytes: int,
        dependent: bool,
    ) -> None:
        self._function, self._dependent = function, dependent
        self._context = int(driver.primary_context(function.device_index))
        self._maps = [each for each in arguments if isinstance(each, TensorMap)]
        self._geometries: tuple[Geometry, ...] | None = None  # that the maps now describe
        self._packed = [each for each in arguments if not isinstance(each, TensorMap)]
        layout = struct.Struct("".join(each.format for each in self._packed))
        self._values = ctypes.create_string_buffer(layout.size)
        self._pack = partial(layout.pack_into, self._values, 0)
        locations, formats = [], ""
        for each in arguments:
            if isinstance(each, TensorMap):
                locations.append(each.location)
            else:
                formats += each.format
                offset = struct.calcsize(formats) - struct.calcsize(each.format)
                locations.append(ctypes.addressof(self._values) + offset)
        self._table = (ctypes.c_void_p * len(locations))(*locations)
        self._table_address = ctypes.addressof(self._table)
        self._lock = threading.Lock()  # the driver reads the arguments with the GIL released
        self._stream = self._ctas = self._cluster_ctas = 0
        self._config = config = cu.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = threads, shared_bytes

    def launch(
        self,
        stream: int,
        context: int,
        ctas: int,
        cluster_ctas: int,
        addresses: Sequence[int],
        geometries: tuple[Geometry, ...],
        values: Sequence[float],
    ) -> None:
        """Queue the kernel on a raw stream handle.

        Args:
            context: The raw handle of the thread's current context, which is 0 if it has none.
            addresses: That of each TensorMap's tensor, which is a multiple of 16.
            geometries: That of each TensorMap.
            values: The other arguments in their order. A Strided is its address and its strides.
        """
        function = self._function
        handle = function.handle
        if context != self._context:
            if not driver.is_current(function.device_index):  # another GPU's context, or none
                with driver.entered(driver.primary_context(function.device_index)):
                    grid = ctas, cluster_ctas
                    return self.launch(stream, self._context, *grid, addresses, geometries, values)
            # A green context stays current, because stream 0 means its own default stream.
            handle = function.portable_handle
        with self._lock:
            try:
                self._pack(*values)
            except (struct.error, OverflowError) as error:
                raise ArgumentError(self._explain_overflow(values)) from error
            if geometries != self._geometries:
                self._describe(addresses, geometries)
            elif addresses:
                for tensor_map, address in zip(self._maps, addresses):  # noqa: B905 (it is slow)
                    tensor_map.words[0] = address
            if stream != self._stream:
                self._config.hStream, self._stream = cu.CUstream(stream), stream
            if ctas != self._ctas:
                self._config.gridDimX = self._ctas = ctas
            if cluster_ctas != self._cluster_ctas:
                attributes = _attributes(cluster_ctas, self._dependent)
                self._config.attrs, self._config.numAttrs = attributes, len(attributes)
                self._cluster_ctas = cluster_ctas
            result = cu.cuLaunchKernelEx(self._config, handle, self._table_address, 0)
        if result[0]:
            check(result, f"launch {function.name}")
        return None

    def _describe(self, addresses: Sequence[int], geometries: tuple[Geometry, ...]) -> None:
        described, self._geometries, reusable = self._geometries, None, True
        for index, tensor_map in enumerate(self._maps):
            if described and geometries[index] == described[index]:
                tensor_map.words[0] = addresses[index]
            else:
                reusable &= tensor_map.describe(addresses[index], geometries[index])
        self._geometries = geometries if reusable else None

    def _explain_overflow(self, values: Sequence[float]) -> str:
        fields = ((each.name, code) for each in self._packed for code in each.format)
        for (name, code), value in zip(fields, values, strict=False):
            try:
                struct.pack(code, value)
            except (struct.error, OverflowError):
                return f"{name} is {value}, which does not fit in {8 * struct.calcsize(code)} bits"
        return f"{self._function.name} was given {len(values)} values, which is the wrong number"


@cache
def _attributes(cluster_ctas: int, dependent: bool) -> list[Any]:
    """Making these takes half as long as a whole call. A launch config keeps a copy of them."""
    attributes = []
    if dependent:
        attributes.append(early := cu.CUlaunchAttribute())
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if cluster_ctas > 1:
        attributes.append(cluster := cu.CUlaunchAttribute())
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = cluster.value.clusterDim
        shape.x, shape.y, shape.z = cluster_ctas, 1, 1
    return attributes
