"""marlin_gemm and marlin_moe_gemm, in every format and layout."""

import itertools

import pytest
import torch
import weights
from operands import frame_is_intact, framed, same_bits
from weights import splits_k

import cutegen
from cutegen.archs.arch import Feature
from cutegen.emitters.marlin.packing import Packing
from cutegen.emitters.marlin.tma import TmaMarlinSpec
from cutegen.emitters.marlin.variants import entries

pytestmark = pytest.mark.gpu

BF16, FP16 = torch.bfloat16, torch.float16
FORMATS = ["int4g128", "int4g32zint", "int4g64zfloat", "int4channelzint", "int8channel",
           "int8g128zint", "int8g32zfloat", "fp8g128", "fp8channel", "mxfp4", "nvfp4",
           "int4channelzfloat", "mxfp8"]  # fmt: skip
ORDERED = ["int4g128", "int4g32zint", "int8g32zint", "int8g64zfloat", "mxfp4", "nvfp4", "mxfp8"]


each_layout = pytest.mark.layouts.with_args(entries)
each_tma_layout = pytest.mark.layouts.with_args(
    lambda arch: [x for x in entries(arch) if x.schedule is TmaMarlinSpec]
)


def integers(*shape, dtype=BF16):
    return torch.randint(-2, 3, shape, device="cuda").to(dtype)


def check_exact(weight, m, dtype=BF16):
    """x and out are views with NaN all around them."""
    n, k = weight.shape
    x, (out, buffer) = (
        integers(m, k, dtype=dtype),
        framed(torch.empty(m, n, dtype=dtype, device="cuda")),
    )
    cutegen.marlin_gemm(framed(x)[0], cutegen.pack_weight(weight), out=out.fill_(torch.nan))
    assert torch.equal(out, (x.double() @ weight.dequantize().double().T).to(dtype)), (m, n, k)
    assert frame_is_intact(buffer)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_the_identity_gives_back_every_weight(force_marlin, name, dtype):
    force_marlin()
    weight = weights.exact(name, 200, 416)
    out = cutegen.marlin_gemm(
        torch.eye(416, dtype=dtype, device="cuda"), cutegen.pack_weight(weight)
    )
    assert torch.equal(out.float(), weight.dequantize().T)


@each_layout
def test_every_width_of_every_layout_is_exact(force_marlin, layout):
    force_marlin(layout)
    weight = weights.exact("int4g128", 328, 392)
    for m in (1, *layout.config.widths, *(width + 1 for width in layout.config.widths)):
        check_exact(weight, m)
    with cutegen.configure(sm_count=3):
        for k in (136, 2880):
            check_exact(weights.exact("int4g128", 1416, k), 531)
    force_marlin(layout, height=min)
    check_exact(weight, 531)


def test_the_tallest_gathering_tile_loads_a_table_of_zero_points(force_marlin, target):
    weight = weights.exact("int4channelzfloat", 328, 392)
    layouts = entries(target, Packing.parse("int4channelzfloat"))
    force_marlin(max(layouts, key=lambda layout: layout.config.widths[-1]))
    check_exact(weight, 300)


@pytest.mark.parametrize("name", ["int4g128", "int4channel", "int4g32zint", "int4g64zfloat"])
@pytest.mark.parametrize("largest", [-90, 0, 90])
def test_bf16_weights_are_exact_over_the_scales_whole_range(force_marlin, name, largest):
    force_marlin()
    weight = weights.exact(name, 64, 256)
    steps = torch.arange(weight.scales.numel(), device="cuda").view_as(weight.scales) % 24
    weight.scales.copy_(torch.exp2(largest - steps.float()))
    eye = torch.eye(256, dtype=BF16, device="cuda")
    out = cutegen.marlin_gemm(eye, cutegen.pack_weight(weight))
    assert torch.equal(out.float(), weight.dequantize().T)


