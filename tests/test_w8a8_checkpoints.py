"""W8A8 checkpoints load onto the W8A8 kernels, with their calibrated scales."""

import math
from functools import partial

import pytest
import torch
import writers
from writers import E4M3, EXPERT_COUNT, EXPERTS, Q_PROJ, SIZE, compressed, group

import cutegen
from cutegen import CheckpointError, nn
from cutegen.cli.options import Request

TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
STATIC = {"num_bits": 8, "strategy": "tensor", "dynamic": False}


def _compressed(type, strategy, inputs):
    weights = group("Linear", type=type, num_bits=8, strategy=strategy, group_size=None)
    own = weights | {"input_activations": inputs | {"type": type}}
    return compressed(own, format=f"{type}-quantized")


def fp8_tensor():
    return writers.fp8("weight_scale", ())


def fp8_channels():
    return writers.fp8("weight_scale", (SIZE, 1))


def int8(shape=(SIZE, 1)):
    codes, scale = torch.randint(-128, 128, (SIZE, SIZE), dtype=torch.int8), torch.rand(shape)
    return {"weight": codes, "weight_scale": scale}, codes * scale


# Each format's settings and writer, its operands' dtype, and whether its input scales are static.
FORMATS = {
    "fp8": ({"quant_method": "fp8"}, fp8_tensor, E4M3, False),
    "fp8_static": ({"quant_method": "fp8", "activation_scheme": "static"}, fp8_tensor, E4M3, True),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, fp8_channels, E4M3, False),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, fp8_tensor, E4M3, True),
    "compressed_fp8": (_compressed("float", "channel", TOKENS), fp8_channels, E4M3, False),
    "compressed_int8": (_compressed("int", "channel", TOKENS), int8, torch.int8, False),
    "int8_static": (_compressed("int", "tensor", STATIC), lambda: int8((1,)), torch.int8, True),
}


def model(settings, writer):
    """Return a model whose every quantized layer stores an input scale of its own."""
    folder = writers.quantized("packed")
    for index, name in enumerate(list(folder.values)):
        folder.drop(f"{name}.").put(name, writer())
        folder.tensors[f"{name}.input_scale"] = torch.tensor([(index + 1) / 64])
    folder.config["quantization_config"] = settings
    return folder


def values_of(layer, prefix=""):
    weight = layer._weight(prefix)
    return weight.values.view(weight.dtype).float() * weight.scales[..., None]


@pytest.mark.parametrize("format", FORMATS)
def test_layers_hold_the_stored_values_and_scales(format, tmp_path):
    settings, writer, dtype, static = FORMATS[format]
    (folder := model(settings, writer)).write(tmp_path)
    checkpoint, whole = nn.Checkpoint(tmp_path), nn.from_pretrained(tmp_path, device="cpu")
    stacks = {
        x: torch.stack([folder.values[f"{EXPERTS}.{e}.{x}_proj"] for e in range(EXPERT_COUNT)])
        for x in ("gate", "up", "down")
    }
    for linear, experts in [
        (checkpoint.linear(Q_PROJ), checkpoint.experts(EXPERTS)),
        (whole.get_submodule(Q_PROJ), whole.get_submodule(EXPERTS)),
    ]:
        assert linear._weight().dtype == experts._weight("up_").dtype == dtype
        assert torch.equal(values_of(linear)[0], folder.values[Q_PROJ])
        assert torch.equal(values_of(experts, "up_"), torch.cat([stacks["gate"], stacks["up"]], 1))
        assert torch.equal(values_of(experts, "down_"), stacks["down"])
        scales = linear.input_scale, experts.up_input_scale, experts.down_input_scale
        # The experts share the largest of their scales, which are the last expert's.
        assert [x and 64 * x.item() for x in scales] == ([1, 9, 10] if static else [None] * 3)
        assert linear.amax_limit == experts.amax_limit == (1200 if format == "fbgemm" else None)


@pytest.mark.parametrize(("tp", "split"), [(1, "inner"), (2, "inner"), (2, "experts")])
@pytest.mark.parametrize("format", ["fp8_static", "compressed_int8", "fbgemm"])
def test_every_rank_takes_only_listed_kernels(format, tp, split, dry, tmp_path):
    checkpoint = nn.Checkpoint(model(*FORMATS[format][:2]).write(tmp_path))
    for rank in range(tp):
        own = {"rank": rank, "world_size": tp}
        linears = [checkpoint.linear(Q_PROJ, split=x, **own) for x in ("outputs", "inputs")]
        experts = checkpoint.experts(EXPERTS, split=split, **own)
        for tokens in (1, 40, 300, 5000):
            x = torch.zeros(tokens, SIZE).bfloat16()
            experts(x, torch.zeros(tokens, 2), torch.zeros(tokens, 2).int())
            for linear in linears:
                linear(x[:, : linear.in_features])
    listed = Request(model=tmp_path, tp=tp, expert_parallel=split == "experts").select()
    assert "scaled_gemm" in {spec.op for spec in dry}
    assert "marlin_gemm" not in {spec.op for spec in listed}
    assert set(dry) <= set(listed)
    limits = {
        x.get("amax_limit")
        for spec, x in zip(dry, dry.launches, strict=True)
        if spec.op == "moe_quantize"
    }
    assert limits == {1200 if format == "fbgemm" else None}


