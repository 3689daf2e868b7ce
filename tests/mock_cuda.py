"""Running C++ launchers and Python bindings on one mock driver, which records their launches."""

import ctypes
import subprocess
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import driver as cu

from cutegen.core.arguments import Strided
from cutegen.core.launcher import render_launcher
from cutegen.core.render import INCLUDE_DIR, _environment
from cutegen.runtime import driver, headers
from cutegen.runtime import launch as runtime

STREAM = 0x5000
_FIRST_ALLOCATION = 1 << 60


class At(NamedTuple):
    """A tensor that is only an address, such as a temporary of a plan."""

    address: int
    shape: tuple[int, ...]
    element_bytes: int
    strides: tuple[int, ...] | None = None  # by default it is contiguous

    @classmethod
    def of(cls, x):
        if not isinstance(x, At):
            return cls(x.data_ptr(), tuple(x.shape), x.element_size(), x.stride())
        strides = [1] * len(x.shape)
        for dim in range(len(x.shape) - 1, 0, -1):
            strides[dim - 1] = strides[dim] * x.shape[dim]
        return x._replace(strides=x.strides or tuple(strides))


class Shape(tuple):
    """The value of a field that has a tensor's sizes, but not the tensor."""


class _Given(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("is_given", "address", "element_bytes", "rank")),
        *((name, c_int64 * 6) for name in ("shape", "strides")),
        ("number", c_double),
    )

    @classmethod
    def of(cls, value):
        if value is None or isinstance(value, int | float):
            return cls(value is not None, number=value or 0)
        x = At.of(At(0, tuple(value), 1) if isinstance(value, Shape) else value)
        return cls(True, x.address, x.element_bytes, len(x.shape), x.shape, x.strides)


class Refused(Exception):
    """A launcher has thrown."""


def _record(spec, config, table):
    """Return a launch's grid and attributes, and the bytes of each argument."""
    keys = "ctas", "threads", "shared bytes", "stream", "dependent", "cluster_ctas"
    record = {"kernel": spec.name, **dict(zip(keys, config, strict=True))}
    for index, x in enumerate(spec.arguments):
        size = 4 if x.is_scalar else 8 + 8 * x.rank if isinstance(x, Strided) else 128
        record[x.name] = ctypes.string_at(table[index], size)
    return record


def _entry_points(spec, header):
    sets = (f"mock::set(x.{field.name}, given[{i}]);" for i, field in enumerate(header.fields))
    estimate = "*us = estimated_us(*context, m, n, k);" * ("estimated_us" in header.text)
    return f"""{header.text.replace("#pragma once", "")}
const void* cutegen_kernels::{spec.name}::entry() {{ return "{spec.name}"; }}
namespace cutegen::host::{spec.name} {{
extern "C" const char* launch_{spec.name}(Context* context, const mock::Given* given) {{
  return mock::guarded([&] {{ Arguments x; {" ".join(sets)} launch(*context, x); }});
}}
extern "C" void estimate_{spec.name}(Context* context, int m, int n, int k, double* us) {{
  (void)context, (void)m, (void)n, (void)k, (void)us; {estimate}
}}
}}
"""


class Mock:
    """The launchers of some kernels, linked to the mock."""

    def __init__(self, specs, folder):
        self._specs = {spec.name: spec for spec in specs}
        self.headers = {spec.name: render_launcher(spec) for spec in self._specs.values()}
        source = Path(__file__).with_suffix(".cpp").read_text()
        source += "".join(_entry_points(x, self.headers[x.name]) for x in self._specs.values())
        (folder / "mock.cpp").write_text(source)
        # With -Bsymbolic the launchers call the mock, even if torch has loaded the real runtime.
        flags = "-std=c++17 -Wall -Wextra -Werror -shared -fPIC -Wl,-Bsymbolic"
        includes = [f"-I{INCLUDE_DIR}", *(f"-isystem{x}" for x in headers.cuda_dirs())]
        command = ["g++", *flags.split(), *includes, "mock.cpp", "-o", "mock.so"]
        subprocess.run(command, cwd=folder, check=True)
        self.library = ctypes.CDLL(str(folder / "mock.so"))
        self.library.open_context.restype = c_void_p
        self._records, self.allocations, self.is_full = [], {}, False
        self._callbacks = (
            ctypes.CFUNCTYPE(None, c_char_p, POINTER(c_int64), POINTER(c_void_p))(self._launched),
            ctypes.CFUNCTYPE(c_int64, c_int64)(self._allocate),
        )
        self.library.listen(*self._callbacks)

    def _launched(self, name, config, table):
        self._records.append(_record(self._specs[name.decode()], config[:6], table))

    def _allocate(self, nbytes):
        address = _FIRST_ALLOCATION + (len(self.allocations) << 32)
        self.allocations[address] = nbytes
        return 0 if self.is_full else address

    @contextmanager
    def context(self, sm_count=None, batch_invariant=False, arch=None):
        handle = self.library.open_context(c_int64(STREAM), sm_count or 0, batch_invariant)
        try:
            yield c_void_p(handle)
        finally:
            self.library.close_context(c_void_p(handle))

    def launch(self, context, spec, fields):
        """Call a C++ launcher, and return its launches. None leaves a field as it is."""
        names = [field.name for field in self.headers[spec.name].fields]
        assert {k for k, x in fields.items() if x is not None} <= set(names), (spec.name, names)
        given = (_Given * len(names))(*(_Given.of(fields.get(name)) for name in names))
        function = self.library[f"launch_{spec.name}"]
        function.restype, self._records = c_char_p, []
        if error := function(context, given):
            assert not self._records, "a launcher must throw before its first launch"
            raise Refused(error.decode())
        return self._records

    def estimated_us(self, context, spec, m, n, k):
        us = c_double()
        self.library[f"estimate_{spec.name}"](context, m, n, k, ctypes.byref(us))
        return us.value

    def python_launcher(self, monkeypatch):
        """Return a function that calls a kernel's real Python binding, and gives its launch."""
        found, ids = [], cu.CUlaunchAttributeID

        def launch_kernel(config, spec, table, extra):
            values = {x.id: x.value for x in config.attrs[: config.numAttrs]}
            early = values.pop(ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, None)
            cluster = values.pop(ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, None)
            assert not values
            numbers = config.gridDimX, config.blockDimX, config.sharedMemBytes, int(config.hStream)
            numbers += (early.programmaticStreamSerializationAllowed if early else 0,)
            numbers += (cluster.clusterDim.x if cluster else 1,)
            found.append(_record(spec, numbers, ctypes.cast(table, POINTER(c_void_p))))
            return (0,)

        monkeypatch.setattr(cu, "cuLaunchKernelEx", launch_kernel)
        monkeypatch.setattr(driver, "primary_context", lambda device: 0)
        monkeypatch.setattr(driver, "version", lambda: (13, 0))
        monkeypatch.setattr(runtime, "_encode_tiled", lambda: self.library.cuTensorMapEncodeTiled)

        @cache
        def binding(spec):
            namespace = {}
            exec(_environment().get_template("binding.py.j2").render(spec=spec), namespace)
            return namespace["Binding"](driver.Function(spec.name, spec, spec, 0))

        def launch(spec, values):
            binding(spec).launch(**values | {"stream": STREAM, "context": 0})
            return found.pop()

        return launch
