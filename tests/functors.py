"""Running the C++ that a user's function becomes, on the host."""

import ctypes
import inspect

import host
import torch

from cutegen.core import tracer
from cutegen.core.dtypes import DataType
from cutegen.core.expr import Bound, Kind
from cutegen.core.render import INCLUDE_DIR, _environment
from cutegen.core.tensors import TensorInfo
from cutegen.ops._signature import DATA_TYPES

_DEVICE_FUNCTIONS = """
#include <cmath>
#include <cstdint>
#include <cstring>
#define CUTE_DEVICE inline
namespace cutegen {
constexpr float kLog2E = 1.4426950408889634f;
template <class T, int kRank> struct Strided { T* data; int64_t stride[kRank]; };
float fast_exp2(float x) { return exp2f(x); }
float fast_tanh(float x) { return tanhf(x); }
float min_or_nan(float a, float b) { return a != a || a < b ? a : b; }
float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }
}
float rsqrtf(float x) { return 1 / sqrtf(x); }
float __fdividef(float a, float b) { return a * (1 / b); }
float __int_as_float(int bits) { float x; memcpy(&x, &bits, 4); return x; }
#define asm(...)
#define __builtin_assume(...)
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
using namespace cutegen;
"""

_KERNEL = """
{% import "common/functor.j2" as functor %}
namespace case{{ index }} {
{{ functor.define(f) }}
extern "C" void run{{ index }}(int count, double* in, double* out, long* words, double* numbers) {
{% for x in f.arguments %}
{% if x.is_scalar %}
  const {{ x.number }} {{ x.name }} = *numbers++;
{% else %}
  Strided<const {{ x.dtype | cpp_type }}, {{ x.rank }}> {{ x.name }};
  memcpy(&{{ x.name }}, words, sizeof({{ x.name }})), words += {{ x.rank + 1 }};
{% endif %}
{% endfor %}
  const auto f = {{ functor.instance(f) }};
  for (int i = 0; i < count; ++i) {
{% for x in f.hook.inputs %}
    const {{ x.type }} {{ x.name }} = *in++;
{% endfor %}
    const auto row = f.row({{ f.hook.inputs | selectattr("per_row") | join(", ", "name") }});
    out[i] = f(row, {{ f.hook.inputs | rejectattr("per_row") | join(", ", "name") }});
  }
}
}
"""


def kind_of(value):
    if isinstance(value, torch.Tensor):
        unit_stride = value.dim() > 0 and value.stride(-1) == 1
        return Kind(DATA_TYPES[value.dtype], value.dim(), value.dtype == torch.bool, unit_stride)
    dtype = DataType.f32 if isinstance(value, float) else DataType.s32
    return Kind(dtype, is_bool=isinstance(value, bool))


def taken_by(function, args):
    return {k: x for k, x in args.items() if k in inspect.signature(function).parameters}


def results(functions, hook, inputs, args, folder):
    """Return each function's results for `inputs`, which has a vector for each of the hook's."""
    kinds = {name: kind_of(value) for name, value in args.items()}
    functors = [tracer.functor(function, hook, **kinds) for function in functions]
    header = (INCLUDE_DIR / "cutegen/functor_math.cuh").read_text().partition('.cuh"')[2]
    kernel = _environment().from_string(_KERNEL)
    kernels = "".join(kernel.render(f=f, index=i) for i, f in enumerate(functors))
    library = host.built(_DEVICE_FUNCTIONS + header + kernels, folder)
    rows = torch.stack([x.double() for x in inputs], 1)
    found = []
    for index, functor in enumerate(functors):
        out = torch.empty(len(rows), dtype=torch.float64)
        buffers = rows, out, *_packed(functor, args)
        library[f"run{index}"](len(rows), *(ctypes.c_void_p(x.data_ptr()) for x in buffers))
        found.append(out)
    return found


def _packed(functor, args):
    def info(x):
        return TensorInfo("", tuple(x.shape), x.stride(), DATA_TYPES[x.dtype], 0, x.data_ptr())

    values = {k: info(x) if isinstance(x, torch.Tensor) else x for k, x in args.items()}
    given = Bound(functor, values).arguments()
    ordered = [given[argument.name] for argument in functor.arguments]
    words = [w for x in ordered if isinstance(x, TensorInfo) for w in (x.address, *x.strides)]
    numbers = [x for x in ordered if not isinstance(x, TensorInfo)]
    return torch.tensor(words, dtype=torch.int64), torch.tensor(numbers, dtype=torch.float64)