@pytest.mark.layouts.with_args(
    lambda arch: [x for x in entries(arch) if splits_k(arch, x) and x.schedule is not TmaMarlinSpec]
)
@pytest.mark.parametrize("splits", [2, 4, 8])
def test_every_split_of_k_is_exact(force_marlin, target, layout, splits):
    force_marlin(layout, splits)
    for m in (1, layout.config.widths[-1] - 3, layout.config.widths[-1] + 9):
        check_exact(weights.exact("int4g128", 200, 1416), m)
    if (
        Feature.CLUSTERS not in target.features
    ):  # stream-K ranges also follow whole tiles, and cross from one to the next
        with cutegen.configure(sm_count=7):
            check_exact(weights.exact("int4g128", 1416, 1416), 150)


@each_tma_layout
@pytest.mark.parametrize("sm_count", [5, 14, 100])
def test_stream_k_on_tma_tiles_is_exact_and_repeatable(force_marlin, layout, sm_count):
    """An odd count of tile columns leaves a cluster's second CTA outside the output."""
    shard = weights.exact("int4g128", 1160, 1664).shard(1, 72, 1600)
    packed = cutegen.pack_weight(weights.normal("int4", 1160, 1528))
    for splits, m in itertools.product((2, 5), (3, layout.config.widths[-1] + 9)):
        force_marlin(layout, splits)
        with cutegen.configure(sm_count=sm_count):
            check_exact(shard, m)
            x = torch.randn(m, 1528, device="cuda").bfloat16()
            first = cutegen.marlin_gemm(x, packed)
            assert all(same_bits(cutegen.marlin_gemm(x, packed), first) for _ in range(20))


@each_tma_layout
@pytest.mark.parametrize("name", ["int8g32zint", "nvfp4"])
def test_tma_tiles_give_the_other_schedules_bits(force_marlin, layout, name):
    packed = cutegen.pack_weight(weights.exact(name, 328, 1000))
    x, bias = torch.randn(300, 1000, device="cuda").half(), torch.randn(328, device="cuda").half()
    views = x, x[:1].expand(300, -1)
    force_marlin()
    expected = [cutegen.marlin_gemm(view, packed, bias=bias) for view in views]
    force_marlin(layout)
    for view, other in zip(views, expected, strict=True):
        assert same_bits(cutegen.marlin_gemm(view, packed, bias=bias), other)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "mxfp4", "nvfp4", "mxfp8"])
def test_error_is_at_most_twice_plain_torchs(format, dtype):
    weight, bias = weights.normal(format, 1024, 2880), torch.randn(1024, device="cuda").to(dtype)
    packed, matrix = cutegen.pack_weight(weight), weight.dequantize()
    for m in (5, 2500):
        x = torch.randn(m, 2880, device="cuda").to(dtype)
        plain = torch.nn.functional.linear(x, matrix.to(dtype), bias)
        expected = x.double() @ matrix.double().T + bias
        weights.assert_as_good_as_torch(cutegen.marlin_gemm(x, packed, bias=bias), plain, expected)


def test_mxfp8_experts_are_as_good_as_torchs():
    layer, (x, gates, ids) = weights.experts_of("mxfp8"), weights.moe_inputs(700)
    result = cutegen.fused_moe(x, cutegen.pack_experts(*layer), gates, ids)
    plain, expected = (weights.layer(x, layer, gates, ids, t) for t in (BF16, torch.float64))
    weights.assert_as_good_as_torch(result, plain, expected)


def test_nvfp4_does_not_overflow_fp16(force_marlin):
    force_marlin()
    codes = torch.full((64, 4096), 7, dtype=torch.uint8, device="cuda")
    scales = torch.full((64, 256), 448.0, device="cuda").to(torch.float8_e4m3fn)
    packed = cutegen.pack_weight(
        cutegen.QuantizedWeight("nvfp4", codes, scales, global_scale=2.0**-14)
    )
    assert (
        cutegen.marlin_gemm(torch.ones(3, 4096, dtype=FP16, device="cuda"), packed) == 672
    ).all()


