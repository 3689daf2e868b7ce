"""What every op promises, as docs/ops.md lists it."""

import ctypes
import threading

import pytest
import torch
from cuda.bindings import driver as cu
from late_writer import write_late
from operands import E4M3, column_major, exact, product, quantized, random, same_bits
from promises import kernels_launched, reset_peak_memory

import cutegen
from cutegen.archs.arch import Feature
from cutegen.runtime import launch

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16
HAS_TMA = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
SHAPES = [(4, 2112, 7168), (1024, 4096, 512)]  # on sm90, one for each schedule
each_schedule = pytest.mark.parametrize("shape", SHAPES, ids=["few_tokens", "many"])


@each_schedule
def test_one_launch_and_no_memory_beyond_the_output_and_stripes(target, shape):
    a, a_scale, b, b_scale = random(*shape)
    schedule, workspace = "splitk" if shape[0] < 64 else "persistent", 0
    if Feature.WGMMA not in target.features:
        schedule, workspace = "mma", torch.cuda.get_device_properties().multi_processor_count << 17
    for scale in (a_scale, column_major(a_scale)):
        (name,) = kernels_launched(lambda s=scale: cutegen.blockwise_gemm(a, s, b, b_scale))
        assert name.startswith(f"blockwise_gemm_{target.name}_{schedule}")
        reset_peak_memory()
        out = cutegen.blockwise_gemm(a, scale, b, b_scale)
        cutegen.blockwise_gemm(a, scale, b, b_scale, out=out)
        stats = torch.cuda.memory_stats()
        assert stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"] <= workspace
        del out


@each_schedule
def test_runs_on_the_current_stream_without_waiting_for_it(shape):
    operands, x = exact(*shape), torch.randn(64, 256, device="cuda")
    a = operands[0].clone()
    stream = torch.cuda.Stream()
    for sleep_cycles in (0, 2_000_000_000):  # the first round loads the kernels
        a.view(torch.uint8).zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(sleep_cycles)
            a.copy_(operands[0])
            out = cutegen.blockwise_gemm(a, *operands[1:])
            cutegen.quantize_fp8(x)
        assert not (sleep_cycles and stream.query())
        stream.synchronize()
    assert torch.equal(out, product(*operands).to(BF16))


@each_schedule
@pytest.mark.also_in_dsl
def test_two_graphs_replay_at_once_on_new_inputs(shape):
    inputs = [exact(*shape, seed=seed) for seed in (1, 2)]
    graphs, outputs, streams = [], [], [torch.cuda.Stream(), torch.cuda.Stream()]
    for operands in inputs:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            outputs.append([cutegen.blockwise_gemm(*operands) for _ in range(5)])
    for seed, operands in enumerate(inputs, 3):
        for old, new in zip(operands, exact(*shape, seed=seed), strict=True):
            old.copy_(new)
    torch.cuda.synchronize()
    for _ in range(50):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for operands, results in zip(inputs, outputs, strict=True):
        assert all(torch.equal(out, product(*operands).to(BF16)) for out in results)


