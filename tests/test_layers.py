"""The layers' habits as modules."""

import copy
import pickle

import layers
import pytest
import torch
import weights
from safetensors.torch import load_file, load_model, save_file, save_model

import cutegen
from cutegen import nn
from cutegen.emitters.marlin import packing
from cutegen.quant import blockwise, row_major

each_kind = pytest.mark.parametrize("kind", layers.KINDS)
VERSIONS = {
    "marlin": range(2, packing.VERSION + 1),
    "blockwise": range(1, blockwise.VERSION + 1),
    **dict.fromkeys(("fp8", "int8", "plain"), range(1, row_major.VERSION + 1)),
}


def same(left, right):
    torch.testing.assert_close(left.state_dict(), right.state_dict(), rtol=0, atol=0)


@each_kind
def test_a_state_goes_through_safetensors_with_its_version(kind, tmp_path):
    layer = layers.make(kind)[0]
    save_file(layer.state_dict(), tmp_path / "layer")
    state = load_file(tmp_path / "layer")
    version = VERSIONS[kind.split("_")[0]][-1]
    assert {int(x[0]) for name, x in state.items() if name.endswith("header")} == {version}
    same(type(layer).from_state_dict(state), layer)
    same(copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)))


@each_kind
def test_a_model_reloads_in_place(kind, tmp_path):
    model, other = (torch.nn.Sequential(layers.make(kind, seed)[0]) for seed in (0, 1))
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    save_model(other, tmp_path / "model")
    load_model(model, tmp_path / "model")
    same(model, other)
    assert addresses == [buffer.data_ptr() for buffer in model.buffers()]