@pytest.mark.parametrize("width", [80, 192, 232, 320, 464, 77])
@pytest.mark.parametrize("act_order", [False, True])
def test_shards_make_up_the_whole(force_marlin, width, act_order):
    force_marlin()
    size = 4 * width
    g_idx = weights.shuffled_groups(size, group=32) if act_order else None
    whole = weights.exact("int4g32zint", size, size, g_idx=g_idx)
    check_exact(whole, 9)
    eye, matrix = torch.eye(size, dtype=BF16, device="cuda"), whole.dequantize().T.to(BF16)
    cuts = [(start, start + width) for start in range(0, size, width)]
    by_k = [
        cutegen.marlin_gemm(eye[:, a:b], cutegen.pack_weight(whole.shard(1, a, b))) for a, b in cuts
    ]
    by_n = [cutegen.marlin_gemm(eye, cutegen.pack_weight(whole.shard(0, a, b))) for a, b in cuts]
    assert torch.equal(sum(by_k), matrix)
    assert torch.equal(torch.cat(by_n, 1), matrix)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("name", ORDERED)
def test_each_column_of_a_shard_in_activation_order_finds_its_group(force_marlin, name, dtype):
    force_marlin()
    for width in (1024, 203):
        weight = weights.ordered(name, 200, 2048).shard(1, 64, 64 + width)
        eye = torch.eye(width, dtype=dtype, device="cuda")
        out = cutegen.marlin_gemm(eye, cutegen.pack_weight(weight))
        assert torch.equal(out.float(), weight.dequantize().T)


@pytest.mark.layouts.with_args(lambda arch: entries(arch, Packing.parse("int4g1zint")))
def test_every_layout_looks_groups_up(force_marlin, target, layout):
    force_marlin(layout, 2 if splits_k(target, layout) else 1)
    check_exact(
        weights.ordered("int4g32zint", 328, 65536).shard(1, 0, 5000), layout.config.widths[-1] + 3
    )


def test_weights_stored_in_any_format_run(force_marlin):
    force_marlin()
    for version in (1, 2):
        for name in ("int4channelzfloat", "ordered int4g32zint"):
            state, expected = weights.stored(version, "cuda")["weights"][name]
            first = {key: x if key == "header" else x[:1] for key, x in state.items()}
            first["header"][-1] = 2  # the first expert, as a dense weight
            eye = torch.eye(expected.shape[-1], dtype=BF16, device="cuda")
            out = cutegen.marlin_gemm(eye, cutegen.PackedWeight.from_state_dict(first))
            assert torch.equal(out.float(), expected[0].T)


def test_awkward_and_empty_activations():
    weight = weights.exact("int4g128", 256, 256)
    packed, x = cutegen.pack_weight(weight), integers(9, 256)
    expected = cutegen.marlin_gemm(x, packed)
    for view in (x.T.contiguous().T, x.new_empty(9, 257)[:, 1:].copy_(x)):
        assert torch.equal(cutegen.marlin_gemm(view, packed), expected)
        assert torch.equal(cutegen.marlin_gemm(x, packed, out=view), expected)
    assert torch.equal(cutegen.marlin_gemm(x, packed, out=x), expected)
    assert cutegen.marlin_gemm(x[:0], packed).shape == (0, 256)


def test_a_symmetric_gptq_checkpoint_ignores_its_zero_points():
    qweight = torch.randint(-(2**31), 2**31 - 1, (32, 64), dtype=torch.int32, device="cuda")
    scales = torch.ones(2, 64, dtype=FP16, device="cuda")
    weight = cutegen.QuantizedWeight.from_gptq(qweight, scales, qweight[:2, :8], sym=True)
    nibbles = qweight[:, None] >> 4 * torch.arange(8, device="cuda")[:, None] & 15
    out = cutegen.marlin_gemm(
        torch.eye(256, dtype=BF16, device="cuda"), cutegen.pack_weight(weight)
    )
    assert torch.equal(out, (nibbles.reshape(256, 64) - 8).to(BF16))


