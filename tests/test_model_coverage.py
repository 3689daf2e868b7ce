"""What a config asks for gets its kernels, is named as not covered, or is refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from cutegen import CheckpointError, nn
from cutegen.cli.options import Request
from cutegen.model import layers

DENSE = {
    "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512, "num_hidden_layers": 2,
}  # fmt: skip
MOE = DENSE | {"num_experts": 2, "moe_intermediate_size": 128}
MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
DSA = MLA | {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128}
INDEXER = "sparse attention with an indexer"
SITU = {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
CLAMPED = "experts with a clamped SwiGLU"


def request(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return Request(model=folder, **{"format": "int4"} | options)


def config_of(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **changes).to_dict()


def experts(folder, config, layer=0, projections=("gate_proj", "up_proj", "down_proj"), **options):
    (folder / "config.json").write_text(json.dumps(config))
    name = f"model.layers.{layer}.mlp.experts"
    shapes = {x: (256, 128) if x == "down_proj" else (128, 256) for x in projections}
    tensors = {f"{name}.{e}.{x}.weight": torch.randn(shapes[x]) for e in (0, 1) for x in shapes}
    save_file(tensors, folder / "model.safetensors")
    return nn.Checkpoint(folder, **{"format": "int4"} | options).experts(name)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({}, []),
        ({"exported_by": "a tool", "rope_theta": 1e6, "wavelet_taps": None}, []),
        ({"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 8}, []),
        ({"layer_types": ["full_attention"] * 2, "mamba_d_state": 16}, []),
        ({"layer_types": ["full_attention", "linear_attention"]}, ["linear attention"]),
        ({"layer_types": ["attention", "linear_attention"], "mamba_d_state": 16}, ["Mamba"]),
        ({"layer_types": ["wavelet"]}, ['layers of type "wavelet" in layer_types']),
        ({"mlp_layer_types": ["dense", 7]}, ["layers of type 7 in mlp_layer_types"]),
        (
            {"hybrid_override_pattern": "M*EW"},
            ["Mamba", 'layers of type "W" in hybrid_override_pattern'],
        ),
        ({"attn_type_list": [0, 1]}, ["linear attention"]),
        ({"linear_attn_config": {"kda_layers": [1]}}, ["linear attention"]),
        ({"attn_layer_period": 8, "mamba_d_conv": 4}, ["Mamba"]),
        (MLA, []),
        (MLA | {"kv_lora_rank": 8}, ["latent attention with keys of 72 columns and values of 8"]),
        (MLA | {"index_topk": 2048}, [INDEXER]),
        (DSA | {"indexer_types": ["full", "shared"], "index_topk_freq": 2}, []),
        (DSA | {"index_n_heads": 96}, ["an indexer with 96 heads of dim 128"]),
        (DSA | {"index_kpool": 4}, ["the unknown setting index_kpool"]),
        (DSA | {"kv_lora_rank": None}, [INDEXER]),
        ({"sparse_attention_config": {"sparse_topk_blocks": 16}}, [INDEXER]),
        ({"sparse_attention_config": {"sparse_block_size": 128}}, []),
        ({"index_block_size": 64, "index_n_heads": 2, "index_local_blocks": 1}, []),
        ({"index_block_size": 256}, ["an indexer of blocks of 256 keys, with 4 heads of dim 128"]),
        ({"index_block_size": 128, "index_kpool": 4}, ["the unknown setting index_kpool"]),
        (
            {"sparse_attention_config": {"sparse_block_size": 128, "sparse_score_type": "lse"}},
            ["an indexer that scores a block by its keys' lse"],
        ),
        ({"head_dim": 576}, ["attention with head dim 576"]),
        ({"global_head_dim": 576, "sliding_window": 8}, ["attention with head dim 576"]),
        ({"swa_head_dim": 640, "sliding_window": 8}, ["attention with head dim 640"]),
        ({"per_layer_config": {"01": {"head_dim": 768}}}, ["attention with head dim 768"]),
        ({"hidden_act": "tanh"}, ["experts with the activation tanh"]),
        ({"swiglu_limits": [0, 7]}, [CLAMPED]),
        ({"wavelet_taps": 4}, ["the unknown setting wavelet_taps"]),
        ({"attention_kind": "wavelet"}, ["the unknown setting attention_kind"]),
    ],
)
def test_what_has_no_kernel_is_named(tmp_path, changes, named):
    assert request(tmp_path, MOE | changes).survey.uncovered == named


def test_a_model_in_floats_is_covered(tmp_path):
    assert request(tmp_path, MOE, format=None).survey.uncovered == []
    assert request(tmp_path, DENSE, format=None).survey.uncovered == []


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        *((kind, None) for kind in ("llama", "mixtral", "qwen3_moe", "gpt_oss", "gemma3_text")),
        ("nemotron_h", "Mamba"),
        ("qwen3_next", "linear attention"),
        *((kind, None) for kind in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "mistral4")),
        ("deepseek_v4", "key compressors"),
        ("gemma4_text", "the unknown setting hidden_size_per_layer_input"),
    ],
)
def test_the_configs_that_transformers_writes(tmp_path, kind, named):
    uncovered = request(tmp_path, config_of(kind)).survey.uncovered
    assert named in uncovered if named else uncovered == []


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("nemotron_h", {"moe_latent_size": 512}),
        ("qwen3_next", {"num_hidden_layers": 4}),
        ("mimo_v2_flash", {"num_hidden_layers": 2}),
        ("minimax_m3_vl_text", {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}),
        ("llama4_text", {"num_hidden_layers": 2, "interleave_moe_layer_step": 2}),
        ("deepseek_v32", {"num_hidden_layers": 4}),
        ("deepseek_v4", {"num_hidden_layers": 4}),
    ],
)
def test_the_listed_shapes_are_those_of_transformers_modules(tmp_path, kind, changes):
    config = transformers.AutoConfig.for_model(kind, **changes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    apart = "lm_head", "router", "linear_attn", "expert_gate", "in_proj", "out_proj", "weights_proj"
    apart += "compressor", *(["indexer"] if kind.startswith("minimax") else [])
    wanted = {
        tuple(module.weight.shape)
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear and not any(word in name for word in apart)
    }
    found = request(tmp_path, config.to_dict()).layers()
    assert wanted <= {(x.weight.n, x.weight.k) for x in found if isinstance(x, layers.Linear)}
    if kind == "deepseek_v4":  # its experts' clamp has no kernel
        return
    (listed,) = (x for x in found if isinstance(x, layers.Experts))
    down = next(x for name, x in model.named_parameters() if name.endswith("experts.down_proj"))
    assert listed.count == len(down)
    assert {listed.down.n, listed.down.k} == set(down.shape[1:])


@pytest.mark.parametrize("format", ["nvfp4", "fp8-block"])
@pytest.mark.parametrize(
    ("changes", "projections", "word"),
    [
        ({"model_type": "nemotron_h"}, ("up_proj", "down_proj"), "_relu2"),
        ({"model_type": "llama4_text"}, ("gate_proj", "up_proj", "down_proj"), "_gatedsilu"),
        ({"hidden_act": "swigluoai"}, ("gate_proj", "up_proj", "down_proj"), "_gatedswigluoai"),
    ],
)
def test_loaded_experts_take_only_listed_kernels(dry, tmp_path, changes, projections, word, format):
    layer = experts(tmp_path, MOE | changes, projections=projections, format=format)
    assert layer.router_weight_on_input == (changes.get("model_type") == "llama4_text")
    for tokens in (1, 40, 3000):
        routes = torch.zeros(tokens, 2), torch.zeros(tokens, 2).int()
        layer(torch.empty(tokens, 256).bfloat16(), *routes)
    assert any(spec.name.endswith(word) for spec in dry)
    assert set(dry) <= set(Request(model=tmp_path, format=format).select())


@pytest.mark.parametrize(
    ("changes", "activation"),
    [
        ({"hidden_act": "swish", "ffn_activation": "silu", "swiglu_limit": None}, "silu"),
        ({"moe_router_activation_func": "sigmoid", "final_logit_softcapping": 30}, "silu"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "gelu_tanh"),
        ({"hidden_act": "situ", **SITU}, "situ"),
        ({"model_type": "gemma4_text"}, "gelu_tanh"),
        ({"model_type": "deepseek_v4"}, "swiglu10"),
        ({"model_type": "deepseek_v4", "swiglu_limit": 7.5}, "swiglu7.5"),
        ({"model_type": "deepseek_v4", "swiglu_limit": 0}, "silu"),
        ({"swiglu_limits": [0, 7], "swiglu_limits_shared": [16, 16]}, "silu"),
        ({"model_type": "step3p5", "swiglu_limits": [7, 0]}, "swiglustep7"),
        ({"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"}, "relu2"),
        ({"model_type": "minimax_m3_vl_text", "hidden_act": "silu"}, "swigluoai"),
        ({"per_layer_config": {"0": {"hidden_act": "gelu"}}}, "gelu"),
    ],
)
def test_loading_honours_the_experts_keys(tmp_path, changes, activation):
    assert experts(tmp_path, MOE | changes).activation == activation


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"hidden_activation": "mish"}, "hidden_activation"),
        ({"hidden_act": "situ"}, "activation_situ_beta"),
        (
            {"hidden_act": "situ", **SITU, "activation_situ_linear_beta": 9},
            "activation_situ_linear_beta",
        ),
        (SITU, "activation_situ_beta"),
        ({"model_type": "deepseek_v4", "swiglu_limit": 0.12345}, "swiglu_limit"),
        ({"mlp_hidden_act": "relu"}, "mlp_hidden_act"),
        ({"hidden_act": "silu", "mlp_hidden_act": "relu2"}, "mlp_hidden_act"),
        ({"swiglu_limit": 10}, "swiglu_limit"),
        ({"swiglu_alpha": 1.702}, "swiglu_alpha"),
        ({"swiglu_limits": [0, 7]}, "swiglu_limits"),
        ({"expert_swiglu_limit_list": [0, 4]}, "expert_swiglu_limit_list"),
        ({"model_type": "gpt_oss", "swiglu_alpha": 1.0}, "swiglu_alpha"),
        ({"model_type": "gpt_oss", "swiglu_limit": 10}, "swiglu_limit"),
        ({"model_type": "inkling2"}, "model_type"),
        ({"mlp_up_softcap": 25}, "mlp_up_softcap"),
        ({"expert_activation": "gelu"}, "expert_activation"),
        ({"zero_expert_num": 2}, "zero_expert_num"),
        ({"per_layer_config": {"1": {"swiglu_limit": 3}}}, "per_layer_config"),
    ],
)
def test_loading_refuses_the_experts_that_listing_names(tmp_path, changes, key):
    with pytest.raises(CheckpointError, match=f": {key} is .*no kernel for experts with") as caught:
        experts(tmp_path, MOE | changes, layer=1)
    (named,) = (x for x in request(tmp_path, MOE | changes).survey.uncovered if "experts" in x)
    assert str(caught.value).endswith(named)
