"""scaled_gemm and scaled_quantize give the right numbers, and keep the promises."""

import pytest
import torch
from late_writer import write_late
from operands import E4M3, frame_is_intact, framed, same_bits, scaled_exact, scaled_product
from promises import assert_overlapping_runs_agree, assert_traceable, kernels_launched

import cutegen
from cutegen import scaled_gemm, scaled_quantize
from cutegen.core.dtypes import DataType
from cutegen.emitters.gemm.persistent import PersistentSpec
from cutegen.emitters.gemm.problem import ScaledVariant
from cutegen.emitters.gemm.split_k import SplitKSpec
from cutegen.emitters.gemm.variants import entries

pytestmark = pytest.mark.gpu

BF16, FP16, FP32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8
RANGES = {E4M3: 448, INT8: 127}
each_dtype = pytest.mark.parametrize("dtype", [E4M3, INT8], ids=["fp8", "int8"])


def layouts(arch):
    return entries(arch, ScaledVariant(DataType.e4m3))


def first_of_each_schedule(arch):
    return list({x.schedule: x for x in reversed(layouts(arch))}.values())


def check_in_frames(m, n, k, dtype, out_dtype=BF16, has_bias=False):
    """Every tensor is a view with all bits set around it, and the answer is exact."""
    operands = scaled_exact(m, n, k, dtype, seed=m + n + k)
    expected, bias = scaled_product(*operands), None
    if has_bias:
        bias = framed(torch.randint(-64, 64, (n, 1), device="cuda").to(out_dtype))[0][:, 0]
        expected += bias.double()
    out, buffer = framed(torch.full((m, n), torch.nan, dtype=out_dtype, device="cuda"))
    scaled_gemm(*(framed(x)[0] for x in operands), bias=bias, out=out)
    assert torch.equal(out, expected.to(out_dtype)), (m, n, k)
    assert frame_is_intact(buffer), (m, n, k)


@each_dtype
@pytest.mark.layouts.with_args(layouts)
def test_every_layout_is_exact(force, layout, dtype):
    force(layout)
    for sizes in [(1, 8, 16), (3, 576, 576), (83, 2112, 128), (259, 1000, 1168)]:
        check_in_frames(*sizes, dtype)
    for splits in (1,) if issubclass(layout.schedule, SplitKSpec) else (1, 2):
        force(layout, splits)
        with cutegen.configure(sm_count=5):
            for k in (128, 256, 384, 640, 2960):  # a tile may end at any pipeline stage
                check_in_frames(601, 1416, k, dtype)


@pytest.mark.parametrize(("dtype", "out_dtype"), [(E4M3, FP16), (INT8, FP32)], ids=str)
@pytest.mark.layouts.with_args(first_of_each_schedule)
def test_the_bias_is_added_once_however_k_is_split(force, layout, dtype, out_dtype):
    for splits in (1,) if issubclass(layout.schedule, PersistentSpec) else (1, 2, 4, 8):
        force(layout, splits)
        for sizes in [(1, 72, 1024), (37, 200, 1424)]:
            check_in_frames(*sizes, dtype, out_dtype, has_bias=True)
    force(layout)
    with cutegen.configure(sm_count=4):  # each CTA has many tiles, and so many sets of factors
        check_in_frames(531, 1416, 272, dtype, out_dtype, has_bias=True)


@each_dtype
@pytest.mark.parametrize("m", [1, 300])
def test_a_scale_may_be_a_number_or_have_one_element(dtype, m):
    a, _, b, _ = scaled_exact(m, 264, 400, dtype)
    expected = scaled_product(a, 0.5, b, -4.0).bfloat16()
    for shape in (None, (), (1,), (1, 1)):
        scales = [x if shape is None else torch.full(shape, x, device="cuda") for x in (0.5, -4.0)]
        assert torch.equal(scaled_gemm(a, scales[0], b, scales[1]), expected)
        assert torch.equal(scaled_gemm(a, 0.5, b, scales[1]), expected)


@pytest.mark.parametrize("m", [2, 200])
def test_int8_does_not_overflow_at_the_largest_k(m):
    a, b = (torch.full((rows, 131_056), -128, dtype=INT8, device="cuda") for rows in (m, 8))
    assert (scaled_gemm(a, 1.0, b, 2.0**-14, out_dtype=FP32) == 131_056).all()


@each_dtype
@pytest.mark.parametrize("m", [5, 700])
def test_long_sums_of_one_sign_keep_their_accuracy(dtype, m):
    a, b = (scaled_quantize(torch.rand(rows, 16384, device="cuda"), dtype) for rows in (m, 512))
    expected = scaled_product(*a, *b)
    assert (scaled_gemm(*a, *b) - expected).norm() <= 2.5e-3 * expected.norm()