@pytest.mark.parametrize(
    ("name", "dtype", "block_size"),
    [("int4g128", BF16, 128), ("int4g128", BF16, 64), ("int4g32zint", BF16, 64),
     ("int4g64zfloat", BF16, 64), ("int4channel", BF16, 64), ("int4g16", FP16, 64),
     ("int4channelzint", FP16, 64), ("int4g64zfloat", FP16, 64)],
    ids=str,
)  # fmt: skip
@pytest.mark.also_in_dsl
def test_moe_gemm_is_exact_for_experts_of_every_height(name, dtype, block_size):
    heights = [*range(3, block_size, 8), block_size, 0, block_size + 1]
    ids = torch.cat([torch.full((height, 1), expert) for expert, height in enumerate(heights)])
    ids = ids[torch.randperm(len(ids))].cuda()
    weight, x = weights.exact(name, len(heights), 328, 416), integers(len(ids), 416, dtype=dtype)
    routing = cutegen.moe_align(ids, len(heights), block_size)
    out, buffer = framed(torch.full((len(ids), 328), torch.nan, dtype=dtype, device="cuda"))
    cutegen.marlin_moe_gemm(
        framed(x)[0], cutegen.pack_weight(weight), *routing, block_size=block_size, top_k=1, out=out
    )
    products = x.double() @ weight.dequantize().double().mT  # [expert, row, channel]
    assert torch.equal(out, products[ids[:, 0], torch.arange(len(ids))].to(dtype))
    assert frame_is_intact(buffer)


@pytest.mark.parametrize("block_size", [8, 48, 128])
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.also_in_dsl(when=lambda x: not x.act_order)
def test_moe_gemm_with_router_weights_and_bias(block_size, act_order):
    g_idx = weights.shuffled_groups(5, 384, group=128) if act_order else None
    weight = weights.exact("int4g128", 5, 264, 384, g_idx=g_idx)
    x, bias, ids = integers(150, 384), integers(5, 264), weights.routes(150, 5, 2)[1]
    gates, ids[::7, 0] = torch.exp2(integers(150, 2).float()), -1
    routing = cutegen.moe_align(ids, 5, block_size)
    options = {"block_size": block_size, "top_k": 2, "topk_weights": gates, "bias": bias}
    out = cutegen.marlin_moe_gemm(x, cutegen.pack_weight(weight), *routing, **options)
    products = (
        torch.einsum("tk,tsnk->tsn", x.double(), weight.dequantize().double()[ids]) + bias[ids]
    )
    assert torch.equal(out, (products * (gates * (ids >= 0))[..., None]).flatten(0, 1).to(BF16))


@pytest.mark.also_in_dsl
def test_nonsense_in_the_routing_tables_stays_inside_the_tensors():
    packed, x = cutegen.pack_weight(weights.exact("int4g128", 3, 64, 256)), integers(4, 256)
    out, buffer = framed(torch.zeros(8, 64, dtype=BF16, device="cuda"))
    wild = [2**31 - 1, -(2**31), -1, 8, 0, 7, 1 << 20, 3]
    ids, experts = (torch.tensor(v, dtype=torch.int32, device="cuda") for v in (wild * 8, wild))
    for count in wild:
        total = torch.tensor([count], dtype=torch.int32, device="cuda")
        cutegen.marlin_moe_gemm(x, packed, ids, experts, total, block_size=8, top_k=2, out=out)
    assert frame_is_intact(buffer)
    assert out.any(1).nonzero().flatten().tolist() == [0, 3, 7]


def test_packing_gives_the_same_bytes_on_the_gpu_and_the_cpu():
    for name in FORMATS:
        weight = weights.exact(name, 2, 70, 300)
        there, here = (cutegen.pack_weight(w).state_dict() for w in (weight, weight.to("cpu")))
        assert all(same_bits(there[key].cpu(), here[key]) for key in here), name


def test_offsets_are_64_bit():
    weight, pool = (
        weights.exact("int4g128", 64, 256),
        torch.empty(9 << 29, dtype=BF16, device="cuda"),
    )
    x = pool.as_strided((5, 256), (1 << 30, 1)).copy_(integers(5, 256))
    out = cutegen.marlin_gemm(
        x, cutegen.pack_weight(weight), out=pool.as_strided((5, 64), (1 << 30, 1), 512)
    )
    assert torch.equal(out, (x.double() @ weight.dequantize().double().T).to(BF16))
