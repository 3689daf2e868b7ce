"""Every form of cp.async, into shared memory that is full of poison."""

import itertools

import pytest
import torch
from late_writer import launch_source

pytestmark = pytest.mark.gpu

POISON, SLOT = 0xA5, 32  # each lane copies into the start of a slot of its own
COPIES = [
    (size, prefetch, cache)
    for size, cache in ((4, "kAll"), (8, "kAll"), (16, "kAll"), (16, "kGlobal"))
    for prefetch in ("false", "true")
]
# The call, and the bytes that a lane then has from the source and in all.
PREDICATES = {
    "copy(slot, source)": lambda i, size: (size, size),
    "copy(slot, source, lane % (kBytes + 1))": lambda i, size: (i % (size + 1), size),
    "copy_or_zero(slot, odd ? source : nullptr, odd)": lambda i, size: (i % 2 * size, size),
    "copy_if(slot, odd ? source : nullptr, odd)": lambda i, size: (i % 2 * size, i % 2 * size),
}
WAITS = {
    "groups": "cp_async_commit(), cp_async_commit(), cp_async_wait_groups<1>(), __syncwarp();",
    "drain": "cp_async_drain(), __syncwarp();",
    "noinc": 'cp_async_arrive(&barrier.word), barrier.wait(phase++ % 2, "");',
}
FORMS = list(itertools.product(WAITS, COPIES, PREDICATES))

FORM = """
  probe([&](uint32_t slot, const void* source) {{
    constexpr int kBytes = {0};
    CpAsync<kBytes, {1}, Cache::{2}>::{call};
    {wait}
  }});"""
SOURCE = """
#include "cutegen/sync/pipeline.cuh"
#include "cutegen/arch/tensors.cuh"
using namespace cutegen;
extern "C" __global__ void probe_copies(Strided<uint4, 1> out, Strided<const uint4, 1> in) {
  __shared__ uint4 slots[32][2];
  __shared__ Barrier<false> barrier;
  const int lane = threadIdx.x, odd = lane % 2;
  int form = 0, phase = 0;
  if (lane == 0) barrier.init(32);
  pdl_wait();
  const auto probe = [&](auto copy_and_wait) {
    slots[lane][0] = slots[lane][1] = {0xA5A5A5A5, 0xA5A5A5A5, 0xA5A5A5A5, 0xA5A5A5A5};
    __syncthreads();
    copy_and_wait(cute::cast_smem_ptr_to_uint(slots[lane]), in.at((32 * form + lane) * 2));
    for (int i = 0; i < 2; ++i) *out.at((32 * form + 31 - lane) * 2 + i) = slots[31 - lane][i];
    __syncthreads();
    ++form;
  };
"""
SOURCE += "".join(FORM.format(*x, call=call, wait=WAITS[wait]) for wait, x, call in FORMS) + "}"


@pytest.fixture
def probed(target):
    source = torch.randint(1, POISON, (len(FORMS), 32, SLOT), dtype=torch.uint8, device="cuda")
    out = torch.zeros_like(source)
    launch_source("probe_copies", SOURCE, [out, source], ctas=1, threads=32)()
    return source.cpu(), out.cpu()


@pytest.mark.parametrize("call", PREDICATES)
@pytest.mark.parametrize("wait", WAITS)
def test_each_form_writes_its_bytes_and_no_others(probed, wait, call):
    for copy in COPIES:
        source, out = (each[FORMS.index((wait, copy, call))] for each in probed)
        expected = torch.full_like(out, POISON)
        for lane in range(32):
            copied, written = PREDICATES[call](lane, copy[0])
            expected[lane, :written] = 0
            expected[lane, :copied] = source[lane, :copied]
        assert torch.equal(out, expected), copy