@each_dtype
def test_empty_operands_leave_the_bias(dtype):
    a, a_scale, b, b_scale = scaled_exact(5, 16, 0, dtype)
    bias = torch.randn(16, device="cuda").bfloat16()
    assert torch.equal(scaled_gemm(a, a_scale, b, b_scale, bias=bias), bias.expand(5, 16))
    q, scale = scaled_quantize(torch.empty(0, 32, device="cuda"), dtype)
    assert scaled_gemm(q, scale, *scaled_exact(1, 16, 32, dtype)[2:]).shape == (0, 16)


def quantized(x, dtype, scale):
    """Quantize in plain torch on the CPU, whose fp32 division rounds correctly."""
    quotients = x.cpu().float() / scale.cpu()
    if dtype == INT8:
        return quotients.round().clamp(-128, 127).to(dtype).cuda()
    return quotients.clamp(-448, 448).to(dtype).cuda()


@each_dtype
@pytest.mark.parametrize("source", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("shape", [(1, 16), (7, 8208), (1300, 400)], ids=str)
def test_dynamic_scales(dtype, source, shape):
    x = torch.randn(shape, device="cuda") * torch.rand(shape[0], 1, device="cuda").mul(9).exp2()
    x = framed(x.to(source).index_fill(0, torch.arange(1, shape[0], 5, device="cuda"), 0))[0]
    largest = x.cpu().float().abs().amax(1, keepdim=True).clamp_min(1e-4)
    for per_tensor, amax in ((False, largest), (True, largest.max().expand_as(largest))):
        out, buffer = framed(torch.zeros(shape, device="cuda").to(dtype))
        _, scale = scaled_quantize(x, dtype, per_tensor=per_tensor, out=out)
        assert torch.equal(scale.cpu(), amax / torch.tensor([float(RANGES[dtype])]))
        assert same_bits(out, quantized(x, dtype, scale))
        assert frame_is_intact(buffer)


@each_dtype
def test_a_static_scale_saturates(dtype):
    x = torch.randn(9, 4112, device="cuda").bfloat16().T.contiguous().T
    x[0, :4] = torch.tensor([torch.inf, -torch.inf, 3e38, -3e38])
    given = torch.tensor(0.0037, device="cuda")
    for scale in (given, 0.0037):
        q, scales = scaled_quantize(x, dtype, scale=scale)
        assert torch.equal(scales, given.expand(9, 1))
        assert same_bits(q, quantized(x, dtype, given.view(1)))


@each_dtype
@pytest.mark.parametrize("options", [{}, {"per_tensor": True}, {"scale": 0.1}], ids=str)
def test_a_nan_reaches_the_results_of_its_token_only(dtype, options):
    x = torch.randn(3, 256, device="cuda").bfloat16()
    x[1, 77] = torch.nan
    y = scaled_gemm(*scaled_quantize(x, dtype, **options), *scaled_exact(1, 64, 256, dtype)[2:])
    assert y.isnan().sum(1).tolist() == [0, 64, 0]


def layer(dtype, n=512, k=4096):
    weight = scaled_quantize(torch.randn(n, k, device="cuda"), dtype)
    return lambda x: scaled_gemm(*scaled_quantize(x, dtype), *weight)


def tokens(m, k=4096):
    return torch.randn(m, k, device="cuda").bfloat16()


@each_dtype
def test_a_token_has_the_same_bits_in_any_batch(dtype):
    model, x = layer(dtype), tokens(2000)
    with cutegen.configure(batch_invariant=True):
        whole = model(x)
        for m in (1, 17, 130):
            assert same_bits(model(x[:m]), whole[:m])


@each_dtype
@pytest.mark.parametrize("m", [3, 600])
def test_every_input_may_come_from_a_kernel_that_signalled_early(dtype, m):
    operands = scaled_exact(m, 512, 1024, dtype)
    expected = scaled_gemm(*operands)
    for index, source in enumerate(operands):
        late = torch.zeros_like(source)
        write_late(late, source)
        assert same_bits(scaled_gemm(*operands[:index], late, *operands[index + 1 :]), expected)
    x, late = tokens(m), torch.zeros(m, 4096, dtype=BF16, device="cuda")
    expected = scaled_quantize(x, dtype)[0]
    write_late(late, x)
    assert same_bits(scaled_quantize(late, dtype)[0], expected)


@pytest.mark.parametrize("graphs", [False, True])
def test_overlapping_runs_agree(graphs):
    model, x = layer(INT8), tokens(9)
    assert_overlapping_runs_agree(lambda: model(x), graphs)


def test_a_layer_is_two_launches():
    model, x = layer(E4M3), tokens(9)
    assert len(kernels_launched(lambda: model(x))) == 2


@pytest.mark.own_target
def test_the_ops_are_traceable():
    assert_traceable(layer(INT8), tokens(9), ops=2)
    operands = scaled_exact(9, 64, 128, E4M3)
    assert_traceable(scaled_gemm, *operands, ops=1)
