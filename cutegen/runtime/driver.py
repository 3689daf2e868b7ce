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


def version() -> tuple[int, int]:
    """The newest CUDA release that the driver runs."""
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
    handle: Any
    context: Any


def load(cubin: bytes, name: str, shared_bytes: int, device_index: int) -> Function:
    context = primary_context(device_index)
    with entered(context):
        module = check(cu.cuModuleLoadData(cubin), f"load {name}")
        handle = check(cu.cuModuleGetFunction(module, name.encode()), f"find {name}")
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(handle, limit, shared_bytes), f"give {name} its shared memory")
    return Function(name, handle, context)
