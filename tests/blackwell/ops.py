"""Makes cutegen's ops launch their opt-in kernels through the model."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

from blackwell import state, toolchain
from blackwell.model import ModelledKernel, Settings
from blackwell.ptx import UnmodelledError
from cutegen import archs
from cutegen.core.render import emit
from cutegen.core.spec import Spec
from cutegen.jit import build, kernels
from cutegen.runtime import driver, launch


@dataclass
class Model:
    """The settings of the next launches, which may be changed, and the kernels launched so far."""

    settings: Settings
    launched: set[ModelledKernel] = field(default_factory=set)


_models: list[Model] = []  # the last one is in force


class _ModelledCall(launch.Call):
    """A launch with the model's extra argument. It waits, so no CUDA graph can hold it."""

    def __init__(self, kernel: ModelledKernel, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._kernel, self._last_argument = kernel, ctypes.c_uint64()
        locations = *self._table, ctypes.addressof(self._last_argument)
        self._table = (ctypes.c_void_p * len(locations))(*locations)
        self._table_address = ctypes.addressof(self._table)

    def launch(self, stream: int, context: int, ctas: int, cluster_ctas: int, *rest: Any) -> None:
        addresses, geometries, _ = rest
        self._describe(addresses, geometries)
        maps = list(map(_described, self._maps, addresses, geometries))

        def queue(last_argument: int) -> None:
            self._last_argument.value = last_argument
            # The model's own tensors have made the GPU's context current.
            launch.Call.launch(self, stream, self._context, ctas, cluster_ctas, *rest)

        _models[-1].launched.add(self._kernel)
        self._kernel.run(queue, ctas, maps, _models[-1].settings)


class _DescribedMap(launch.TensorMap):
    def __init__(self, name: str, *, element_bytes: int, swizzle_bytes: int) -> None:
        super().__init__(name, element_bytes=element_bytes, swizzle_bytes=swizzle_bytes)
        self.element_bytes, self.swizzle_bytes = element_bytes, swizzle_bytes


def _described(given: Any, address: int, geometry: Sequence[Sequence[int]]) -> state.TensorMap:
    sizes, strides, box = (each[::-1] for each in geometry)
    if given.swizzle_bytes not in (0, box[0] * given.element_bytes):
        raise UnmodelledError(
            f"the model lacks boxes narrower than their swizzle, as {given.name}'s"
        )
    return state.TensorMap.of(
        given.words,
        address,
        stride_bytes=[stride * given.element_bytes for stride in (1, *strides[1:])],
        sizes=sizes,
        box=box,
        swizzle_bytes=given.swizzle_bytes,
    )


def modelled(spec: Spec) -> ModelledKernel:
    """Compile the kernel for its real target, and rewrite it. This needs no GPU."""
    target = build.target_of(archs.get(spec.arch))
    return ModelledKernel(spec.name, toolchain.kernel_ptx(emit(spec), target))


@cache
def _load(spec: Spec, device_index: int) -> Any:
    kernel = modelled(spec)
    namespace: dict[str, Any] = {}
    exec(emit(spec).binding, namespace)
    replaced = {"Call": partial(_ModelledCall, kernel), "TensorMap": _DescribedMap}
    namespace["runtime"] = SimpleNamespace(**vars(launch) | replaced)
    cubin = toolchain.assemble(kernel.ptx)
    function = driver.load(cubin, spec.entry_point, namespace["SHARED_BYTES"], device_index)
    return kernels._Loaded(function, namespace["Binding"])


@contextmanager
def through_model(settings: Settings) -> Iterator[Model]:
    """Run the opt-in kernels that the ops choose through the model, and all others as they are."""
    plain_load = kernels._load

    def load(spec: Spec, device_index: int) -> Any:
        return (_load if spec.opt_in else plain_load)(spec, device_index)

    _models.append(Model(settings))
    try:
        with mock.patch.object(kernels, "_load", load):
            kernels.choose_afresh()
            yield _models[-1]
    finally:
        _models.pop()
        kernels.choose_afresh()