@each_kind
def test_a_state_that_does_not_fit_changes_nothing_unless_it_is_assigned(kind):
    layer, wider = layers.make(kind)[0], layers.make(kind, 1, inner=256)[0]
    before, state = copy.deepcopy(layer), layers.make(kind, 1)[0].state_dict()
    header = next(name for name in state if name.endswith("header"))
    for bad, message in [
        (wider.state_dict(), "not packed just like"),
        ({k: x for k, x in state.items() if not k.endswith("bias")}, "not packed just like"),
        ({k: x for k, x in state.items() if k != header}, f"no '{header}'"),
        (state | {header: state[header] + 7}, "this release reads"),
        ({}, "Missing key"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(bad)
        same(layer, before)
    assert layer.load_state_dict(state | {"more": state[header]}, strict=False) == ([], ["more"])
    layer.load_state_dict(wider.state_dict(), assign=True)
    same(layer, wider)


@each_kind
def test_casts_keep_the_format_and_moves_take_every_tensor(kind):
    layer = layers.make(kind)[0]
    before = copy.deepcopy(layer)
    layer.half().to(torch.bfloat16).double().type(torch.half)
    if kind == "plain_experts":
        assert layer.up_values.dtype == layer.down_values.dtype == torch.half
        layer.to(torch.bfloat16).load_state_dict(before.state_dict())
    same(layer, before)
    assert all(buffer.is_meta for buffer in layer.to("meta", torch.half).buffers())
    layer.to_empty(device="cpu").bfloat16().load_state_dict(before.state_dict())
    same(layer, before)


@each_kind
def test_a_layer_traces_whole_and_keeps_leading_dimensions(kind):
    layer, inputs, expected = layers.make(kind)
    traced = torch.compile(layer.to("meta"), fullgraph=True, backend="eager")
    result = traced(*(x.to("meta") for x in inputs))
    assert (result.shape, result.dtype) == (expected.shape, torch.bfloat16)


def test_every_stored_version_has_a_file_that_opens():
    wanted = {f"{kind}-format-{x}" for kind in layers.KINDS for x in VERSIONS[kind.split("_")[0]]}
    assert {path.stem for path in layers.STORED} == wanted
    for path in layers.STORED:
        kind, layer, inputs, expected = layers.stored(path)
        sizes = {"hidden": inputs[0].shape[-1], "inner": 16, "experts": 2}
        same(layer, layers.make(kind, **sizes)[0])
        assert layer.to("meta")(*(x.to("meta") for x in inputs)).shape == expected.shape


@pytest.mark.parametrize("version", [1, 2])
def test_a_packed_weights_state_opens_as_a_layer(version):
    """Each stored weight has experts, of which this takes the first."""
    for state, values in weights.stored(version)["weights"].values():
        first = {name: x[:1] for name, x in state.items()}
        first["header"] = torch.cat([state["header"][:-1], torch.tensor([2])])
        layer = nn.MarlinLinear.from_state_dict(first)
        assert (layer.out_features, layer.in_features) == values.shape[1:]
        layer.load_state_dict(first)
        assert torch.equal(
            layer.blocks, cutegen.PackedWeight.from_state_dict(state)._parts.blocks[:1]
        )


def test_bad_arguments():
    int4, fp8 = (cutegen.quantize_weight(torch.randn(24, 256), x) for x in ("int4", "fp8-block"))
    int8, shifted = (
        cutegen.quantize_weight(torch.rand(24, 256), "int8", group_size=None, zero_point=x)
        for x in (False, True)
    )
    for call, message in [
        (lambda: nn.ScaledLinear(fp8), "^weight is .* one scale per channel"),
        (lambda: nn.ScaledLinear(shifted), "symmetric int8"),
        (lambda: nn.ScaledLinear(int8.shard(1, 0, 72)), "K of 16"),
        (lambda: nn.ScaledLinear(int8, input_scale=torch.ones(2)), "must have one float"),
        (lambda: nn.ScaledLinear(int8, input_scale=torch.zeros(1)), "input_scale is 0"),
        (lambda: nn.ScaledLinear(int8, amax_limit=-1), "amax_limit is -1"),
        (lambda: nn.ScaledLinear(int8, input_scale=1, amax_limit=1), "must be None"),
        (
            lambda: nn.ScaledLinear.from_state_dict(nn.BlockwiseLinear(fp8).state_dict()),
            "packed as fp8-block, which ScaledLinear cannot run",
        ),
        (lambda: nn.MarlinLinear(torch.ones(8, 8)), "must be a QuantizedWeight"),
        (lambda: nn.MarlinLinear(int4, torch.ones(23)), r"bias has shape \[23\]"),
        (lambda: nn.MarlinLinear(fp8, activation_dtype=torch.int8), "int4"),
        (lambda: nn.MarlinLinear(int4)(torch.ones(2, 256)), "x is torch.float32"),
        (lambda: nn.MarlinLinear(int4)(torch.ones(4, 128).half()), "in_features"),
        (lambda: nn.MarlinLinear(int4)(torch.ones(256).half()), "CUDA device"),
        (lambda: nn.BlockwiseLinear(int4), r"shape=\[24, 256\].* 128 x 128, or one for the"),
        (lambda: nn.TransformedLinear(torch.nn.ReLU()), "layer is of type ReLU"),
        (lambda: cutegen.pack_experts(None, int4, int4.shard(1, 0, 24), up_bias=0), "of type int"),
        (lambda: nn.BlockwiseLinear(fp8.shard(0, 0, 20)), "multiple of 8"),
        (lambda: nn.BlockwiseLinear(fp8.shard(1, 64, 256)), "start where a block does"),
        (lambda: nn.Experts(int4), "pack_experts"),
    ]:
        with pytest.raises(cutegen.ArgumentError, match=message):
            call()


def test_blocks_are_quantized_with_one_scale_each():
    values = torch.randn(2, 130, 264) * torch.arange(1, 265)
    weight = cutegen.quantize_weight(values, "fp8-block")
    assert weight.scales[1, :128, 2].unique().item() == pytest.approx(
        values[1, :128, 256:].abs().max().item() / 448
    )
    assert (weight.dequantize() - values).norm() < 0.03 * values.norm()


@pytest.mark.parametrize(
    ("kind", "dtype", "message"),
    [
        ("plain_experts", torch.int8, "the experts are torch.bfloat16"),
        ("int8_experts", torch.float8_e4m3fn, "the experts are torch.int8"),
        ("blockwise_experts", torch.int8, "it must be torch.float8_e4m3fn"),
        ("marlin_experts", torch.float4_e2m1fn_x2, "the weight is int4"),
    ],
)
def test_experts_refuse_an_activation_dtype_that_no_call_could_take(kind, dtype, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        nn.Experts.from_state_dict(layers.make(kind)[0].state_dict(), activation_dtype=dtype)


def test_experts_without_a_gate_refuse_an_activation_that_needs_one():
    weight = torch.randn(2, 32, 32).bfloat16()
    with pytest.raises(cutegen.ArgumentError, match="packed without a gate"):
        nn.Experts(cutegen.pack_experts(None, weight, weight), activation="swigluoai")