@each_schedule
def test_threads_on_their_own_streams_repeat_the_same_bits(shape):
    inputs = [random(*shape, seed=seed) for seed in range(4)]
    expected = [cutegen.blockwise_gemm(*operands) for operands in inputs]
    outputs = [[torch.empty_like(expected[0]) for _ in range(50)] for _ in inputs]
    torch.cuda.synchronize()

    def work(operands, results):
        cutegen.blockwise_gemm(*operands, out=results[0])  # this thread has no CUDA context yet
        with torch.cuda.stream(torch.cuda.Stream()):
            for out in results[1:]:
                cutegen.blockwise_gemm(*operands, out=out)

    threads = [
        threading.Thread(target=work, args=pair) for pair in zip(inputs, outputs, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    for want, results in zip(expected, outputs, strict=True):
        assert all(same_bits(out, want) for out in results)


@pytest.mark.parametrize(("n", "k"), [(2112, 7168), (7168, 2048)])
@pytest.mark.also_in_dsl
def test_batch_invariance(n, k):
    a, a_scale, b, b_scale = random(4096, n, k)
    with cutegen.configure(batch_invariant=True):
        whole = cutegen.blockwise_gemm(a, a_scale, b, b_scale)
        for m in (1, 7, 16, 33, 64, 128, 200, 512, 1024, 3000):
            rows = torch.randperm(4096, device="cuda")[:m]
            part = a.view(torch.uint8)[rows].view(E4M3)
            assert same_bits(cutegen.blockwise_gemm(part, a_scale[rows], b, b_scale), whole[rows])


@each_schedule
@pytest.mark.parametrize("late", ["a", "a_scale", "b", "b_scale", "bias", "out"])
@pytest.mark.also_in_dsl
def test_gemm_waits_for_a_predecessor_that_signals_early(shape, late):
    tensors = dict(zip(("a", "a_scale", "b", "b_scale"), exact(*shape), strict=True))
    expected = (product(**tensors) + 3).half()
    tensors["bias"] = torch.ones(shape[1], device="cuda")
    tensors["out"] = torch.full(shape[:2], 2, dtype=torch.float16, device="cuda")
    cutegen.blockwise_gemm(**tensors | {"out": tensors["out"].clone()}, accumulate=True)
    source = tensors[late].clone()
    tensors[late].view(torch.uint8).fill_(0xFF)
    write_late(tensors[late], source)
    assert torch.equal(cutegen.blockwise_gemm(**tensors, accumulate=True), expected)


def test_quantize_waits_for_a_predecessor_that_signals_early():
    source = torch.randn(64, 512, device="cuda")
    x = torch.zeros_like(source)
    cutegen.quantize_fp8(x)
    write_late(x, source)
    assert same_bits(cutegen.quantize_fp8(x)[0], quantized(source, 1)[0])


def test_unaligned_activations_are_copied_and_weights_refused():
    a, a_scale, b, b_scale = exact(40, 64, 256)
    expected = product(a, a_scale, b, b_scale).to(BF16)

    def awkward(matrix):
        rows, columns = matrix.shape
        yield matrix.T.contiguous().T
        yield matrix.new_empty(rows, columns + 1)[:, :columns].copy_(matrix)
        yield matrix.new_empty(rows * columns + 1)[1:].view(rows, columns).copy_(matrix)

    for view in awkward(a):
        assert torch.equal(cutegen.blockwise_gemm(view, a_scale, b, b_scale), expected)
    for view in awkward(torch.zeros_like(expected)):
        assert cutegen.blockwise_gemm(a, a_scale, b, b_scale, accumulate=True, out=view) is view
        assert torch.equal(view, expected)
    for view in awkward(b):
        with pytest.raises(ValueError, match=r"^b .* 16.*never copied"):
            cutegen.blockwise_gemm(a, a_scale, view, b_scale)
    repeated = a[:1].expand_as(a), a_scale[:1].expand_as(a_scale)
    assert torch.equal(cutegen.blockwise_gemm(*repeated, b, b_scale), expected[:1].expand(40, 64))


def test_out_may_share_memory_with_an_input():
    a, a_scale, b, b_scale = exact(8192, 1024, 2048)
    expected = product(a, a_scale, b, b_scale).to(BF16)
    assert torch.equal(cutegen.blockwise_gemm(a, a_scale, b, b_scale, out=a.view(BF16)), expected)


@pytest.mark.skipif(not HAS_TMA, reason="needs a GPU with TMA")
def test_a_tensor_map_is_the_drivers_but_for_bit_85_of_a_small_tensor():
    pool = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    ours = launch.TensorMap("x", element_bytes=2, swizzle_bytes=128)
    resized = [(rows, 16 * rows) for rows in (501, 17, 4097, 16, 18, 19, 16_000, 256, 257)]
    for rows, offset in [(64, 0), (64, 4096 + 48), (3, 16), (3, 1 << 27), (500, 1 << 27), *resized]:
        address = pool.data_ptr() + offset
        ours.describe(address, ((rows, 4096), (4104, 1), (8, 64)))
        status, drivers = cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,
            address,
            [cu.cuuint64_t(4096), cu.cuuint64_t(rows)],
            [cu.cuuint64_t(2 * 4104)],
            [cu.cuuint32_t(64), cu.cuuint32_t(8)],
            [cu.cuuint32_t(1), cu.cuuint32_t(1)],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        assert not status
        got, expected = (
            int.from_bytes(ctypes.string_at(x, 128), "little")
            for x in (ours.location, drivers.getPtr())
        )
        assert got == (expected & ~(1 << 85) if rows == 3 else expected)


def test_refusals_come_before_any_launch():
    a, a_scale, b, b_scale = exact(4, 64, 256)
    out = torch.full((4, 64), 7.0, device="cuda")
    with pytest.raises(ValueError, match="b_scale is on cpu"):
        cutegen.blockwise_gemm(a, a_scale, b, b_scale.cpu(), out=out)
    with pytest.raises(ValueError, match=r"out has .* must not overlap"):
        cutegen.blockwise_gemm(a, a_scale, b, b_scale, out=out[:1].expand(4, 64))
    assert (out == 7).all()


def test_sm_count_bounds_the_grid(capfd, monkeypatch):
    monkeypatch.setenv("CUTEGEN_PRINT_CONFIGS", "1")
    for m in (2, 2, 2048):
        with cutegen.configure(sm_count=21):
            cutegen.blockwise_gemm(*exact(m, 7168, 1024))
    lines = capfd.readouterr().err.splitlines()
    assert [line.split()[2] for line in lines] == ["m=2", "m=2048"]  # each problem once
    assert all(int(line.split(" ctas=")[1].split()[0]) <= 21 for line in lines)
