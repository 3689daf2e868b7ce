"""blockwise_gemm gives the right numbers, with every layout and epilogue."""

import pytest
import torch
from operands import (
    E4M3,
    column_major,
    dequantize,
    exact,
    frame_is_intact,
    framed,
    product,
    random,
    same_bits,
)  # fmt: skip

import cutegen
from cutegen.emitters.gemm.last_wave import LastWaveSpec
from cutegen.emitters.gemm.persistent import PersistentSpec
from cutegen.emitters.gemm.split_k import SplitKSpec
from cutegen.emitters.gemm.variants import entries

pytestmark = pytest.mark.gpu

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def splitting(arch):
    return [layout for layout in entries(arch) if layout.schedule is not PersistentSpec]


def last_wave(arch):
    return [layout for layout in entries(arch) if layout.schedule is LastWaveSpec]


def widest(arch):
    """Return the widest tiles, and the first config that splits K in a cluster or by stream-K."""
    dividing = [layout for layout in splitting(arch) if layout not in last_wave(arch)]
    return list(dict.fromkeys([*entries(arch)[:3], dividing[0]]))


each_layout = pytest.mark.layouts.with_args(entries)
persistent_in_dsl = pytest.mark.also_in_dsl(when=lambda x: x.layout.schedule is PersistentSpec)


def check_in_frames(m, n, k, dtype=BF16, bias_dtype=None, accumulate=False):
    """Every tensor is a view with NaN all around it, and the answer is exact."""
    operands = exact(m, n, k, seed=m + n + k)
    expected = product(*operands)
    start = torch.randint(-64, 64, (m, n), device="cuda").to(dtype)
    out, buffer = framed(start if accumulate else start * torch.nan)
    bias = None
    if bias_dtype:
        bias = framed(torch.randint(-64, 64, (n, 1), device="cuda").to(bias_dtype))[0][:, 0]
        expected += bias.double()
    if accumulate:
        expected += start.double()
    views = [framed(operand)[0] for operand in operands]
    if k % 256:  # either layout of the token scales has its own copies
        views[1] = column_major(operands[1])
    cutegen.blockwise_gemm(*views, bias=bias, accumulate=accumulate, out=out)
    assert torch.equal(out, expected.to(dtype)), (m, n, k)
    assert frame_is_intact(buffer), (m, n, k)


@each_layout
@persistent_in_dsl
def test_every_layout_is_exact_at_ragged_edges(force, layout):
    force(layout)
    for m, n, k in [
        (1, 8, 16),
        (3, 576, 576),
        (83, 2112, 128),
        (259, 1000, 1168),
        (1300, 4104, 400),
    ]:
        check_in_frames(m, n, k)


@each_layout
@persistent_in_dsl
def test_every_layout_walks_many_tiles_on_few_sms(force, layout):
    for splits in (1,) if layout.schedule is SplitKSpec else (1, 2):
        force(layout, splits)
        with cutegen.configure(sm_count=5):
            for k in (128, 256, 384, 512, 640, 2960):  # a tile may end at any pipeline stage
                check_in_frames(601, 1416, k)


@pytest.mark.layouts.with_args(splitting)
@pytest.mark.parametrize("splits", [1, 2, 4, 8])
def test_every_split_of_k_is_exact(force, layout, splits):
    force(layout, splits)
    for m, n, k in [
        (1, 72, 1024),
        (layout.config.tile_m, 576, 7168),
        (layout.config.tile_m + 5, 200, 1424),
    ]:
        check_in_frames(m, n, k)


@pytest.mark.layouts.with_args(last_wave)
@pytest.mark.parametrize("cluster_ctas", [1, 2])
def test_a_split_last_wave_is_exact_and_repeats_its_bits(force, layout, cluster_ctas):
    for splits, sm_count in [(2, 132), (3, 14), (5, 10), (8, 6)]:
        force(layout, splits, cluster_ctas)
        with cutegen.configure(sm_count=sm_count):
            check_in_frames(601, 1416, 1168)
            operands = random(300, 904, 2048)
            first, *others = (cutegen.blockwise_gemm(*operands) for _ in range(20))
        assert all(same_bits(first, other) for other in others)


