"""The experts' activations, each against vLLM's own definition of it, and plain experts."""

import pytest
import torch
import weights
from loaded_model import DEVICE
from test_plugin_models import error
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import activation as theirs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from cutegen.vllm import _moe

_LIMIT = {"swiglu_limit": 1.5}
_CAPS = {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
_GPT_OSS = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
# vLLM's name and constants, cutegen's name, and the class and arguments of vLLM's own layer.
ACTIVATIONS = [
    ("gelu", {}, "gelu", "GeluAndMul", ()),
    ("gelu_tanh", {}, "gelu_tanh", "GeluAndMul", ("tanh",)),
    ("silu", _LIMIT, "swiglu1.5", "SiluAndMulWithClamp", (1.5,)),
    ("swigluoai_uninterleave", {"swiglu_limit": 10}, "swiglu10", "SiluAndMulWithClamp", (10,)),
    ("swigluoai_uninterleave", _GPT_OSS, "swigluoai", "SiluAndMulWithClamp", (7, 1.702, 1)),
    ("swiglustep", {}, "swiglustep7", "SwigluStepAndMul", (7,)),
    ("swiglustep", _LIMIT, "swiglustep1.5", "SwigluStepAndMul", (1.5,)),
    ("situ", _CAPS, "situ", "SituAndMul", (4, 25)),
]


@pytest.fixture
def load_with(checkpoint, load, monkeypatch):
    """Give a function that loads plain experts as if their model had this activation."""

    def loaded(name, constants):
        def convert(layer, shared=None):
            layer.activation = layer.moe_config.activation = MoEActivation(name)
            vars(layer.moe_config).update(constants)
            return real(layer, shared)

        real = _moe.convert
        monkeypatch.setattr(_moe, "convert", convert)
        folder, reference = checkpoint("qwen3_moe", None)
        return load(folder), reference.model.layers[0].mlp.experts

    return loaded


@pytest.mark.parametrize(
    ("name", "constants", "ours", "kind", "arguments"), ACTIVATIONS, ids=[x[2] for x in ACTIVATIONS]
)
def test_an_activation_is_vllms(name, constants, ours, kind, arguments, load_with, launched):
    loaded, experts = load_with(name, constants)
    layer = loaded.model.get_submodule(loaded.served("moe")[0])
    assert layer.quant_method.options["activation"] == ours
    with set_current_vllm_config(loaded.config):
        activate = getattr(theirs, kind)(*arguments).forward_native
    both = torch.linspace(-5, 5, 1024).sinh()[torch.randperm(1024)].double()
    expected = activate(both).double()
    torch.testing.assert_close(
        weights.activate(ours, *both.chunk(2)), expected, rtol=1e-5, atol=1e-6
    )

    x = 8 * torch.randn(9, 512).bfloat16()  # large enough to reach every limit
    gates, ids = torch.ones(9, 1, device=DEVICE), torch.full((9, 1), 3, device=DEVICE).int()
    with loaded.running():
        result = layer.quant_method.apply(layer, x.to(DEVICE), gates, ids, None, None).float().cpu()
    expected = activate(x.float() @ experts.gate_up_proj[3].T) @ experts.down_proj[3].T
    assert (result - expected).norm() < 0.01 * expected.norm()
    assert launched <= loaded.preloaded


@pytest.mark.parametrize(
    ("name", "constants", "reason"),
    [
        ("situ", _CAPS | {"activation_situ_linear_beta": None}, "soft caps (4.0, None)"),
        ("silu", _LIMIT | {"swiglu_alpha": 2.0}, "limit, alpha and beta (1.5, 2.0, None)"),
        ("silu", {"swiglu_limit": 1.23456}, "swiglu1.23456"),
        ("gelu", _LIMIT, "limit, alpha and beta"),
    ],
)
def test_other_constants_stay_with_vllm(name, constants, reason, load_with):
    loaded, _ = load_with(name, constants)
    assert not loaded.served("moe")
    assert all(reason in each for each in loaded.reasons("moe"))


@pytest.mark.parametrize(
    ("model_type", "dtype"), [("qwen3_moe", "float16"), ("gpt_oss", "bfloat16")]
)
def test_plain_experts(model_type, dtype, checkpoint, load, launched):
    folder, reference = checkpoint(model_type, None, dtype)
    loaded = load(folder)
    details = [x.detail for x in loaded.report if x.part == "moe" and x.served]
    assert details == [f"{dtype}, not quantized"] * 2
    assert error(loaded, reference) < 0.05
    assert launched <= loaded.preloaded
