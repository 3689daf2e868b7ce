"""QuantizedWeight and quantize_weight."""

import itertools
import math

import pytest
import torch

from cutegen._errors import ArgumentError
from cutegen.quant.minifloats import decode_e2m1, encode_e2m1
from cutegen.quant.quantize import quantize_weight
from cutegen.quant.weight import QuantizedWeight

E4M3 = torch.float8_e4m3fn
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
SCHEMES = [(format, False) for format in ("int4", "int8", "fp8", "mxfp4", "nvfp4", "mxfp8")]
SCHEMES += [("int4", True), ("int8", True)]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def full(value, *shape):
    return torch.full(shape, value, dtype=torch.uint8)


def activation_ordered():
    plain = quantize_weight(normal(3, 5, 300), "int4", group_size=32, zero_point=True)
    g_idx = normal(3, 300).argsort() // 32
    return QuantizedWeight("int4", plain.codes, plain.scales, plain.zeros, 32, g_idx=g_idx)


@pytest.mark.parametrize("zero", [None, 3, 2.25])
@pytest.mark.parametrize(("format", "centre"), [("int4", 8), ("int8", 128)])
def test_integers_element_by_element(format, centre, zero):
    codes = torch.arange(80).reshape(2, 40) * 7 % (2 * centre)
    scales = torch.tensor([[0.5, -2, 3], [1, 0, 0.25]], dtype=torch.bfloat16)
    zeros = None if zero is None else torch.arange(6).reshape(2, 3) + zero
    weight = QuantizedWeight(format, codes, scales, zeros, 16, group_offset=5)
    values = weight.dequantize()
    assert weight.codes.dtype == torch.uint8
    for row, column in itertools.product(range(2), range(40)):
        group = (column + 5) // 16
        point = centre if zeros is None else zeros[row, group].item()
        assert values[row, column] == (codes[row, column] - point) * scales[row, group].item()


def test_mxfp8_is_imported_from_either_dtype():
    codes = torch.tensor([[448, -(2.0**-9)] * 20]).to(E4M3)
    scales = torch.tensor([[100, 130]], dtype=torch.uint8)
    expected = codes.float() * torch.tensor([2.0**-27] * 32 + [8] * 8)
    for parts in ((codes, scales.view(torch.float8_e8m0fnu)), (codes.view(torch.uint8), scales)):
        assert torch.equal(QuantizedWeight.from_mxfp8(*parts).dequantize(), expected)
    with pytest.raises(ArgumentError, match="scales has shape"):
        QuantizedWeight.from_mxfp8(codes, scales[:, :1])


def test_fp4_scales():
    codes, values = torch.arange(16).repeat(2, 1, 1), torch.tensor(E2M1)
    mx = QuantizedWeight("mxfp4", codes, torch.tensor([[[0]], [[130]]], dtype=torch.uint8))
    assert mx.group_size == 32
    assert torch.equal(mx.dequantize()[:, 0], torch.stack([values * 2.0**-127, values * 8]))
    scales = torch.full((2, 1, 1), 448.0).to(E4M3)
    nv = QuantizedWeight("nvfp4", codes, scales, global_scale=torch.tensor([2.0**-14, 2]))
    assert nv.group_size == 16
    assert torch.equal(nv.dequantize()[:, 0], torch.stack([values * 448 / 2**14, values * 896]))
    assert QuantizedWeight("nvfp4", codes, scales).global_scale.tolist() == [1, 1]


def test_e2m1_ties_go_to_even():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 100, -0.75, -5])
    assert decode_e2m1(encode_e2m1(ties)).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -1, -4]


@pytest.mark.parametrize("group_size", [None, -1, 80, 128, 1000])
def test_spellings_of_per_channel(group_size):
    weight = QuantizedWeight("int4", full(9, 2, 80), torch.ones(2, 1), group_size=group_size)
    assert weight.group_size is None
    assert weight.groups().tolist() == [0] * 80