@pytest.mark.layouts.with_args(lambda arch: last_wave(arch)[:1])
def test_a_split_tile_has_its_addends_once(force, layout):
    force(layout, 3)
    check_in_frames(300, 584, 1168, BF16, bias_dtype=BF16)
    check_in_frames(300, 584, 1168, FP32, accumulate=True)


@pytest.mark.layouts.with_args(widest)
@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "accumulate"),
    [(FP16, None, False), (FP32, None, False), (BF16, BF16, False), (FP16, FP16, False),
     (BF16, None, True), (FP32, None, True), (FP16, FP32, True)],
    ids=str,
)  # fmt: skip
@persistent_in_dsl
def test_epilogues_round_once(force, layout, dtype, bias_dtype, accumulate):
    force(layout)
    check_in_frames(37, 584, 1168, dtype, bias_dtype, accumulate)
    with cutegen.configure(sm_count=4):
        check_in_frames(531, 1416, 272, dtype, bias_dtype, accumulate)


@pytest.mark.parametrize("m", [1, 300])
@pytest.mark.also_in_dsl
@pytest.mark.native
def test_scales_are_true_fp32(m):
    a, b = (torch.ones(rows, 128, device="cuda").to(E4M3) for rows in (m, 128))
    a_scale, b_scale = (torch.full((rows, 1), 0.75, device="cuda") for rows in (m, 1))
    out = cutegen.blockwise_gemm(a, a_scale, b, b_scale)
    assert out.dtype == BF16
    assert torch.equal(out, torch.full_like(out, 72))


@pytest.mark.parametrize("m", [0, 1, 3, 83, 1024])
@pytest.mark.parametrize("n", [576, 2112])
@pytest.mark.parametrize("k", [576, 7168])
@pytest.mark.also_in_dsl
@pytest.mark.native(when=lambda x: 0 < x.m * x.n * x.k < 2**30)
def test_random_inputs_match_fp64_element_by_element(m, n, k):
    a, a_scale, b, b_scale = operands = random(m, n, k)
    out, expected = cutegen.blockwise_gemm(*operands), product(*operands)
    assert out.shape == (m, n)
    # bf16's rounding, and wgmma's 14 bits within a block, measured against the terms' own size.
    terms = (dequantize(a, a_scale, 1).square() @ dequantize(b, b_scale, 128).square().T).sqrt()
    assert ((out - expected).abs() <= expected.abs() * 2**-8 + terms * 2**-9).all()
    # DeepGEMM's error on such inputs is 1.67e-3; docs/ops.md promises at most 1.5 times that.
    assert (out - expected).norm() <= 2.5e-3 * expected.norm()


@pytest.mark.parametrize("m", [8, 512])
@pytest.mark.also_in_dsl
@pytest.mark.native(when=lambda x: x.m == 8)
def test_error_does_not_grow_with_k(m):
    """Positive terms make wgmma's truncation add up, unless blocks are summed in fp32."""
    for k in (512, 32768):
        a, a_scale, b, b_scale = random(m, 256, k)
        operands = a.float().abs().to(E4M3), a_scale, b.float().abs().to(E4M3), b_scale
        out = cutegen.blockwise_gemm(*operands, out_dtype=FP32)
        assert (out / product(*operands) - 1).abs().max() < 1.5e-3


@pytest.mark.parametrize(("m", "n", "k"), [(5, 2112, 7168), (128, 2112, 2048), (2000, 4096, 1024)])
@pytest.mark.also_in_dsl
def test_alternating_inputs_are_exact_every_time(m, n, k):
    inputs = [exact(m, n, k, seed=seed) for seed in (1, 2)]
    expected = [product(*operands).to(BF16) for operands in inputs]
    outputs = [torch.empty_like(expected[0]) for _ in range(10)]
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for lap in range(100):  # ten launches back to back, so that they overlap
        for index, out in enumerate(outputs):
            cutegen.blockwise_gemm(*inputs[(lap + index) % 2], out=out)
        for index, out in enumerate(outputs):
            wrong += (out != expected[(lap + index) % 2]).sum()
    assert wrong == 0