def test_only_experts_with_a_scale_per_token_take_a_bound(dry, tmp_path):
    checkpoint = nn.Checkpoint(model(*FORMATS["fbgemm"][:2]).write(tmp_path))
    assert checkpoint.experts(EXPERTS, activation_dtype=None).amax_limit is None
    assert nn.Checkpoint(tmp_path, quantize_activations=False).experts(EXPERTS).amax_limit is None
    plain = torch.ones(2, 128, 128).bfloat16()
    codes = [cutegen.quantize_weight(plain, "int8", group_size=None)] * 3
    pack = partial(cutegen.pack_experts, *codes, activation_dtype=torch.int8)
    others = (
        pack(activation_scales=(1, 1)),
        cutegen.pack_experts(*codes),
        cutegen.pack_experts(*[plain] * 3),
    )
    refusals = [(x, 5.0, "needs W8A8 experts") for x in others]
    refusals += [(pack(), limit, "finite and positive") for limit in (0, -1, math.inf, math.nan)]
    routing = torch.ones(128, 1), torch.zeros(128, 1).int()
    for experts, limit, message in refusals:
        with pytest.raises(cutegen.ArgumentError, match=message):
            nn.Experts(experts, amax_limit=limit)
        with pytest.raises(cutegen.ArgumentError, match=message):
            cutegen.fused_moe(plain[0], experts, *routing, amax_limit=limit)


def test_shards_hold_their_part_and_those_too_narrow_run_on_marlin(tmp_path):
    folder = model(*FORMATS["int8_static"][:2])
    checkpoint, values = nn.Checkpoint(folder.write(tmp_path)), folder.values[Q_PROJ]
    for dim, split in enumerate(("outputs", "inputs")):
        shard = checkpoint.linear(Q_PROJ, split=split, rank=3, world_size=8)
        assert torch.equal(values_of(shard)[0], values.chunk(8, dim)[3])
        assert shard.input_scale.item() == 1 / 64
        assert type(checkpoint.linear(Q_PROJ, split=split, world_size=32)) is nn.MarlinLinear


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (_compressed("int", "channel", TOKENS | {"symmetric": False}), {}),
        (_compressed("int", "channel", STATIC | {"symmetric": False}), {}),
        (_compressed("int", "channel", TOKENS), {"quantize_activations": False}),
    ],
)
def test_activations_with_zero_points_stay_in_16_bits_as_do_any_on_request(
    settings, options, tmp_path
):
    model(settings, int8).write(tmp_path)
    whole = nn.from_pretrained(tmp_path, device="cpu", **options)
    assert whole.get_submodule(Q_PROJ).extra_repr().endswith("format=int8channel")
    assert whole.get_submodule(EXPERTS).extra_repr().endswith("format=int8channel")


def test_experts_without_an_activation_dtype_run_on_marlin(tmp_path):
    checkpoint = nn.Checkpoint(model(*FORMATS["modelopt"][:2]).write(tmp_path))
    assert "format=fp8channel" in repr(checkpoint.experts(EXPERTS, activation_dtype=None))


def test_missing_unused_and_damaged_static_scales(tmp_path):
    folder = model(*FORMATS["int8_static"][:2])
    last = f"{EXPERTS}.{EXPERT_COUNT - 1}.down_proj"

    def changed(**tensors):
        other = folder.copy()
        for layer in (Q_PROJ, last):
            other.drop(f"{layer}.input_").tensors |= {f"{layer}.{k}": x for k, x in tensors.items()}
        return nn.Checkpoint(other.write(tmp_path))

    assert changed().linear(Q_PROJ).input_scale is None
    assert changed().experts(EXPERTS).up_input_scale is None
    assert changed(input_scale=torch.zeros(1)).experts(EXPERTS).down_input_scale.item() == 7 / 64
    for tensors, message in [
        ({"input_scale": torch.zeros(1)}, "input_scale is zero"),
        ({"input_scale": torch.tensor([torch.nan])}, r"input_scale is \[nan\]"),
        ({"input_scale": torch.ones(1), "input_zero_point": torch.ones(1)}, "point is not zero"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            changed(**tensors).linear(Q_PROJ)
