"""A predecessor that lets the next kernel start long before it has written that kernel's input."""

import torch

from cutegen import _settings, archs
from cutegen.archs.arch import Feature
from cutegen.core.render import INCLUDE_DIR, _environment
from cutegen.jit.build import target_of
from cutegen.runtime import cache, compiler, driver, launch
from cutegen.runtime.artifact import Source

LATE_WRITER = """
#include "cutegen/sync/pipeline.cuh"
#include "cutegen/arch/tensors.cuh"
using Bytes = cutegen::Strided<unsigned char, 1>;
extern "C" __global__ void late_writer(Bytes target, Bytes source, int count) {
  cutegen::pdl_wait();
  cutegen::pdl_launch_dependents();
  for (const auto start = cutegen::nanoseconds(); cutegen::nanoseconds() - start < 300000;) {}
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    *target.at(i) = *source.at(i);
  }
}
"""


def chip_at_hand():
    return archs.of_capability(torch.cuda.get_device_capability())


def compiled(name, text, arch, chip):
    source = _environment().get_template("common/kernel.j2").module.target(arch) + text
    return cache.get(
        compiler.find(), Source(name, source, "", INCLUDE_DIR, 0), target_of(chip)
    ).cubin


def launch_source(name, text, tensors, *numbers, ctas, threads):
    """Returns a function that queues a test's own kernel."""
    arch = archs.get(_settings.current().arch)
    cubin = compiled(name, text, arch, chip_at_hand())
    function = driver.load(cubin, name, 0, torch.cuda.current_device())
    arguments = [launch.Strided(name, rank=1) for _ in tensors]
    arguments += [launch.Int32(name) for _ in numbers]
    dependent = Feature.DEPENDENT_LAUNCH in arch.features
    call = launch.Call(function, arguments, threads=threads, shared_bytes=0, dependent=dependent)
    values = [*(x for tensor in tensors for x in (tensor.data_ptr(), 1)), *numbers]
    context = int(driver.primary_context(0))
    return lambda: call.launch(
        torch.cuda.current_stream().cuda_stream, context, ctas, 1, (), (), values
    )


def write_late(target, source):
    """Queue a copy that lets its successor start, and only then, much later, does its work."""
    queue = launch_source(
        "late_writer", LATE_WRITER, [target, source], source.nbytes, ctas=8, threads=256
    )
    torch.cuda._sleep(20_000_000)  # holds the stream until the successor is queued too
    queue()