@pytest.mark.parametrize("m", [1, 83, 1030])
@pytest.mark.also_in_dsl
@pytest.mark.native(when=lambda x: x.m < 100)
def test_scale_layouts_give_the_same_bits(m):
    a, a_scale, b, b_scale = random(m, 2112, 576)
    expected = cutegen.blockwise_gemm(a, a_scale, b, b_scale)
    turned = cutegen.blockwise_gemm(a, column_major(a_scale), b, b_scale.T.contiguous().T)
    assert same_bits(turned, expected)
    one = a_scale[:1, :1].expand_as(a_scale)
    broadcast = cutegen.blockwise_gemm(a, one, b, b_scale)
    assert same_bits(broadcast, cutegen.blockwise_gemm(a, one.contiguous(), b, b_scale))


@pytest.mark.also_in_dsl
@pytest.mark.native
def test_a_nan_stays_in_its_token():
    a, a_scale, b, b_scale = exact(40, 576, 576)
    expected = product(a, a_scale, b, b_scale).to(BF16)
    a_scale[39, 4] = torch.nan
    out = cutegen.blockwise_gemm(a, a_scale, b, b_scale)
    assert out[39].isnan().all()
    assert torch.equal(out[:39], expected[:39])


@pytest.mark.also_in_dsl
@pytest.mark.native
def test_every_byte_is_exact_on_both_sides_and_a_tokens_nan_survives():
    codes = torch.arange(256, dtype=torch.uint8, device="cuda")
    spread = torch.zeros(256, 128, dtype=torch.uint8, device="cuda")
    spread[codes.long(), codes.long() % 128] = codes
    numbers, ones = codes % 128 != 127, torch.ones(256, 128, device="cuda").to(E4M3)
    scales, expected = torch.ones(256, 1, device="cuda"), codes.view(E4M3).bfloat16()
    tokens = cutegen.blockwise_gemm(spread.view(E4M3), scales, ones, scales[:2])[:, 0]
    weights = cutegen.blockwise_gemm(ones, scales, spread.view(E4M3), scales[:2])[0]
    assert torch.equal(tokens[numbers], expected[numbers])
    assert torch.equal(weights[numbers], expected[numbers])
    assert tokens[~numbers].isnan().all()


def test_empty_products_leave_the_addends():
    operands = exact(3, 16, 0)
    bias = torch.arange(16.0, device="cuda")
    assert torch.equal(
        cutegen.blockwise_gemm(*operands), torch.zeros(3, 16, device="cuda").to(BF16)
    )
    assert torch.equal(cutegen.blockwise_gemm(*operands, bias=bias), bias.to(BF16).expand(3, 16))
    out = torch.ones(3, 16, device="cuda")
    cutegen.blockwise_gemm(*operands, bias=bias, accumulate=True, out=out)
    assert torch.equal(out, bias.expand(3, 16) + 1)
    assert cutegen.blockwise_gemm(*exact(3, 0, 128)).shape == (3, 0)


@pytest.mark.layouts.with_args(lambda arch: [widest(arch)[0], widest(arch)[-1]])
@persistent_in_dsl
def test_offsets_are_64_bit(force, layout):
    force(layout)
    operands = exact(24, 24, 256)
    pool = torch.empty(9 << 30, dtype=torch.uint8, device="cuda")

    def spread(matrix, first_byte):
        size = matrix.element_size()
        stride = (8 << 30) // max(len(matrix) - 1, 1) // 16 * 16 // size
        return pool.view(matrix.dtype).as_strided(matrix.shape, (stride, 1), first_byte // size)

    far = [spread(x, 1024 * i).copy_(x) for i, x in enumerate(operands)]
    out = spread(torch.empty(24, 24, dtype=BF16), 4096).fill_(1)
    cutegen.blockwise_gemm(*far, accumulate=True, out=out)
    assert torch.equal(out, (product(*operands) + 1).to(BF16))
