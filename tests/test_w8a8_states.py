"""Version 0.1.0 stored W8A8 checkpoints' layers for Marlin, and those states still load."""

import copy
from functools import partial

import launch_record
import pytest
import torch

import cutegen
from cutegen import nn

E4M3 = torch.float8_e4m3fn


def weight(*shape):
    return cutegen.quantize_weight(torch.randn(shape), "fp8", group_size=None)


def model(linear, n=64, **packing):
    experts = cutegen.pack_experts(
        weight(2, 128, 256), weight(2, 128, 256), weight(2, 256, 128), **packing
    )
    layers = {"linear": linear(weight(n, 256), torch.randn(n)), "experts": nn.Experts(experts)}
    return torch.nn.ModuleDict(layers)


def test_w8a8_layers_take_a_marlin_state_whole():
    stored, new = model(nn.MarlinLinear), model(nn.ScaledLinear, activation_dtype=E4M3)
    state = stored.state_dict()
    new.load_state_dict(state)
    loaded = new.state_dict()
    assert repr(new) == repr(stored).replace("MarlinLinear", "ScaledLinear")
    assert loaded.keys() == state.keys()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())
    assert all(loaded[name].data_ptr() != tensor.data_ptr() for name, tensor in state.items())


def test_a_marlin_state_of_another_size_is_refused():
    new = model(nn.ScaledLinear, activation_dtype=E4M3)
    with pytest.raises(RuntimeError, match="linear"):
        new.load_state_dict(model(nn.MarlinLinear, n=128).state_dict())
    assert (new["linear"].out_features, new["linear"].values.dtype) == (64, torch.uint8)


def _run(layers):
    x, ids = torch.zeros(5, 256, dtype=torch.bfloat16), torch.zeros(5, 2, dtype=torch.int32)
    return layers["linear"](x), layers["experts"](x, ids.float(), ids)


@pytest.mark.parametrize("assign", [False, True])
def test_such_layers_launch_what_the_stored_ones_did(dry, assign):
    stored, new = model(nn.MarlinLinear), model(nn.ScaledLinear, activation_dtype=E4M3)
    new["linear"].amax_limit, new["experts"].activation_dtype = 9.0, E4M3
    for _ in range(2):  # the second load copies in place
        new.load_state_dict(stored.state_dict(), assign=assign)
    found, expected = (launch_record.launches(dry, partial(_run, x)) for x in (new, stored))
    assert found == expected
    assert found[0][0].startswith("marlin_gemm_sm90_fp8channel")


def test_a_scaled_linear_opens_and_saves_such_a_state():
    state = nn.MarlinLinear(weight(64, 256)).state_dict()
    layer = copy.deepcopy(nn.ScaledLinear.from_state_dict(state))
    assert all(torch.equal(x, state[name]) for name, x in layer.state_dict().items())
    with pytest.raises(cutegen.ArgumentError, match="amax_limit is given, but the state runs"):
        nn.ScaledLinear.from_state_dict(state, amax_limit=1.0)
    int4 = nn.MarlinLinear(cutegen.quantize_weight(torch.randn(64, 256), "int4"))
    with pytest.raises(cutegen.ArgumentError):
        nn.ScaledLinear.from_state_dict(int4.state_dict())
