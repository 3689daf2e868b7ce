"""The ops on a partition of the GPU's SMs."""

import contextlib

import pytest
import torch
import weights
from cuda.bindings import driver as cu
from heads import padded
from operands import exact, product, same_bits

import cutegen
from cutegen.runtime import driver, green_contexts

pytestmark = [pytest.mark.gpu, pytest.mark.own_target]

IGNORE_COSCHEDULING = 1  # a flag of cuDevSmResourceSplitByCount that gives up large clusters


def call(function, *arguments):
    return driver.check(function(*arguments), function.__name__)


def partition(sms, flags=0, remainder=False):
    """Return a green context on `sms` SMs, or on those that they leave."""
    torch.zeros(1, device="cuda")
    device = call(cu.cuDeviceGet, 0)
    whole = call(cu.cuDeviceGetDevResource, device, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    status, groups, _, rest = cu.cuDevSmResourceSplitByCount(1, whole, flags, sms)
    assert not status
    description = call(cu.cuDevResourceGenerateDesc, [rest if remainder else groups[0]], 1)
    return call(cu.cuGreenCtxCreate, description, device, 1)


def as_current_context(green):
    return driver.entered(call(cu.cuCtxFromGreenCtx, green))


def on_its_stream(green):
    stream = call(cu.cuGreenCtxStreamCreate, green, 1, 0)
    return torch.cuda.stream(torch.cuda.ExternalStream(int(stream)))


@contextlib.contextmanager
def synchronized(scope):
    torch.cuda.synchronize()
    with scope:
        yield
        torch.cuda.current_stream().synchronize()


each_way = pytest.mark.parametrize("enter", [as_current_context, on_its_stream])


@each_way
def test_kernels_keep_stream_order(enter):
    q, k, v = padded(2, 300, 300)
    expected, late = cutegen.attention(q, k, v), torch.zeros_like(q)
    with synchronized(enter(partition(16))):
        for _ in range(3):  # the first round may wait for kernels to load
            late.zero_(), torch.cuda.current_stream().synchronize()
            torch.cuda._sleep(20_000_000)
            got = cutegen.attention(late.copy_(q), k, v).clone()
    assert same_bits(got, expected)


@each_way
@pytest.mark.parametrize("split", ["remainder", "scattered", "smallest"])
def test_split_k_uses_only_clusters_that_the_partition_holds(enter, split):
    """The same shapes have run on the whole GPU before, and nobody sets sm_count."""
    most = (torch.cuda.get_device_properties().multi_processor_count - 8) // 8 * 8
    green = {
        "remainder": lambda: partition(most, remainder=True),
        "scattered": lambda: partition(most // 4, IGNORE_COSCHEDULING),
        "smallest": lambda: partition(2, IGNORE_COSCHEDULING),
    }[split]()
    operands, weight = exact(4, 256, 8192), weights.exact("int4g128", 256, 8192)
    x, packed = operands[0].bfloat16(), cutegen.pack_weight(weight)

    def both():
        return cutegen.blockwise_gemm(*operands), cutegen.marlin_gemm(x, packed)

    on_whole_gpu = both()
    with synchronized(enter(green)):
        gemm, marlin = both()
    assert torch.equal(gemm, product(*operands).bfloat16())
    assert torch.equal(marlin, on_whole_gpu[1])


def test_a_graph_can_be_captured_on_a_partition():
    operands, graph = exact(4, 256, 8192), torch.cuda.CUDAGraph()
    with synchronized(on_its_stream(partition(8, IGNORE_COSCHEDULING))):
        graph.capture_begin()
        got = cutegen.blockwise_gemm(*operands)
        graph.capture_end()
        graph.replay()
    assert torch.equal(got, product(*operands).bfloat16())


def test_only_a_partition_limits_clusters(target):
    assert green_contexts.largest_cluster(0, 0) is None
    with as_current_context(partition(32)):
        assert green_contexts.largest_cluster(0, 0) >= (8 if target.name == "sm90" else 1)