def test_a_plain_g_idx_is_dropped():
    g_idx = torch.arange(80) // 32
    weight = QuantizedWeight("int4", full(9, 2, 80), normal(2, 6), None, 32, g_idx=g_idx)
    assert weight.g_idx is None
    assert torch.equal(weight.scales, normal(2, 6)[:, :3])


def test_each_expert_follows_its_own_g_idx():
    weight = activation_ordered()
    assert weight.g_idx.dtype == torch.int32
    for expert, groups in enumerate(weight.g_idx):
        steps = weight.codes[expert].float() - weight.zeros[expert][:, groups]
        assert torch.equal(weight.dequantize()[expert], steps * weight.scales[expert][:, groups])


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8", "mxfp4", "nvfp4", "channel", "g_idx"])
def test_shards_and_their_shards_are_slices_of_the_whole(kind):
    if kind == "g_idx":
        weight = activation_ordered()
    elif kind == "channel":
        weight = quantize_weight(normal(3, 5, 300), "int8", group_size=None)
    else:
        weight = quantize_weight(normal(3, 5, 300), kind, zero_point=kind == "int4")
    whole = weight.dequantize()
    cuts = [(0, 1, 3), (-3, 0, 2), (1, 2, 5), (-2, 0, 2), (2, 0, 80), (-1, 80, 232)]
    for dim, start, stop in [*cuts, (2, 127, 129), (2, 130, 140), (2, 256, 300)]:
        shard, expected = weight.shard(dim, start, stop), whole.narrow(dim, start, stop - start)
        assert torch.equal(shard.dequantize(), expected)
        columns = shard.shape[-1]
        again = shard.shard(-1, columns // 2, columns)
        assert torch.equal(again.dequantize(), expected[..., columns // 2 :])


def test_a_shard_that_cuts_a_group():
    shard = quantize_weight(normal(2, 512), "int4").shard(1, 232, 464)
    assert repr(shard) == (
        "QuantizedWeight('int4', shape=[2, 232], group_size=128, group_offset=104, "
        "scales=float32[2, 3], device='cpu')"
    )


@pytest.mark.parametrize(
    "cut", [(2, 0, 1), (-3, 0, 1), (0, 1, 1), (0, -1, 1), (1, 0, 9), (0, 0.5, 1)]
)
def test_a_bad_shard_is_refused(cut):
    with pytest.raises(ArgumentError, match=r"^(dim|start) is"):
        quantize_weight(normal(2, 8), "int4").shard(*cut)


def test_to_moves_every_tensor_of_a_copy():
    weight = activation_ordered()
    moved = weight.to("meta")
    assert all(part.is_meta for part in (moved.codes, moved.scales, moved.zeros, moved.g_idx))
    assert (weight.device.type, moved.device.type) == ("cpu", "meta")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "int3"}, "format is 'int3'"),
        ({"codes": [[1]]}, "codes is of type list"),
        ({"codes": torch.ones(2, 64)}, "codes has dtype torch.float32"),
        ({"codes": full(1, 64)}, r"codes has shape \[64\]"),
        ({"codes": full(1, 0, 64)}, "no empty dimension"),
        ({"codes": full(16, 2, 64)}, "codes holds 16"),
        ({"format": "int8", "codes": torch.full((2, 64), -1)}, "codes holds -1"),
        ({"format": "fp8", "codes": full(0x7F, 2, 64)}, "codes holds an e4m3 NaN"),
        ({"format": "fp8", "codes": full(0xFF, 2, 64)}, "codes holds an e4m3 NaN"),
        ({"scales": torch.ones(2, 3)}, r"scales has shape \[2, 3\].* = \[2, 2\]"),
        ({"scales": torch.tensor([[1, math.nan], [1, 1]])}, "scales holds nan"),
        ({"scales": torch.tensor([[1, -math.inf], [1, 1]])}, "scales holds -inf"),
        ({"scales": torch.ones(2, 2, device="meta")}, "scales is on meta and codes is on cpu"),
        ({"format": "mxfp4", "scales": full(255, 2, 2)}, "e8m0 NaN"),
        ({"format": "nvfp4", "scales": full(0x7F, 2, 4)}, "scales holds nan"),
        ({"format": "nvfp4", "scales": full(0xB8, 2, 4)}, "scales holds -1.0"),
        ({"format": "nvfp4", "scales": full(1, 2, 4)}, "for nvfp4 it must be 16"),
        ({"format": "nvfp4", "scales": full(1, 2, 4), "global_scale": math.inf}, "holds inf"),
        ({"global_scale": 2.0}, "global_scale is given"),
        ({"zeros": full(16, 2, 2)}, "zeros holds 16"),
        ({"zeros": full(1, 2, 1)}, "zeros has shape"),
        ({"format": "fp8", "zeros": full(1, 2, 2)}, "zeros is given"),
        ({"group_size": 48}, "group_size is 48"),
        ({"group_size": 0}, "group_size is 0"),
        ({"group_size": None}, "scales has shape"),
        ({"group_offset": 32}, "group_offset is 32"),
        ({"group_offset": 1}, r" = \[2, 3\]"),
        ({"group_offset": 1, "g_idx": full(0, 64)}, "group_offset is 1"),
        ({"g_idx": full(2, 64)}, "g_idx holds 2"),
        ({"g_idx": full(0, 63)}, "g_idx has shape"),
    ],
)
def test_bad_parts_are_refused(changes, message):
    good = {"format": "int4", "codes": full(1, 2, 64), "scales": torch.ones(2, 2), "group_size": 32}
    with pytest.raises(ArgumentError, match=message):
        QuantizedWeight(**good | changes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("format", "zero_point"), SCHEMES)
