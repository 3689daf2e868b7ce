"""quantize_fp8 gives the bits that its formula says."""

import pytest
import torch
from operands import E4M3, dequantize, frame_is_intact, framed, quantized, same_bits

import cutegen

pytestmark = pytest.mark.gpu


def activations(*shape, dtype=torch.bfloat16):
    torch.manual_seed(sum(shape))
    rows = torch.exp2(torch.randint(-12, 12, (*shape[:-1], 1), device="cuda").float())
    return (torch.randn(shape, device="cuda") * rows).to(dtype)


def check(x, block_rows, power_of_two=False, **options):
    q, scale = cutegen.quantize_fp8(
        x, block=(block_rows, 128), power_of_two=power_of_two, **options
    )
    expected_q, expected_scale = quantized(x, block_rows, power_of_two)
    assert same_bits(scale, expected_scale), x.shape
    assert same_bits(q, expected_q), x.shape
    return q, scale


@pytest.mark.parametrize("block_rows", [1, 128])
@pytest.mark.parametrize(
    ("dtype", "power_of_two"),
    [
        (torch.bfloat16, False),
        (torch.bfloat16, True),
        (torch.float16, False),
        (torch.float32, False),
    ],
)
def test_bits_match_the_formula(dtype, power_of_two, block_rows):
    for shape in [(1, 128), (3, 16), (83, 576), (257, 7168), (2, 3, 130, 264)]:
        check(activations(*shape, dtype=dtype), block_rows, power_of_two)


@pytest.mark.parametrize("block_rows", [1, 128])
def test_any_size_and_strides(block_rows):
    x = activations(4, 3, 140, 272)
    for view in [x[0, 0, :, :131], x[0, 0, :, 1:257], x[0, 0].T, x[:, 1, :, ::2], x[:, :2],
                 x.transpose(0, 1), x[0, 0, :1].expand(5, 272), x[0, 0, :1, :1]]:  # fmt: skip
        check(view, block_rows)


@pytest.mark.parametrize("block_rows", [1, 128])
@pytest.mark.parametrize("columns", [200, 203])
def test_padding_is_neither_read_nor_written(block_rows, columns):
    x = framed(activations(131, columns))[0]
    out, buffer = framed(torch.zeros(x.shape, device="cuda").to(E4M3))
    assert check(x, block_rows, out=out)[0] is out
    assert frame_is_intact(buffer)


@pytest.mark.parametrize("block_rows", [1, 128])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_a_zero_block_gives_zeros_and_a_finite_scale(block_rows, power_of_two):
    x = activations(256, 256)
    x[:128, 128:] = 0
    q, scale = check(x, block_rows, power_of_two)
    assert (q[:128, 128:].float() == 0).all()
    assert scale.isfinite().all()
    assert (scale > 0).all()


def test_extremes_stay_finite_and_nan_stays_nan():
    x = torch.zeros(3, 128, device="cuda")
    x[0], x[1], x[2, 5] = torch.finfo(torch.float32).max, 1e-42, torch.nan
    q, scale = cutegen.quantize_fp8(x)
    assert (q[0].float() == 448).all()
    assert (q[1].float() == 0).all()
    assert q.float().isnan().nonzero().tolist() == [[2, 5]]
    assert scale.isfinite().all()


def test_scale_layouts():
    x = activations(2, 83, 576)
    assert check(x, 1, scale_layout="row_major")[1].is_contiguous()
    assert check(x, 1, scale_layout="column_major")[1].stride() == (5 * 84, 1, 84)
    assert check(x[0], 1, scale_layout="column_major")[1].stride() == (1, 84)


@pytest.mark.parametrize("shape", [(0, 256), (4, 0), (0, 3, 128)])
def test_empty_inputs(shape):
    q, scale = cutegen.quantize_fp8(torch.empty(shape, device="cuda"))
    assert q.shape == shape
    assert scale.shape == (*shape[:-1], shape[-1] // 128)


def test_out_may_share_memory_with_x():
    x = activations(4096, 1024)
    expected, _ = quantized(x, 1)
    out = x.view(E4M3).flatten()[x.numel() :].view(x.shape)
    assert same_bits(cutegen.quantize_fp8(x, out=out)[0], expected)


def test_offsets_are_64_bit():
    x = activations(3, 256)
    pool = torch.empty(5 << 30, dtype=x.dtype, device="cuda")
    check(pool.as_strided(x.shape, (9 << 28, 1)).copy_(x), 1)


def test_every_bf16_rounds_as_torch_does():
    """A first column of 448 makes every scale 1."""
    values = torch.arange(1 << 16, device="cuda").short().view(torch.bfloat16)
    values = values.where(values.abs() <= 448, 0).view(-1, 64)
    check(torch.cat([torch.full_like(values, 448), values], 1), 1)


def test_a_linear_layer_end_to_end():
    x, weight = torch.randn(83, 1024, device="cuda"), torch.randn(576, 1024, device="cuda")
    a, b = cutegen.quantize_fp8(x), cutegen.quantize_fp8(weight, block=(128, 128))
    assert (dequantize(*b, 128) - weight).norm() < 0.03 * weight.norm()
    expected = x.double() @ weight.double().T
    assert (cutegen.blockwise_gemm(*a, *b) - expected).norm() < 0.04 * expected.norm()
