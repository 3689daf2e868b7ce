"""A predecessor that lets the next kernel start long before it has written that kernel's input."""

import torch

from cutegen._build import target_of
from cutegen.archs import SM90
from cutegen.emitters.emit import INCLUDE_DIR
from cutegen.runtime import cache, compiler, driver, launch
from cutegen.runtime.artifact import Source

LATE_WRITER = """
#include "cutegen/pipeline.cuh"
#include "cutegen/tensors.cuh"
using Bytes = cutegen::Strided<unsigned char, 1>;
extern "C" __global__ void late_writer(Bytes target, Bytes source, int count) {
  cutegen::wait_for_predecessor();
  cutegen::admit_successor();
  for (const auto start = cutegen::nanoseconds(); cutegen::nanoseconds() - start < 300000;) {}
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    *target.at(i) = *source.at(i);
  }
}
"""


def write_late(target, source):
    """Queue a copy that lets its successor start, and only then, much later, does its work."""
    code = Source("late_writer", LATE_WRITER, "", INCLUDE_DIR, 0)
    cubin = cache.get(compiler.find(), code, target_of(SM90)).cubin
    function = driver.load(cubin, code.name, 0, torch.cuda.current_device())
    pointers = [launch.Strided(name, [1], 1) for name in ("target", "source")]
    arguments = [*pointers, launch.Int32("count", source.nbytes)]
    call = launch.Call(function, arguments, ctas=8, cluster_ctas=1, threads=256, shared_bytes=0)
    torch.cuda._sleep(20_000_000)  # holds the stream until the successor is queued too
    call.launch(torch.cuda.current_stream().cuda_stream, (target.data_ptr(), source.data_ptr()))