def test_quantizing_picks_the_nearest_code(format, zero_point, dtype):
    source = (normal(2, 3, 200) * torch.tensor([1, 0.01])[:, None, None]).to(dtype)
    weight = quantize_weight(source, format, zero_point=zero_point)
    in_bytes = {"mxfp4": torch.uint8, "mxfp8": torch.uint8, "nvfp4": E4M3}
    assert weight.scales.dtype == in_bytes.get(format, dtype)
    error = (weight.dequantize() - source).abs()
    largest = source.float().abs().amax(-1, keepdim=True)
    bound = {"int4": 1 / 13, "int8": 1 / 250, "fp8": 1 / 27, "mxfp4": 1 / 4, "nvfp4": 1 / 5}
    bound["mxfp8"] = 1 / 16
    assert (error <= largest * bound[format]).all()
    for code in set(range(256 if "8" in format else 16)) - (
        {127, 255} if "fp8" in format else {-1}
    ):
        other = QuantizedWeight(**vars(weight) | {"codes": full(code, *source.shape)})
        assert (error <= (other.dequantize() - source).abs() + largest * 1e-6).all()


@pytest.mark.parametrize(("format", "zero_point"), SCHEMES)
@pytest.mark.parametrize("value", [0, 2.0**-24, -3, 65504])
@pytest.mark.parametrize("shape", [(1, 1), (2, 300)])
def test_constant_and_empty_groups(format, zero_point, value, shape):
    source = torch.full(shape, value, dtype=torch.float16)
    source[:, 128:] = 0
    weight = quantize_weight(source, format, zero_point=zero_point)
    torch.testing.assert_close(weight.dequantize(), source.float(), rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("weight", "format", "options", "message"),
    [
        (torch.tensor([[1, math.nan]]), "int4", {}, "weight holds nan"),
        (torch.tensor([[1, math.inf]]), "fp8", {}, "weight holds inf"),
        (full(1, 2, 2), "int4", {}, "weight has dtype"),
        (torch.ones(4), "int4", {}, "weight has shape"),
        (torch.ones(2, 2), "nf4", {}, "format is 'nf4'; .*fp8-block"),
        (torch.ones(2, 2), "fp8", {"zero_point": True}, "zero_point is True"),
        (torch.ones(2, 2), "int4", {"zero_point": 1}, "zero_point is 1"),
        (torch.ones(2, 96), "int4", {"group_size": 48}, "group_size is 48"),
    ],
)
def test_quantizing_refuses(weight, format, options, message):
    with pytest.raises(ArgumentError, match=message):
        quantize_weight(weight, format, **options)
