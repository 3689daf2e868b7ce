"""Devices and loaded kernels, through the CUDA driver."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from cutegen._errors import DriverError


def check(result: tuple[Any, ...], action: str) -> Any:
    """Unpack a driver call's result: its value if it has one."""
    status, *values = result
    if status:
        text = cu.cuGetErrorString(status)[1] or b"unknown error"
        raise DriverError(f"could not {action}: {status.name} ({text.decode()})")
    return values[0] if values else None


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    capability: tuple[int, int]
    sm_count: int


def start() -> None:
    try:
        result = cu.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise DriverError("found no NVIDIA driver (libcuda.so.1)") from error
    check(result, "start the CUDA driver")


@cache
def version() -> tuple[int, int]:
    """Return the newest CUDA release that the driver runs."""
    start()
    number = check(cu.cuDriverGetVersion(), "read the driver's version")
    return number // 1000, number % 1000 // 10


def device_count() -> int:
    start()
    return int(check(cu.cuDeviceGetCount(), "count the GPUs"))


@cache
def device(index: int) -> Device:
    start()
    handle = check(cu.cuDeviceGet(index), f"find GPU {index}")

    def attribute(name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(key, handle), f"query GPU {index}"))

    name = check(cu.cuDeviceGetName(128, handle), f"query GPU {index}").split(b"\0")[0].decode()
    capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    return Device(index, name, capability, attribute("MULTIPROCESSOR_COUNT"))


@cache
def primary_context(index: int) -> Any:
    start()
    handle = check(cu.cuDeviceGet(index), f"find GPU {index}")
    return check(cu.cuDevicePrimaryCtxRetain(handle), f"open GPU {index}")


def is_current(index: int) -> bool:
    """Whether the thread's current context, be it a primary or a green one, is on this GPU."""
    status, gpu = cu.cuCtxGetDevice()
    return not status and int(gpu) == index


@contextlib.contextmanager
def entered(context: Any) -> Iterator[None]:
    check(cu.cuCtxPushCurrent(context), "enter the GPU's context")
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@dataclass(frozen=True)
class Function:
    """A kernel loaded on one device. It stays loaded, since captured graphs refer to it."""

    name: str
    handle: Any  # in the device's primary context
    portable_handle: Any  # the driver resolves it in any context, such as a green one
    device_index: int


def load(cubin: bytes, name: str, shared_bytes: int, device_index: int) -> Function:
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    with entered(primary_context(device_index)):
        gpu = check(cu.cuCtxGetDevice(), f"find GPU {device_index}")
        library = check(cu.cuLibraryLoadData(cubin, [], [], 0, [], [], 0), f"load {name}")
        kernel = check(cu.cuLibraryGetKernel(library, name.encode()), f"find {name}")
        handle = check(cu.cuKernelGetFunction(kernel), f"load {name}")
        check(
            cu.cuKernelSetAttribute(limit, shared_bytes, kernel, gpu),
            f"give {name} its shared memory",
        )
    return Function(name, handle, cu.CUfunction(int(kernel)), device_index)
