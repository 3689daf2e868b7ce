"""Version 0.1.0 stored W8A8 checkpoints' layers for Marlin, and those states still load."""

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
    assert repr(new) == repr(stored)
    assert loaded.keys() == state.keys()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())
    assert all(loaded[name].data_ptr() != tensor.data_ptr() for name, tensor in state.items())


def test_a_marlin_state_of_another_size_is_refused():
    new = model(nn.ScaledLinear, activation_dtype=E4M3)
    with pytest.raises(RuntimeError, match="linear"):
        new.load_state_dict(model(nn.MarlinLinear, n=128).state_dict())
    assert type(new["linear"]) is nn.ScaledLinear
