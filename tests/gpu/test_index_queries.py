"""rope_index_queries gives the right numbers, and keeps the promises."""

import pytest
import torch
from fused import rotated
from operands import E4M3, same_bits
from promises import assert_traceable, kernels_launched

import cutegen

pytestmark = pytest.mark.gpu

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def inputs(tokens, heads=5, dim=128, rope_dim=64, dtype=BF16, table=FP32):
    """Return strided views of small integers and halves, whose rotations are exact."""

    def integers(*shape):
        return torch.randint(-8, 9, shape, device="cuda").to(dtype)

    q, weights = integers(tokens, heads + 1, dim + 8)[:, 1:, 8:], integers(tokens, heads, 3)[..., 1]
    positions = torch.randint(50, (tokens,), device="cuda")
    tables = [(integers(50, rope_dim) / 2).to(table) for _ in range(2)]
    latent_q = integers(tokens, 3, 128 + rope_dim)[..., 128:]
    return (q, weights, positions, tables[0]), {"latent_q": latent_q, "latent_cos_sin": tables[1]}


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dtype", "table"), [(BF16, BF16), (BF16, FP32), (FP16, FP16)], ids=str)
def test_the_results_are_exact(dtype, table, interleaved):
    for sizes in [(1, 64, 128, 64), (37, 5, 64, 64), (300, 32, 128, 48), (0, 8, 128, 128)]:
        (q, weights, positions, cos_sin), latent = given = inputs(*sizes, dtype, table)
        codes, folded, latent_q = cutegen.rope_index_queries(
            *given[0], scale=0.25, interleaved=interleaved, **latent
        )
        expected = rotated(q, cos_sin[positions], interleaved)
        least = expected.abs().amax(-1).clamp(min=1e-4).cpu() / 448  # the CPU divides exactly
        scales = least.log2().ceil().exp2().float().cuda()
        assert same_bits(codes.float() + 0.0, (expected / scales[..., None]).to(E4M3).float() + 0.0)
        assert torch.equal(folded, weights * scales * 0.25)
        angles = latent["latent_cos_sin"][positions]
        assert torch.equal(latent_q, rotated(latent["latent_q"], angles, True).to(dtype))


def test_a_position_outside_the_table_rotates_nothing():
    (q, weights, _, cos_sin), latent = inputs(4)
    positions = torch.tensor([-1, 50, 1 << 32, -(1 << 40)], device="cuda")
    codes, _, latent_q = cutegen.rope_index_queries(q, weights, positions, cos_sin, **latent)
    assert same_bits(codes, cutegen.quantize_fp8(q, power_of_two=True)[0])
    assert torch.equal(latent_q, latent["latent_q"])


def test_the_optional_arguments_change_no_other_result():
    (q, weights, positions, cos_sin), latent = inputs(9)
    latent["latent_cos_sin"] = cos_sin
    expected = cutegen.rope_index_queries(q, weights, positions, cos_sin, **latent)
    out = torch.zeros(9, 5, 131, dtype=torch.uint8, device="cuda").view(E4M3)[..., 3:]
    given = q, weights, positions.int(), cos_sin
    codes, folded = cutegen.rope_index_queries(*given, out=out)
    latent_q = cutegen.rope_index_queries(*given, latent_q=latent["latent_q"])[2]
    assert codes is out
    assert all(map(same_bits, (codes.contiguous(), folded, latent_q), expected))


def test_a_call_on_strided_views_is_one_launch():
    given, latent = inputs(33)
    assert len(kernels_launched(lambda: cutegen.rope_index_queries(*given, **latent))) == 1


@pytest.mark.own_target
def test_it_is_traceable():
    given, latent = inputs(7)

    def model(*given):
        codes, weights, latent_q = cutegen.rope_index_queries(*given, **latent)
        return codes.float().sum(-1) * weights + latent_q.float().sum()

    assert_traceable(model, *given, ops=1)
